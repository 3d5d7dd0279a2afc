"""The linear layer. Its weights' format and its arithmetic are decided here, and no sublayer knows them."""

from torch import Tensor

from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.shards import ShardRange, WeightShard


class Linear:
    """Owns this rank's weights for one matrix product.

    Several of a checkpoint's linear modules that take the same input are merged into one product. `outputs`
    lists each one's name, and the range of its outputs that this rank computes.
    """

    def __init__(
        self, settings: LayerSettings, inputs: ShardRange, outputs: list[tuple[str, ShardRange]], bias: bool
    ) -> None:
        self._ops = settings.ops
        self._inputs = inputs
        self._outputs = outputs
        self._checkpoint_has_bias = bias
        num_outputs = sum(shard_range.length for _, shard_range in outputs)
        self.weight = settings.new_weight(num_outputs, inputs.length)
        # If the inputs are split, the ranks' products are added up, so only the first rank adds the bias.
        self.bias = settings.new_weight(num_outputs) if bias and inputs.start == 0 else None

    def weight_shards(self) -> list[WeightShard]:
        shards = []
        first_row = 0
        for name, outputs in self._outputs:
            rows = slice(first_row, first_row + outputs.length)
            first_row += outputs.length
            shards.append(WeightShard(f"{name}.weight", self.weight[rows], (outputs, self._inputs)))
            if self.bias is not None:
                shards.append(WeightShard(f"{name}.bias", self.bias[rows], (outputs,)))
            elif self._checkpoint_has_bias:
                shards.append(WeightShard.empty(f"{name}.bias", self.weight, (outputs.full_length,)))
        return shards

    def finish_loading(self) -> None:
        """Bring the weight into the layout that is fastest to multiply. It may be unreadable afterwards."""
        self.weight = self._ops.pack(self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self.weight, self.bias)
