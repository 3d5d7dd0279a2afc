"""Attention and the MLP. Qwen2 adds biases to the attention inputs, and Qwen3 a norm on each head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.families import NAMES
from p2pkv.ops.backend import ops_for
from p2pkv.ops.batch import Batch

Allocate = Callable[..., Tensor]


@dataclass(slots=True)
class Step:
    """What a sublayer needs besides its input. Each pool has a layer for each sublayer that uses it."""

    batch: Batch
    cache: Sequence[Tensor]  # [slots, kv_heads, 2, head_dim]
    states: Tensor
    stored: Callable[[int], None] | None


class Projection:
    """Several of a checkpoint's linear layers with one input, merged into one matrix product."""

    def __init__(self, new: Allocate, inputs: int, bias: bool, outputs: dict[str, int]) -> None:
        self.weight = new(sum(outputs.values()), inputs)
        self.bias = new(len(self.weight)) if bias else None
        self._outputs, self._ops = outputs, ops_for(self.weight.device)

    def named(self) -> dict[str, Tensor]:
        return {
            f"{name}.{kind}": part
            for kind, merged in (("weight", self.weight), ("bias", self.bias))
            if merged is not None
            for name, part in zip(self._outputs, merged.split(list(self._outputs.values())), strict=True)
        }

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self.weight, self.bias)


class Sublayer(ABC):
    projections: tuple[Projection, ...]

    def __init__(self, new: Allocate, config: ModelConfig, layer: int, norm_name: str) -> None:
        self.layer = layer
        self.norm = new(config.hidden_size)  # of its input; the model applies it
        self._others = {norm_name: self.norm}  # the weights that are no projection's
        self._ops, self._eps = ops_for(self.norm.device), config.eps

    def named(self) -> dict[str, Tensor]:
        return {name: part for each in self.projections for name, part in each.named().items()} | self._others

    @abstractmethod
    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class Attention(Sublayer):
    def __init__(self, new: Allocate, config: ModelConfig, layer: int, cos_sin: Tensor) -> None:
        super().__init__(new, config, layer, NAMES[config.family].mixer_norm)
        assert config.attention
        self._shape = shape = config.attention
        self._cos_sin, self._pool_layer = cos_sin, config.recurrent[:layer].count(False)
        hidden, q, kv = config.hidden_size, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self._qkv = Projection(new, hidden, shape.qkv_bias, qkv)
        self._output = Projection(new, q, shape.output_bias, {"self_attn.o_proj": hidden})
        self.projections = self._qkv, self._output
        self._qk_norm = new(2, shape.head_dim) if shape.qk_norm else None
        if self._qk_norm is not None:
            self._others["self_attn.q_norm.weight"], self._others["self_attn.k_norm.weight"] = self._qk_norm

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, shape, cache = self._ops, self._shape, step.cache[self._pool_layer]
        qkv = self._qkv(x).view(len(x), -1, shape.head_dim)
        ops.rope_and_store(qkv, self._cos_sin, self._qk_norm, self._eps, cache, step.batch)
        if step.stored:
            step.stored(self._pool_layer + 1)
        return self._output(ops.attention(qkv[:, : shape.heads], cache, step.batch, shape.scale).flatten(1))


class Mlp(Sublayer):
    def __init__(self, new: Allocate, config: ModelConfig, layer: int) -> None:
        super().__init__(new, config, layer, "post_attention_layernorm.weight")
        names, hidden, inner = NAMES[config.family], config.hidden_size, config.intermediate_size
        gate_up = dict.fromkeys(names.gate_up, 2 * inner // len(names.gate_up))
        self._gate_up = Projection(new, hidden, config.mlp_bias, gate_up)
        self._down = Projection(new, inner, config.mlp_bias, {names.down: hidden})
        self.projections = self._gate_up, self._down

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._ops.silu_mul(self._gate_up(x)))
