"""The worker's queue of grammars to compile. Each compilation lasts until the test lets it end."""

import queue
import threading

import pytest

from p2pkv.grammar.compiler import LARGE_GRAMMAR_CHARACTERS, MAX_QUEUED_GRAMMARS, Compiler
from p2pkv.grammar.events import Compiled, GrammarFailed
from p2pkv.grammar.grammars import Grammars
from tests.support import checkpoints

LARGE_GRAMMARS = [f'start: "{number}"' + " " * LARGE_GRAMMAR_CHARACTERS for number in range(8)]
SMALL_GRAMMAR = 'start: "small"'
TIMEOUT_S = 30


class GatedCompiler:
    """The real compiler with two threads. A compilation waits until the test calls `finish` for it."""

    def __init__(self, compile_grammar):
        self.started = queue.SimpleQueue()
        self.events = queue.SimpleQueue()
        self._gates = {}  # by grammar
        self._compile_grammar = compile_grammar
        self._compiler = Compiler(self._compile_when_allowed, num_threads=2, max_large_threads=1)
        self.release = self._compiler.release

    def submit(self, request_id, grammar):
        self._gates.setdefault(grammar, threading.Event())
        self._compiler.submit(request_id, grammar, self.events.put)

    def start(self, request_id, grammar):
        self.submit(request_id, grammar)
        assert self.started.get(timeout=TIMEOUT_S) == grammar

    def finish(self, grammar):
        self._gates.setdefault(grammar, threading.Event()).set()

    def next_event(self):
        return self.events.get(timeout=TIMEOUT_S)

    def _compile_when_allowed(self, grammar):
        self.started.put(grammar)
        self._gates[grammar].wait()
        return self._compile_grammar(grammar)


@pytest.fixture(scope="module")
def grammars():
    return Grammars(checkpoints.tokenizer(), checkpoints.VOCAB, frozenset(checkpoints.EOS))


@pytest.fixture
def compiler(grammars):
    return GatedCompiler(grammars._compile_grammar)


def test_a_small_grammar_does_not_wait_for_large_ones(compiler):
    compiler.start("large 0", LARGE_GRAMMARS[0])
    for number in range(1, 8):
        compiler.submit(f"large {number}", LARGE_GRAMMARS[number])
    compiler.start("small", SMALL_GRAMMAR)
    compiler.finish(SMALL_GRAMMAR)
    assert compiler.next_event().request_id == "small"
    assert compiler.started.empty()


def test_grammars_whose_requests_have_gone_are_not_compiled(compiler):
    compiler.start("large 0", LARGE_GRAMMARS[0])
    for number in range(1, 8):
        compiler.submit(f"large {number}", LARGE_GRAMMARS[number])
    compiler.submit("patient", LARGE_GRAMMARS[7])
    for number in range(8):
        compiler.release(f"large {number}")
        compiler.finish(LARGE_GRAMMARS[number])
    assert compiler.next_event().request_id == "patient"
    assert compiler.started.get_nowait() == LARGE_GRAMMARS[7]
    assert compiler.started.empty()
    assert compiler.events.empty()


def test_requests_share_one_compilation_and_each_gets_its_own_matcher(compiler):
    compiler.start("first", SMALL_GRAMMAR)
    compiler.submit("meanwhile", SMALL_GRAMMAR)
    compiler.finish(SMALL_GRAMMAR)
    events = [compiler.next_event(), compiler.next_event()]
    compiler.submit("later", SMALL_GRAMMAR)
    events.append(compiler.next_event())
    assert [event.request_id for event in events] == ["first", "meanwhile", "later"]
    assert len({event.matcher for event in events}) == 3
    assert compiler.started.empty()


def test_a_full_queue_drops_its_longest_grammar_and_lets_it_try_elsewhere(compiler):
    compiler.start("large 0", LARGE_GRAMMARS[0])
    compiler.start("small", SMALL_GRAMMAR)
    compiler.submit("large 1", LARGE_GRAMMARS[1])
    for number in range(MAX_QUEUED_GRAMMARS):
        assert compiler.events.empty()
        compiler.submit(str(number), f'start: "{number}"')
    failure = compiler.next_event()
    assert failure.request_id == "large 1"
    assert not failure.refused
    assert f"over {MAX_QUEUED_GRAMMARS} grammars wait" in failure.reason


def test_a_grammar_that_does_not_compile_is_refused(compiler):
    compiler.finish("start: missing")
    compiler.submit("bad", "start: missing")
    failure = compiler.next_event()
    assert isinstance(failure, GrammarFailed)
    assert failure.refused
    assert "does not compile" in failure.reason
    assert "missing" in failure.reason
    compiler.finish(SMALL_GRAMMAR)
    compiler.submit("good", SMALL_GRAMMAR)
    assert isinstance(compiler.next_event(), Compiled)
