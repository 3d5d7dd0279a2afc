"""Batching, preemption, forks and handoffs, on pretend workers."""

import random
from collections import Counter

import pytest
from msgspec import structs

from p2pkv.protocol.requests import ChoiceState, Failure, Handoff, Request
from p2pkv.scheduling.plan import DEAD_END, NOT_FINITE, ReleaseGrammar, Results
from tests.support.pretend import EOS, VOCAB, Pair, Worker, alone, random_request


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("scarce", ["blocks", "slots"])
def test_opposite_arrival_orders_on_pools_that_each_fit_one_request(seed, scarce):
    workers = (Worker(blocks) if scarce == "blocks" else Worker(50, seqs=1, snapshots=1) for blocks in (5, 6))
    pair = Pair(*workers, seed)
    requests = [Request(id=f"r{n}", prompt=[n + 1] * 20, max_tokens=4, ignore_eos=True) for n in range(2)]
    for request in reversed(requests):
        pair.decode.scheduler.reserve(request, "prefill")
    pair.run(6)
    for request in requests:
        pair.prefill.scheduler.submit(request, "decode")
    pair.run(200)
    assert [pair.answer(request) for request in requests] == [alone(request) for request in requests]
    pair.assert_idle()


@pytest.mark.parametrize(("widest", "snapshots"), [(1, None), (4, None), (1, 2), (4, 6)])
def test_random_traffic_with_cancels_and_full_pools_gives_each_answer_and_frees_everything(widest, snapshots):
    seen = Counter()
    for seed in range(150):
        chance = random.Random(seed)
        pool = chance.randint(12, 30), chance.choice([2, 4])
        prefill = Worker(*pool, chance.randint(widest, 4), chance.randint(1, 20), snapshots)
        blocks, seqs = chance.randint(11 if widest == 1 else 18, 20), chance.randint(widest, 6 * widest)
        decode = Worker(blocks, 4, seqs, chance.randint(2, 9), snapshots)
        pair, cancelled = Pair(prefill, decode, seed), set()
        requests = [random_request(chance, str(number), widest) for number in range(12)]
        for request in requests:
            decode.scheduler.reserve(request, "prefill")
        for request in chance.sample(requests, len(requests)):
            prefill.scheduler.submit(request, "decode")
            pair.run(chance.randint(0, 8))
            if chance.random() < 0.2:
                cancelled.add(request.id)
                for worker in prefill, decode:
                    worker.scheduler.cancel(request.id)
        pair.run(1200)
        for request in requests:
            assert request.id in cancelled or pair.answer(request) == alone(request), (seed, request)
        assert not pair.failed
        pair.assert_idle()
        seen.update(
            preemptions=decode.scheduler.counters.preemptions,
            cached=prefill.scheduler.counters.cached_tokens,
            copies=decode.copies,
        )
    assert seen["preemptions"] > 50 / widest and seen["cached"] > 500
    assert seen["copies"] > 500 if widest > 1 else seen["copies"] == 0


@pytest.mark.parametrize("snapshots", [None, 0, 3])
def test_wide_requests_on_one_crowded_worker_give_each_answer(snapshots):
    preemptions = 0
    for seed in range(60):
        chance = random.Random(seed)
        worker = Worker(chance.randint(18, 24), 4, chance.randint(4, 16), chance.randint(1, 20), snapshots)
        pair = Pair(worker, Worker(1), seed)
        requests = [random_request(chance, str(number), 4) for number in range(10)]
        for request in requests:
            worker.scheduler.submit(request)
        pair.run(1500)
        assert [pair.answer(request) for request in requests] == list(map(alone, requests)), seed
        pair.assert_idle()
        preemptions += worker.scheduler.counters.preemptions
    assert preemptions > 20


