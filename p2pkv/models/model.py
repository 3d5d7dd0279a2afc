"""Every family is one stack of sublayers, each of which adds its output to a residual stream.

Llama and Qwen alternate attention and an MLP. Mamba2 has only its mixer. Granite has either, then an MLP.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.families import NAMES
from p2pkv.models.mamba import Mamba
from p2pkv.models.rope import cos_sin_table
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.models.sublayers import Attention, LayerCache, Mlp, Sublayer
from p2pkv.models.vocabulary import Vocabulary
from p2pkv.ops.backend import ops_for
from p2pkv.ops.batch import Batch
from p2pkv.ops.group import Group
from p2pkv.protocol.cache_specs import CacheGroup, CacheSpec, group_layers

# Takes a cache group's index, and how many of its layers have had their writes launched in this step.
OnWritten = Callable[[int, int], None]


class Model:
    """One rank's share of a model. It starts with empty weights: fill its `parts`, then `seal` it."""

    def __init__(
        self, config: ModelConfig, max_len: int, dtype: torch.dtype, device: torch.device, group: Group
    ) -> None:
        self.config, self.dtype, self.device, self.group = config, dtype, device, group
        self.ops = ops_for(device)
        self.vocabulary = Vocabulary(self._new, config, group)
        self.sublayers = self._stack(max_len)
        self.projections = [each for sublayer in self.sublayers for each in sublayer.projections]
        self.norm = self._new(config.hidden_size)
        self.fingerprint = ""

        layer_specs = [sublayer.cache_spec for sublayer in self.sublayers]
        self.cache_groups = group_layers([spec for spec in layer_specs if spec])
        group_specs = [each.spec for each in self.cache_groups]
        self._group_indexes = [group_specs.index(spec) if spec else None for spec in layer_specs]

    def parts(self) -> list[WeightShard]:
        names = NAMES[self.config.family]
        parts = [*self.vocabulary.parts(), WeightShard.all(names.final_norm, self.norm)]
        for sublayer in self.sublayers:
            prefix = f"{names.layers}.{sublayer.layer}"
            parts += [part._replace(name=f"{prefix}.{part.name}") for part in sublayer.parts()]
        return parts

    def seal(self, fingerprint: str) -> None:
        """Pack the layers' weights. They cannot be read afterwards, so their fingerprint stands for them."""
        self.fingerprint = fingerprint
        for projection in self.projections:
            projection.weight = self.ops.pack(projection.weight)

    def new_cache(self, group: CacheGroup, num_blocks: int, block_size: int) -> Tensor:
        """A cache group's memory: [layers, blocks, *spec.block_shape].

        It starts as NaN, so that a request that reads what nobody wrote fails, and gives no wrong text.
        """
        shape = (group.num_layers, num_blocks, *self._block_shape(group.spec, block_size))
        return torch.full(shape, torch.nan, dtype=getattr(torch, group.spec.dtype), device=self.device)

    def bytes_per_block(self, kind: type[CacheSpec], block_size: int) -> int:
        """The memory that one block takes on this rank, in all layers whose spec is of this kind."""
        total = 0
        for group in self.cache_groups:
            if isinstance(group.spec, kind):
                num_elements = group.num_layers * math.prod(self._block_shape(group.spec, block_size))
                total += num_elements * getattr(torch, group.spec.dtype).itemsize
        return total

    def forward(
        self,
        tokens: Tensor,
        caches: list[Tensor],
        batches: list[Batch],
        on_written: OnWritten | None = None,
    ) -> Tensor:
        """Each token's final hidden state. There is a cache and a batch for each cache group."""
        ops = self.ops
        config = self.config
        scales = config.scales
        layer_caches = self._layer_caches(caches, batches, on_written)
        # Granite scales each sublayer's output. We keep the residual divided by that factor instead. Only
        # norms read it, and with their epsilon scaled to match, they give the same.
        x = _scaled(self.vocabulary.embed(tokens), scales.embedding / scales.residual)
        eps = config.eps / scales.residual**2
        residual = torch.zeros_like(x, dtype=torch.float32 if config.wide_residual else None)
        for sublayer, cache in zip(self.sublayers, layer_caches, strict=True):
            x = self.group.all_reduce(sublayer(ops.add_rms_norm(x, residual, sublayer.norm, eps), cache))
        return _scaled(ops.add_rms_norm(x, residual, self.norm, eps), 1 / scales.logits)

    def _layer_caches(
        self, caches: list[Tensor], batches: list[Batch], on_written: OnWritten | None
    ) -> list[LayerCache | None]:
        """Each sublayer's cache. A group's layers lie in its tensor in the order in which they run."""
        layers = [enumerate(cache.unbind(), 1) for cache in caches]
        layer_caches: list[LayerCache | None] = []
        for group_index in self._group_indexes:
            if group_index is None:
                layer_caches.append(None)
                continue
            num_layers, tensor = next(layers[group_index])
            notify = partial(on_written, group_index, num_layers) if on_written else None
            layer_caches.append(LayerCache(tensor, batches[group_index], notify))
        return layer_caches

    def _block_shape(self, spec: CacheSpec, block_size: int) -> tuple[int, ...]:
        local_heads = ShardRange.share(spec.num_heads, self.group.rank, self.group.size)
        return spec.block_shape(block_size, local_heads.length)

    def _stack(self, max_len: int) -> list[Sublayer]:
        config, new, group = self.config, self._new, self.group
        cos_sin = cos_sin_table(config.attention, max_len).to(self.device) if config.attention else new(0)
        stack: list[Sublayer] = []
        for layer, recurrent in enumerate(config.recurrent):
            mixer = Mamba(new, config, layer) if recurrent else Attention(new, config, layer, group, cos_sin)
            stack.append(mixer)
            if config.intermediate_size:
                stack.append(Mlp(new, config, layer, group))
        return stack

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)
