"""Requests of every kind with transformers' answers, and clients that check each reply against them."""

import itertools
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.generation import logprobs_of, model_search, sample

PATTERN = {"regex": "([a-z]{2}[0-9]){14}"}
LONG = {"max_tokens": 48, "ignore_eos": True}
WARM = {"temperature": 1.0, "seed": 9}
BEAMS = {"n": 3, "max_tokens": 40, "min_tokens": 35, "use_beam_search": True}
KINDS = [
    LONG,
    LONG | {"logprobs": 2},
    LONG | WARM | {"top_p": 0.9, "repetition_penalty": 1.3},
    LONG | WARM | {"n": 3, "logprobs": 0},
    WARM | {"n": 4, "max_tokens": 48, "frequency_penalty": 1.0, "stop": ["e", "!"], "stop_token_ids": [77]},
    WARM | {"n": 2, "max_tokens": 48, "structured_outputs": PATTERN},
    BEAMS | {"logprobs": 1},
    BEAMS | {"structured_outputs": PATTERN, "beam_width_array": [1, 2, 3]},
]


@dataclass
class Case:
    prompt: list
    fields: dict
    tokens: list
    logprobs: list

    def check(self, cluster, salt="", stream=True):
        fields = self.fields | {"cache_salt": salt}
        choices = (
            cluster.streamed(self.prompt, **fields)
            if stream
            else cluster.complete(self.prompt, **fields)["choices"]
        )
        assert [choice["token_ids"] for choice in choices] == self.tokens, self.fields
        for choice, expected in zip(choices, self.logprobs, strict=True) if "logprobs" in fields else []:
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


def catalogue(model, allowed, decode):
    cases = []
    for seed, (fields, length) in enumerate(zip(KINDS, [150, 33, 1, 47, 16, 70, 31, 20], strict=True)):
        prompt, mask = (
            random_prompt(length, seed),
            allowed(PATTERN) if "structured_outputs" in fields else None,
        )
        if "use_beam_search" in fields:
            tokens = [beam.tokens for beam in model_search(model, prompt, fields, decode, mask)]
        else:
            tokens = [
                sample(model, prompt, fields, choice, decode, mask) for choice in range(fields.get("n", 1))
            ]
        cases.append(Case(prompt, fields, tokens, [logprobs_of(model, prompt, each)[1] for each in tokens]))
    return cases


class InFlight:
    """Each case once, at the same time. Leaving the `with` block waits for the answers and checks them."""

    def __init__(self, cluster, cases):
        self._pool, salt = ThreadPoolExecutor(len(cases)), uuid.uuid4().hex
        self._replies = [self._pool.submit(case.check, cluster, salt) for case in cases]

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self._pool.shutdown(wait=False)
        for reply in self._replies if error is None else []:
            reply.result()


class Clients:
    """Send random cases one after another, until the `with` block ends and `at_least` are answered."""

    def __init__(self, door, cases, count, at_least=0):
        self.answered, self._door, self._cases, self._at_least = 0, door, cases, at_least
        self._stop, self._counter, self._pool = (
            threading.Event(),
            itertools.count(1),
            ThreadPoolExecutor(count),
        )
        self._clients = [self._pool.submit(self._run, random.Random(seed)) for seed in range(count)]

    def _run(self, chance):
        while not self._stop.is_set() or self.answered < self._at_least:
            salt = chance.choice(["", uuid.uuid4().hex])  # half of them move all their KV
            chance.choice(self._cases).check(self._door(), salt, stream=chance.random() < 0.7)
            self.answered = next(self._counter)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self._at_least *= error is None
        self._stop.set()
        self._pool.shutdown(wait=False)
        for client in self._clients if error is None else []:
            client.result()
