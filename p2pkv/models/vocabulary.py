"""The two ends of a model, from token ids and back to logits. Each rank holds a range of the ids."""

import torch.nn.functional as F
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.families import NAMES
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.models.sublayers import Allocate
from p2pkv.ops.backend import ops_for
from p2pkv.ops.group import Group

ALIGNMENT = 8  # of a rank's logits, or cuBLAS takes a slow path


class Vocabulary:
    def __init__(self, new: Allocate, config: ModelConfig, group: Group) -> None:
        self._config, self._group, total = config, group, config.vocab_size
        # Collectives want equal shares, so the last ranks' end in rows that stand for no token.
        rows = -(-total // (group.size * ALIGNMENT)) * ALIGNMENT if group.size > 1 else total
        self._ids = ShardRange(min(group.rank * rows, total), min((group.rank + 1) * rows, total), total)
        self.embedding = new(rows, config.hidden_size)
        self.head = self.embedding if config.tied else new(rows, config.hidden_size)
        self._ops = ops_for(self.head.device)

    def parts(self) -> list[WeightShard]:
        weights = {NAMES[self._config.family].embedding: self.embedding}
        weights |= {} if self._config.tied else {"lm_head.weight": self.head}
        cuts = self._ids, ShardRange.all(self._config.hidden_size)
        return [WeightShard(name, weight[: self._ids.length], cuts) for name, weight in weights.items()]

    def embed(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return F.embedding(tokens, self.embedding)
        rows = tokens - self._ids.start
        elsewhere = (rows < 0) | (rows >= self._ids.length)
        x = F.embedding(rows.masked_fill(elsewhere, 0), self.embedding)
        return self._group.all_reduce(x.masked_fill_(elsewhere[:, None], 0))

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Whole rows, on every rank. So a grammar that masks all of one rank's ids makes no dead end."""
        if self._group.size == 1:
            self._ops.linear(hidden, self.head, out=out)
        else:
            out.copy_(self._group.all_gather(self._ops.linear(hidden, self.head))[:, : self._ids.whole])
