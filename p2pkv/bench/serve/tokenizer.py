"""The load tester's tokenizer, and random texts of an exact length in its tokens."""

import random
from collections.abc import Sequence
from functools import cached_property

from p2pkv.bench.serve.prompts import Message
from p2pkv.protocol.errors import SetupError

_ANSWER_MARK = "p2pkv-answer-mark"


class Tokenizer:
    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer  # the import takes seconds, so it comes after the flag checks

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        except Exception as error:  # transformers raises many types
            raise SetupError(f"cannot load the tokenizer {name!r}; --tokenizer names one. {error}") from error

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """Every token that is not special."""
        special_ids = set(self._tokenizer.all_special_ids) | set(self._tokenizer.added_tokens_decoder)
        return sorted(set(self._tokenizer.get_vocab().values()) - special_ids)

    @cached_property
    def letter_ids(self) -> list[int]:
        """The tokens of ASCII letters. Others may change when they are decoded and encoded again."""
        texts = self._tokenizer.batch_decode([[token_id] for token_id in self.ordinary_ids])
        letter_ids = [
            token_id
            for token_id, text in zip(self.ordinary_ids, texts, strict=True)
            if text.isascii() and text.strip().isalpha()
        ]
        if not letter_ids:
            raise SetupError("the tokenizer has no tokens of plain letters to make prompts from")
        return letter_ids

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def count_tokens(self, text: str, add_special_tokens: bool = False) -> int:
        return len(self.encode(text, add_special_tokens))

    def require_chat_template(self) -> None:
        if not self.has_chat_template:
            raise SetupError("the tokenizer has no chat template for the prompts; pass --skip-chat-template")

    def apply_chat_template(self, messages: Sequence[Message]) -> str:
        from jinja2 import TemplateError

        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise SetupError(f"the tokenizer's chat template refuses a conversation: {error}") from error
        return str(text)

    def template_after_answer(self, question: str) -> str:
        """The chat template's text from the end of one answer to the start of the next."""
        messages = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": _ANSWER_MARK},
            {"role": "user", "content": question},
        ]
        _, mark, text = self.apply_chat_template(messages).partition(_ANSWER_MARK)
        if not mark:
            raise SetupError("the tokenizer's chat template leaves out earlier answers")
        return text


class RandomText:
    """Generates random texts of an exact length in tokens."""

    def __init__(self, tokenizer: Tokenizer, rng: random.Random) -> None:
        self._tokenizer = tokenizer
        self._rng = rng

    def generate(self, num_tokens: int, prefix: str = "") -> str:
        """Neighbouring tokens may merge when the text is encoded, so it is cut or extended until it fits."""
        tokenizer = self._tokenizer
        token_ids = tokenizer.encode(prefix)
        for _ in range(32):
            num_missing = max(0, num_tokens - len(token_ids))
            token_ids = token_ids[:num_tokens] + self._rng.choices(tokenizer.letter_ids, k=num_missing)
            text = tokenizer.decode(token_ids)
            token_ids = tokenizer.encode(text)
            if len(token_ids) == num_tokens:
                break
        return text
