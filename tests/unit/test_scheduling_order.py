"""Who runs first: short prompts beside a long one, and priorities."""

import random

import pytest
from msgspec import structs

from p2pkv.protocol.prefixes import Reuse
from p2pkv.protocol.requests import Output, Request
from tests.support.fake_model import VOCAB, expected_tokens, random_request
from tests.support.scheduler_pair import FakeWorker, Pair

BUDGET = 16
CACHES = {"full attention": {}, "recurrent": {"snapshots": 9}, "window": {"window": 8, "window_blocks": 99}}


class Colocated:
    """One worker, stepped by hand. It records the step in which each request's first token was sampled."""

    def __init__(self, blocks=999, seqs=16, **flags):
        self.worker = FakeWorker(blocks, seqs=seqs, budget=BUDGET, max_model_len=1000, **flags)
        self.scheduler = self.worker.scheduler
        self.num_steps = 0
        self.first_token_steps = {}
        self.finished = []
        self._requests = {}
        self._tokens = {}
        self._rng = random.Random(0)

    def submit(self, name, length, prefix=(), max_tokens=1, priority=0, **options):
        prompt = [*prefix, *self._rng.choices(range(VOCAB), k=length)]
        self._requests[name] = Request(name, prompt, max_tokens, ignore_eos=True, priority=priority)
        self.scheduler.submit(self._requests[name], **options)
        return prompt

    def run(self, num_steps):
        for _ in range(num_steps):
            self.worker.step()
            for action in self.scheduler.take_actions():
                assert isinstance(action, Output)
                name = action.request_id
                self.first_token_steps.setdefault(name, self.num_steps)  # it is read back a step later
                self._tokens.setdefault(name, []).extend(action.tokens)
                if action.last:
                    assert [self._tokens[name]] == expected_tokens(self._requests[name])
                    self.finished.append(name)
            self.num_steps += 1


@pytest.mark.parametrize("cache", CACHES)
def test_a_short_prompt_joins_the_next_step_of_a_long_one_and_passes_the_queue(cache):
    worker = Colocated(**CACHES[cache])
    worker.submit("long", 400)
    worker.submit("as long", 400)
    worker.run(3)
    worker.submit("short", 3)
    worker.run(70)
    assert worker.first_token_steps["short"] == 4
    assert worker.finished == ["short", "long", "as long"]


def test_a_long_prompt_keeps_half_of_every_step_however_many_short_ones_come():
    worker = Colocated()
    worker.submit("long", 400)
    for number in range(60):
        for name in "abc":
            worker.submit(f"{name}{number}", 5)
        worker.run(1)
    assert 400 // BUDGET < worker.first_token_steps["long"] <= 400 // (BUDGET // 2)
    assert len(worker.finished) > 80


def test_a_prompt_of_several_steps_overtakes_too_and_a_shorter_one_overtakes_it():
    worker = Colocated()
    worker.submit("long", 400)
    worker.submit("medium", 64)
    worker.run(2)
    worker.submit("short", 8)
    worker.run(40)
    assert worker.first_token_steps == {"short": 3, "medium": 9, "long": 30}  # no step had tokens to spare


def test_prompts_of_about_one_length_run_one_after_another():
    worker = Colocated()
    for name, length in ("a", 64), ("b", 48), ("c", 48):
        worker.submit(name, length)
    worker.run(12)
    assert worker.first_token_steps == {"a": 4, "b": 7, "c": 10}


@pytest.mark.parametrize("cache", CACHES)
def test_a_later_turn_is_short_by_what_it_has_to_compute(cache):
    worker = Colocated(**CACHES[cache])
    history = worker.submit("first turn", 401)
    worker.run(30)
    worker.submit("long", 400)
    worker.submit("as long", 400)
    worker.submit("evicted turn", 400, reuse=Reuse(num_expected_tokens=396))
    worker.submit("later turn", 3, prefix=history, reuse=Reuse(num_expected_tokens=400))
    worker.run(90)
    assert worker.finished == ["first turn", "later turn", "long", "as long", "evicted turn"]


def test_a_short_prompt_waits_for_a_prefix_that_the_long_one_is_computing():
    worker = Colocated()
    prompt = worker.submit("long", 400)
    worker.submit("short", 3, prefix=prompt[:80])
    worker.run(30)
    assert worker.finished == ["short", "long"]
    assert worker.scheduler.counters.prompt_tokens_computed == 403


