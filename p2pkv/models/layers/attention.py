"""Causal attention over the paged KV cache. Ranks divide the heads."""

from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.paged import PagedAttention
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache
from p2pkv.models.shards import ShardRange, WeightShard, interleaved
from p2pkv.models.sublayer_configs import AttentionConfig
from p2pkv.ops.attention_plan import AttentionPlanner
from p2pkv.ops.metadata import AttentionMetadata
from p2pkv.ops.quantized import ProductInput
from p2pkv.protocol.cache_specs import FullAttentionSpec, SlidingWindowSpec


class Attention(PagedAttention):
    def __init__(self, settings: LayerSettings, config: AttentionConfig) -> None:
        super().__init__(settings, config)
        self._norm_eps = settings.norm_eps
        self._config = config
        self._has_fp8_queries = settings.has_fp8_queries
        self._cos_sin = settings.rope_tables.get(config.head_dim, config.rope_parameters)
        dtype = self._cache_dtype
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
        self._num_local_kv_heads = local_kv_heads.length
        hidden = ShardRange.unsplit(settings.hidden_size)
        q = local_heads.scaled(config.head_dim)
        kv = local_kv_heads.scaled(config.head_dim)
        q_rows = [("q_proj", q)]
        gate_rows = []
        if config.has_output_gate:
            rows = [("q_proj", each) for each in interleaved([q, q], config.num_heads)]
            q_rows = rows[: local_heads.length]
            gate_rows = rows[local_heads.length :]
        outputs = [*q_rows, ("k_proj", kv), ("v_proj", kv), *gate_rows]
        self._qkv_width = q.length + 2 * kv.length
        self._qkv_proj = Linear(settings, hidden, outputs, config.qkv_bias)
        self._o_proj = Linear(settings, q, [("o_proj", hidden)], config.output_bias)
        self.linears = self._qkv_proj, self._o_proj
        self._qk_norm = settings.new_norm_weight(2, config.head_dim) if config.qk_norm else None
        self._sinks = settings.new_weight(local_heads.length) if config.has_sinks else None

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        assert cache
        metadata = cache.metadata
        assert isinstance(metadata, AttentionMetadata)
        kv_cache = cache.tensor.flatten(0, 1)
        qkv, gate = self._qkv_proj(x).tensor_split([self._qkv_width], dim=1)
        qkv = qkv.unflatten(1, (-1, self._config.head_dim))
        kv_scales = self._cache_scales
        self._ops.rope_and_store(
            qkv, self._cos_sin, self._qk_norm, self._norm_eps, kv_cache, metadata, kv_scales
        )
        if cache.on_written:
            cache.on_written()
        q = qkv[:, : self._local_heads.length]
        attended = self._ops.attention(
            q, kv_cache, metadata, self._config.scale, self._sinks, kv_scales, self._has_fp8_queries
        ).flatten(1)
        if self._config.has_output_gate:
            attended = self._ops.sigmoid_gate(attended, gate)
        return self._o_proj(attended)

    def planner(self, block_size: int) -> AttentionPlanner | None:
        return self._ops.attention_planner(
            self._local_heads.length,
            self._num_local_kv_heads,
            block_size,
            self._config.window,
            self.kv_scales.device,
        )

    def largest_key_bias(self) -> float:
        bias = self._qkv_proj.bias
        if bias is None or self._qk_norm is not None:
            return 0
        (keys,) = (part for part in self._qkv_proj.matrix.parts if part.name == "k_proj.weight")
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
