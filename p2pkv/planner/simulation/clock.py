"""The simulated time, and what is due when."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    """Owns the time and the actions to come. Those that are due at the same time run in their order."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._due, (time, next(self._numbers), action, arguments))

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
