"""Keeps stop strings out of streamed text. Detecting one and ending the choice is the worker's job."""

from bisect import bisect_left
from itertools import compress


class StopFilter:
    """Owns the text that is held back: the longest suffix that may be the start of a stop string.

    One thread at a time may call it.

    A special token that a stop string names is part of the text for matching, but it is never given out.
    """

    def __init__(self, stops: list[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self._visible: list[bool] = []  # for each held character
        self._latest_start = 0  # where the latest token's text starts among them

    def add(self, text: str, special_text: str = "") -> None:
        """Add what one token has produced: visible text, and then its own text if it is a special token."""
        self._latest_start = len(self._held)
        self._held += text + special_text
        self._visible += [True] * len(text) + [False] * len(special_text)

    def release(self) -> str:
        """The text that can no longer become part of a stop string."""
        held = self._held
        for start in range(len(held)):
            if self._begins_a_stop(held[start:]):
                return self._take(start)
        return self._take(len(held))

    def end(self, stop: str | None, includes_stop: bool = False) -> str:
        """The rest of the text, up to the stop string that the latest token completed, if there is one."""
        if stop is not None:
            earliest_start = max(0, self._latest_start - len(stop) + 1)
            stop_start = self._held.find(stop, earliest_start)
            if stop_start >= 0:
                return self._take(stop_start + len(stop) if includes_stop else stop_start)
        return self._take(len(self._held))

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def _take(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held = self._held[count:]
        del self._visible[:count]
        return text
