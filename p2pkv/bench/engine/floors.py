"""The least time that a step can take on this GPU."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from p2pkv.bench.timing import device_copy_ms, graph_ms
from p2pkv.models.model import Model
from p2pkv.models.sublayer_configs import AttentionConfig
from p2pkv.ops.quantized import QuantizedWeight, Weight
from p2pkv.protocol.cache_specs import SlidingWindowSpec

ATTENTION_REPEATS = 4  # in one timed graph
MAX_MEASURED_TOKENS = 8192


class Floors:
    """Measures the work that a step of this model cannot avoid, with torch's own kernels."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def decode_ms(self, batch_size: int, context_len: float) -> float:
        """The matrix products, plus reading the batch's KV and rewriting its states at full bandwidth."""
        products_ms = self.products_ms(batch_size, num_sampled=batch_size)
        return products_ms + batch_size * self._sequence_ms(context_len)

    def reading_kv_ms(self, num_tokens: float) -> float:
        return num_tokens * self._model.bytes_per_block("full", block_size=1) / self._bytes_per_ms

    def reading_ms(self, batch_size: int, context_len: float, num_experts_used: float) -> float:
        """The batch's KV and states, and reading the weights that a decode step with experts uses."""
        model = self._model
        expert_bytes = sum(
            (_least_bytes(each.experts.gate_up) + _least_bytes(each.experts.down))
            // each.local_experts.length
            for each in model.mixtures
        )
        other_bytes = (
            sum(_least_bytes(each.matrix.weight) for each in model.linears) + model.vocabulary.lm_head.nbytes
        )
        weights_ms = float(num_experts_used * expert_bytes + other_bytes) / self._bytes_per_ms
        return weights_ms + batch_size * self._sequence_ms(context_len)

    def _sequence_ms(self, context_len: float) -> float:
        """Reading one sequence's KV, and reading and writing its states."""
        states_ms = 2 * self._model.bytes_per_block("state", block_size=1) / self._bytes_per_ms
        return self.reading_kv_ms(context_len) + self._reading_windows_ms(context_len) + states_ms

    def _reading_windows_ms(self, context_len: float) -> float:
        """For one sequence. The benchmark's windows all have one length."""
        specs = [group.spec for group in self._model.cache_groups]
        window = max((spec.window for spec in specs if isinstance(spec, SlidingWindowSpec)), default=0)
        token_bytes = self._model.bytes_per_block("window", block_size=1)
        return min(context_len, window) * token_bytes / self._bytes_per_ms

    def grouped_products_ms(self, num_tokens: int) -> float:
        """torch's two grouped products in each expert layer, for rows that are already sorted evenly."""
        mixtures = self._model.mixtures
        num_experts, hidden_size, width = mixtures[0].experts.down.shape
        num_rows = num_tokens * mixtures[0].config.routing.top_k
        stops = (
            torch.arange(1, num_experts + 1, dtype=torch.int32, device=self._model.device)
            * num_rows
            // num_experts
        )
        x = self._randn(num_rows, hidden_size)
        hidden = self._randn(num_rows, width)

        def run_products() -> None:
            for mixture in mixtures:
                torch._grouped_mm(x, _unquantized(mixture.experts.gate_up).mT, stops)
                torch._grouped_mm(hidden, _unquantized(mixture.experts.down).mT, stops)

        return graph_ms(run_products)

    def prefill_ms(self, num_new_tokens: int, num_cached_tokens: int = 0) -> float:
        """The matrix products, plus the new tokens' share of the fastest causal attention that torch has."""
        num_tokens = num_cached_tokens + num_new_tokens
        layers = [each for each in self._model.config.sublayers if isinstance(each, AttentionConfig)]
        config = layers[0]  # the benchmark's attention layers all have one shape
        q = self._randn(1, config.num_heads, num_tokens, config.head_dim)
        k = self._randn(1, config.num_kv_heads, num_tokens, config.head_dim)
        v = self._randn(1, config.num_kv_heads, num_tokens, config.head_dim)

        def attend_repeatedly() -> list[torch.Tensor]:
            return [
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
                for _ in range(ATTENTION_REPEATS)
            ]

        def attention_ms(backend: SDPBackend) -> float:
            with sdpa_kernel(backend):
                return graph_ms(attend_repeatedly) / ATTENTION_REPEATS

        fastest_ms = min(attention_ms(SDPBackend.CUDNN_ATTENTION), attention_ms(SDPBackend.FLASH_ATTENTION))
        share = 1 - (num_cached_tokens / num_tokens) ** 2
        # Beyond this size the products' time is linear, and measuring it whole would only take longer.
        num_measured = min(num_new_tokens, MAX_MEASURED_TOKENS)
        products_ms = self.products_ms(num_measured, num_sampled=1) * num_new_tokens / num_measured
        return products_ms + len(layers) * fastest_ms * share

    @cached_property
    def _bytes_per_ms(self) -> float:
        """The memory's bandwidth. A copy both reads and writes each byte."""
        source = self._randn(1 << 29)
        return 2 * int(source.nbytes) / device_copy_ms(source)

    def products_ms(self, num_tokens: int, num_sampled: int) -> float:
        model = self._model
        weights = [_unquantized(linear.matrix.weight) for linear in model.linears]
        input_sizes = {weight.shape[1] for weight in weights}
        inputs = {size: self._randn(num_tokens, size) for size in input_sizes}

        def run_products() -> None:
            for weight in weights:
                F.linear(inputs[weight.shape[1]], weight)
            F.linear(inputs[model.config.hidden_size][:num_sampled], model.vocabulary.lm_head)

        return graph_ms(run_products)

    def _randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._model.dtype, device=self._model.device)


def _least_bytes(weight: Weight) -> int:
    """We repeat an fp8 block's scale for each of its outputs, so those scales are no part of the floor."""
    if isinstance(weight, QuantizedWeight) and not weight.is_mxfp4:
        return int(weight.values.nbytes)
    return int(weight.nbytes)


def _unquantized(weight: Weight) -> torch.Tensor:
    assert isinstance(weight, torch.Tensor), "only `reading_ms` is a floor for quantized weights"
    return weight
