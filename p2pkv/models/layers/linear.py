"""The linear layer. The format of its matrix decides its arithmetic."""

from torch import Tensor

from p2pkv.models.layers.matrix import Matrix, MatrixPart
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.quantization import MatrixKind
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.ops.quantized import ProductInput, takes_fp8, unquantized


class Linear:
    """Owns this rank's weights for one matrix product.

    Several of a checkpoint's linear modules that take the same input are merged into one product. `outputs`
    lists each one's name, and the range of its outputs that this rank computes.
    """

    def __init__(
        self,
        settings: LayerSettings,
        inputs: ShardRange,
        outputs: list[tuple[str, ShardRange]],
        bias: bool,
        kind: MatrixKind = "dense",
    ) -> None:
        self._ops = settings.ops
        self._settings = settings
        self._checkpoint_has_bias = bias
        parts = []
        num_outputs = 0
        for name, shard_range in outputs:
            rows = slice(num_outputs, num_outputs + shard_range.length)
            parts.append(MatrixPart(f"{name}.weight", (shard_range, inputs), rows))
            num_outputs = rows.stop
        self.matrix = Matrix(kind, settings.dtype, parts)
        # If the inputs are split, the ranks' products are added up, so only the first rank adds the bias.
        self.bias = settings.new_weight(num_outputs) if bias and inputs.start == 0 else None

    @property
    def takes_fp8(self) -> bool:
        return takes_fp8(self.matrix.weight)

    def bias_shards(self) -> list[WeightShard]:
        shards = []
        for part in self.matrix.parts:
            name = part.name.removesuffix("weight") + "bias"
            outputs, _ = part.ranges
            if self.bias is not None:
                shards.append(WeightShard(name, self.bias[part.rows], (outputs,)))
            elif self._checkpoint_has_bias:
                shards.append(WeightShard.empty(name, self._settings.new_weight(0), (outputs.full_length,)))
        return shards

    def __call__(self, x: ProductInput) -> Tensor:
        """It quantizes `x` if it must, and if the kernel before has not."""
        weight = self.matrix.weight
        if isinstance(weight, Tensor):
            multiply = self._ops.small_linear if self.matrix.kind == "small" else self._ops.linear
            return multiply(unquantized(x), weight, self.bias)
        if not weight.takes_fp8:
            x = unquantized(x)
        elif isinstance(x, Tensor):
            x = self._ops.quantize(x)
        return self._ops.quantized_linear(x, weight, self.bias)
