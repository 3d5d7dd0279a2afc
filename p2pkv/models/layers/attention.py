"""Causal attention over the paged KV cache. Ranks divide the heads."""

import torch
from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache, Sublayer
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.models.sublayer_configs import AttentionConfig
from p2pkv.ops.metadata import AttentionMetadata
from p2pkv.ops.quantized import FP8, ProductInput
from p2pkv.protocol.cache_specs import FullAttentionSpec, SlidingWindowSpec


class Attention(Sublayer):
    def __init__(self, settings: LayerSettings, config: AttentionConfig) -> None:
        super().__init__(config)
        self._ops = settings.ops
        self._norm_eps = settings.norm_eps
        self._config = config
        self._cos_sin = settings.rope_tables.get(config)
        self._has_fp8_kv = settings.has_fp8_kv
        # The keys' and the values'. A worker with unquantized KV needs them too, for transfers to fp8.
        self.kv_scales = torch.ones(2, device=settings.device)
        self.has_fp8_queries = False  # the loader sets it for fp8 KV on a device with fp8 arithmetic
        dtype = str(FP8 if settings.has_fp8_kv else settings.dtype).removeprefix("torch.")
        self.cache_spec = FullAttentionSpec(
            dtype=dtype, num_heads=config.num_kv_heads, head_dim=config.head_dim
        )
        if config.window:
            self.cache_spec = SlidingWindowSpec(
                dtype=dtype, num_heads=config.num_kv_heads, head_dim=config.head_dim, window=config.window
            )

        local_heads = settings.local_range(config.num_heads)
        self._local_heads = local_heads
        local_kv_heads = settings.local_range(config.num_kv_heads)
        self.num_local_heads = local_heads.length
        self.num_local_kv_heads = local_kv_heads.length
        hidden = ShardRange.unsplit(settings.hidden_size)
        q = local_heads.scaled(config.head_dim)
        kv = local_kv_heads.scaled(config.head_dim)
        self._qkv_proj = Linear(
            settings, hidden, [("q_proj", q), ("k_proj", kv), ("v_proj", kv)], config.qkv_bias
        )
        self._o_proj = Linear(settings, q, [("o_proj", hidden)], config.output_bias)
        self.linears = self._qkv_proj, self._o_proj
        self._qk_norm = settings.new_norm_weight(2, config.head_dim) if config.qk_norm else None
        self._sinks = settings.new_weight(local_heads.length) if config.has_sinks else None

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        assert cache
        metadata = cache.metadata
        assert isinstance(metadata, AttentionMetadata)
        kv_cache = cache.tensor.flatten(0, 1)
        qkv = self._qkv_proj(x).unflatten(1, (-1, self._config.head_dim))
        kv_scales = self.kv_scales if self._has_fp8_kv else None
        self._ops.rope_and_store(
            qkv, self._cos_sin, self._qk_norm, self._norm_eps, kv_cache, metadata, kv_scales
        )
        if cache.on_written:
            cache.on_written()
        q = qkv[:, : self.num_local_heads]
        attended = self._ops.attention(
            q, kv_cache, metadata, self._config.scale, self._sinks, kv_scales, self.has_fp8_queries
        )
        return self._o_proj(attended.flatten(1))

    def largest_key_bias(self) -> float:
        """On this rank. It is 0 if a norm follows the bias."""
        bias = self._qkv_proj.bias
        if bias is None or self._qk_norm is not None:
            return 0
        _, keys, _ = self._qkv_proj.matrix.parts
        return float(bias[keys.rows].abs().max())

    def inner_norm_weights(self) -> list[Tensor]:
        return [] if self._qk_norm is None else [self._qk_norm]

    def _other_shards(self) -> list[WeightShard]:
        shards: list[WeightShard] = []
        if self._qk_norm is not None:
            q_norm, k_norm = self._qk_norm
            shards += (
                WeightShard.unsplit("q_norm.weight", q_norm),
                WeightShard.unsplit("k_norm.weight", k_norm),
            )
        if self._sinks is not None:
            shards.append(WeightShard("sinks", self._sinks, (self._local_heads,)))
        return shards
