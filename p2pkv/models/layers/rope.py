"""Rotary position embeddings."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from p2pkv.models.sublayer_configs import RopeParameters
from p2pkv.protocol.errors import SetupError


class RopeTables:
    """Owns one model's tables of cosines and sines. Sublayers with the same RoPE settings share a table."""

    def __init__(self, max_model_len: int, max_positions: int | None, device: torch.device) -> None:
        self._max_model_len = max_model_len
        self._max_positions = max_positions
        self._device = device
        self._tables: dict[tuple[int, str], Tensor] = {}

    def get(self, head_dim: int, rope: RopeParameters) -> Tensor:
        """float32 [max_model_len, rotary_dim]: the cosines of each position's angles, and then the sines."""
        key = head_dim, repr(rope)
        if key not in self._tables:
            frequencies, scale = _checked_frequencies(head_dim, rope, self._max_positions)
            angles = torch.outer(torch.arange(self._max_model_len, dtype=torch.float32), frequencies)
            self._tables[key] = (torch.cat((angles.cos(), angles.sin()), dim=-1) * scale).to(self._device)
        return self._tables[key]


def _checked_frequencies(
    head_dim: int, rope: RopeParameters, max_positions: int | None
) -> tuple[Tensor, float]:
    message = f"the RoPE settings are not valid: {rope}"
    try:
        frequencies, scale = _frequencies(head_dim, rope, max_positions)
        is_valid = 0 < 2 * len(frequencies) <= head_dim and (frequencies * scale).isfinite().all()
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(f"{message}: {error}") from error
    if not is_valid:
        raise SetupError(message)
    return frequencies, scale


def _frequencies(head_dim: int, rope: RopeParameters, max_positions: int | None) -> tuple[Tensor, float]:
    """The angle by which each pair of dimensions rotates from one position to the next, and YaRN's scale."""
    if not rope:
        return torch.zeros(head_dim // 2), 1  # a rotation by 0 changes nothing, so the same kernel serves
    if rope["rope_type"] == "default":
        rotary_dim = int(head_dim * (rope.get("partial_rotary_factor") or 1))
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        return 1.0 / rope["rope_theta"] ** exponents, 1
    settings = PreTrainedConfig()
    settings.update(
        {
            "rope_parameters": dict(rope),
            "max_position_embeddings": max_positions,
            "head_dim": head_dim,
            "hidden_size": head_dim,
            "num_attention_heads": 1,
        }
    )
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](settings)
    return frequencies, scale
