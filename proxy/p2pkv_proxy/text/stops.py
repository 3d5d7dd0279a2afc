"""Keeps stop strings out of a text that is given out piece by piece. The worker decides when one has come."""

from bisect import bisect_left
from itertools import compress


class StopFilter:
    """Holds back the longest end of the text that some stop string begins with.

    A special token that a stop string names is part of the text for matching, but it is never given out.
    """

    def __init__(self, stops: list[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self._visible: list[bool] = []  # for each held character
        self._latest_start = 0  # where the latest token's text starts among them

    def add(self, text: str, special_text: str = "") -> None:
        """Take the text of one token. That of a special token follows whatever else it has released."""
        self._latest_start = len(self._held)
        self._held += text + special_text
        self._visible += [True] * len(text) + [False] * len(special_text)

    def release(self) -> str:
        """The text that can no longer become part of a stop string."""
        held = self._held
        starts = (at for at in range(len(held)) if self._begins_a_stop(held[at:]))
        return self._take(next(starts, len(held)))

    def end(self, stop: str | None) -> str:
        """The rest of the text, up to the stop string that the latest token completed, if there is one."""
        found = -1
        if stop is not None:
            found = self._held.find(stop, max(0, self._latest_start - len(stop) + 1))
        return self._take(found if found >= 0 else len(self._held))

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def _take(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held = self._held[count:]
        del self._visible[:count]
        return text
