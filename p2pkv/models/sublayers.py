"""Attention and the MLP. Qwen2 adds biases to the attention inputs, and Qwen3 a norm on each head."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.families import NAMES
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.ops.backend import ops_for
from p2pkv.ops.batch import Batch
from p2pkv.ops.group import Group
from p2pkv.protocol.cache_specs import CacheSpec, FullAttentionSpec

Allocate = Callable[..., Tensor]


@dataclass(slots=True)
class LayerCache:
    """One layer's slice of its cache group, and what the kernels need to address it in this step."""

    tensor: Tensor  # [blocks, *spec.block_shape]
    batch: Batch
    # A layer may call this once its writes are launched, so that they can be sent while it goes on.
    on_written: Callable[[], None] | None


class Projection:
    """Several of a checkpoint's linear layers with one input, merged into one matrix product."""

    def __init__(
        self, new: Allocate, inputs: ShardRange, bias: bool, *outputs: tuple[str, ShardRange]
    ) -> None:
        self.weight = new(sum(cut.length for _, cut in outputs), inputs.length)
        # Where ranks add up their products, only the first adds the bias.
        self.bias = new(0 if inputs.start else len(self.weight)) if bias else None
        self._inputs, self._outputs, self._ops = inputs, outputs, ops_for(self.weight.device)

    def parts(self) -> list[WeightShard]:
        parts, first = [], 0
        for name, cut in self._outputs:
            rows, first = slice(first, first + cut.length), first + cut.length
            parts.append(WeightShard(f"{name}.weight", self.weight[rows], (cut, self._inputs)))
            if self.bias is not None:
                held = cut if len(self.bias) else ShardRange(0, 0, cut.whole)
                parts.append(WeightShard(f"{name}.bias", self.bias[rows], (held,)))
        return parts

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self.weight, None if self._inputs.start else self.bias)


class Sublayer(ABC):
    """Its output is this rank's share of a sum."""

    projections: tuple[Projection, ...]
    cache_spec: CacheSpec | None = None  # what it keeps for each sequence, if anything

    def __init__(self, new: Allocate, config: ModelConfig, layer: int, norm_name: str) -> None:
        self.layer = layer
        self.norm = new(config.hidden_size)  # of its input; the model applies it
        self._others = {norm_name: self.norm}  # the weights that are no projection's; each rank has them all
        self._ops, self._eps = ops_for(self.norm.device), config.eps

    def parts(self) -> list[WeightShard]:
        others = [WeightShard.all(name, tensor) for name, tensor in self._others.items()]
        return [part for each in self.projections for part in each.parts()] + others

    @abstractmethod
    def __call__(self, x: Tensor, cache: LayerCache | None) -> Tensor: ...


class Attention(Sublayer):
    def __init__(self, new: Allocate, config: ModelConfig, layer: int, group: Group, cos_sin: Tensor) -> None:
        super().__init__(new, config, layer, NAMES[config.family].mixer_norm)
        assert config.attention
        self._shape = shape = config.attention
        self._cos_sin = cos_sin
        dtype = str(self.norm.dtype).removeprefix("torch.")
        self.cache_spec = FullAttentionSpec(dtype=dtype, num_heads=shape.kv_heads, head_dim=shape.head_dim)
        self._heads, hidden = shape.heads // group.size, ShardRange.all(config.hidden_size)
        q, kv = (
            ShardRange.share(heads, group.rank, group.size).times(shape.head_dim)
            for heads in (shape.heads, shape.kv_heads)
        )
        qkv = ("self_attn.q_proj", q), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)
        self._qkv = Projection(new, hidden, shape.qkv_bias, *qkv)
        self._output = Projection(new, q, shape.output_bias, ("self_attn.o_proj", hidden))
        self.projections = self._qkv, self._output
        self._qk_norm = new(2, shape.head_dim) if shape.qk_norm else None
        if self._qk_norm is not None:
            self._others["self_attn.q_norm.weight"], self._others["self_attn.k_norm.weight"] = self._qk_norm

    def __call__(self, x: Tensor, cache: LayerCache | None) -> Tensor:
        assert cache
        ops = self._ops
        shape = self._shape
        kv = cache.tensor.flatten(0, 1)
        qkv = self._qkv(x).view(len(x), -1, shape.head_dim)
        ops.rope_and_store(qkv, self._cos_sin, self._qk_norm, self._eps, kv, cache.batch)
        if cache.on_written:
            cache.on_written()
        return self._output(ops.attention(qkv[:, : self._heads], kv, cache.batch, shape.scale).flatten(1))


class Mlp(Sublayer):
    def __init__(self, new: Allocate, config: ModelConfig, layer: int, group: Group) -> None:
        super().__init__(new, config, layer, "post_attention_layernorm.weight")
        names, hidden, width = (
            NAMES[config.family],
            ShardRange.all(config.hidden_size),
            config.intermediate_size,
        )
        gate = up = inner = ShardRange.share(width, group.rank, group.size)
        if names.gate == names.up:  # one tensor holds both
            gate, up = (ShardRange(at + inner.start, at + inner.stop, 2 * width) for at in (0, width))
        self._gate_up = Projection(new, hidden, config.mlp_bias, (names.gate, gate), (names.up, up))
        self._down = Projection(new, inner, config.mlp_bias, (names.down, hidden))
        self.projections = self._gate_up, self._down

    def __call__(self, x: Tensor, cache: LayerCache | None) -> Tensor:
        return self._down(self._ops.silu_mul(self._gate_up(x)))
