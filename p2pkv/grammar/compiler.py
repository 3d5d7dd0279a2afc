"""Compiles grammars on threads of its own, shortest first, and keeps the ones that were used last."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from p2pkv.grammar.events import Compiled, Emit, GrammarFailed
from p2pkv.grammar.matcher import GrammarMatcher

CACHED_GRAMMARS = 128
MAX_QUEUED = 1024  # distinct grammars that wait for a thread
LARGE_CHARACTERS = 16384


@dataclass(eq=False)
class _Compilation:
    grammar: str
    waiters: dict[str, Emit] = field(default_factory=dict)  # by request

    @property
    def large(self) -> bool:
        return len(self.grammar) > LARGE_CHARACTERS


class Compiler:
    """`submit` and `release` are for the step loop. One lock guards the queue and the cache.

    A compilation cannot be interrupted, so only `large_threads` take large grammars. The other threads stay
    free for small ones. `build` gives a grammar's first matcher, whose `error` says if it does not compile.
    """

    def __init__(self, build: Callable[[str], GrammarMatcher], threads: int, large_threads: int) -> None:
        self._build = build
        self._cache = OrderedDict[str, GrammarMatcher]()
        self._queued: dict[str, _Compilation] = {}  # by grammar
        self._running: dict[str, _Compilation] = {}
        self._by_request: dict[str, _Compilation] = {}
        self._large_threads = large_threads
        self._work_queued = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._serve, name="p2pkv-grammar-compiler", daemon=True).start()

    def submit(self, request: str, grammar: str, emit: Emit) -> None:
        with self._work_queued:
            cached = self._cache.get(grammar)
            if cached and not cached.grammar.retired:
                self._cache.move_to_end(grammar)
                emit(Compiled(request, cached.fork()))
                return
            self._cache.pop(grammar, None)
            compilation = self._running.get(grammar)
            if compilation is None:
                compilation = self._queued.setdefault(grammar, _Compilation(grammar))
            compilation.waiters[request] = emit
            self._by_request[request] = compilation
            if len(self._queued) > MAX_QUEUED:
                self._shed_longest()
            self._work_queued.notify()

    def release(self, request: str) -> None:
        """A grammar that nobody waits for leaves the queue. One that has begun still enters the cache."""
        with self._work_queued:
            if compilation := self._by_request.pop(request, None):
                del compilation.waiters[request]
                if not compilation.waiters:
                    self._queued.pop(compilation.grammar, None)

    def _shed_longest(self) -> None:
        compilation = self._queued.pop(max(self._queued, key=len))
        for request, emit in compilation.waiters.items():
            del self._by_request[request]
            emit(GrammarFailed(request, f"over {MAX_QUEUED} grammars wait to be compiled", refused=False))

    # On the compiler threads.

    def _serve(self) -> None:
        while True:
            self._compile_next()

    def _compile_next(self) -> None:
        with self._work_queued:
            compilation = self._work_queued.wait_for(self._next)
            assert compilation
            grammar = compilation.grammar
            self._running[grammar] = self._queued.pop(grammar)
            self._work_queued.notify()

        matcher = self._build(grammar)

        with self._work_queued:
            del self._running[grammar]
            if not matcher.error():
                self._cache[grammar] = matcher
                if len(self._cache) > CACHED_GRAMMARS:
                    self._cache.popitem(last=False)
            for request, emit in compilation.waiters.items():
                del self._by_request[request]
                if matcher.error():
                    emit(GrammarFailed(request, f"the grammar does not compile: {matcher.error()}"))
                else:
                    emit(Compiled(request, matcher.fork()))

    def _next(self) -> _Compilation | None:
        if not self._queued:
            return None
        shortest = self._queued[min(self._queued, key=len)]
        running_large = sum(compilation.large for compilation in self._running.values())
        if shortest.large and running_large >= self._large_threads:
            return None
        return shortest
