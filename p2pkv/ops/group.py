"""The ranks of one worker, and the collectives between them. One rank alone needs no process group."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """Stands for torch's default process group. On a GPU, no call waits for the device."""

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
        """Rank 0's `x`, in place."""
        if self.size > 1:
            dist.broadcast(x, 0)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Each rank's [rows, columns], as [rows, size * columns]."""
        gathered = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(gathered), x)
        return gathered.transpose(0, 1).flatten(1)


ALONE = Group()
