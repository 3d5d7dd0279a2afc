"""What the model asks of every sublayer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.shards import WeightShard
from p2pkv.ops.metadata import CacheMetadata
from p2pkv.protocol.cache_specs import CacheSpec


@dataclass(slots=True)
class LayerCache:
    """One sublayer's slice of its cache group, and what the kernels need to address it in this step."""

    tensor: Tensor  # [blocks, *spec.block_shape]
    metadata: CacheMetadata
    # A sublayer may call this once its writes are launched, so that they can be sent while it goes on.
    on_written: Callable[[], None] | None


class Sublayer(ABC):
    """Owns the weights of one attention, MLP or mixer on this rank. They do not change after loading.

    The model applies the RMS norm before it, and all-reduces its output.
    """

    linears: tuple[Linear, ...]
    cache_spec: CacheSpec | None = None  # what it keeps for each sequence, if anything

    def __init__(self, settings: LayerSettings) -> None:
        self.norm_weight = settings.new_weight(settings.hidden_size)

    def weight_shards(self) -> list[WeightShard]:
        """Its weights, named relative to its module. The norm before it is a module of its own."""
        shards = [shard for linear in self.linears for shard in linear.weight_shards()]
        for name, tensor in self._replicated_weights().items():
            if tensor is not None:
                shards.append(WeightShard.unsplit(name, tensor))
        return shards

    @abstractmethod
    def forward(self, x: Tensor, cache: LayerCache | None) -> Tensor:
        """This rank's part of the output. `cache` is None if and only if `cache_spec` is."""

    def _replicated_weights(self) -> dict[str, Tensor | None]:
        """The weights outside its linear layers, which every rank holds in full. None marks an absent one."""
        return {}
