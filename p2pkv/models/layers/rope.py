"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from p2pkv.models.sublayer_configs import AttentionConfig


class RopeTables:
    """Owns one model's tables of cosines and sines. Sublayers with the same RoPE settings share a table."""

    def __init__(self, max_model_len: int, device: torch.device) -> None:
        self._max_model_len = max_model_len
        self._device = device
        self._tables: dict[tuple[int, str], Tensor] = {}

    def get(self, config: AttentionConfig) -> Tensor:
        """float32 [max_model_len, head_dim]: the cosines of each position's angles, and then the sines."""
        key = config.head_dim, repr(config.rope_parameters)
        if key not in self._tables:
            positions = torch.arange(self._max_model_len, dtype=torch.float32)
            angles = torch.outer(positions, _frequencies(config))
            self._tables[key] = torch.cat((angles.cos(), angles.sin()), dim=-1).to(self._device)
        return self._tables[key]


def _frequencies(config: AttentionConfig) -> Tensor:
    """The angle by which each pair of a head's dimensions rotates from one position to the next."""
    rope = config.rope_parameters
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    if not rope:
        return torch.zeros_like(exponents)  # a rotation by 0 changes nothing, so the same kernel serves
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "llama3":
        # A pair that rotates often within the trained context keeps its frequency. One that hardly rotates
        # is slowed by `factor`, and those in between are blended.
        num_rotations = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        blend = ((num_rotations - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - blend) * frequencies / rope["factor"] + blend * frequencies
    return frequencies
