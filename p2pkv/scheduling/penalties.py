"""Logit biases, penalties and `min_tokens`, as a table of the tokens whose logits they change."""

import math
from array import array
from collections import Counter
from copy import copy

from p2pkv.protocol.requests import BAN, Penalties

# The columns of a token's row. The sampler applies them to its logit in this order.
_BIAS, _REPETITION, _SHIFT = range(3)
_NEUTRAL_ROW = (0, 1, 0)


class PenaltyTable:
    """One choice's table. It is updated with each token and sent whole, so the device keeps no state."""

    def __init__(self, penalties: Penalties, prompt: list[int], suppressed: frozenset[int]) -> None:
        """The `suppressed` tokens are banned until `stop_suppressing`."""
        self._penalties = penalties
        self._suppressed = suppressed
        self._biases = {
            bias.token: -math.inf if bias.value == BAN else bias.value for bias in penalties.biases
        }
        self._output_counts = Counter[int]()

        repeated = dict.fromkeys(prompt) if penalties.repetition != 1 else {}
        self.token_ids = array("i", repeated)
        self.values = array("f", [0, penalties.repetition, 0]) * len(self.token_ids)
        self._row_of = {token: row for row, token in enumerate(self.token_ids)}
        for token, bias in self._biases.items():
            self._set(token, _BIAS, bias)
        for token in suppressed:
            self._set(token, _BIAS, -math.inf)

    def add_output_tokens(self, tokens: list[int]) -> None:
        penalties = self._penalties
        for token in tokens:
            self._output_counts[token] += 1
        for token in dict.fromkeys(tokens):
            self._set(token, _REPETITION, penalties.repetition)
            self._set(token, _SHIFT, -penalties.presence - penalties.frequency * self._output_counts[token])

    def stop_suppressing(self) -> None:
        for token in self._suppressed:
            self._set(token, _BIAS, self._biases.get(token, 0))

    def fork(self) -> "PenaltyTable":
        child = copy(self)
        child._output_counts = self._output_counts.copy()
        child._row_of = self._row_of.copy()
        child.token_ids = self.token_ids[:]
        child.values = self.values[:]
        return child

    def _set(self, token: int, column: int, value: float) -> None:
        if token not in self._row_of:
            self._row_of[token] = len(self.token_ids)
            self.token_ids.append(token)
            self.values.extend(_NEUTRAL_ROW)
        self.values[len(_NEUTRAL_ROW) * self._row_of[token] + column] = value
