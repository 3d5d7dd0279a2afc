"""The bytes that a token adds to a text. Workers match stop strings on them, and the proxy reports them."""

import re
from functools import cache
from typing import Any

# SentencePiece vocabularies write a single byte as in <0xE4>.
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write each visible Latin-1 byte as itself, and the others as code points from 256.
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES}
_BYTE_OF_CHARACTER |= {chr(256 + index): byte for index, byte in enumerate(_OTHER_BYTES)}


class TokenBytes:
    """Looks up tokens in a `tokenizers.Tokenizer`. Special tokens and unknown ids have no bytes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A tokenizer drops the space before a text's first word. So each token is decoded after `self.word`,
        # which is any token that is a plain word.
        words = (token for token in range(tokenizer.get_vocab_size()) if tokenizer.decode([token]).isalnum())
        self.word_token = next(words, 0)
        self._word_length = len(tokenizer.decode([self.word_token]))
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        text: str = self._tokenizer.decode([self.word_token, token])[self._word_length :]
        if "\ufffd" in text:
            # The token holds part of a character. Only its entry in the vocabulary shows those bytes.
            piece = self._tokenizer.id_to_token(token)
            if match := _BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(match[1])
            if set(piece) <= _BYTE_OF_CHARACTER.keys():
                return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()
