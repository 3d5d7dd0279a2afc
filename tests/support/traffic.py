"""Requests of every kind with transformers' answers, and clients that check each reply against them."""

import itertools
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.support.checkpoints import greedy, random_prompt
from tests.support.generation import logprobs_of, model_search, sample

PATTERN = {"regex": "([a-z]{2}[0-9]){14}"}
LONG = {"max_tokens": 48, "ignore_eos": True}
SAMPLED = {"temperature": 1.0, "seed": 9}
BEAMS = {"n": 3, "max_tokens": 40, "min_tokens": 35, "use_beam_search": True}
# The prompt's length and the request's fields, for each case.
REQUESTS = [
    (150, LONG),
    (33, LONG | {"logprobs": 2}),
    (1, LONG | SAMPLED | {"top_p": 0.9, "repetition_penalty": 1.3}),
    (47, LONG | SAMPLED | {"n": 3, "logprobs": 0}),
    (
        16,
        SAMPLED
        | {"n": 4, "max_tokens": 48, "frequency_penalty": 1.0, "stop": ["e", "!"], "stop_token_ids": [77]},
    ),
    (70, SAMPLED | {"n": 2, "max_tokens": 48, "structured_outputs": PATTERN}),
    (31, BEAMS | {"logprobs": 1}),
    (20, BEAMS | {"structured_outputs": PATTERN, "beam_width_array": [1, 2, 3]}),
]
# The length of each user message, for each conversation. The first grows past 256 tokens, which is one
# link in the chain of prefix hashes.
CONVERSATIONS = [(200, 21, 1, 30), (64, 16, 40, 9), (5, 70, 12)]
TURN = {"max_tokens": 28, "ignore_eos": True, "logprobs": 0}  # log-probs show KV that is only slightly wrong


@dataclass
class Case:
    """A request, with the tokens and the log-probs that each of its choices must have."""

    prompt: list
    fields: dict
    tokens: list
    logprobs: list

    def check(self, cluster, salt="", stream=True):
        fields = self.fields | {"cache_salt": salt}
        if stream:
            choices = cluster.streamed(self.prompt, **fields)
        else:
            choices = cluster.complete(self.prompt, **fields)["choices"]
        assert [choice["token_ids"] for choice in choices] == self.tokens, self.fields
        if "logprobs" in fields:
            for choice, expected in zip(choices, self.logprobs, strict=True):
                assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


def catalogue(model, allowed, decode):
    """A case for each of `REQUESTS`. `allowed` and `decode` are the fixtures of those names."""
    cases = []
    for seed, (prompt_len, fields) in enumerate(REQUESTS):
        prompt = random_prompt(prompt_len, seed)
        mask = allowed(PATTERN) if "structured_outputs" in fields else None
        if "use_beam_search" in fields:
            outputs = [beam.tokens for beam in model_search(model, prompt, fields, decode, mask)]
        else:
            outputs = [
                sample(model, prompt, fields, choice, decode, mask) for choice in range(fields.get("n", 1))
            ]
        logprobs = []
        for output in outputs:
            _, output_logprobs = logprobs_of(model, prompt, output)
            logprobs.append(output_logprobs)
        cases.append(Case(prompt, fields, outputs, logprobs))
    return cases


def make_conversations(model):
    """For each of `CONVERSATIONS`, a case for each turn. Its prompt has every earlier message and answer."""
    conversations = []
    seeds = itertools.count(len(REQUESTS))
    for message_lengths in CONVERSATIONS:
        history = []
        turns = []
        for length in message_lengths:
            prompt = history + random_prompt(length, next(seeds))
            answer = greedy(model, prompt, TURN["max_tokens"], ignore_eos=True)
            _, logprobs = logprobs_of(model, prompt, answer)
            turns.append(Case(prompt, TURN, [answer], [logprobs]))
            history = prompt + answer
        conversations.append(turns)
    return conversations


class InFlight:
    """Sends all the cases at once. Leaving the `with` block waits for the answers and checks them."""

    def __init__(self, cluster, cases):
        salt = uuid.uuid4().hex
        self._pool = ThreadPoolExecutor(len(cases))
        self._checks = [self._pool.submit(case.check, cluster, salt) for case in cases]

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self._pool.shutdown(wait=False)
        if error is None:
            for check in self._checks:
                check.result()


class Clients:
    """Owns `count` threads that each send random cases, one after another, and check the answers.

    With `conversations`, half of a thread's requests are the turns of one conversation after another.
    They stop once the `with` block has ended and `at_least` requests are answered. `choose_cluster` is
    called for each request. The threads write `answered`, and the test may read it at any time.
    """

    def __init__(self, choose_cluster, cases, count, at_least=0, conversations=()):
        self.answered = 0
        self._choose_cluster = choose_cluster
        self._cases = cases
        self._conversations = conversations
        self._at_least = at_least
        self._stop = threading.Event()
        self._counter = itertools.count(1)
        self._pool = ThreadPoolExecutor(count)
        self._clients = [self._pool.submit(self._run, random.Random(seed)) for seed in range(count)]

    def _run(self, rng):
        turns = self._turns(rng)
        while not self._stop.is_set() or self.answered < self._at_least:
            if self._conversations and rng.random() < 0.5:
                case, salt = next(turns)
            else:
                case = rng.choice(self._cases)
                salt = rng.choice(["", uuid.uuid4().hex])  # a new salt misses the cache, so all KV is sent
            case.check(self._choose_cluster(), salt, stream=rng.random() < 0.7)
            self.answered = next(self._counter)

    def _turns(self, rng):
        """Each conversation has a new salt, so a turn can reuse only what the earlier turns have left."""
        while True:
            salt = uuid.uuid4().hex
            for turn in rng.choice(self._conversations):
                yield turn, salt

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error is not None:
            self._at_least = 0
        self._stop.set()
        self._pool.shutdown(wait=False)
        if error is None:
            for client in self._clients:
                client.result()
