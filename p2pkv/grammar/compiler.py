"""Compiles grammars on threads of its own, shortest first, and caches those that were used last."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from p2pkv.grammar.events import Compiled, Emit, GrammarFailed
from p2pkv.grammar.matcher import GrammarMatcher

MAX_CACHED_GRAMMARS = 128
MAX_QUEUED_GRAMMARS = 1024
LARGE_GRAMMAR_CHARACTERS = 16384


@dataclass(eq=False)
class _Compilation:
    grammar: str
    waiting_requests: dict[str, Emit] = field(default_factory=dict)  # by request id

    @property
    def is_large(self) -> bool:
        return len(self.grammar) > LARGE_GRAMMAR_CHARACTERS


class Compiler:
    """Owns the compiler threads, their queue and the cache. The step loop calls `submit` and `release`.

    One lock guards all of its state. Requests for the same grammar share one compilation. A compilation
    cannot be interrupted, so at most `max_large_threads` take large grammars, and the other threads stay
    free for small ones.
    """

    def __init__(
        self, compile_grammar: Callable[[str], GrammarMatcher], num_threads: int, max_large_threads: int
    ) -> None:
        """`compile_grammar` returns a matcher at the grammar's start. Its `error` tells of a failure."""
        self._compile_grammar = compile_grammar
        self._max_large_threads = max_large_threads
        # The grammar's text is the key of these three.
        self._cache = OrderedDict[str, GrammarMatcher]()
        self._queued: dict[str, _Compilation] = {}
        self._running: dict[str, _Compilation] = {}
        self._by_request_id: dict[str, _Compilation] = {}
        self._work_queued = threading.Condition()
        for _ in range(num_threads):
            threading.Thread(target=self._run, name="p2pkv-grammar-compiler", daemon=True).start()

    # On the step loop.

    def submit(self, request_id: str, grammar: str, emit: Emit) -> None:
        with self._work_queued:
            cached = self._cache.get(grammar)
            if cached and cached.grammar.is_reusable:
                self._cache.move_to_end(grammar)
                emit(Compiled(request_id, cached.fork()))
                return
            self._cache.pop(grammar, None)
            compilation = self._running.get(grammar)
            if compilation is None:
                compilation = self._queued.setdefault(grammar, _Compilation(grammar))
            compilation.waiting_requests[request_id] = emit
            self._by_request_id[request_id] = compilation
            if len(self._queued) > MAX_QUEUED_GRAMMARS:
                self._drop_longest_grammar()
            self._work_queued.notify()

    def release(self, request_id: str) -> None:
        """A grammar that no request waits for leaves the queue. One that has begun still enters the cache."""
        with self._work_queued:
            if compilation := self._by_request_id.pop(request_id, None):
                del compilation.waiting_requests[request_id]
                if not compilation.waiting_requests:
                    self._queued.pop(compilation.grammar, None)

    def _drop_longest_grammar(self) -> None:
        """Its requests are not refused, because another worker may have room for them."""
        compilation = self._queued.pop(max(self._queued, key=len))
        reason = f"over {MAX_QUEUED_GRAMMARS} grammars wait to be compiled"
        for request_id, emit in compilation.waiting_requests.items():
            del self._by_request_id[request_id]
            emit(GrammarFailed(request_id, reason, refused=False))

    # On the compiler threads.

    def _run(self) -> None:
        while True:
            self._compile_next()

    def _compile_next(self) -> None:
        with self._work_queued:
            compilation = self._work_queued.wait_for(self._next_runnable)
            assert compilation
            grammar = compilation.grammar
            self._running[grammar] = self._queued.pop(grammar)
            self._work_queued.notify()  # another thread may be able to take the next one

        matcher = self._compile_grammar(grammar)
        error = matcher.error()

        with self._work_queued:
            del self._running[grammar]
            if not error:
                self._cache[grammar] = matcher
                if len(self._cache) > MAX_CACHED_GRAMMARS:
                    self._cache.popitem(last=False)
            for request_id, emit in compilation.waiting_requests.items():
                del self._by_request_id[request_id]
                if error:
                    emit(GrammarFailed(request_id, f"the grammar does not compile: {error}"))
                else:
                    emit(Compiled(request_id, matcher.fork()))

    def _next_runnable(self) -> _Compilation | None:
        if not self._queued:
            return None
        shortest = self._queued[min(self._queued, key=len)]
        num_large_running = sum(compilation.is_large for compilation in self._running.values())
        if shortest.is_large and num_large_running >= self._max_large_threads:
            return None
        return shortest
