"""The parts of latent attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.metadata import AttentionMetadata, LatentParameters
from p2pkv.ops.quantized import to_fp8
from p2pkv.ops.reference.layers import add_rms_norm


def latent_rope_and_store(
    q: Tensor,
    rotated_q: Tensor,
    compressed: Tensor,
    parameters: LatentParameters,
    latent_cache: Tensor,
    metadata: AttentionMetadata,
    kv_scales: Tensor | None = None,
) -> None:
    cos, sin = parameters.cos_sin[metadata.positions, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        x1, x2 = (x[..., 0::2], x[..., 1::2]) if parameters.is_interleaved else x.chunk(2, dim=-1)
        return torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), dim=-1).to(x.dtype)

    rotated_q.copy_(rotate(q))
    latent, key = compressed[:, None].tensor_split([len(parameters.norm_weight)], dim=-1)
    latent = add_rms_norm(latent, None, parameters.norm_weight, parameters.norm_eps)
    rows = torch.cat((latent, rotate(key)), dim=-1)
    latent_cache[metadata.slot_mapping] = rows if kv_scales is None else to_fp8(rows, kv_scales[0])


def latent_attention_planner(num_heads: int, block_size: int, device: torch.device) -> None:
    """The reference follows no plan."""


def latent_attention(
    q: Tensor,
    latent_cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    latent_dim: int,
    kv_scales: Tensor | None = None,
) -> Tensor:
    _, num_heads, _ = q.shape
    out = q.new_empty(len(q), num_heads, latent_dim)
    for token_indexes, kv_slots, causal_mask in metadata.padded_batches:
        rows = latent_cache.index_select(0, kv_slots.flatten()).view(len(kv_slots), 1, kv_slots.shape[1], -1)
        if kv_scales is not None:
            rows = (rows.float() * kv_scales[0]).to(q.dtype)
        # All heads are queries of the one latent. Unless its keys and values are equally wide, torch would
        # keep every score in memory.
        queries = q[token_indexes].flatten(1, 2)[:, None]
        mask = causal_mask.repeat_interleave(num_heads, dim=1)[:, None]
        result = F.scaled_dot_product_attention(queries, rows, rows, attn_mask=mask, scale=scale)
        out[token_indexes] = result[:, 0, :, :latent_dim].unflatten(1, (-1, num_heads))
    return out
