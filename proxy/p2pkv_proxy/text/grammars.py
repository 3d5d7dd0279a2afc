"""Turns a schema, regex, choice or grammar into llguidance's form, and proves that it compiles."""

from functools import lru_cache
from typing import Any, Literal

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

CACHED_GRAMMARS = 128


class GrammarChecker:
    """Workers compile for themselves. Doing it here first makes a bad grammar a 400, before any stream."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = LLTokenizer(
                tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id
            )
        except ValueError as error:
            self._tokenizer = f"llguidance cannot read this model's tokenizer: {error}"
        self.check = lru_cache(CACHED_GRAMMARS)(self._check)

    def _check(self, kind: Literal["json", "regex", "choice", "grammar"], text: str) -> str:
        """Raises a ValueError that names the fault."""
        if isinstance(self._tokenizer, str):
            raise ValueError(self._tokenizer)
        grammar = grammar_from(kind, text)
        matcher = LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        matcher.compute_bitmask()  # finds a grammar that no text satisfies
        if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise ValueError(faults[0])
        return grammar
