"""Multi-head latent attention (MLA). Ranks divide the heads, and each rank caches the whole latent.

A head's key is `key_weight @ latent`, followed by a few rotated dimensions that all heads share. Its value is
`value_weight @ latent`. Neither is ever computed. Instead the query is multiplied by `key_weight`, and the
attended latent by `value_weight`, which gives the same result. So a step's memory does not grow with its
context.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.matrix import Matrix, MatrixPart
from p2pkv.models.layers.paged import PagedAttention
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.models.sublayer_configs import LatentAttentionConfig
from p2pkv.ops.attention_plan import AttentionPlanner
from p2pkv.ops.metadata import AttentionMetadata, LatentParameters
from p2pkv.ops.quantized import ProductInput
from p2pkv.protocol.cache_specs import LatentSpec


class LatentAttention(PagedAttention):
    def __init__(self, settings: LayerSettings, config: LatentAttentionConfig) -> None:
        super().__init__(settings, config)
        self._config = config
        self.cache_spec = LatentSpec(dtype=self._cache_dtype, num_heads=1, head_dim=config.cached_head_size)
        heads = settings.local_range(config.num_heads)
        self._num_local_heads = heads.length

        hidden = ShardRange.unsplit(settings.hidden_size)
        queries = heads.scaled(config.key_dim + config.rope_dim)
        compressed = "kv_a_proj_with_mqa", ShardRange.unsplit(config.cached_head_size)
        self._query_norm_weight = None
        if config.query_rank:
            low_rank = ShardRange.unsplit(config.query_rank)
            self._down_proj = Linear(settings, hidden, [("q_a_proj", low_rank), compressed], config.bias)
            self._query_norm_weight = settings.new_weight(config.query_rank)
            self._q_proj = Linear(settings, low_rank, [("q_b_proj", queries)], bias=False)
        else:
            self._down_proj = Linear(settings, hidden, [compressed], config.bias)
            self._q_proj = Linear(settings, hidden, [("q_proj", queries)], bias=False)
            self.needs_unquantized_input = True  # a checkpoint may quantize only one of the two
        self._o_proj = Linear(settings, heads.scaled(config.value_dim), [("o_proj", hidden)], config.bias)
        self.linears = self._down_proj, self._q_proj, self._o_proj

        ranges = heads.scaled(config.key_dim + config.value_dim), ShardRange.unsplit(config.latent_dim)
        self._up_proj = Matrix(
            "per head", settings.dtype, [MatrixPart("kv_b_proj.weight", ranges, slice(None))]
        )
        self._parameters = LatentParameters(
            norm_weight=settings.new_weight(config.latent_dim),
            norm_eps=config.inner_norm_eps,
            cos_sin=settings.rope_tables.get(config.rope_dim, config.rope_parameters),
            is_interleaved=config.is_rope_interleaved,
        )

    def set_kv_scales(self, key_scale: float, value_scale: float) -> None:
        """The latent is both, and as in vLLM it takes the keys' scale."""
        super().set_kv_scales(key_scale, key_scale)

    def planner(self, block_size: int) -> AttentionPlanner | None:
        return self._ops.latent_attention_planner(self._num_local_heads, block_size, self.kv_scales.device)

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        assert cache
        metadata = cache.metadata
        assert isinstance(metadata, AttentionMetadata)
        config = self._config
        ops = self._ops
        low_rank_q, compressed = self._down_proj(x).tensor_split([-config.cached_head_size], dim=1)
        if self._query_norm_weight is not None:
            x = ops.add_rms_norm(
                low_rank_q.contiguous(), None, self._query_norm_weight, config.inner_norm_eps
            )
        q = self._q_proj(x).unflatten(1, (self._num_local_heads, -1))

        latent_cache = cache.tensor.flatten(0, 1)
        latent_q = self._to_latent(q)
        ops.latent_rope_and_store(
            q[..., config.key_dim :],
            latent_q[..., config.latent_dim :],
            compressed,
            self._parameters,
            latent_cache,
            metadata,
            self._cache_scales,
        )
        if cache.on_written:
            cache.on_written()
        attended = ops.latent_attention(
            latent_q, latent_cache, metadata, config.scale, config.latent_dim, self._cache_scales
        )
        return self._o_proj(self._to_values(attended).flatten(1))

    def matrices(self) -> dict[Matrix, str]:
        return super().matrices() | {self._up_proj: self._config.name}

    def run_own_products(self, token_counts: Sequence[int]) -> None:
        config = self._config
        shape = max(token_counts), self._num_local_heads
        q = self._weights_by_head().new_zeros(*shape, config.key_dim + config.rope_dim)
        attended = q.new_zeros(*shape, config.latent_dim)
        for num_tokens in token_counts:
            self._to_latent(q[:num_tokens])
            self._to_values(attended[:num_tokens])

    def _to_latent(self, q: Tensor) -> Tensor:
        """Each head's query for the latent, with room behind it for the rotated dimensions."""
        config = self._config
        key_weights = self._weights_by_head()[:, : config.key_dim]
        out = q.new_empty(len(q), self._num_local_heads, config.cached_head_size)
        by_head = q[..., : config.key_dim].transpose(0, 1)
        torch.bmm(by_head, key_weights, out=out[..., : config.latent_dim].transpose(0, 1))
        return out

    def _to_values(self, attended: Tensor) -> Tensor:
        config = self._config
        value_weights = self._weights_by_head()[:, config.key_dim :]
        out = attended.new_empty(len(attended), self._num_local_heads, config.value_dim)
        torch.bmm(attended.transpose(0, 1), value_weights.mT, out=out.transpose(0, 1))
        return out

    def _weights_by_head(self) -> Tensor:
        """[heads, key_dim + value_dim, latent_dim]."""
        weight = self._up_proj.weight
        assert isinstance(weight, Tensor)
        return weight.view(self._num_local_heads, -1, self._config.latent_dim)

    def _other_shards(self) -> list[WeightShard]:
        shards = [WeightShard.unsplit("kv_a_layernorm.weight", self._parameters.norm_weight)]
        if self._query_norm_weight is not None:
            shards.append(WeightShard.unsplit("q_a_layernorm.weight", self._query_norm_weight))
        return shards
