"""The worker's queue of grammars to compile. Each compilation lasts until the test lets it end."""

import queue
import threading
from collections import defaultdict

import pytest

from p2pkv.grammar.compiler import LARGE_CHARACTERS, MAX_QUEUED, Compiler
from p2pkv.grammar.events import Compiled, GrammarFailed
from p2pkv.grammar.grammars import Grammars
from tests.support import checkpoints

LARGE = [f'start: "{number}"' + " " * LARGE_CHARACTERS for number in range(8)]
SMALL = 'start: "small"'
TIMEOUT_S = 30


class GatedCompiler:
    def __init__(self, build):
        self.started = queue.SimpleQueue()
        self.events = queue.SimpleQueue()
        self._gates = defaultdict(threading.Event)
        self._build = build
        self._compiler = Compiler(self._build_when_allowed, threads=2, large_threads=1)
        self.release = self._compiler.release

    def submit(self, request, grammar):
        self._gates[grammar]  # made here, so that two threads do not each make one
        self._compiler.submit(request, grammar, self.events.put)

    def start(self, request, grammar):
        self.submit(request, grammar)
        assert self.started.get(timeout=TIMEOUT_S) == grammar

    def finish(self, grammar):
        self._gates[grammar].set()

    def next_event(self):
        return self.events.get(timeout=TIMEOUT_S)

    def _build_when_allowed(self, grammar):
        self.started.put(grammar)
        self._gates[grammar].wait()
        return self._build(grammar)


@pytest.fixture(scope="module")
def grammars():
    return Grammars(checkpoints.tokenizer(), checkpoints.VOCAB, frozenset(checkpoints.EOS))


@pytest.fixture
def compiler(grammars):
    return GatedCompiler(grammars._first_matcher)


def test_a_small_grammar_does_not_wait_for_large_ones(compiler):
    compiler.start("large 0", LARGE[0])
    for number in range(1, 8):
        compiler.submit(f"large {number}", LARGE[number])
    compiler.start("small", SMALL)
    compiler.finish(SMALL)
    assert compiler.next_event().request == "small"
    assert compiler.started.empty()


def test_grammars_whose_requests_have_gone_are_not_compiled(compiler):
    compiler.start("large 0", LARGE[0])
    for number in range(1, 8):
        compiler.submit(f"large {number}", LARGE[number])
    compiler.submit("patient", LARGE[7])
    for number in range(8):
        compiler.release(f"large {number}")
        compiler.finish(LARGE[number])
    assert compiler.next_event().request == "patient"
    assert compiler.started.get_nowait() == LARGE[7]
    assert compiler.started.empty() and compiler.events.empty()


def test_requests_share_one_compilation_and_each_gets_its_own_matcher(compiler):
    compiler.start("first", SMALL)
    compiler.submit("meanwhile", SMALL)
    compiler.finish(SMALL)
    events = [compiler.next_event(), compiler.next_event()]
    compiler.submit("later", SMALL)
    events.append(compiler.next_event())
    assert [event.request for event in events] == ["first", "meanwhile", "later"]
    assert len({event.matcher for event in events}) == 3
    assert compiler.started.empty()


def test_a_full_queue_sheds_its_longest_grammar_and_lets_it_try_elsewhere(compiler):
    compiler.start("large 0", LARGE[0])
    compiler.start("small", SMALL)
    compiler.submit("large 1", LARGE[1])
    for number in range(MAX_QUEUED):
        assert compiler.events.empty()
        compiler.submit(str(number), f'start: "{number}"')
    failure = compiler.next_event()
    assert (failure.request, failure.refused) == ("large 1", False)
    assert f"over {MAX_QUEUED} grammars wait" in failure.reason


def test_a_grammar_that_does_not_compile_is_refused(compiler):
    compiler.finish("start: missing")
    compiler.submit("bad", "start: missing")
    failure = compiler.next_event()
    assert isinstance(failure, GrammarFailed) and failure.refused
    assert "does not compile" in failure.reason and "missing" in failure.reason
    compiler.finish(SMALL)
    compiler.submit("good", SMALL)
    assert isinstance(compiler.next_event(), Compiled)
