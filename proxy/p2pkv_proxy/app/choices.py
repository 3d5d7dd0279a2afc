"""Converts one choice's tokens to the text and the log-probs that its client sees."""

from dataclasses import dataclass

from p2pkv.protocol.requests import Request
from p2pkv_proxy.api.logprobs import ScoredTokens
from p2pkv_proxy.dispatch.collector import Delta
from p2pkv_proxy.text.detokenizer import Detokenizer
from p2pkv_proxy.text.stops import StopFilter


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt that the reply repeats before the output."""

    text: str
    tokens: list[int]
    offsets: list[int]  # where each token starts in the text


class ChoiceWriter:
    """Owns one choice's detokenizer and stop filter. One thread at a time may call it.

    The pieces of text add up to the same, however the tokens are grouped into deltas.
    """

    def __init__(self, detokenizer: Detokenizer, request: Request, echo: Echo | None) -> None:
        self._detokenizer = detokenizer
        self._stop_filter = StopFilter(request.stop_strings) if request.stop_strings else None
        self._special_texts = request.stop_special_texts or {}
        self._num_top_logprobs = request.logprobs
        self._echo = echo  # None once it is written
        self._echo_length = len(echo.text) if echo else 0

    def count_entries(self, delta: Delta) -> int:
        """How many tokens and alternatives there are to write for this delta."""
        num_tokens = len(delta.tokens)
        if self._echo:
            num_tokens += len(self._echo.tokens)
        return num_tokens * (1 + (self._num_top_logprobs or 0))

    def write(self, delta: Delta, prompt_logprobs: list[bytes]) -> tuple[str, ScoredTokens | None]:
        pieces, offsets = self._detokenize(delta)
        text = "".join(pieces)
        echo = self._echo
        if echo:
            text = echo.text + text
            self._echo = None
        if self._num_top_logprobs is None:
            return text, None
        if echo:
            records = [None, *prompt_logprobs, *delta.logprobs]
            return text, ScoredTokens(echo.tokens + delta.tokens, records, echo.offsets + offsets)
        return text, ScoredTokens(delta.tokens, delta.logprobs, offsets)

    def _detokenize(self, delta: Delta) -> tuple[list[str], list[int]]:
        """The pieces of text that can be given out, and where each token starts in the choice's text."""
        detokenizer = self._detokenizer
        stop_string = delta.stop if isinstance(delta.stop, str) else None
        pieces = []
        offsets = []
        for count, token in enumerate(delta.tokens, 1):
            is_last = bool(delta.finish_reason) and count == len(delta.tokens)
            # An EOS or a stop token is part of the output's tokens, but not of its text.
            is_stop_token = is_last and delta.finish_reason == "stop" and stop_string is None
            special_text = "" if is_stop_token else self._special_texts.get(token, "")
            if is_stop_token or special_text:
                text = detokenizer.flush()
                offsets.append(self._echo_length + detokenizer.length)
            else:
                text = detokenizer.add(token)
                offsets.append(self._echo_length + detokenizer.offset)
                if is_last:
                    text += detokenizer.flush()
            if self._stop_filter:
                self._stop_filter.add(text, special_text)
                text = self._stop_filter.end(stop_string) if is_last else self._stop_filter.release()
            pieces.append(text)
        if not delta.tokens:  # only the prompt was asked for, and it may end inside a character
            pieces.append(detokenizer.flush())
        return pieces, offsets
