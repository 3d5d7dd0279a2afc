"""Stands in for the grammar threads. It allows every token, and is late whenever the seed says so."""

from dataclasses import dataclass, field, replace
from functools import partial

from p2pkv.grammar.events import Compiled, MasksReady
from p2pkv.grammar.masks import Masks


@dataclass
class Matcher:
    eos_ids: frozenset[int] = field(default_factory=frozenset)

    def advance(self, token):
        pass

    def fork(self):
        return replace(self)


class Grammars:
    def __init__(self, worker):
        self.open = set()  # the requests that have not been released
        self.times_late = 0
        self._worker = worker
        self._chance = worker.world.chance
        self._building = set()
        self._built = set()

    def compile(self, request, grammar, emit):
        self.open.add(request)
        self._later(partial(emit, Compiled(request, Matcher())))

    def masks(self, samples, emit):
        requests = sorted({request for request, matcher in samples if matcher})
        assert self.open.issuperset(requests), "masks were asked for after the release"
        for request in requests:
            odds = 0.05 if request in self._built else 0.3
            self._built.discard(request)
            if request not in self._building and self._chance.random() < odds:
                self.times_late += 1
                self._building.add(request)
                self._later(partial(self._finish, request, emit))
        return Masks(None, self._building.intersection(requests))

    def release(self, request):
        self.open.discard(request)

    def _finish(self, request, emit):
        self._building.remove(request)
        self._built.add(request)
        emit(MasksReady(request))

    def _later(self, action):
        self._worker.world.after(self._chance.random() ** 3 * 0.4, partial(self._worker.do, action))
