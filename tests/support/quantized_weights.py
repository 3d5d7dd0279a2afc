"""Random weights in each quantized format, for the kernels' tests."""

import torch

from p2pkv.ops import mxfp4
from p2pkv.ops.quantized import FP8, QuantizedWeight

FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_weight(name, shape, dtype, device):
    """A weight whose every scale is different, and the numbers that it stands for."""
    *others, num_inputs = shape
    if name == "mxfp4":
        codes = torch.randint(16, shape)
        exponents = torch.randint(-8, -4, (*others, num_inputs // 32))
        numbers = torch.tensor(FP4_VALUES)[codes] * (2.0**exponents).repeat_interleave(32, -1)
        blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).unflatten(-1, (-1, 16))
        values, scales = mxfp4.interleave(blocks, (exponents + 127).to(torch.uint8))
        group_size = mxfp4.TILE
    else:
        group_size = 128 if name.startswith("block") else num_inputs
        values = (torch.randn(shape) * 50).to(FP8)
        scales = (0.2 + torch.rand(*others, -(-num_inputs // group_size))) / 50 / num_inputs**0.5
        numbers = values.float() * scales.repeat_interleave(group_size, -1)[..., :num_inputs]
    weight = QuantizedWeight(
        values=values.to(device),
        scales=scales.mT.contiguous().to(device),
        num_inputs=num_inputs,
        group_size=group_size,
        dtype=dtype,
        takes_fp8=name in ("channel", "block"),
    )
    return weight, numbers.to(device)
