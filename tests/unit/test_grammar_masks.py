"""The mask threads, with the real llguidance: right masks, fair shares, and the budget."""

import json
import os
import queue
import random
import sys
import threading
import time

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from p2pkv.grammar import mask_request, masks
from p2pkv.grammar.batch import Stopwatch
from p2pkv.grammar.events import GrammarFailed, MasksReady
from p2pkv.grammar.grammars import Grammars
from p2pkv.grammar.matcher import GrammarMatcher
from p2pkv.protocol.grammar_limits import PARSER_LIMITS
from tests.support import checkpoints
from tests.support.checkpoints import EOS, VOCAB
from tests.support.cluster import wait_for
from tests.support.slow_grammars import AMBIGUOUS, very_ambiguous

TOKENIZER = checkpoints.tokenizer()
(LETTER,) = TOKENIZER.encode("a")
(LONG_TOKEN,) = TOKENIZER.encode(" continues")
LETTERS = "start: /[a-z]+/"
TIMEOUT_S = 60


class Client:
    """Calls the grammar threads for one request, as the step loop would."""

    def __init__(self, grammars, request_id, grammar):
        self.grammars = grammars
        self.request_id = request_id
        self.events = queue.SimpleQueue()
        grammars.compile(request_id, grammar, self.events.put)
        self.matcher = self.next_event().matcher

    def next_event(self):
        return self.events.get(timeout=TIMEOUT_S)

    def ask(self, matchers):
        return self.grammars.masks([(self.request_id, matcher) for matcher in matchers], self.events.put)

    def masks(self, matchers):
        """Wait for the masks, however late they are. Returns the event instead if the request fails."""
        while True:
            result = self.ask(matchers)
            if not result.late:
                return result.bits
            event = self.next_event()
            if isinstance(event, GrammarFailed):
                return event

    def step(self, token):
        self.matcher.advance([token])
        return self.masks([self.matcher])


def allowed_by(mask):
    bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


