"""Converts one choice's tokens to the events and the log-probs that its client sees."""

from dataclasses import dataclass

from p2pkv.protocol.logprobs import PAIR
from p2pkv_proxy.chat.parser import ReplyParser
from p2pkv_proxy.dispatch.collector import Delta
from p2pkv_proxy.generation.events import ChoiceUpdate, Event, Finish, ScoredTokens, Text
from p2pkv_proxy.generation.request import GenerationRequest
from p2pkv_proxy.text.detokenizer import Detokenizer
from p2pkv_proxy.text.stops import StopFilter


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt that the reply repeats before the output."""

    text: str
    tokens: list[int]
    offsets: list[int]  # where each token starts in the text


class ChoiceWriter:
    """Owns one choice's detokenizer, stop filter and parser. One thread at a time may call it.

    The events add up to the same, however the tokens are grouped into deltas.
    """

    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        request: GenerationRequest,
        echo: Echo | None = None,
        parser: ReplyParser | None = None,
    ) -> None:
        template = request.template
        self._index = index
        self._detokenizer = detokenizer
        self._parser = parser
        self._stop_filter = StopFilter(template.stop_strings) if template.stop_strings else None
        self._includes_stop_text = request.include_stop_text
        self._hidden_special_texts = {
            token: text
            for token, text in (template.stop_special_texts or {}).items()
            if token not in detokenizer.shown_special_tokens
        }
        self._num_logprobs = request.num_logprobs
        self._num_record_alternatives = template.logprobs or 0  # what workers give, for the prompt too
        # These two are None once they are written.
        self._num_prompt_logprobs = request.num_prompt_logprobs
        self._echo = echo
        self._echo_length = len(echo.text) if echo else 0

    @property
    def num_reasoning_tokens(self) -> int | None:
        return self._parser.num_reasoning_tokens if self._parser else None

    def count_entries(self, delta: Delta, prompt_logprobs: list[bytes]) -> int:
        """How many tokens and alternatives there are to write for this delta."""
        num_tokens = len(delta.tokens)
        if self._echo:
            num_tokens += len(self._echo.tokens)
        if self._num_prompt_logprobs is not None:
            num_tokens += len(prompt_logprobs)
        return num_tokens * (1 + self._num_record_alternatives)

    def write(self, delta: Delta, prompt_logprobs: list[bytes]) -> ChoiceUpdate:
        pieces, offsets = self._detokenize(delta)
        echo = self._echo
        if echo:
            self._echo = None
            pieces.insert(0, echo.text)
        update = ChoiceUpdate(self._index, self._events(pieces, delta), delta.tokens)
        if delta.finish_reason:
            has_called = self._parser and self._parser.num_calls and delta.finish_reason == "stop"
            update.finish = Finish(
                "tool_calls" if has_called else delta.finish_reason, delta.stop, delta.scores
            )
        if self._num_prompt_logprobs is not None:
            update.prompt_logprobs = _shortened(prompt_logprobs, self._num_prompt_logprobs)
            self._num_prompt_logprobs = None
        if self._num_logprobs is not None and echo:
            records = [None, *_shortened(prompt_logprobs + delta.logprobs, self._num_logprobs)]
            update.logprobs = ScoredTokens(echo.tokens + delta.tokens, records, echo.offsets + offsets)
        elif self._num_logprobs is not None:
            update.logprobs = ScoredTokens(
                delta.tokens, _shortened(delta.logprobs, self._num_logprobs), offsets
            )
        return update

    def _events(self, pieces: list[str], delta: Delta) -> list[Event]:
        parser = self._parser
        if parser is None:
            return [Text("".join(pieces))]
        for piece in pieces:
            parser.add_token(piece)
        if delta.finish_reason:
            parser.finish()
        return parser.take_events()

    def _detokenize(self, delta: Delta) -> tuple[list[str], list[int]]:
        """The text that each token lets out, and where each token starts in the choice's text."""
        detokenizer = self._detokenizer
        stop_string = delta.stop if isinstance(delta.stop, str) else None
        pieces = []
        offsets = []
        for count, token in enumerate(delta.tokens, 1):
            is_last = bool(delta.finish_reason) and count == len(delta.tokens)
            # An EOS or a stop token is part of the output's tokens, but not of its text.
            is_stop_token = is_last and delta.finish_reason == "stop" and stop_string is None
            is_left_out = is_stop_token and not self._includes_stop_text
            special_text = "" if is_stop_token else self._hidden_special_texts.get(token, "")
            if is_left_out or special_text:
                text = detokenizer.flush()
                offsets.append(self._echo_length + detokenizer.length)
            else:
                text = detokenizer.add(token)
                offsets.append(self._echo_length + detokenizer.offset)
                if is_last:
                    text += detokenizer.flush()
            if stop_filter := self._stop_filter:
                stop_filter.add(text, special_text)
                text = (
                    stop_filter.end(stop_string, self._includes_stop_text)
                    if is_last
                    else stop_filter.release()
                )
            pieces.append(text)
        if not delta.tokens:  # only the prompt was asked for, and it may end inside a character
            pieces.append(detokenizer.flush())
        return pieces, offsets


def _shortened(records: list[bytes], num_alternatives: int) -> list[bytes]:
    size = PAIR.size * (1 + num_alternatives)
    return [record[:size] for record in records] if records and len(records[0]) > size else records
