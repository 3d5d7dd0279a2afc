"""The operations that both backends provide, and the choice between them."""

from typing import Protocol

import torch
from torch import Tensor

from p2pkv.ops import reference
from p2pkv.ops.activation import Activation
from p2pkv.ops.attention_plan import AttentionPlanner
from p2pkv.ops.metadata import (
    AttentionMetadata,
    DecayParameters,
    Experts,
    LatentParameters,
    RecurrentMetadata,
    SamplingMetadata,
    ScanParameters,
)
from p2pkv.ops.quantized import Fp8Rows, ProductInput, QuantizedWeight
from p2pkv.ops.routing import Routing
from p2pkv.ops.rows import Rows


class Ops(Protocol):
    def pack(self, weight: Tensor) -> Tensor:
        """The weight in the layout that `linear` reads fastest. It may be unreadable to anything else."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias`. `out` may be given only if there is no bias."""

    def small_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `linear`, for a weight with few outputs, such as a router's."""

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the normalized sum. With None, only normalize `x`."""

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """If the activation has a gate, that is the first half of each row, and `up` is the second."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """`x * sigmoid(gate)`."""

    def quantize(self, x: Tensor) -> Fp8Rows:
        """For an input whose rows are made in parts, so that no earlier kernel knows a row's scale."""

    def add_rms_norm_to_fp8(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, keeps_unquantized: bool
    ) -> Fp8Rows:
        """`add_rms_norm` and `quantize` in one pass."""

    def activate_to_fp8(self, gate_up: Tensor, activation: Activation) -> Fp8Rows:
        """`activate` and `quantize` in one pass."""

    def quantized_linear(self, x: ProductInput, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """As `linear`. `x` is in fp8 if and only if the weight takes that."""

    def mixture_of_experts(
        self,
        x: ProductInput,
        logits: Tensor,
        routing: Routing,
        selection_bias: Tensor | None,
        experts: Experts,
        shared_output: Tensor | None = None,
    ) -> Tensor:
        """Route each token by its `logits`, and return the weighted sum of its experts' outputs.

        The experts of other ranks add nothing. `selection_bias` is in float32. `x` is in fp8 if and only if
        the first product's weight takes that. A shared expert's output is added to the sum. If `logits` has
        one more column than there are experts, that column's sigmoid is its weight.
        """

    def rope_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        kv_cache: Tensor,
        metadata: AttentionMetadata,
        kv_scales: Tensor | None = None,
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to one layer's cache.

        `qkv` is [tokens, heads + 2 * kv_heads, head_dim] and `kv_cache` is [slots, kv_heads, 2, head_dim].
        `qk_norm` is [2, head_dim]: the weights of RMS norms that apply first, to each query and key head.
        `cos_sin` has a column for each dimension that rotates. Those are a head's first ones.
        `kv_scales` has the keys' scale and the values' if the cache is in fp8, and is otherwise None.
        """

    def attention_planner(
        self, num_heads: int, num_kv_heads: int, block_size: int, window: int | None, device: torch.device
    ) -> AttentionPlanner | None:
        """What makes the plan in `attention`'s metadata, or None if this backend needs no plan."""

    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
        fp8_queries: bool = False,
    ) -> Tensor:
        """Causal attention of each token over its own sequence's blocks, or over its window of them.

        A head's sink is one more logit in its softmax, which has no value. With `fp8_queries`, which needs
        a cache in fp8, each head of each query is quantized first.
        """

    def latent_rope_and_store(
        self,
        q: Tensor,
        rotated_q: Tensor,
        compressed: Tensor,
        parameters: LatentParameters,
        latent_cache: Tensor,
        metadata: AttentionMetadata,
        kv_scales: Tensor | None = None,
    ) -> None:
        """Rotate `q` into `rotated_q`, and write each token's normalized latent and rotated key to the cache.

        Both are [tokens, heads, rope_dim]. `compressed` is [tokens, latent_dim + rope_dim], and the cache
        is [slots, 1, latent_dim + rope_dim]. The two `kv_scales` are equal.
        """

    def latent_attention_planner(
        self, num_heads: int, block_size: int, device: torch.device
    ) -> AttentionPlanner | None: ...

    def latent_attention(
        self,
        q: Tensor,
        latent_cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
        latent_dim: int,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        """As `attention`. A cached row is every head's key, and its first `latent_dim` are the value."""

    def causal_conv1d(
        self,
        xbc: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        conv_states: Tensor,
        metadata: RecurrentMetadata,
    ) -> Tensor:
        """A causal convolution of each channel, followed by SiLU. It updates each sequence's conv state.

        `weight` is [channels, 1, conv_kernel] and `conv_states` is [slots, conv_kernel - 1, channels].
        """

    def selective_scan(
        self,
        xbc: Tensor,
        dt: Tensor,
        parameters: ScanParameters,
        ssm_states: Tensor,
        metadata: RecurrentMetadata,
    ) -> Tensor:
        """Each token's output. It updates `ssm_states`, which is [slots, heads, head_dim, state_size]."""

    def gated_rms_norm(
        self, y: Tensor, gate: Tensor, weight: Tensor, num_groups: int, eps: float, positions: Tensor
    ) -> Tensor:
        """`y * silu(gate)`, with each group of its columns normalized separately.

        The padding of a CUDA graph gets zeros, so that all of it is alike and goes to the same few experts.
        """

    def gated_delta_rule(
        self,
        qkv: Tensor,
        ba: Tensor,
        parameters: DecayParameters,
        states: Tensor,
        metadata: RecurrentMetadata,
    ) -> Tensor:
        """Each token's output. It updates `states`, which is [slots, heads, head_dim, key_dim].

        A row of `qkv` has each group's query, each group's key and each head's value. One of `ba` has each
        head's b, and then each head's a.
        """

    def rms_norm_then_gate(
        self, y: Tensor, gate: Tensor, weight: Tensor, eps: float, positions: Tensor
    ) -> Tensor:
        """Normalize each head of `y` with one weight, and multiply by `silu(gate)`. Padding gets zeros."""

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        """Write each row's token to `out`. A row with a NaN, or without a finite maximum, gives -1."""

    def copy_rows(self, source: Rows, target: Rows, table: Tensor, faults: Tensor, stream: int = 0) -> None:
        """Copy between pools. A token whose address is out of bounds is skipped and recorded in `faults`.

        `stream` is the handle of the CUDA stream to launch on, or 0 for the current stream.
        """

    def copy_states(
        self, pool: Tensor, table: Tensor, copies: Tensor, column_offset: int, faults: Tensor
    ) -> None:
        """Copy state slots within a pool, as if all sources were read before any target is written.

        `pool` is int32 [layers, slots, words], and `table` holds slot ids. Each row of `copies` names a row
        of the table, the source's column and the target's column. `column_offset` is added to both columns.

        A copy from or to the null slot is skipped. A copy that is out of bounds is skipped too, but it is
        recorded in `faults`. For a refused copy i, `faults[FAULT_WORDS + i]` is also set to 1.
        """

    def checksum_rows(self, rows: Rows, table: Tensor, faults: Tensor, total: Tensor) -> None:
        """Add `word * (2 * index + 1)` to `total`, modulo 2**64, for each word of the rows in order."""


def ops_for(device: torch.device) -> Ops:
    if device.type == "cpu":
        return reference
    from p2pkv.ops import kernels  # Triton comes only with torch's CUDA builds

    return kernels
