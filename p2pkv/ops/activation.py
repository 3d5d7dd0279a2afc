"""The activations of MLPs and experts. Model families name them, so this file imports no torch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Activation:
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset)`.

    First the gate is capped at `limit`, and `up` is clamped to between `-limit` and `limit`.
    The one activation without a gate is `max(up, 0) ** 2`, to which the other fields do not apply.
    """

    has_gate: bool = True
    slope: float = 1
    cubic: float = 0
    limit: float | None = None
    up_offset: float = 0

    @property
    def num_inputs(self) -> int:
        """For each output."""
        return 2 if self.has_gate else 1


SILU = Activation()
SQUARED_RELU = Activation(has_gate=False)
# GELU's usual approximation has a tanh, and (1 + tanh(x)) / 2 is sigmoid(2 * x).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_TANH = Activation(slope=_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE)
