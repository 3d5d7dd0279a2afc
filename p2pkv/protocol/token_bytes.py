"""The bytes that a token adds to a text. Workers match stop strings on them, and the proxy reports them."""

import re
from functools import cache
from typing import Any

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write visible Latin-1 bytes as themselves, and number the others from 256.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256)
}


class TokenBytes:
    """Takes a `tokenizers.Tokenizer`. Special tokens, and ids that it does not have, add nothing."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A text's first word loses its space, so each token is decoded after one that is a word.
        words = (token for token in range(tokenizer.get_vocab_size()) if tokenizer.decode([token]).isalnum())
        self.word = next(words, 0)
        self._word_length = len(tokenizer.decode([self.word]))
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        text: str = self._tokenizer.decode([self.word, token])[self._word_length :]
        if "\ufffd" in text:  # part of a character, which only the vocabulary's own notation can show
            piece = self._tokenizer.id_to_token(token)
            if byte := _BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()
