"""Converts prompts to token ids, exactly as transformers does."""

from bisect import bisect_left
from collections.abc import Container
from functools import cache
from itertools import accumulate, islice
from pathlib import Path

from transformers import AutoTokenizer

from p2pkv.protocol.control import fingerprint
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.text.detokenizer import Detokenizer, TokenKind, Vocabulary
from p2pkv_proxy.text.grammars import GrammarChecker

MAX_TOKENS_PER_CHARACTER = 4  # one for each byte
# Prose and code have 3 to 5 bytes a token. So a text that fits the context seldom needs a count in slices.
USUAL_TOKEN_BYTES = 6
SLICE_CHARACTERS = 1 << 14
TOKENS_PER_CUT = 64  # a slice's edge may cut a word or a special token in two, which adds fewer than this


class Tokenizer:
    """Owns the model's tokenizer. Any thread may call it, but only the event loop may use `grammars`.

    `pretrained` is transformers' tokenizer, which also holds the chat template.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self.pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers raises many types
            raise SetupError(f"cannot load the tokenizer in {folder} (see --tokenizer): {error}") from error
        vocab = self.pretrained.get_vocab()
        # Where the files are missing, transformers makes up a tokenizer with little but added tokens.
        if len(vocab.keys() - self.pretrained.get_added_vocab().keys()) <= 1:
            raise SetupError(f"{folder} holds no tokenizer vocabulary; name a tokenizer with --tokenizer")
        self.fingerprint = fingerprint(vocab)
        self._max_token_len = max(map(len, vocab))
        self.grammars = GrammarChecker(self.pretrained)
        self.describe = cache(self._describe)
        self._vocabulary = Vocabulary(self._backend)
        self.special_texts = self._vocabulary.special_texts
        # The first call changes the backend's settings, which must not happen on two threads at once.
        self.encode("", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return tokens

    def encode_and_locate(
        self, text: str, add_special_tokens: bool, offsets: list[int]
    ) -> tuple[list[int], list[int]]:
        """The tokens, and how many of them come before each offset.

        A token that ends just at an offset does not count, since other text behind it could merge with it.
        """
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)

        def end_of(index: int) -> int:
            _, end = encoding.token_to_chars(index) or (0, 0)  # the tokenizer may add a token of its own
            return int(end)

        return encoding.ids, [bisect_left(range(len(encoding)), each, key=end_of) for each in offsets]

    def is_far_too_long(self, text: str, context_len: int, token_limit: int) -> bool:
        """Whether a text surely has over `token_limit` tokens, or is too long for any `context_len` tokens.

        This counts in slices and stops early. Tokenizing a huge text whole would take seconds, and over a
        hundred bytes of memory for each byte of text.
        """
        if len(text) > context_len * self._max_token_len:
            return True
        if len(text.encode()) <= max(token_limit, USUAL_TOKEN_BYTES * context_len):
            return False
        count = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            tokens = self.encode(text[start : start + SLICE_CHARACTERS], add_special_tokens=False)
            count += len(tokens) - TOKENS_PER_CUT
            if count > token_limit:
                return True
        return False

    def decode(self, tokens: list[int]) -> str:
        (text,) = self._backend.decode_batch([tokens], skip_special_tokens=False)  # this releases the GIL
        return str(text)

    def detokenizers(
        self, prompt: list[int], count: int, echoed: bool, shown_special_tokens: Container[int] = ()
    ) -> list[Detokenizer]:
        """A detokenizer for each of a prompt's choices, ready to continue the prompt's text."""
        unprinted = TokenKind.SPECIAL, TokenKind.UNKNOWN
        printed = (token for token in reversed(prompt) if self._vocabulary.kind(token) not in unprinted)
        last_tokens = list(islice(printed, MAX_TOKENS_PER_CHARACTER))
        detokenizers = [Detokenizer(self._vocabulary, shown_special_tokens) for _ in range(count)]
        for detokenizer in detokenizers:
            for token in reversed(last_tokens):
                detokenizer.add(token)
            detokenizer.end_prompt(echoed)
        return detokenizers

    def echo(self, prompt: str | list[int], add_special_tokens: bool) -> tuple[str, list[int]]:
        """A prompt's text, and where each of its tokens starts there."""
        if isinstance(prompt, str):
            # Unlike `encode`, this releases the GIL.
            (encoding,) = self._backend.encode_batch([prompt], add_special_tokens=add_special_tokens)
            starts = (start for start, _ in encoding.offsets)
            return prompt, list(accumulate(starts, max))  # a token that the tokenizer added has the offset 0
        detokenizer = Detokenizer(self._vocabulary, self.special_texts)
        pieces = []
        offsets = []
        for token in prompt:
            pieces.append(detokenizer.add(token))
            offsets.append(detokenizer.offset)
        return "".join(pieces) + detokenizer.end_prompt(echoed=True), offsets

    def _describe(self, token: int) -> tuple[str, bytes]:
        """A name that tells a token from the others, and the bytes that it adds to a text."""
        token_bytes = self._vocabulary.token_bytes.bytes_of(token)
        try:
            name = token_bytes.decode() or self._backend.id_to_token(token) or f"token_id:{token}"
        except UnicodeDecodeError:  # part of a character, in OpenAI's notation
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
        return name, token_bytes