def hits(worker, prompts):
    """The prefix hit of each prompt, sent one after another."""
    pair, found = Pair(worker, Worker(1), seed=0), []
    for number, prompt in enumerate(prompts):
        before, request = worker.scheduler.counters.cached_tokens, Request(str(number), prompt, 3)
        worker.scheduler.submit(request)
        pair.run(60)
        assert pair.answer(request) == alone(request)
        found.append(worker.scheduler.counters.cached_tokens - before)
    return found


def test_a_hit_ends_at_a_snapshot_and_a_shared_prefix_earns_one():
    prompt = [*range(1, 23)]
    parting = [prompt[:13] + [token] * 6 for token in (5, 6)]
    # The first leaves snapshots at 8 and 16, where its chunks end, and at 20, before its last token.
    assert hits(Worker(99, budget=9, snapshots=9), [prompt, prompt, *parting]) == [0, 20, 8, 12]
    assert hits(Worker(99, budget=9), [prompt, prompt, *parting]) == [0, 20, 12, 12]


def test_snapshots_stay_within_their_budget_and_the_oldest_goes_first():
    a, b, c = ([token] * 6 for token in (1, 2, 3))
    assert hits(Worker(99, snapshots=2), [a, b, a, c, a, b]) == [0, 0, 4, 0, 4, 0]
    assert hits(Worker(99, snapshots=0), [a, a]) == [0, 0]


def test_a_refused_copy_fails_its_request_alone_and_leaves_no_snapshot():
    scheduler, prompts = Worker(20, budget=8, snapshots=2).scheduler, {"bad": [1] * 4, "good": [2] * 4}
    for name, prompt in prompts.items():
        scheduler.submit(Request(name, prompt, 1))
    scheduler.commit(scheduler.plan(), Results([7, 7], copy_violations=1, spoiled={0: "table row 0"}))
    failure, output = scheduler.take_actions()
    assert (failure.request, output.request) == ("bad", "good") and "table row 0" in failure.reason
    for name, prompt in prompts.items():
        scheduler.submit(Request(name, [*prompt, 3], 1))
    assert {chunk.request.id: chunk.start for chunk in scheduler.plan()} == {"bad": 0, "good": 4}


@pytest.mark.parametrize(
    ("prompt", "outputs", "cause"),
    [
        ([1, 2], [[5]], "not for the request"),
        ([1, 2, 3], [[EOS, 6]], "finish reasons"),
        ([1, 2, 3], [[5], [6]], "not for the request"),
        ([1, 2, 3], [[99]], "beyond the vocabulary"),
        ([1, 2, 3], [[EOS]], "finish reasons"),
    ],
)
def test_a_handoff_that_is_not_what_was_reserved_is_refused(prompt, outputs, cause):
    scheduler, request = Worker(blocks=4).scheduler, Request(id="r", prompt=[1, 2, 3], max_tokens=5)
    scheduler.reserve(request, "prefill")
    scheduler.plan()
    altered = structs.replace(request, prompt=prompt)
    choices = [ChoiceState(tokens=tokens) for tokens in outputs]
    scheduler.transfer_ended("r", Handoff("r", altered.digest(), choices, cached_tokens=0))
    failure = scheduler.take_actions()[-1]
    assert isinstance(failure, Failure) and cause in failure.reason
    assert (scheduler.plan(), scheduler.pool.free) == ([], 4)


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [
        ([2], "not for the request"),
        ([4, 4], "not for the request"),
        ([30], "no room"),
        ([5], "KV covers [5]"),
    ],
)
def test_a_move_with_the_wrong_kv_or_no_room_is_refused(lengths, cause):
    scheduler, request = Worker(blocks=10).scheduler, Request(id="r", prompt=[1, 2, 3], max_tokens=35)
    scheduler.submit(Request(id="other", prompt=[1] * 20, max_tokens=1))
    scheduler.plan()
    scheduler.reserve(request, "decode", moving=True)
    scheduler.offered("r", lengths)
    scheduler.transfer_ended("r", Handoff("r", request.digest(), [ChoiceState([5, 6])], cached_tokens=0))
    (failure,) = (action for action in scheduler.take_actions() if isinstance(action, Failure))
    assert cause in failure.reason and scheduler.pool.free == 5


