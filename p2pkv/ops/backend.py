"""The operations that both backends provide, and the choice between them."""

from typing import Protocol

import torch
from torch import Tensor

from p2pkv.ops import reference
from p2pkv.ops.batch import Batch, Dynamics, SampleRows
from p2pkv.ops.rows import Rows


class Ops(Protocol):
    def pack(self, weight: Tensor) -> Tensor:
        """The weight in the layout that `linear` reads fastest. Nothing else may be able to read it."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias`. `out` is for a product without a bias."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the normalized sum."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """SwiGLU over the two halves of each row."""

    def rope_and_store(
        self, qkv: Tensor, cos_sin: Tensor, qk_norm: Tensor | None, eps: float, cache: Tensor, batch: Batch
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to one layer's cache.

        `qkv` is [tokens, heads + 2 * kv_heads, head_dim] and `cache` is [slots, kv_heads, 2, head_dim].
        `qk_norm` holds the weights of an RMS norm that each query and key head takes first.
        """

    def attention(self, q: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        """Causal attention of each token over its own sequence's blocks."""

    def convolve(
        self, xbc: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, batch: Batch
    ) -> Tensor:
        """A causal convolution of each channel, then SiLU. It moves each sequence's window along.

        `taps` is [channels, 1, taps] and `windows` is [slots, taps - 1, channels].
        """

    def scan(self, xbc: Tensor, dt: Tensor, dynamics: Dynamics, matrices: Tensor, batch: Batch) -> Tensor:
        """Take each sequence's tokens into its matrices, [slots, heads, head_dim, state_size]."""

    def gated_rms_norm(self, y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
        """`y * silu(gate)`, with each of its groups normalized."""

    def sample(self, logits: Tensor, rows: SampleRows, out: Tensor) -> None:
        """Gumbel-max sampling into `out`. A row with a NaN or without a finite maximum gives -1."""

    def copy_rows(self, source: Rows, target: Rows, table: Tensor, faults: Tensor, stream: int = 0) -> None:
        """Copy between pools. A token whose address is out of bounds is skipped and recorded in `faults`.

        `stream` is the handle of a CUDA stream to launch on in place of the current one.
        """

    def copy_states(self, pool: Tensor, table: Tensor, copies: Tensor, offset: int, faults: Tensor) -> None:
        """Copy slots within a pool, int32 [layers, slots, words], as if all were read before any is written.

        A copy is a row of the table, and the columns of its source and its target, to which `offset` is
        added. One with a null slot is skipped. One that is out of bounds copies nothing, is recorded in
        `faults`, and sets its own word there: they follow the record.
        """

    def checksum_rows(self, rows: Rows, table: Tensor, faults: Tensor, total: Tensor) -> None:
        """Add each word times an odd number that depends on its place to `total`, modulo 2**64."""


def ops_for(device: torch.device) -> Ops:
    if device.type == "cpu":
        return reference
    from p2pkv.ops import kernels  # Triton comes only with torch's CUDA builds

    return kernels
