"""The tensor-parallel ranks of one worker, and the collectives between them."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class TensorParallelGroup:
    """Wraps torch's default process group. A single rank needs none, except for `all_gather`.

    On a GPU, the collectives are only launched, and none waits for the device.
    """

    rank: int = 0
    size: int = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def all_reduce_max(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, dist.ReduceOp.MAX)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with rank 0's."""
        if self.size > 1:
            dist.broadcast(x, 0)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Join all ranks' [rows, columns] side by side, into [rows, size * columns]."""
        gathered = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(gathered), x)
        return gathered.transpose(0, 1).flatten(1)


SINGLE_RANK = TensorParallelGroup()
