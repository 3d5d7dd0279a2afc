"""Every family is one stack of sublayers, each of which adds its output to a residual stream.

Llama and Qwen alternate attention and an MLP. Mamba2 has only its mixer. Granite has either, then an MLP.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.families import NAMES
from p2pkv.models.mamba import Mamba, state_shape
from p2pkv.models.rope import cos_sin_table
from p2pkv.models.shards import Cut, Part
from p2pkv.models.sublayers import Attention, Mlp, Step, Sublayer
from p2pkv.models.vocabulary import Vocabulary
from p2pkv.ops.backend import ops_for
from p2pkv.ops.batch import Batch
from p2pkv.ops.group import Group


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

    def parts(self) -> list[Part]:
        names = NAMES[self.config.family]
        parts = [*self.vocabulary.parts(), Part.all(names.final_norm, self.norm)]
        for sublayer in self.sublayers:
            prefix = f"{names.layers}.{sublayer.layer}"
            parts += [part._replace(name=f"{prefix}.{part.name}") for part in sublayer.parts()]
        return parts

    def seal(self, fingerprint: str) -> None:
        """Pack the layers' weights. They cannot be read afterwards, so their fingerprint stands for them."""
        self.fingerprint = fingerprint
        for projection in self.projections:
            projection.weight = self.ops.pack(projection.weight)

    # Both pools start as NaN, so that reading what nobody wrote fails its request. Either may have no layer.

    def new_cache(self, num_blocks: int, block_size: int) -> Tensor:
        """[layers, blocks, block_size, kv_heads, 2, head_dim]: a token's row holds K and V, head by head."""
        attention, layers = self.config.attention, self.config.recurrent.count(False)
        heads = Cut.share(self.config.kv_heads, self.group.rank, self.group.size).length
        row = (heads, 2, attention.head_dim if attention else 0)
        shape = (layers, num_blocks, block_size, *row)
        return torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)

    def new_states(self, num_slots: int) -> Tensor:
        """[layers, slots, rows, words]. In float32, since a state gathers the rounding of every token."""
        mamba, layers = self.config.mamba, self.config.recurrent.count(True)
        shape = (layers, num_slots, *(state_shape(mamba) if mamba else (0, 0)))
        return torch.full(shape, torch.nan, dtype=torch.float32, device=self.device)

    def forward(
        self,
        tokens: Tensor,
        batch: Batch,
        cache: Tensor,
        states: Tensor,
        stored: Callable[[int], None] | None = None,
    ) -> Tensor:
        """Each token's final hidden state. `stored(n)` says that the KV writes of n layers are launched."""
        ops, config, scales = self.ops, self.config, self.config.scales
        step = Step(batch, cache.flatten(1, 2).unbind(), states, stored)
        # Granite scales each sublayer's output. We keep the residual divided by that factor instead. Only
        # norms read it, and with their epsilon scaled to match, they give the same.
        x = _scaled(self.vocabulary.embed(tokens), scales.embedding / scales.residual)
        eps = config.eps / scales.residual**2
        residual = torch.zeros_like(x, dtype=torch.float32 if config.wide_residual else None)
        for sublayer in self.sublayers:
            x = self.group.sum(sublayer(ops.add_rms_norm(x, residual, sublayer.norm, eps), step))
        return _scaled(ops.add_rms_norm(x, residual, self.norm, eps), 1 / scales.logits)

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
