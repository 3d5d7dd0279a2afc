"""What the model asks of every sublayer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.matrix import Matrix
from p2pkv.models.shards import WeightShard
from p2pkv.models.sublayer_configs import SublayerConfig
from p2pkv.ops.metadata import CacheMetadata
from p2pkv.ops.quantized import ProductInput
from p2pkv.protocol.cache_specs import CacheSpec


@dataclass(slots=True)
class LayerCache:
    """One sublayer's slice of its cache group, and what the kernels need to address it in this step."""

    tensor: Tensor  # [blocks, *spec.block_shape]
    metadata: CacheMetadata
    # A sublayer may call this once its writes are launched, so that they can be sent while it goes on.
    on_written: Callable[[], None] | None


class Sublayer(ABC):
    """Owns the weights of one sublayer on this rank. They do not change after loading.

    The model applies the RMS norms around it, and all-reduces its output.
    """

    linears: tuple[Linear, ...]
    cache_spec: CacheSpec | None = None  # what it keeps for each sequence, if anything
    needs_unquantized_input = False  # even if it `takes_fp8`

    def __init__(self, config: SublayerConfig) -> None:
        self._module_name = config.name

    @property
    def takes_fp8(self) -> bool:
        """Whether the norm before it should also quantize its input."""
        return self.linears[0].takes_fp8

    def matrices(self) -> dict[Matrix, str]:
        """Each with the name of its module, relative to the layer."""
        return {linear.matrix: self._module_name for linear in self.linears}

    def weight_shards(self) -> list[WeightShard]:
        """Its weights other than the matrices, named relative to its layer."""
        shards = [shard for linear in self.linears for shard in linear.bias_shards()]
        return [shard.within(self._module_name) for shard in shards + self._other_shards()]

    def inner_norm_weights(self) -> list[Tensor]:
        """Those that the model's `norm_weight_offset` applies to."""
        return []

    @abstractmethod
    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        """This rank's part of the output. `cache` is None if and only if `cache_spec` is."""

    def _other_shards(self) -> list[WeightShard]:
        """The weights outside its linear layers, named relative to its module."""
        return []
