"""What each layer is given when it is built."""

from dataclasses import dataclass

import torch
from torch import Tensor

from p2pkv.models.layers.rope import RopeTables
from p2pkv.models.shards import ShardRange
from p2pkv.ops.backend import Ops
from p2pkv.ops.group import TensorParallelGroup


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """What all the layers of one model have in common, on one rank."""

    hidden_size: int
    norm_eps: float
    norm_weight_offset: float
    dtype: torch.dtype
    device: torch.device
    ops: Ops
    tp_group: TensorParallelGroup
    expert_parallel: bool
    has_fp8_kv: bool
    has_fp8_queries: bool  # which needs fp8 KV, and a device with fp8 arithmetic
    rope_tables: RopeTables

    def new_weight(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def new_norm_weight(self, *shape: int) -> Tensor:
        """In 16 bits, adding an offset would round most of a small weight away."""
        return torch.empty(
            shape, dtype=torch.float32 if self.norm_weight_offset else self.dtype, device=self.device
        )

    def local_range(self, length: int) -> ShardRange:
        """This rank's share of a dimension."""
        return ShardRange.share(length, self.tp_group.rank, self.tp_group.size)
