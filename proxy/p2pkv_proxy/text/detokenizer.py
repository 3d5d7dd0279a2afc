"""Converts token ids to text, one token at a time."""

import codecs
from collections.abc import Callable, Container
from enum import Enum, auto
from functools import cache
from typing import Any

from p2pkv.protocol.token_bytes import TokenBytes

REPLACEMENT = "\ufffd"

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TokenKind(Enum):
    UNKNOWN = auto()  # an id of the model that the tokenizer does not have
    SPECIAL = auto()
    WHOLE = auto()  # whole characters
    PARTIAL = auto()  # a byte-level token that begins or ends inside a character
    FALLBACK_BYTE = auto()  # one of SentencePiece's `<0x..>` tokens


class Vocabulary:
    """What detokenizers need to know of a `tokenizers.Tokenizer`. Any thread may use it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.token_bytes = TokenBytes(tokenizer)
        added = tokenizer.get_added_tokens_decoder()
        self.special_texts: dict[int, str] = {
            token: each.content for token, each in added.items() if each.special
        }
        self.kind: Callable[[int], TokenKind] = cache(self._kind)
        word = self.token_bytes.word_token
        self._stand_ins = {self.text_after(word, [word]): word}  # by the text that the word adds after them
        self.decode_next: Callable[[int | None, int], tuple[bytes, int]] = cache(self._decode_next)

    def text_after(self, previous: int | None, tokens: list[int]) -> str:
        """The text that these tokens add after `previous`. With none before it, a word may lose its space."""
        if previous is None:
            return self._decode(tokens)
        return self._decode([previous, *tokens])[len(self._decode([previous])) :]

    def _decode_next(self, previous: int | None, token: int) -> tuple[bytes, int]:
        """The bytes that a token adds, and a token that may stand in for it as the next one's `previous`.

        A token's only effect on the next is whether a space comes between them. So all tokens share one or
        two stand-ins, and the cache needs no entry for each pair of tokens.
        """
        word_text = self.text_after(token, [self.token_bytes.word_token])
        return self.text_after(previous, [token]).encode(), self._stand_ins.setdefault(word_text, token)

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text

    def _kind(self, token: int) -> TokenKind:
        piece = self._tokenizer.id_to_token(token)
        if piece is None:
            return TokenKind.UNKNOWN
        if token in self.special_texts:
            return TokenKind.SPECIAL
        data = self.token_bytes.bytes_of(token)
        if len(data) == 1 and piece.lower() == f"<0x{data.hex()}>":
            return TokenKind.FALLBACK_BYTE
        try:
            data.decode()
        except UnicodeDecodeError:
            return TokenKind.PARTIAL
        return TokenKind.WHOLE


class Detokenizer:
    """Gives the text of one sequence in pieces that add up to the tokenizer's decode of all its tokens.

    It owns what is held back: the bytes of an incomplete character, and an unfinished run of fallback bytes.
    A run is held until it ends, because the tokenizer replaces all its bytes with U+FFFD if one is invalid.
    One thread at a time may call it.
    """

    def __init__(self, vocabulary: Vocabulary, shown_special_tokens: Container[int] = ()) -> None:
        self._vocabulary = vocabulary
        self.shown_special_tokens = shown_special_tokens
        self._previous: int | None = None  # the token that the next one is decoded after
        self._utf8 = _Utf8Decoder("replace")
        self._fallback_run: list[int] = []
        self._num_run_characters = 0
        # The U+FFFDs that stand for the prompt's incomplete last character. The output must not repeat them.
        self._prompt_replacements = ""
        self.length = 0  # of the text that has been given out
        self.offset = 0  # where the latest token starts in the text

    def add(self, token: int) -> str:
        vocabulary = self._vocabulary
        kind = vocabulary.kind(token)
        self.offset = self.length + self._num_run_characters
        if kind is TokenKind.UNKNOWN or (
            kind is TokenKind.SPECIAL and token not in self.shown_special_tokens
        ):
            return ""
        if kind is TokenKind.FALLBACK_BYTE:
            self._fallback_run.append(token)
            self._num_run_characters += len(self._utf8.decode(vocabulary.token_bytes.bytes_of(token)))
            return ""

        run_text = self.flush() if self._fallback_run else ""
        self.offset = self.length
        if kind is TokenKind.PARTIAL:
            data = vocabulary.token_bytes.bytes_of(token)
            self._previous = vocabulary.token_bytes.word_token
        else:
            data, self._previous = vocabulary.decode_next(self._previous, token)
        return run_text + self._give_out(self._utf8.decode(data))

    def flush(self) -> str:
        """Give out all that is held back. An incomplete character becomes U+FFFD."""
        text = self._utf8.decode(b"", final=True)
        if self._fallback_run:
            text = self._vocabulary.text_after(self._previous, self._fallback_run)
            self._previous = self._vocabulary.token_bytes.word_token
            self._fallback_run = []
            self._num_run_characters = 0
        return self._give_out(text)

    def end_prompt(self, echoed: bool) -> str:
        """Mark the end of the prompt, and give out its complete characters that are still held back.

        An incomplete last character belongs to the output if the output finishes it. Otherwise it stays the
        prompt's U+FFFD, which only an echo shows.
        """
        text = ""
        incomplete_bytes, _ = self._utf8.getstate()
        num_complete = len(self._fallback_run) - len(incomplete_bytes)
        if num_complete > 0:
            incomplete = self._fallback_run[num_complete:]
            del self._fallback_run[num_complete:]
            text = self.flush()
            for token in incomplete:
                self.add(token)
        if incomplete_bytes and not echoed:
            self._prompt_replacements = REPLACEMENT * (len(self._fallback_run) or 1)
        self.length = 0  # the output's offsets start here
        return text

    def _give_out(self, text: str) -> str:
        if self._prompt_replacements and text:
            text = text.removeprefix(self._prompt_replacements)
            self._prompt_replacements = ""
        self.length += len(text)
        return text
