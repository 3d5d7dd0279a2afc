"""The forward pass. Every model is a stack of sublayers that each add their output to a residual stream."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.layers.attention import Attention
from p2pkv.models.layers.delta_net import GatedDeltaNet
from p2pkv.models.layers.latent_attention import LatentAttention
from p2pkv.models.layers.mamba import MambaMixer
from p2pkv.models.layers.matrix import Matrix
from p2pkv.models.layers.mlp import Mlp
from p2pkv.models.layers.moe import MixtureOfExperts
from p2pkv.models.layers.paged import PagedAttention
from p2pkv.models.layers.rope import RopeTables
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache, Sublayer
from p2pkv.models.layers.vocabulary import Vocabulary
from p2pkv.models.shards import WeightShard
from p2pkv.models.sublayer_configs import (
    AttentionConfig,
    DeltaNetConfig,
    LatentAttentionConfig,
    MambaConfig,
    MlpConfig,
    MoeConfig,
    SublayerConfig,
)
from p2pkv.ops.attention_plan import AttentionPlanner
from p2pkv.ops.backend import ops_for
from p2pkv.ops.group import TensorParallelGroup
from p2pkv.ops.metadata import CacheMetadata
from p2pkv.ops.quantized import ProductInput, unquantized
from p2pkv.ops.rows import FP8_HEAD_SIZE_MULTIPLE, Fp8View
from p2pkv.protocol.cache_specs import AttentionSpec, CacheGroup, CacheKind, group_layers

SUBLAYER_CLASSES: dict[type[SublayerConfig], Callable[[LayerSettings, Any], Sublayer]] = {
    AttentionConfig: Attention,
    LatentAttentionConfig: LatentAttention,
    MlpConfig: Mlp,
    MoeConfig: MixtureOfExperts,
    MambaConfig: MambaMixer,
    DeltaNetConfig: GatedDeltaNet,
}

# Takes a cache group's index, and how many of its layers have had their writes launched in this step.
OnWritten = Callable[[int, int], None]


class _NormWeights(NamedTuple):
    """Those of the RMS norms around one sublayer."""

    input: Tensor
    output: Tensor | None


class HiddenStates(NamedTuple):
    """Some tokens between two sublayers."""

    normed: Tensor  # the next sublayer's input
    residual: Tensor

    def select(self, tokens: Tensor | slice) -> "HiddenStates":
        return HiddenStates(self.normed[tokens], self.residual[tokens])

    def copy_(self, source: "HiddenStates") -> None:
        self.normed.copy_(source.normed)
        self.residual.copy_(source.residual)


class Model:
    """Owns one rank's share of a model's weights. The caches belong to the runner.

    The loader fills the `weight_shards` and the `matrices`, and calls `finish_loading`. Nothing changes
    afterwards. Only the runner's thread calls `forward` and `finish`.
    """

    def __init__(
        self,
        config: ModelConfig,
        max_model_len: int,
        dtype: torch.dtype,
        device: torch.device,
        tp_group: TensorParallelGroup,
        expert_parallel: bool = False,
        has_fp8_kv: bool = False,
        has_fp8_queries: bool = False,
    ) -> None:
        self.config = config
        self.dtype = dtype
        self.device = device
        self.tp_group = tp_group
        self.ops = ops_for(device)
        self.fingerprint = ""

        settings = LayerSettings(
            hidden_size=config.hidden_size,
            norm_eps=config.decoder.norm_eps,
            norm_weight_offset=config.decoder.norm_weight_offset,
            dtype=dtype,
            device=device,
            ops=self.ops,
            tp_group=tp_group,
            expert_parallel=expert_parallel,
            has_fp8_kv=has_fp8_kv,
            has_fp8_queries=has_fp8_queries,
            rope_tables=RopeTables(max_model_len, config.decoder.max_positions, device),
        )
        self.vocabulary = Vocabulary(settings, config)
        self._sublayers = [SUBLAYER_CLASSES[type(each)](settings, each) for each in config.sublayers]
        self.linears = [linear for sublayer in self._sublayers for linear in sublayer.linears]
        self.mixtures = [sublayer for sublayer in self._sublayers if isinstance(sublayer, MixtureOfExperts)]
        new_norm_weight = partial(settings.new_norm_weight, config.hidden_size)
        self._norms = [
            _NormWeights(new_norm_weight(), new_norm_weight() if each.output_norm_name else None)
            for each in config.sublayers
        ]
        self._final_norm_weight = new_norm_weight()

        layer_specs = [sublayer.cache_spec for sublayer in self._sublayers]
        self.cache_groups = group_layers([spec for spec in layer_specs if spec])
        group_specs = [group.spec for group in self.cache_groups]
        self._cache_group_indexes = [group_specs.index(spec) if spec else None for spec in layer_specs]
        # `forward` runs the sublayers before this index, and `finish` runs the rest.
        self._first_to_finish = 1 + max(index for index, spec in enumerate(layer_specs) if spec)
        self._residual_dtype = torch.float32 if config.decoder.residual_in_float32 else dtype

    def weight_shards(self) -> list[WeightShard]:
        """This rank's weights other than the `matrices`, under the names that checkpoints give them."""
        shards = self.vocabulary.weight_shards()
        final_norm_name = f"{self.config.decoder.names.final_norm}.weight"
        shards.append(WeightShard.unsplit(final_norm_name, self._final_norm_weight))
        for (layer_name, config, sublayer), norms in zip(self._named_sublayers(), self._norms, strict=True):
            own_shards = sublayer.weight_shards()
            own_shards.append(WeightShard.unsplit(f"{config.norm_name}.weight", norms.input))
            if norms.output is not None:
                own_shards.append(WeightShard.unsplit(f"{config.output_norm_name}.weight", norms.output))
            shards += [shard.within(layer_name) for shard in own_shards]
        return shards

    def matrices(self) -> dict[Matrix, str]:
        """Those of the layers, each with the name of its module."""
        return {
            matrix: f"{layer_name}.{module}"
            for layer_name, _, sublayer in self._named_sublayers()
            for matrix, module in sublayer.matrices().items()
        }

    def attention_modules(self) -> dict[str, PagedAttention]:
        return {
            f"{layer_name}.{config.name}": sublayer
            for layer_name, config, sublayer in self._named_sublayers()
            if isinstance(sublayer, PagedAttention)
        }

    def fp8_view(self, group: CacheGroup) -> Fp8View | None:
        """How transfers convert a group's cache for a peer with fp8 KV. None if they never do."""
        spec = group.spec
        if not isinstance(spec, AttentionSpec) or not group.num_layers or spec.is_fp8:
            return None
        head_size = math.prod(spec.head_shape)
        if head_size % FP8_HEAD_SIZE_MULTIPLE:
            return None
        scales = torch.stack([each.kv_scales for each in self._attention_layers(group)])
        return Fp8View(self.dtype, head_size // 2, scales)  # a latent's two halves have the same scale

    def finish_loading(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        if offset := self.config.decoder.norm_weight_offset:
            norm_weights = [weight for norms in self._norms for weight in norms if weight is not None]
            norm_weights += [
                weight for sublayer in self._sublayers for weight in sublayer.inner_norm_weights()
            ]
            for weight in *norm_weights, self._final_norm_weight:
                weight.add_(offset)

    def new_cache(self, group: CacheGroup, num_blocks: int, block_size: int) -> Tensor:
        """A cache group's memory: [layers, blocks, *spec.block_shape].

        It starts as NaN, so that a request that reads unwritten memory fails instead of giving wrong text.
        """
        shape = (group.num_layers, num_blocks, *group.spec.block_shape(block_size, self.tp_group.size))
        return torch.full(shape, torch.nan, dtype=getattr(torch, group.spec.dtype), device=self.device)

    def bytes_per_block(self, kind: CacheKind, block_size: int) -> int:
        """The memory that one block takes on this rank, in all layers whose spec is of this kind."""
        groups = [group for group in self.cache_groups if group.spec.kind == kind]
        return sum(self.group_bytes_per_block(group, block_size) for group in groups)

    def group_bytes_per_block(self, group: CacheGroup, block_size: int) -> int:
        """The memory that one block of a cache group takes on this rank."""
        dtype: torch.dtype = getattr(torch, group.spec.dtype)
        block_shape = group.spec.block_shape(block_size, self.tp_group.size)
        return group.num_layers * math.prod(block_shape) * dtype.itemsize

    def attention_planner(self, group: CacheGroup, block_size: int) -> AttentionPlanner | None:
        """None if the group's steps need no plan."""
        return self._attention_layers(group)[0].planner(block_size) if group.num_layers else None

    def new_hidden_states(self, num_tokens: int) -> HiddenStates:
        normed = torch.zeros(num_tokens, self.config.hidden_size, dtype=self.dtype, device=self.device)
        return HiddenStates(normed, torch.zeros_like(normed, dtype=self._residual_dtype))

    def forward(
        self,
        token_ids: Tensor,
        caches: list[Tensor],
        metadata: list[CacheMetadata],
        on_written: OnWritten | None = None,
    ) -> HiddenStates:
        """Run up to the last sublayer with a cache. `caches` and `metadata` have an entry for each group."""
        decoder = self.config.decoder
        x = self.vocabulary.embed(token_ids)
        x = _scale_in_place(x, decoder.embedding_multiplier / decoder.residual_multiplier)
        residual = torch.zeros_like(x, dtype=self._residual_dtype)
        normed = self._add_and_norm(x, residual, next_index=0)
        layer_caches = self._layer_caches(caches, metadata, on_written)
        for index in range(self._first_to_finish):
            normed = self._run_sublayer(index, normed, residual, layer_caches[index])
        return HiddenStates(unquantized(normed), residual)

    def finish(self, hidden: HiddenStates) -> Tensor:
        """These tokens' final hidden states. No later token depends on them, so only logits need this."""
        normed: ProductInput = hidden.normed
        for index in range(self._first_to_finish, len(self._sublayers)):
            normed = self._run_sublayer(index, normed, hidden.residual, None)
        return _scale_in_place(unquantized(normed), 1 / self.config.decoder.logits_divisor)

    def _run_sublayer(
        self, index: int, normed: ProductInput, residual: Tensor, cache: LayerCache | None
    ) -> ProductInput:
        """Adds its output to the residual, and returns the next sublayer's input."""
        x = self.tp_group.all_reduce(self._sublayers[index].forward(normed, cache))
        if (weight := self._norms[index].output) is not None:
            x = self.ops.add_rms_norm(x, None, weight, self.config.decoder.norm_eps)
        return self._add_and_norm(x, residual, index + 1)

    def _add_and_norm(self, x: Tensor, residual: Tensor, next_index: int) -> ProductInput:
        decoder = self.config.decoder
        # Instead of multiplying each sublayer's output by `residual_multiplier`, we keep the residual divided
        # by it. Only norms read the residual, and they give the same result once epsilon is scaled to match.
        eps = decoder.norm_eps / decoder.residual_multiplier**2
        if next_index == len(self._sublayers):
            return self.ops.add_rms_norm(x, residual, self._final_norm_weight, eps)
        sublayer = self._sublayers[next_index]
        weight = self._norms[next_index].input
        if not sublayer.takes_fp8:
            return self.ops.add_rms_norm(x, residual, weight, eps)
        keeps_unquantized = sublayer.needs_unquantized_input or next_index == self._first_to_finish
        return self.ops.add_rms_norm_to_fp8(x, residual, weight, eps, keeps_unquantized)

    def _named_sublayers(self) -> Iterator[tuple[str, SublayerConfig, Sublayer]]:
        """Each with the name of its layer."""
        decoder = self.config.decoder
        sublayers = iter(self._sublayers)
        for layer_index, layer in enumerate(decoder.layers):
            for config in layer:
                yield f"{decoder.names.layers}.{layer_index}", config, next(sublayers)

    def _layer_caches(
        self, caches: list[Tensor], metadata: list[CacheMetadata], on_written: OnWritten | None
    ) -> list[LayerCache | None]:
        """Each sublayer's cache. A group's layers lie in its tensor in the order in which they run."""
        remaining_layers = [enumerate(cache.unbind(), 1) for cache in caches]
        layer_caches: list[LayerCache | None] = []
        for group_index in self._cache_group_indexes:
            if group_index is None:
                layer_caches.append(None)
                continue
            num_layers_written, tensor = next(remaining_layers[group_index])
            notify = partial(on_written, group_index, num_layers_written) if on_written else None
            layer_caches.append(LayerCache(tensor, metadata[group_index], notify))
        return layer_caches

    def _attention_layers(self, group: CacheGroup) -> list[PagedAttention]:
        return [each for each in self.attention_modules().values() if each.cache_spec == group.spec]


def _scale_in_place(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
