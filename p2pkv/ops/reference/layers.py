"""The parts of a transformer layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.batch import Batch


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # torch's default for float32 is MKL, which takes two to three times as long on AMD processors.
        product: Tensor = torch.ops.aten.mkldnn_linear(x.to_mkldnn(), weight, bias).to_dense()
        return product if out is None else out.copy_(product)
    return F.linear(x, weight, bias) if out is None else torch.mm(x, weight.t(), out=out)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _rms_norm(residual.add_(x), weight, eps)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def rope_and_store(
    qkv: Tensor, cos_sin: Tensor, qk_norm: Tensor | None, eps: float, cache: Tensor, batch: Batch
) -> None:
    tokens, kv_heads = len(qkv), cache.shape[1]
    qk = qkv[:, :-kv_heads]
    if qk_norm is not None:
        for heads, weight in zip((qk[:, :-kv_heads], qk[:, -kv_heads:]), qk_norm, strict=True):
            heads.copy_(_rms_norm(heads, weight, eps))
    cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)
    low, high = qk.chunk(2, dim=-1)
    qk.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1))
    cache[batch.own_slots] = qkv[:, -2 * kv_heads :].view(tokens, 2, kv_heads, -1).transpose(1, 2)


def attention(q: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    out = q.new_empty(q.shape)
    for tokens, slots, mask in batch.contexts:
        k, v = cache.index_select(0, slots).permute(2, 1, 0, 3)[:, None]
        heads_first = q[tokens].transpose(0, 1)[None]
        result = F.scaled_dot_product_attention(heads_first, k, v, attn_mask=mask, enable_gqa=True)
        out[tokens] = result[0].transpose(0, 1)
    return out
