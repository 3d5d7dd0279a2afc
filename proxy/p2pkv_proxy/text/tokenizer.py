"""Prompts and conversations to token ids, exactly as transformers makes them."""

import inspect
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from p2pkv.protocol.control import fingerprint
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.spelling import Spelling
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.text.detokenizer import Detokenizer
from p2pkv_proxy.text.grammars import GrammarChecker


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # transformers raises many types
            raise SetupError(f"cannot load the tokenizer in {folder} (see --tokenizer): {error}") from error
        vocab = self._tokenizer.get_vocab()
        special = {
            token for token, added in self._backend.get_added_tokens_decoder().items() if added.special
        }
        if len(vocab.keys() - self._tokenizer.get_added_vocab().keys()) <= 1:  # made up, for lack of files
            raise SetupError(f"{folder} holds no tokenizer vocabulary; name a tokenizer with --tokenizer")
        self.fingerprint = fingerprint(vocab)
        self.grammars = GrammarChecker(self._tokenizer)
        self.describe = cache(self._describe)
        self._spelling = Spelling(self._backend)
        self._known = frozenset(vocab.values())
        self._printable = self._known - special
        self._longest_token = max(map(len, vocab))
        self._reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        # The first call changes the backend's settings, which must not happen on two threads at once.
        self.encode("", add_special_tokens=False, context=1)

    def encode(self, text: str, add_special_tokens: bool, context: int) -> list[int]:
        if len(text) > context * self._longest_token:  # tokenizing it first would take seconds
            message = (
                f"a prompt of {len(text)} characters exceeds the maximum context length, {context} tokens"
            )
            raise ApiError(400, message, code="context_length_exceeded")
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return tokens

    def render(
        self, messages: list[dict[str, Any]], options: dict[str, bool], variables: dict[str, Any]
    ) -> str:
        """Apply the chat template. Clients give it `variables`, and never replace or reconfigure it."""
        template = self._tokenizer.chat_template
        if not template:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
        if reserved := sorted(variables.keys() & self._reserved):
            raise ApiError(400, f"chat_template_kwargs may not set {reserved[0]}", "chat_template_kwargs")
        if "developer" not in str(template):  # OpenAI's newer name for the system role
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        try:
            text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **options, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(400, f"the chat template refused the messages: {error}", "messages") from error
        return text

    def detokenizer(self, after: list[int]) -> Detokenizer:
        return Detokenizer(self._backend.decode, self._printable, after)

    def echo(self, prompt: str | list[int], add_special_tokens: bool) -> tuple[str, list[int]]:
        """A prompt's text, and where each of its tokens starts there."""
        if isinstance(prompt, str):
            spans = self._backend.encode(prompt, add_special_tokens=add_special_tokens).offsets
            return prompt, list(accumulate((start for start, _ in spans), max))  # an added token has (0, 0)
        detokenizer = Detokenizer(partial(self._backend.decode, skip_special_tokens=False), self._known, [])
        pieces = [detokenizer.add([token], at == len(prompt)) for at, token in enumerate(prompt, 1)]
        return "".join(pieces), [0, *accumulate(map(len, pieces[:-1]))]

    def _describe(self, token: int) -> tuple[str, bytes]:
        """A name that tells a token from the others, and the bytes that it adds to a text."""
        spelling = self._spelling.spell(token)
        try:
            name = spelling.decode() or self._backend.id_to_token(token) or f"token_id:{token}"
        except UnicodeDecodeError:  # part of a character, in OpenAI's notation
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
        return name, spelling
