"""MXFP4: values of four bits, of which every 32 inputs share a power of two as their scale.

A checkpoint has two neighbouring values in a byte, with the even one's bits low, and a byte for each scale's
exponent. In memory, a row is padded to tiles of four groups. A tile is 32 items of 16 bits, and one word of
exponents. Item j has input j of group g at bit 4g. So a kernel gets a whole group with one shift, in the
order in which tensor cores take it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
TILE = 4 * GROUP
EXPONENT_BIAS = 127  # a stored exponent e stands for the scale 2 ** (e - 127)
MAX_EXPONENT = 144  # that the kernels can decode
_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # by a value's low three bits; the fourth is its sign


def interleave(blocks: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """From a checkpoint's [..., groups, 16] and [..., groups] to the tiles' items and exponents."""
    num_missing_groups = -exponents.shape[-1] % 4
    tiles = F.pad(blocks, (0, 0, 0, num_missing_groups)).unflatten(-2, (-1, 4))
    item_bytes = [
        codes[..., group, :] | codes[..., group + 1, :] << 4
        for codes in (tiles & 0xF, tiles >> 4)
        for group in (0, 2)
    ]
    items = torch.stack(item_bytes, dim=-1).flatten(-3).view(torch.int16)
    return items, F.pad(exponents, (0, num_missing_groups)).contiguous().view(torch.int32)


def dequantize(items: Tensor, exponent_words: Tensor) -> Tensor:
    """The numbers in float32, with the padding."""
    groups = torch.arange(4, dtype=torch.int32, device=items.device)[:, None]
    codes = items.unflatten(-1, (-1, 1, GROUP)) >> 4 * groups & 0xF
    exponents = exponent_words[..., None, None] >> 8 * groups & 0xFF
    magnitudes = torch.tensor(_MAGNITUDES, device=items.device)
    values = torch.cat((magnitudes, -magnitudes))[codes]
    return (values * torch.exp2(exponents.float() - EXPONENT_BIAS)).flatten(-3)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Blocks and exponents, as in a checkpoint. Each scale is the smallest that clips nothing."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True)
    exponents = torch.log2(largest / _MAGNITUDES[-1]).ceil().clamp(min=1 - EXPONENT_BIAS)
    magnitudes = torch.tensor(_MAGNITUDES, device=x.device)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    codes = torch.bucketize(groups.abs() / exponents.exp2(), midpoints, out_int32=True) + 8 * (groups < 0)
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    return blocks.to(torch.uint8), (exponents[..., 0] + EXPONENT_BIAS).to(torch.uint8)
