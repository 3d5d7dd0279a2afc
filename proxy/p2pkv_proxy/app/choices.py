"""One choice's tokens to the text and log-probs that its client sees."""

from dataclasses import dataclass

from p2pkv_proxy.api.logprobs import Scored
from p2pkv_proxy.dispatch.collector import Delta
from p2pkv_proxy.text.detokenizer import Detokenizer
from p2pkv_proxy.text.stops import StopFilter


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    tokens: list[int]
    offsets: list[int]


class ChoiceWriter:
    """However the tokens are grouped into deltas, the pieces add up to the same."""

    def __init__(
        self, detokenizer: Detokenizer, stops: list[str] | None, scored: bool, echo: Echo | None
    ) -> None:
        self._detokenizer, self._scored, self._echo = detokenizer, scored, echo
        self._stops = StopFilter(stops) if stops else None
        self._length = len(echo.text) if echo else 0

    @property
    def unwritten_echo(self) -> int:
        return len(self._echo.tokens) if self._echo else 0

    def write(self, delta: Delta, prompt_logprobs: list[bytes]) -> tuple[str, Scored | None]:
        ended, stop = bool(delta.finish_reason), delta.stop if isinstance(delta.stop, str) else None
        # An EOS or a stop token counts, and is not printed.
        printed = delta.tokens[:-1] if delta.finish_reason == "stop" and stop is None else delta.tokens
        if not (self._stops or self._scored or self._echo):
            return self._detokenizer.add(printed, ended), None

        pieces, offsets = [], []
        for at in range(len(delta.tokens)):
            offsets.append(self._length)
            pieces.append(self._detokenizer.add(printed[at : at + 1], ended and at == len(delta.tokens) - 1))
            self._length += len(pieces[-1])
        if self._stops:
            last = pieces.pop() if ended and pieces else ""
            pieces = [*map(self._stops.add, pieces), self._stops.end(last, stop) if ended else ""]
        text, scored = "".join(pieces), Scored(delta.tokens, list(delta.logprobs), offsets)
        if echo := self._echo:
            self._echo, text = None, echo.text + text
            records = [None, *prompt_logprobs, *delta.logprobs]
            scored = Scored(echo.tokens + delta.tokens, records, echo.offsets + offsets)
        return text, scored if self._scored else None