@pytest.fixture
def grammars(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    return Grammars(TOKENIZER, VOCAB, frozenset(EOS))


@pytest.fixture
def stuck(monkeypatch):
    """Put a matcher in this dict, and its mask burns CPU time until the test ends, as one long call does.

    Once that mask has begun, the matcher's value is the id of the thread that is stuck.
    """
    thread_ids = {}
    test_ended = threading.Event()
    build_mask = GrammarMatcher.build_mask

    def build_mask_slowly(matcher):
        if matcher in thread_ids:
            thread_ids[matcher] = threading.get_native_id()
            while not test_ended.wait(0.001):
                sum(range(10_000))
        build_mask(matcher)

    monkeypatch.setattr(GrammarMatcher, "build_mask", build_mask_slowly)
    yield thread_ids
    test_ended.set()


@pytest.mark.parametrize("seed", range(3))
def test_after_any_forks_and_tokens_each_mask_is_that_of_a_fresh_parser(grammars, seed):
    grammar = 'start: value\nvalue: "[" value ("," value)* "]" | /[a-f]{1,9}/'
    vocabulary = LLTokenizer(TOKENIZER.backend_tokenizer.to_str(), n_vocab=VOCAB, eos_token=EOS)

    def allowed_after(tokens):
        parser = LLMatcher(vocabulary, grammar)
        assert all(parser.consume_token(token) for token in tokens)
        return np.flatnonzero(np.frombuffer(parser.compute_logit_bias(), np.uint8)).tolist()

    rng = random.Random(seed)
    client = Client(grammars, "r", grammar)
    histories = {client.matcher: []}
    for _ in range(12):
        for parent in rng.choices(list(histories), k=4):
            histories[parent.fork()] = histories[parent][:]
        del histories[rng.choice(list(histories))]
        for matcher, tokens in histories.items():
            for _ in range(rng.randint(0, 3)):
                tokens.append(rng.choice(allowed_after(tokens)))
                matcher.advance([tokens[-1]])
        asked = [matcher for matcher in histories if rng.random() < 0.7] or list(histories)
        for matcher, mask in zip(asked, client.masks(asked), strict=True):
            assert allowed_by(mask) == allowed_after(histories[matcher])


def test_an_ambiguous_grammar_runs_out_of_budget_while_another_request_is_served(grammars, monkeypatch):
    monkeypatch.setattr(mask_request, "BUDGET_PER_TOKEN_S", 0.005)
    monkeypatch.setattr(mask_request, "MAX_BUDGET_S", 0.2)
    slow = Client(grammars, "slow", AMBIGUOUS)
    ordinary = Client(grammars, "ordinary", LETTERS)
    samples = [slow.matcher.fork() for _ in range(2)]
    event = None
    while not isinstance(event, GrammarFailed):
        for matcher in samples:
            matcher.advance([LONG_TOKEN])
        late = slow.ask(samples).late
        assert LETTER in allowed_by(ordinary.step(LETTER)[0])
        event = slow.next_event() if late else None
    assert event.refused
    assert "the grammar is too slow to follow" in event.reason


def test_an_object_of_600_optional_properties_is_within_the_budget(grammars):
    properties = {f"property_{number}": {"type": "integer"} for number in range(600)}
    client = Client(grammars, "r", LLMatcher.grammar_from_json_schema({"properties": properties}))
    mask = client.masks([client.matcher])
    for token in TOKENIZER.encode(json.dumps(dict.fromkeys(list(properties)[::40], 7))):
        assert token in allowed_by(mask[0])
        mask = client.step(token)
    assert allowed_by(mask[0]) == EOS


def test_time_in_which_the_process_does_not_run_is_not_charged():
    stopwatch = Stopwatch()
    process_started = time.process_time()
    time.sleep(0.2)
    assert stopwatch.elapsed_s() <= time.process_time() - process_started + 0.01


def test_calls_that_never_return_fail_their_requests_and_give_up_their_threads(grammars, stuck, monkeypatch):
    monkeypatch.setattr(masks, "MAX_BUDGET_S", 0.1)
    # Ten distinct grammars are more than the pool's eight threads.
    clients = [Client(grammars, str(number), LETTERS + " " * number) for number in range(10)]
    for client in clients:
        stuck[client.matcher] = None
        client.matcher.advance([LETTER])
        assert client.ask([client.matcher]).late == {client.request_id}
    for client in clients:
        assert "too slow to follow" in client.next_event().reason
    # Even the same grammar is served, by a new compilation whose lexer is free.
    assert LETTER in allowed_by(Client(grammars, "later", LETTERS).step(LETTER)[0])
    if sys.platform == "linux":
        assert {os.getpriority(os.PRIO_PROCESS, thread) for thread in stuck.values()} == {19}


def test_a_request_that_waits_behind_a_stuck_call_on_its_grammar_fails_over(grammars, stuck, monkeypatch):
    monkeypatch.setattr(masks, "MAX_BUDGET_S", 0.1)
    culprit = Client(grammars, "culprit", LETTERS)
    bystander = Client(grammars, "bystander", LETTERS)
    stuck[culprit.matcher] = None
    for client in culprit, bystander:
        client.matcher.advance([LETTER])
        assert client.ask([client.matcher]).late == {client.request_id}
        wait_for(lambda: stuck[culprit.matcher], "the culprit's mask to begin")
    assert culprit.next_event().refused
    event = bystander.next_event()
    assert not event.refused
    assert event.unrelated


def test_slow_requests_share_one_thread_and_a_released_one_is_dropped(grammars, stuck, monkeypatch):
    monkeypatch.setattr(masks, "MAX_BUDGET_S", 1e9)
    first, second = (Client(grammars, str(ways), very_ambiguous(ways)) for ways in (20, 21))
    for client in first, second:
        client.step(LONG_TOKEN)
        while grammars._mask_builder._requests[client.request_id]._step_cost_s <= mask_request.SLOW_STEP_S:
            client.step(LONG_TOKEN)
    for client in first, second:
        stuck[client.matcher] = None
        client.matcher.advance([LETTER])
        assert client.ask([client.matcher]).late
        wait_for(lambda: stuck[first.matcher], "the first mask to begin")

    ordinary = Client(grammars, "ordinary", LETTERS)
    for _ in range(20):
        assert LETTER in allowed_by(ordinary.step(LETTER)[0])
    assert second.matcher.pending_tokens
    grammars.release(second.request_id)
    assert second.request_id not in {request.id for request in grammars._mask_builder._queue}


def test_a_late_request_is_told_when_its_masks_are_ready(grammars, monkeypatch):
    monkeypatch.setattr(masks, "MAX_WAIT_S", -1)
    client = Client(grammars, "r", LETTERS)
    for _ in range(2000):  # as when a request is restored
        client.matcher.advance([LETTER])
    assert client.ask([client.matcher]) == (None, {"r"})
    assert client.next_event() == MasksReady("r")
    assert LETTER in allowed_by(client.ask([client.matcher]).bits[0])


def test_a_restored_request_and_a_full_batch_of_others_each_get_their_own_mask(grammars):
    grammar = "start: /(aaab)*/"
    (other_letter,) = TOKENIZER.encode("b")
    cycle = [LETTER, LETTER, LETTER, other_letter]
    lengths = [3003] + [1 + number % 4 for number in range(masks.MAX_BATCH_SIZE + 10)]
    client = Client(grammars, "r", f'%llguidance {{"no_forcing": true}}\n{grammar}')
    matchers = [client.matcher.fork() for _ in lengths]
    for matcher, length in zip(matchers, lengths, strict=True):
        for position in range(length):
            matcher.advance([cycle[position % 4]])
    for mask, length in zip(client.masks(matchers), lengths, strict=True):
        assert {LETTER, other_letter} & set(allowed_by(mask)) == {cycle[length % 4]}


def test_a_lexer_that_one_request_breaks_does_not_stay_in_the_cache(grammars, monkeypatch):
    """Each further letter takes a new state of the lexer, which all of a grammar's requests share."""
    monkeypatch.setitem(PARSER_LIMITS, "max_lexer_states", 200)
    grammar = "start: /a{1,150}b{1,900}c/"
    (other_letter,) = TOKENIZER.encode("b")
    greedy = Client(grammars, "greedy", grammar)
    for token in [LETTER, *[other_letter] * 900]:
        if not greedy.step(token).any():
            break
    assert "too many states" in greedy.matcher.error()
    assert LETTER in allowed_by(Client(grammars, "modest", grammar).step(LETTER)[0])