@pytest.mark.parametrize("seed", range(5))
def test_local_prompts_and_handoffs_take_turns_by_age(seed):
    pair = Pair(Worker(blocks=9), Worker(blocks=20, seqs=1), seed)
    requests = [Request(id=str(n), prompt=[n + 1] * 3, max_tokens=6, ignore_eos=True) for n in range(12)]
    for request in requests:
        if request.id == "3":
            pair.prefill.scheduler.submit(request, "decode")
            pair.decode.scheduler.reserve(request, "prefill")
        else:
            pair.decode.scheduler.submit(request)
    while pair.answer(requests[3]) != alone(requests[3]):
        pair.run(1)
    assert pair.answer(requests[2]) == alone(requests[2]) and not pair.answer(requests[5])


@pytest.mark.parametrize(("token", "cause"), [(NOT_FINITE, "not finite"), (DEAD_END, "no token is allowed")])
def test_a_row_with_no_sample_fails_its_request_alone(token, cause):
    scheduler = Worker(blocks=4).scheduler
    for name in "bad", "good":
        scheduler.submit(Request(id=name, prompt=[1, 2], max_tokens=1))
    scheduler.commit(scheduler.plan(), Results([token, 7]))
    failure, output = scheduler.take_actions()
    assert (failure.request, output.request, output.tokens, scheduler.pool.free) == ("bad", "good", [7], 4)
    assert cause in failure.reason and scheduler.counters.dead_ends == (token == DEAD_END)


def test_kv_that_was_received_enters_the_cache_only_after_a_finite_step():
    for not_finite, cached in ({0}, 0), (set(), 2):
        scheduler = Worker(blocks=4).scheduler
        request = Request(id="r", prompt=[1] * 8, max_tokens=5)
        scheduler.reserve(request, "prefill")
        scheduler.plan()
        scheduler.transfer_ended("r", Handoff("r", request.digest(), [ChoiceState([5])], cached_tokens=0))
        plan = scheduler.plan()
        scheduler.cache_ahead(plan)
        assert scheduler.pool.cached == 0
        scheduler.commit(plan, Results([NOT_FINITE if not_finite else 7], not_finite=not_finite))
        assert scheduler.pool.cached == cached


def test_a_request_that_is_cancelled_while_it_compiles_releases_its_grammar():
    scheduler = Worker(blocks=4).scheduler
    scheduler.submit(Request(id="r", prompt=[1], max_tokens=2, grammar="any"))
    scheduler.cancel("r")
    assert scheduler.take_actions()[-1] == ReleaseGrammar("r")


def test_a_request_that_waits_for_its_masks_yields_its_blocks_without_them():
    scheduler = Worker(blocks=3).scheduler
    scheduler.submit(Request(id="stream", prompt=[1] * 3, max_tokens=10))
    scheduler.submit(Request(id="late", prompt=[2] * 3, max_tokens=10))
    plan = scheduler.plan()
    scheduler.defer(plan, {"late"}, keep_logits=lambda start, stop: "logits")
    scheduler.commit(plan, Results([7, 7]))
    for _ in range(9):
        (chunk,) = plan = scheduler.plan()
        assert chunk.request.id == "stream"
        scheduler.commit(plan, Results([7]))
    scheduler.masks_ready("late")
    assert [(chunk.request.id, chunk.tokens) for chunk in scheduler.plan()] == [("late", [2] * 3)]


@pytest.mark.parametrize("needs", [{"stop_strings": ["a"]}, {"n": 5}, {"stop_tokens": [VOCAB]}])
def test_a_request_that_the_worker_cannot_run_is_refused(needs):
    scheduler = Worker(blocks=40).scheduler
    scheduler.submit(Request(id="r", prompt=[1], max_tokens=2, **needs))
    (failure,) = scheduler.take_actions()
    assert failure.refused and scheduler.plan() == []
