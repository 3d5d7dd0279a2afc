"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from p2pkv.models.config import AttentionConfig


def cos_sin_table(config: AttentionConfig, positions: int) -> Tensor:
    """float32 [positions, head_dim]: the cosines of each position's angles, then the sines."""
    rope = config.rope
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1.0 / rope["rope_theta"] ** exponents if rope else 0 * exponents  # no turn, no positions
    if rope and rope["rope_type"] == "llama3":
        # Pairs that turn often within the trained context stay, those that hardly turn are slowed by
        # `factor`, and those between are blended.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat((angles.cos(), angles.sin()), dim=-1)
