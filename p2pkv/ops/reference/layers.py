"""The parts of a transformer layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.batch import Batch

TYPICAL_ROWS = 16


def _on_onednn(x: Tensor) -> bool:
    """torch's default for float32 is MKL, which takes two to three times as long on AMD processors."""
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def pack(weight: Tensor) -> Tensor:
    # oneDNN would otherwise rearrange the weight in every product, at nearly the cost of a small one.
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS) if _on_onednn(weight) else weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if _on_onednn(x):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product if out is None else out.copy_(product)
    return F.linear(x, weight, bias) if out is None else torch.mm(x, weight.t(), out=out)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(weight.dtype)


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


def attention(q: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    out = q.new_empty(q.shape)
    _, heads, head_dim = q.shape
    kv_heads = cache.shape[1]
    for tokens, slots, mask in batch.contexts:
        gathered = cache.index_select(0, slots.flatten()).view(*slots.shape, kv_heads, 2, -1)
        k, v = gathered.permute(3, 0, 2, 1, 4)
        # The query heads that share a KV head become more rows of one product.
        rows = q[tokens].view(*tokens.shape, kv_heads, -1, head_dim).transpose(1, 2)
        seen = mask.repeat_interleave(heads // kv_heads, dim=1)[:, None]
        result = F.scaled_dot_product_attention(rows.flatten(2, 3), k, v, attn_mask=seen, scale=scale)
        out[tokens] = result.reshape(rows.shape).transpose(1, 2).flatten(2, 3)
    return out
