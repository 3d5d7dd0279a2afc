"""The parts of a transformer layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.activation import SILU, Activation
from p2pkv.ops.metadata import AttentionMetadata
from p2pkv.ops.quantized import scales_for, to_fp8

TYPICAL_NUM_TOKENS = 16  # oneDNN chooses a weight's layout for this many
MIN_TOKENS_TO_WIDEN = 32  # for fewer, converting the weight takes longer than it saves


def _uses_onednn(x: Tensor) -> bool:
    """torch's default for float32 is MKL, which takes two to three times as long on AMD processors."""
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def pack(weight: Tensor) -> Tensor:
    if not _uses_onednn(weight):
        return weight
    # oneDNN would otherwise rearrange the weight in every product, which costs nearly as much as a small one.
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_NUM_TOKENS)
    return packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if _uses_onednn(x):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product if out is None else out.copy_(product)
    return plain_linear(x, weight, bias) if out is None else torch.mm(x, weight.t(), out=out)


def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, bias)


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that is not packed. Without 16-bit products, a CPU is six times faster in float32."""
    if not x.is_cpu or len(x) < MIN_TOKENS_TO_WIDEN:
        return F.linear(x, weight, bias)
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)).to(weight.dtype)


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    total = x if residual is None else residual.add_(x)
    return _rms_norm(total, weight, eps).to(x.dtype)


def _with_gate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == SILU:  # torch has one pass for it
        return F.silu(gate).mul_(up)
    if activation.limit is not None:
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
    x = gate.float()
    return (x * torch.sigmoid(activation.slope * x + activation.cubic * x**3)).to(up.dtype) * (
        up + activation.up_offset
    )


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    if not activation.has_gate:
        return gate_up.relu().square()
    gate, up = gate_up.chunk(2, dim=-1)
    return _with_gate(gate, up, activation)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (x * gate.float().sigmoid()).to(x.dtype)


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    qk_norm: Tensor | None,
    eps: float,
    kv_cache: Tensor,
    metadata: AttentionMetadata,
    kv_scales: Tensor | None = None,
) -> None:
    num_kv_heads = kv_cache.shape[1]
    qk = qkv[:, :-num_kv_heads]
    if qk_norm is not None:
        q = qk[:, :-num_kv_heads]
        k = qk[:, -num_kv_heads:]
        q_norm, k_norm = qk_norm
        q.copy_(_rms_norm(q, q_norm, eps))
        k.copy_(_rms_norm(k, k_norm, eps))
    cos, sin = cos_sin[metadata.positions, None].chunk(2, dim=-1)
    rotated = qk[..., : cos_sin.shape[1]]
    x1, x2 = rotated.chunk(2, dim=-1)
    rotated.copy_(torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), dim=-1))
    kv = qkv[:, -2 * num_kv_heads :].view(len(qkv), 2, num_kv_heads, -1).transpose(1, 2)
    kv_cache[metadata.slot_mapping] = kv if kv_scales is None else to_fp8(kv, kv_scales[:, None])


def attention_planner(
    num_heads: int, num_kv_heads: int, block_size: int, window: int | None, device: torch.device
) -> None:
    """The reference follows no plan, so the kernels' tests also check the plans."""


def attention(
    q: Tensor,
    kv_cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    sinks: Tensor | None = None,
    kv_scales: Tensor | None = None,
    fp8_queries: bool = False,
) -> Tensor:
    out = q.new_empty(q.shape)
    if fp8_queries:
        q_scales = scales_for(q.abs().amax(-1, keepdim=True))
        q = (to_fp8(q, q_scales).float() * q_scales).to(q.dtype)
    _, num_heads, head_dim = q.shape
    num_kv_heads = kv_cache.shape[1]
    for token_indexes, kv_slots, causal_mask in metadata.padded_batches:
        kv = kv_cache.index_select(0, kv_slots.flatten()).view(*kv_slots.shape, num_kv_heads, 2, -1)
        if kv_scales is not None:
            kv = (kv.float() * kv_scales[:, None]).to(q.dtype)
        k, v = kv.permute(3, 0, 2, 1, 4)
        # The query heads that share a KV head are treated as more queries of that one head.
        queries = q[token_indexes].view(*token_indexes.shape, num_kv_heads, -1, head_dim).transpose(1, 2)
        mask = causal_mask.repeat_interleave(num_heads // num_kv_heads, dim=1)[:, None]
        if sinks is not None:
            # A sink is a key and a value of zeros, whose logit comes from an additive mask.
            k = F.pad(k, (0, 0, 0, 1))
            v = F.pad(v, (0, 0, 0, 1))
            key_logits = torch.where(mask, 0, -torch.inf).expand(-1, num_kv_heads, -1, -1)
            sink_logits = sinks.view(num_kv_heads, -1).repeat(len(mask), 1, token_indexes.shape[1])
            mask = torch.cat((key_logits, sink_logits[..., None].float()), dim=-1).to(q.dtype)
        result = F.scaled_dot_product_attention(queries.flatten(2, 3), k, v, attn_mask=mask, scale=scale)
        out[token_indexes] = result.reshape(queries.shape).transpose(1, 2).flatten(2, 3)
    return out
