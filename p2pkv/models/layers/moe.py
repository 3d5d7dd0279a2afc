"""A mixture of experts. Ranks divide each expert's width, or with expert parallelism, the experts.

Either way every rank routes every token, and the all-reduce after the sublayer adds up their parts.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.matrix import Matrix, MatrixPart
from p2pkv.models.layers.mlp import Mlp
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache, Sublayer
from p2pkv.models.shards import ShardRange, WeightShard, end_to_end
from p2pkv.models.sublayer_configs import MoeConfig
from p2pkv.ops.metadata import Experts
from p2pkv.ops.quantized import ProductInput, takes_fp8, unquantized


class MixtureOfExperts(Sublayer):
    needs_unquantized_input = True  # for the router

    def __init__(self, settings: LayerSettings, config: MoeConfig) -> None:
        super().__init__(config)
        self.config = config
        self._ops = settings.ops
        num_experts = config.routing.num_experts
        hidden = ShardRange.unsplit(settings.hidden_size)
        self._hidden = ShardRange.unsplit(config.latent_size or settings.hidden_size)  # as the experts see it

        float32_settings = replace(settings, dtype=torch.float32)
        router_settings = float32_settings if config.router_in_float32 else settings
        self._router_dtype = router_settings.dtype
        router_outputs = [(config.router_name, ShardRange.unsplit(num_experts))]
        if name := config.shared_expert_gate_name:
            router_outputs.append((name, ShardRange.unsplit(1)))
        self._router = Linear(router_settings, hidden, router_outputs, config.router_bias, "small")
        # Published biases are large and close together, so 16 bits would change which experts are chosen.
        self._selection_bias = (
            float32_settings.new_weight(num_experts) if config.selection_bias_name else None
        )

        if settings.expert_parallel:
            self.local_experts = settings.local_range(num_experts)
            self._local_width = ShardRange.unsplit(config.intermediate_size)
        else:
            self.local_experts = ShardRange.unsplit(num_experts)
            self._local_width = settings.local_range(config.intermediate_size)
        num_local = self.local_experts.length
        width = self._local_width.length
        ids = self.local_experts
        by_columns = config.is_stored_by_columns
        gate_up_name = "experts.gate_up_proj" if config.activation.has_gate else "experts.up_proj"
        gate_up_parts = [
            MatrixPart(gate_up_name, (ids, outputs, self._hidden), rows, by_columns)
            for outputs, rows in self._gate_up_rows()
        ]
        down_part = MatrixPart(
            "experts.down_proj", (ids, self._hidden, self._local_width), slice(None), by_columns
        )
        self._gate_up = Matrix("experts", settings.dtype, gate_up_parts)
        self._down = Matrix("experts", settings.dtype, [down_part])
        self._gate_up_bias = settings.new_weight(num_local, 2 * width) if config.expert_bias else None
        # If the width is split, the ranks' products are added up, so only the first rank adds the bias.
        adds_down_bias = config.expert_bias and self._local_width.start == 0
        self._down_bias = settings.new_weight(num_local, self._hidden.length) if adds_down_bias else None
        self._shared_expert = Mlp(settings, config.shared_expert) if config.shared_expert else None
        self._to_latent = None
        self._from_latent = None
        if config.latent_size:
            self._to_latent = Linear(settings, hidden, [("fc1_latent_proj", self._hidden)], bias=False)
            self._from_latent = Linear(settings, self._hidden, [("fc2_latent_proj", hidden)], bias=False)
        own_linears = self._router, self._to_latent, self._from_latent
        self._own_linears = [each for each in own_linears if each]
        self.linears = *self._own_linears, *(self._shared_expert.linears if self._shared_expert else ())

    @cached_property
    def experts(self) -> Experts:
        """Only once the weights are loaded."""
        return Experts(
            first_id=self.local_experts.start,
            gate_up=self._gate_up.weight,
            gate_up_bias=self._gate_up_bias,
            down=self._down.weight,
            down_bias=self._down_bias,
            activation=self.config.activation,
        )

    @property
    def takes_fp8(self) -> bool:
        return self._to_latent.takes_fp8 if self._to_latent else takes_fp8(self._gate_up.weight)

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        logits = self._router(unquantized(x).to(self._router_dtype))
        shared_output = self._shared_expert.forward(x, None) if self._shared_expert else None
        if not (self._to_latent and self._from_latent):
            return self._mix(x, logits, shared_output)
        out = self._from_latent(self._mix(self._to_latent(x), logits, None))
        return out if shared_output is None else out.add_(shared_output)

    def matrices(self) -> dict[Matrix, str]:
        matrices = *(each.matrix for each in self._own_linears), self._gate_up, self._down
        own = dict.fromkeys(matrices, self.config.name)
        return own | (self._shared_expert.matrices() if self._shared_expert else {})

    def weight_shards(self) -> list[WeightShard]:
        shards = self._router.bias_shards()
        if self._selection_bias is not None:
            name = f"{self.config.router_name}.{self.config.selection_bias_name}"
            shards.append(WeightShard.unsplit(name, self._selection_bias))
        shards += [shard.within("experts") for shard in self._expert_bias_shards()]
        shards = [shard.within(self.config.name) for shard in shards]
        return shards + (self._shared_expert.weight_shards() if self._shared_expert else [])

    def _mix(self, x: ProductInput, logits: Tensor, shared_output: Tensor | None) -> Tensor:
        if takes_fp8(self._gate_up.weight) and isinstance(x, Tensor):
            x = self._ops.quantize(x)
        routing = self.config.routing
        return self._ops.mixture_of_experts(
            x, logits, routing, self._selection_bias, self.experts, shared_output
        )

    def _expert_bias_shards(self) -> list[WeightShard]:
        if self._gate_up_bias is None:
            return []
        ids = self.local_experts
        shards = [
            WeightShard("gate_up_proj_bias", self._gate_up_bias[:, rows], (ids, outputs))
            for outputs, rows in self._gate_up_rows()
        ]
        if self._down_bias is None:
            full_shape = ids.full_length, self._hidden.full_length
            shards.append(WeightShard.empty("down_proj_bias", self._gate_up_bias, full_shape))
        else:
            shards.append(WeightShard("down_proj_bias", self._down_bias, (ids, self._hidden)))
        return shards

    def _gate_up_rows(self) -> list[tuple[ShardRange, slice]]:
        """Ranges of the checkpoint's outputs, each with its rows here, where gate and up rows alternate."""
        width = self._local_width
        activation = self.config.activation
        if self.config.is_stored_by_columns or not activation.has_gate:
            return [(width.scaled(activation.num_inputs), slice(None))]
        gate, up = end_to_end([width, width])
        return [(gate, slice(0, None, 2)), (up, slice(1, None, 2))]
