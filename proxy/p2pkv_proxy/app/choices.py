"""One choice's tokens to the text and log-probs that its client sees."""

from dataclasses import dataclass

from p2pkv.protocol.requests import Request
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
    """Owns one choice's text. However its tokens are grouped into deltas, the pieces add up to the same."""

    def __init__(self, detokenizer: Detokenizer, request: Request, echo: Echo | None) -> None:
        self._detokenizer = detokenizer
        self._stops = StopFilter(request.stop_strings) if request.stop_strings else None
        self._special_texts = request.stop_special_texts or {}
        self._alternatives = request.logprobs
        self._echo = echo
        self._echo_length = len(echo.text) if echo else 0

    def work(self, delta: Delta) -> int:
        """How many tokens and alternatives there are to write for this delta."""
        tokens = len(delta.tokens) + (len(self._echo.tokens) if self._echo else 0)
        return tokens * (1 + (self._alternatives or 0))

    def write(self, delta: Delta, prompt_logprobs: list[bytes]) -> tuple[str, Scored | None]:
        pieces, offsets = self._detokenize(delta)
        text = "".join(pieces)
        echo = self._echo
        if echo:
            text = echo.text + text
            self._echo = None
        if self._alternatives is None:
            return text, None
        if echo:
            records = [None, *prompt_logprobs, *delta.logprobs]
            return text, Scored(echo.tokens + delta.tokens, records, echo.offsets + offsets)
        return text, Scored(delta.tokens, delta.logprobs, offsets)

    def _detokenize(self, delta: Delta) -> tuple[list[str], list[int]]:
        """The pieces of text that can be given out, and where each token starts in the choice's text."""
        detokenizer = self._detokenizer
        stop_string = delta.stop if isinstance(delta.stop, str) else None
        pieces = []
        offsets = []
        for count, token in enumerate(delta.tokens, 1):
            is_last = bool(delta.finish_reason) and count == len(delta.tokens)
            # An EOS or a stop token counts, but is not printed.
            unprinted = is_last and delta.finish_reason == "stop" and stop_string is None
            special_text = "" if unprinted else self._special_texts.get(token, "")
            if unprinted or special_text:
                text = detokenizer.flush()
                offsets.append(self._echo_length + detokenizer.length)
            else:
                text = detokenizer.add(token)
                offsets.append(self._echo_length + detokenizer.offset)
                if is_last:
                    text += detokenizer.flush()
            if self._stops:
                self._stops.add(text, special_text)
                text = self._stops.end(stop_string) if is_last else self._stops.release()
            pieces.append(text)
        if not delta.tokens:  # only the prompt was asked for, and it may end inside a character
            pieces.append(detokenizer.flush())
        return pieces, offsets
