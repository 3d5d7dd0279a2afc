"""Llama and its close kin: Qwen2 adds biases to the attention inputs, and Qwen3 a norm on each head."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.rope import cos_sin_table
from p2pkv.ops.backend import ops_for
from p2pkv.ops.batch import Batch

Allocate = Callable[..., Tensor]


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


class Layer:
    def __init__(self, new: Allocate, config: ModelConfig) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self.attention_norm = new(hidden)
        self.qkv = Projection(new, hidden, config.qkv_bias, qkv)
        self.qk_norm = new(2, config.head_dim) if config.qk_norm else None
        self.output = Projection(new, q, config.output_bias, {"self_attn.o_proj": hidden})
        self.mlp_norm = new(hidden)
        self.gate_up = Projection(
            new, hidden, config.mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner}
        )
        self.down = Projection(new, inner, config.mlp_bias, {"mlp.down_proj": hidden})
        self.projections = self.qkv, self.output, self.gate_up, self.down

    def named(self) -> dict[str, Tensor]:
        named = {name: part for each in self.projections for name, part in each.named().items()}
        named["input_layernorm.weight"] = self.attention_norm
        named["post_attention_layernorm.weight"] = self.mlp_norm
        if self.qk_norm is not None:
            named["self_attn.q_norm.weight"], named["self_attn.k_norm.weight"] = self.qk_norm
        return named


class Llama:
    """Starts with empty weights. Fill what `named` gives, then `seal` it."""

    def __init__(self, config: ModelConfig, max_len: int, dtype: torch.dtype, device: torch.device) -> None:
        def new(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.config, self.dtype, self.device = config, dtype, device
        self.ops = ops_for(device)
        self.cos_sin = cos_sin_table(config, max_len).to(device)
        self.embedding = new(config.vocab_size, config.hidden_size)
        self.layers = [Layer(new, config) for _ in range(config.layers)]
        self.norm = new(config.hidden_size)
        self.head = self.embedding if config.tied else new(config.vocab_size, config.hidden_size)
        self.fingerprint = ""

    def named(self) -> dict[str, Tensor]:
        """Each of a checkpoint's names, with the memory that it fills."""
        named = {"model.embed_tokens.weight": self.embedding, "model.norm.weight": self.norm}
        if not self.config.tied:
            named["lm_head.weight"] = self.head
        for index, layer in enumerate(self.layers):
            named |= {f"model.layers.{index}.{name}": part for name, part in layer.named().items()}
        return named

    def seal(self, fingerprint: str) -> None:
        """Pack the layers' weights. They cannot be read afterwards, so their fingerprint stands for them."""
        self.fingerprint = fingerprint
        for layer in self.layers:
            for projection in layer.projections:
                projection.weight = self.ops.pack(projection.weight)

    def new_cache(self, num_blocks: int, block_size: int) -> Tensor:
        """[layers, blocks, block_size, kv_heads, 2, head_dim]: a token's row holds K and V, head by head.

        It starts as NaN, so that reading a slot which nobody wrote fails its request.
        """
        config = self.config
        shape = (config.layers, num_blocks, block_size, config.kv_heads, 2, config.head_dim)
        return torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)

    def forward(
        self, tokens: Tensor, batch: Batch, cache: Tensor, stored: Callable[[int], None] | None = None
    ) -> Tensor:
        """Each token's final hidden state. `stored(n)` says that the KV writes of n layers are launched."""
        ops, config = self.ops, self.config
        x = F.embedding(tokens, self.embedding)
        residual = torch.zeros_like(x)
        for index, (layer, slots) in enumerate(zip(self.layers, cache.flatten(1, 2), strict=True)):
            x = ops.add_rms_norm(x, residual, layer.attention_norm, config.eps)
            qkv = layer.qkv(x).view(len(x), -1, config.head_dim)
            ops.rope_and_store(qkv, self.cos_sin, layer.qk_norm, config.eps, slots, batch)
            if stored:
                stored(index + 1)
            x = layer.output(ops.attention(qkv[:, : config.heads], slots, batch).flatten(1))
            x = ops.add_rms_norm(x, residual, layer.mlp_norm, config.eps)
            x = layer.down(ops.silu_mul(layer.gate_up(x)))
        return ops.add_rms_norm(x, residual, self.norm, config.eps)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.ops.linear(hidden, self.head, out=out)
