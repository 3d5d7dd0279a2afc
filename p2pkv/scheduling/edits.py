"""Biases, penalties and `min_tokens`, as a table of the tokens whose logits they change."""

import math
from array import array
from collections import Counter
from copy import copy
from itertools import count

from p2pkv.protocol.requests import BAN, Penalties

_BIAS, _REPETITION, _SHIFT = range(3)


class Edits:
    """A token's logit takes its bias, then its repetition penalty, then its shift.

    The table is updated token by token and sent whole each step, so the device keeps no state.
    """

    def __init__(self, penalties: Penalties, prompt: list[int], withheld: frozenset[int]) -> None:
        self._penalties, self._withheld = penalties, withheld
        self._biases = {
            each.token: -math.inf if each.value == BAN else each.value for each in penalties.biases
        }
        self._counts = Counter[int]()
        self.tokens = array("i", dict.fromkeys(prompt) if penalties.repetition != 1 else [])
        self.values = array("f", [0, penalties.repetition, 0]) * len(self.tokens)
        self._rows = dict(zip(self.tokens, count()))
        for token, bias in (self._biases | dict.fromkeys(withheld, -math.inf)).items():
            self._set(token, _BIAS, bias)

    def count(self, token: int) -> None:
        """Note a token of the output."""
        penalties = self._penalties
        self._counts[token] += 1
        self._set(token, _REPETITION, penalties.repetition)
        self._set(token, _SHIFT, -penalties.presence - penalties.frequency * self._counts[token])

    def allow_withheld(self) -> None:
        for token in self._withheld:
            self._set(token, _BIAS, self._biases.get(token, 0))

    def fork(self) -> "Edits":
        twin = copy(self)
        twin._counts, twin._rows = self._counts.copy(), self._rows.copy()
        twin.tokens, twin.values = self.tokens[:], self.values[:]
        return twin

    def _set(self, token: int, column: int, value: float) -> None:
        if token not in self._rows:
            self._rows[token] = len(self.tokens)
            self.tokens.append(token)
            self.values.extend((0, 1, 0))
        self.values[3 * self._rows[token] + column] = value
