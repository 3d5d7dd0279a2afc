"""The fake model's grammar, without threads. Its masks are late whenever the seed says so."""

from functools import partial

import numpy as np

from p2pkv.grammar.events import Compiled, MasksReady
from p2pkv.grammar.masks import Masks
from tests.support.fake_model import FakeMatcher, allowed_after


class FakeGrammars:
    def __init__(self, worker):
        self.open = set()  # the requests that have not been released
        self.times_late = 0
        self._worker = worker
        self._rng = worker.world.rng
        self._building = set()
        self._just_built = set()

    def compile(self, request, grammar, emit):
        self.open.add(request)
        self._later(partial(emit, Compiled(request, FakeMatcher())))

    def masks(self, samples, emit):
        requests = sorted({request for request, matcher in samples if matcher})
        assert self.open.issuperset(requests), "masks were asked for after the release"
        for request in requests:
            odds = 0.05 if request in self._just_built else 0.3
            self._just_built.discard(request)
            if request not in self._building and self._rng.random() < odds:
                self.times_late += 1
                self._building.add(request)
                self._later(partial(self._finish_building, request, emit))
        late = self._building.intersection(requests)
        # A late row allows every token, so using its sample gives a wrong answer.
        bitmask = np.full((len(samples), 1), -1, np.int32)
        for row, (request, matcher) in enumerate(samples):
            if matcher and request not in late:
                bitmask[row] = sum(1 << token for token in allowed_after(matcher.output))
        return Masks(bitmask, late)

    def release(self, request):
        self.open.discard(request)

    def _finish_building(self, request, emit):
        self._building.remove(request)
        self._just_built.add(request)
        emit(MasksReady(request))

    def _later(self, action):
        self._worker.world.after(self._rng.random() ** 3 * 0.4, partial(self._worker.do, action))
