"""Products with quantized weights. They quantize as the kernels do, and then multiply in float32."""

import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.activation import Activation
from p2pkv.ops.quantized import Fp8Rows, ProductInput, QuantizedWeight, scales_for, to_fp8
from p2pkv.ops.reference.layers import activate, add_rms_norm


def quantize(x: Tensor) -> Fp8Rows:
    scales = scales_for(x.abs().amax(1))
    return Fp8Rows(to_fp8(x, scales[:, None]), scales)


def dequantize(x: ProductInput) -> Tensor:
    return x.float() if isinstance(x, Tensor) else x.values.float() * x.scales[:, None]


def add_rms_norm_to_fp8(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, keeps_unquantized: bool
) -> Fp8Rows:
    normed = add_rms_norm(x, residual, weight, eps)
    return quantize(normed)._replace(unquantized=normed if keeps_unquantized else None)


def activate_to_fp8(gate_up: Tensor, activation: Activation) -> Fp8Rows:
    return quantize(activate(gate_up.float(), activation))


def quantized_linear(x: ProductInput, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    return F.linear(dequantize(x), weight.dequantize(), None if bias is None else bias.float()).to(
        weight.dtype
    )
