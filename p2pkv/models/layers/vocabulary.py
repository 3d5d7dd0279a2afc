"""The embedding and the LM head. Ranks divide the token ids."""

import torch.nn.functional as F
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.shards import ShardRange, WeightShard

LM_HEAD_WEIGHT = "lm_head.weight"
LOGITS_ALIGNMENT = 8  # cuBLAS takes a slow path unless a rank's row of logits is a multiple of this long


class Vocabulary:
    """Owns this rank's rows of the embedding and of the LM head, which are one tensor if they are tied."""

    def __init__(self, settings: LayerSettings, config: ModelConfig) -> None:
        self._ops = settings.ops
        self._tp_group = settings.tp_group
        self._config = config
        vocab_size = config.vocab_size
        num_rows = vocab_size
        if self._tp_group.size > 1:
            # An all-gather needs equal shares, so the last ranks' shares end in rows of padding.
            num_rows = -(-vocab_size // (self._tp_group.size * LOGITS_ALIGNMENT)) * LOGITS_ALIGNMENT
        start = min(self._tp_group.rank * num_rows, vocab_size)
        self._local_ids = ShardRange(start, min(start + num_rows, vocab_size), vocab_size)
        self.embedding = settings.new_weight(num_rows, config.hidden_size)
        self.lm_head = self.embedding
        if not config.tie_word_embeddings:
            self.lm_head = settings.new_weight(num_rows, config.hidden_size)

    def weight_shards(self) -> list[WeightShard]:
        weights = {f"{self._config.decoder.names.embedding}.weight": self.embedding}
        if not self._config.tie_word_embeddings:
            weights[LM_HEAD_WEIGHT] = self.lm_head
        ranges = self._local_ids, ShardRange.unsplit(self._config.hidden_size)
        num_ids = self._local_ids.length
        return [WeightShard(name, weight[:num_ids], ranges) for name, weight in weights.items()]

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._tp_group.size == 1:
            return F.embedding(token_ids, self.embedding)
        rows = token_ids - self._local_ids.start
        on_other_rank = (rows < 0) | (rows >= self._local_ids.length)
        x = F.embedding(rows.masked_fill(on_other_rank, 0), self.embedding)
        return self._tp_group.all_reduce(x.masked_fill_(on_other_rank[:, None], 0))

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of the whole vocabulary to `out`, on every rank.

        Masks apply to whole rows, so a grammar may rule out all of one rank's ids.
        """
        if self._tp_group.size == 1:
            self._ops.linear(hidden, self.lm_head, out=out)
        else:
            padded_logits = self._tp_group.all_gather(self._ops.linear(hidden, self.lm_head))
            out.copy_(padded_logits[:, : self._config.vocab_size])
