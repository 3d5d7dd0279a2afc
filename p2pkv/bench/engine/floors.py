"""The least time that a step can take on this GPU."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from p2pkv.bench.timing import device_copy_ms, graph_ms
from p2pkv.models.model import Model
from p2pkv.protocol.cache_specs import FullAttentionSpec, RecurrentStateSpec


class Floors:
    def __init__(self, model: Model) -> None:
        self._model = model

    def decode_ms(self, batch: int, context: float) -> float:
        """The matrix products, plus reading the batch's KV and rewriting its states at full bandwidth."""
        token_bytes = self._model.bytes_per_block(FullAttentionSpec, block_size=1)
        state_bytes = self._model.bytes_per_block(RecurrentStateSpec, block_size=1)
        moved = context * token_bytes + 2 * state_bytes
        return self._products_ms(batch, batch) + batch * moved / self._bytes_per_ms

    def prefill_ms(self, tokens: int) -> float:
        """The matrix products, plus the fastest causal attention that torch has."""
        config, layers = self._model.config.attention, self._model.config.recurrent.count(False)
        assert config
        q, k, v = (
            self._randn(1, heads, tokens, config.head_dim) for heads in (config.heads, *[config.kv_heads] * 2)
        )

        def attend_four_times() -> list[torch.Tensor]:
            attend = F.scaled_dot_product_attention
            return [attend(q, k, v, is_causal=True, enable_gqa=True) for _ in range(4)]

        def attention_ms(backend: SDPBackend) -> float:
            with sdpa_kernel(backend):
                return graph_ms(attend_four_times) / 4

        fastest = min(map(attention_ms, (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)))
        return self._products_ms(tokens, 1) + layers * fastest

    @cached_property
    def _bytes_per_ms(self) -> float:
        source = self._randn(1 << 29)
        return 2 * int(source.nbytes) / device_copy_ms(source)

    def _products_ms(self, tokens: int, sampled: int) -> float:
        model = self._model
        weights = [each.weight for each in model.projections]
        inputs = {width: self._randn(tokens, width) for width in {weight.shape[1] for weight in weights}}

        def products() -> None:
            for weight in weights:
                F.linear(inputs[weight.shape[1]], weight)
            F.linear(inputs[model.config.hidden_size][:sampled], model.vocabulary.head)

        return graph_ms(products)

    def _randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._model.dtype, device=self._model.device)
