"""A mixture of experts. Ranks divide each expert's width, or with expert parallelism, the experts.

Either way every rank routes every token, and the all-reduce after the sublayer adds up their parts.
"""

from dataclasses import replace

import torch
from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.mlp import Mlp
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache, Sublayer
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.models.sublayer_configs import MoeConfig
from p2pkv.ops.metadata import Experts


class MixtureOfExperts(Sublayer):
    def __init__(self, settings: LayerSettings, config: MoeConfig) -> None:
        super().__init__(config)
        self.config = config
        self._ops = settings.ops
        num_experts = config.routing.num_experts
        hidden_size = settings.hidden_size
        self._hidden = ShardRange.unsplit(hidden_size)

        float32_settings = replace(settings, dtype=torch.float32)
        router_settings = float32_settings if config.router_in_float32 else settings
        self._router_dtype = router_settings.dtype
        router_outputs = [(config.router_name, ShardRange.unsplit(num_experts))]
        self._router = Linear(router_settings, self._hidden, router_outputs, config.router_bias)
        # Published biases are large and close together, so 16 bits would change which experts are chosen.
        self._selection_bias = (
            float32_settings.new_weight(num_experts) if config.selection_bias_name else None
        )

        if settings.expert_parallel:
            self._local_experts = settings.local_range(num_experts)
            self._local_width = ShardRange.unsplit(config.intermediate_size)
        else:
            self._local_experts = ShardRange.unsplit(num_experts)
            self._local_width = settings.local_range(config.intermediate_size)
        num_local = self._local_experts.length
        width = self._local_width.length
        # If the width is split, the ranks' products are added up, so only the first rank adds the bias.
        adds_down_bias = config.expert_bias and self._local_width.start == 0
        self.experts = Experts(
            first_id=self._local_experts.start,
            gate_up=settings.new_weight(num_local, 2 * width, hidden_size),
            gate_up_bias=settings.new_weight(num_local, 2 * width) if config.expert_bias else None,
            down=settings.new_weight(num_local, hidden_size, width),
            down_bias=settings.new_weight(num_local, hidden_size) if adds_down_bias else None,
            activation=config.activation,
        )
        self._shared_expert = Mlp(settings, config.shared_expert) if config.shared_expert else None
        self.linears = self._router, *(self._shared_expert.linears if self._shared_expert else ())

    def forward(self, x: Tensor, cache: LayerCache | None) -> Tensor:
        logits = self._router(x.to(self._router_dtype))
        out = self._ops.mixture_of_experts(x, logits, self.config.routing, self._selection_bias, self.experts)
        if self._shared_expert:
            out += self._shared_expert.forward(x, None)
        return out

    def weight_shards(self) -> list[WeightShard]:
        shards = self._router.weight_shards()
        if self._selection_bias is not None:
            name = f"{self.config.router_name}.{self.config.selection_bias_name}"
            shards.append(WeightShard.unsplit(name, self._selection_bias))
        shards += [shard.within("experts") for shard in self._expert_shards()]
        shards = [shard.within(self.config.name) for shard in shards]
        return shards + (self._shared_expert.weight_shards() if self._shared_expert else [])

    def _expert_shards(self) -> list[WeightShard]:
        experts = self.experts
        ids = self._local_experts
        shards = self._gate_up_shards("gate_up_proj", experts.gate_up, (self._hidden,))
        shards.append(WeightShard("down_proj", experts.down, (ids, self._hidden, self._local_width)))
        if self.config.is_stored_by_columns:
            shards = [_transposed(shard) for shard in shards]
        if experts.gate_up_bias is not None:
            shards += self._gate_up_shards("gate_up_proj_bias", experts.gate_up_bias, ())
            if experts.down_bias is None:
                full_shape = ids.full_length, self._hidden.full_length
                shards.append(WeightShard.empty("down_proj_bias", experts.down, full_shape))
            else:
                shards.append(WeightShard("down_proj_bias", experts.down_bias, (ids, self._hidden)))
        return shards

    def _gate_up_shards(self, name: str, tensor: Tensor, inputs: tuple[ShardRange, ...]) -> list[WeightShard]:
        """In `tensor`, gate and up rows alternate."""
        ids = self._local_experts
        if self.config.is_stored_by_columns:
            return [WeightShard(name, tensor, (ids, self._local_width.scaled(2), *inputs))]
        gate, up = self._local_width.in_both_halves()
        return [
            WeightShard(name, tensor[:, 0::2], (ids, gate, *inputs)),
            WeightShard(name, tensor[:, 1::2], (ids, up, *inputs)),
        ]


def _transposed(shard: WeightShard) -> WeightShard:
    ids, outputs, inputs = shard.ranges
    return WeightShard(shard.name, shard.tensor.mT, (ids, inputs, outputs))
