"""The step loop's interface to llguidance. Other threads do all of the work, and answer with events."""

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
from p2pkv.grammar.matcher import CompiledGrammar, GrammarMatcher, ParserDisposer
from p2pkv.protocol.grammar_limits import PARSER_LIMITS

# llguidance's compiler recurses. The proxy has already compiled each grammar with a much smaller stack.
THREAD_STACK_BYTES = 16 << 20


class Grammars:
    """Owns a worker's grammar compiler and mask builder. Only the step loop may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        """Takes one of transformers' tokenizers. Raises a ValueError if llguidance cannot read it."""
        # With dummy weights the tokenizer may be another model's. Its own EOS then ends a grammar.
        known_eos_ids = sorted(token for token in eos_ids if token < len(tokenizer))
        self._tokenizer = LLTokenizer(
            tokenizer.backend_tokenizer.to_str(),
            n_vocab=max(vocab_size, len(tokenizer)),
            eos_token=known_eos_ids or tokenizer.eos_token_id,
        )
        self._eos_ids = frozenset(token for token in self._tokenizer.eos_tokens if token < vocab_size)

        num_cores = min(os.cpu_count() or 1, 32)
        num_slow_threads = 1 + num_cores // 16  # the most threads on large grammars, and on slow masks
        threading.stack_size(THREAD_STACK_BYTES)
        self._disposer = ParserDisposer()
        self._compiler = Compiler(
            self._compile_grammar, num_threads=num_slow_threads + 2, max_large_threads=num_slow_threads
        )
        self._mask_builder = MaskBuilder(
            self._tokenizer,
            num_threads=num_slow_threads + max(7, num_cores // 2),
            max_slow_threads=num_slow_threads,
        )

    def compile(self, request_id: str, grammar: str, emit: Emit) -> None:
        """Emits `Compiled` or `GrammarFailed`, unless the request is released first."""
        self._compiler.submit(request_id, grammar, emit)

    def masks(self, samples: Sequence[tuple[str, object]], emit: Emit) -> Masks:
        """Return one step's masks, after a brief wait. A sample is a request id, and a matcher or None.

        For each request that is late, it later emits `MasksReady` or `GrammarFailed`. Until then that
        request's matchers must be neither advanced nor forked.
        """
        return self._mask_builder.masks(samples, emit)

    def release(self, request_id: str) -> None:
        """The request has ended. Drop whatever work for it has not begun."""
        self._compiler.release(request_id)
        self._mask_builder.release(request_id)

    def _compile_grammar(self, grammar: str) -> GrammarMatcher:
        """Runs on a compiler thread, and returns a matcher at the start of the grammar."""
        limits: dict[str, Any] = {**PARSER_LIMITS, "verbose_errors": False}
        parser = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(**limits))
        _, num_mask_words = get_bitmask_shape(1, self._tokenizer.vocab_size)
        compiled_grammar = CompiledGrammar(num_mask_words, self._disposer)
        matcher = GrammarMatcher.at_start(parser, compiled_grammar, self._eos_ids)
        # Every request begins with this mask, so its first token never waits for one.
        started = time.thread_time()
        matcher.build_mask()
        matcher.forecast_s = time.thread_time() - started
        return matcher
