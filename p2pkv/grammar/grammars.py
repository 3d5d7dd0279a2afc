"""The step loop's way to llguidance. Other threads do all of the work, and answer with events."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import get_bitmask_shape

from p2pkv.grammar.compiler import Compiler
from p2pkv.grammar.events import Emit
from p2pkv.grammar.masks import MaskBuilder, Masks
from p2pkv.grammar.matcher import CompiledGrammar, GrammarMatcher, Janitor
from p2pkv.protocol.grammar_limits import PARSER_LIMITS

STACK_BYTES = 16 << 20  # the compiler recurses, and the proxy has tried each grammar with much less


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

        cores = min(os.cpu_count() or 1, 32)
        slow_threads = 1 + cores // 16
        threading.stack_size(STACK_BYTES)
        self._janitor = Janitor()
        self._compiler = Compiler(self._first_matcher, slow_threads + 2, slow_threads)
        self._masks = MaskBuilder(self._tokenizer, slow_threads + max(7, cores // 2), slow_threads)

    def compile(self, request: str, grammar: str, emit: Emit) -> None:
        """Emits `Compiled` or `GrammarFailed`, unless the request is released first."""
        self._compiler.submit(request, grammar, emit)

    def masks(self, samples: Sequence[tuple[str, object]], emit: Emit) -> Masks:
        """The masks of one step, given the request and any matcher of each sample. This waits only briefly.

        For each request that is late, it later emits `MasksReady` or `GrammarFailed`. Until then that
        request's matchers must be neither advanced nor forked.
        """
        return self._masks.masks(samples, emit)

    def release(self, request: str) -> None:
        """The request has ended. Drop whatever work for it has not begun."""
        self._compiler.release(request)
        self._masks.release(request)

    def _first_matcher(self, grammar: str) -> GrammarMatcher:
        limits: dict[str, Any] = {**PARSER_LIMITS, "verbose_errors": False}
        parser = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(**limits))
        _, mask_words = get_bitmask_shape(1, self._tokenizer.vocab_size)
        matcher = GrammarMatcher.first(parser, CompiledGrammar(mask_words, self._janitor), self._eos_ids)
        # Every request begins with this mask, so its first token never waits for one.
        started = time.thread_time()
        matcher.build_mask()
        matcher.cost_s = time.thread_time() - started
        return matcher
