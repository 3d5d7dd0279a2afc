"""Keeps stop strings out of a text that is given out piece by piece. The worker decides when one has come."""


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""  # the longest end of the text that some stop string begins with

    def add(self, text: str) -> str:
        text = self._held + text
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        start = next(starts, len(text))
        self._held = text[start:]
        return text[:start]

    def end(self, text: str, stop: str | None) -> str:
        """The rest, given the last token's text and the stop string that it completed, if any."""
        known, text = len(self._held), self._held + text
        return text if stop is None else text[: max(0, text.find(stop, max(0, known - len(stop) + 1)))]
