"""Compiles grammars on threads of its own, and builds each step's masks. Both release the GIL."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

CACHED_GRAMMARS = 128
STACK_BYTES = 16 << 20  # the compiler recurses, and the proxy has tried each grammar with much less


class GrammarError(Exception):
    pass


class GrammarMatcher:
    def __init__(self, inner: LLMatcher, eos_ids: frozenset[int]) -> None:
        self.inner, self.eos_ids = inner, eos_ids

    def advance(self, token: int) -> None:
        if not self.inner.is_stopped():  # with ignore_eos, a complete text goes on with one EOS after another
            self.inner.consume_token(token)

    def fork(self) -> "GrammarMatcher":
        return GrammarMatcher(self.inner.deep_copy(), self.eos_ids)

    def error(self) -> str:
        return self.inner.get_error()


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        """Takes one of transformers' tokenizers. Raises a ValueError if llguidance cannot read it."""
        # With dummy weights the tokenizer may be another model's. Its own EOS then ends a grammar.
        known = sorted(token for token in eos_ids if token < len(tokenizer))
        self._tokenizer = LLTokenizer(
            tokenizer.backend_tokenizer.to_str(),
            n_vocab=max(vocab_size, len(tokenizer)),
            eos_token=known or tokenizer.eos_token_id,
        )
        self._eos_ids = frozenset(token for token in self._tokenizer.eos_tokens if token < vocab_size)
        threading.stack_size(STACK_BYTES)
        self._compilers = ThreadPoolExecutor(2, thread_name_prefix="p2pkv-grammar")
        self._maskers = LLExecutor()
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def compile(self, grammar: str) -> Future[GrammarMatcher]:
        return self._compilers.submit(lambda: self._compiled(grammar).fork())

    def masks(self, matchers: Sequence[object]) -> NDArray[np.int32] | None:
        """A row of bits for each matcher, all set where there is none. None if no row has one."""
        rows = [(each.inner, row) for row, each in enumerate(matchers) if isinstance(each, GrammarMatcher)]
        if not rows:
            return None
        masks = allocate_token_bitmask(len(matchers), self._tokenizer.vocab_size)
        fill_next_token_bitmask_par(self._maskers, rows, masks)
        # A matcher that has failed allows EOS, which would pass a broken text off as finished.
        masks[[row for matcher, row in rows if matcher.is_error()]] = 0
        return masks

    def _compile(self, grammar: str) -> GrammarMatcher:
        matcher = LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        matcher.compute_bitmask()  # the first mask builds lexer states that every copy then has
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return GrammarMatcher(matcher, self._eos_ids)