def test_a_question_about_the_long_prompts_document_runs_once_its_part_is_cached():
    worker = Colocated()
    document = worker.submit("long", 400)
    worker.submit("as long", 400)
    worker.submit("question", 3, prefix=document[:240], reuse=Reuse(num_expected_tokens=240))
    worker.run(60)
    assert worker.first_token_steps["question"] <= 240 // BUDGET + 2
    assert worker.scheduler.counters.prompt_tokens_computed == 803


def test_a_short_prompt_does_not_wait_for_a_prefix_that_was_dropped():
    worker = Colocated()
    prompt = worker.submit("long", 400)
    worker.run(5)
    worker.scheduler.prefixes.drop(None)
    worker.submit("short", 0, prefix=prompt[:7])
    worker.run(3)
    assert worker.first_token_steps == {"short": 6}


def test_a_short_prompt_passes_prompts_that_each_fill_one_step():
    worker = Colocated()
    for number in range(10):
        worker.submit(str(number), BUDGET)
    worker.submit("short", 3)
    worker.run(2)
    assert worker.finished == ["short"]


def test_requests_without_room_neither_hide_a_short_prompt_nor_cost_each_step_a_look(monkeypatch):
    worker = Colocated(blocks=130, seqs=8)
    worker.submit("long", 400)
    worker.run(1)
    for number in range(6):
        worker.submit(f"large {number}", 150, reuse=Reuse(num_expected_tokens=149))
    worker.run(2)
    looks = []
    kv_cache = worker.scheduler.kv_cache
    find_prefix_hit = kv_cache.find_prefix_hit
    monkeypatch.setattr(
        kv_cache, "find_prefix_hit", lambda *args: looks.append(args[0].id) or find_prefix_hit(*args)
    )
    worker.submit("short", 3)
    worker.run(2)
    assert worker.finished == ["short"]
    assert set(looks) == {"large 0", "short"}  # the head of the queue is always tried


def test_priority_decides_the_order_of_prompts_whatever_their_lengths():
    worker = Colocated()
    worker.submit("long", 160)
    worker.run(2)
    worker.submit("short but unimportant", 3, priority=1)
    worker.submit("longer but urgent", 320, priority=-1)
    worker.run(40)
    assert worker.finished == ["longer but urgent", "long", "short but unimportant"]
    assert worker.first_token_steps["longer but urgent"] == 23  # from its second step on, it has them whole


def test_priority_decides_who_is_admitted_and_then_the_order_of_arrival():
    worker = Colocated(seqs=1)
    for name, priority in ("a", 1), ("b", 0), ("c", 1), ("d", -5), ("e", 0):
        worker.submit(name, 3, priority=priority)
    worker.run(15)
    assert worker.finished == ["d", "b", "e", "a", "c"]


@pytest.mark.parametrize(("priority", "finished"), [(0, ["old", "new"]), (1, ["new", "old"])])
def test_the_newest_request_of_the_lowest_priority_is_preempted(priority, finished):
    worker = Colocated(blocks=12)
    worker.submit("old", 4, max_tokens=40, priority=priority)
    worker.run(3)
    worker.submit("new", 4, max_tokens=40)
    worker.run(90)
    assert worker.scheduler.counters.preemptions
    assert worker.finished == finished


@pytest.mark.parametrize("cache", CACHES)
def test_random_lengths_and_priorities_through_a_handoff_give_each_answer(cache):
    for seed in range(30):
        rng = random.Random(seed)
        flags = {"seqs": 6, "max_model_len": 200, **CACHES[cache]}
        prefill = FakeWorker(rng.randint(32, 60), budget=rng.randint(2, 24), **flags)
        decode = FakeWorker(rng.randint(44, 60), **flags)
        pair = Pair(prefill, decode, seed)
        requests = []
        for number in range(12):
            request = random_request(rng, str(number), max_num_seqs=3)
            prompt = request.prompt + rng.choices(range(VOCAB), k=rng.choice([0, 0, 30, 100]))
            requests.append(structs.replace(request, prompt=prompt, priority=rng.choice([0, 0, 0, -1, 1])))
            decode.scheduler.reserve(requests[-1], "prefill")
            prefill.scheduler.submit(requests[-1], "decode")
            pair.run(rng.randint(0, 6))
        pair.run_until_idle(4000)
        assert [pair.answer(request) for request in requests] == list(map(expected_tokens, requests)), seed
        pair.assert_idle()
