"""Batching, preemption, forks and handoffs, with the fake model."""

import random
from collections import Counter

import pytest
from msgspec import structs

from p2pkv.protocol.requests import ChoiceState, Failure, Handoff, Request
from p2pkv.scheduling.actions import ReleaseGrammar
from p2pkv.scheduling.runner_io import DEAD_END, NOT_FINITE, RunnerOutput
from p2pkv.scheduling.transfers import SequenceKV
from tests.support.fake_model import EOS, VOCAB, expected_tokens, random_request
from tests.support.scheduler_pair import FakeWorker, Pair


def num_free_blocks(scheduler):
    return scheduler.config.num_blocks - scheduler.stats().blocks_in_use


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("scarce", ["blocks", "slots"])
def test_opposite_arrival_orders_on_pools_that_each_fit_one_request(seed, scarce):
    workers = (
        FakeWorker(blocks) if scarce == "blocks" else FakeWorker(50, seqs=1, snapshots=1) for blocks in (5, 6)
    )
    pair = Pair(*workers, seed)
    requests = [Request(id=f"r{n}", prompt=[n + 1] * 20, max_tokens=4, ignore_eos=True) for n in range(2)]
    for request in reversed(requests):
        pair.decode.scheduler.reserve(request, "prefill")
    pair.run(6)
    for request in requests:
        pair.prefill.scheduler.submit(request, "decode")
    pair.run(200)
    assert [pair.answer(request) for request in requests] == [
        expected_tokens(request) for request in requests
    ]
    pair.assert_idle()


@pytest.mark.parametrize(("max_num_seqs", "snapshots"), [(1, None), (4, None), (1, 2), (4, 6)])
def test_random_traffic_with_cancels_and_full_pools_gives_each_answer_and_frees_everything(
    max_num_seqs, snapshots
):
    seen = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        prefill = FakeWorker(
            blocks=rng.randint(12, 30),
            block_size=rng.choice([2, 4]),
            seqs=rng.randint(max_num_seqs, 4),
            budget=rng.randint(1, 20),
            snapshots=snapshots,
        )
        decode = FakeWorker(
            blocks=rng.randint(11 if max_num_seqs == 1 else 18, 20),
            seqs=rng.randint(max_num_seqs, 6 * max_num_seqs),
            budget=rng.randint(2, 9),
            snapshots=snapshots,
        )
        pair = Pair(prefill, decode, seed)
        cancelled = set()
        requests = [random_request(rng, str(number), max_num_seqs) for number in range(12)]
        for request in requests:
            decode.scheduler.reserve(request, "prefill")
        for request in rng.sample(requests, len(requests)):
            prefill.scheduler.submit(request, "decode")
            pair.run(rng.randint(0, 8))
            if rng.random() < 0.2:
                cancelled.add(request.id)
                for worker in prefill, decode:
                    worker.scheduler.cancel(request.id)
        pair.run_until_idle(1200)
        for request in requests:
            if request.id not in cancelled:
                assert pair.answer(request) == expected_tokens(request), f"seed {seed}: {request}"
        assert not pair.failed
        pair.assert_idle()
        seen.update(
            preemptions=decode.scheduler.counters.preemptions,
            cached=prefill.scheduler.counters.cached_tokens,
            copies=decode.runner.num_block_copies,
        )
    assert seen["preemptions"] > 50 / max_num_seqs
    assert seen["cached"] > 500
    assert seen["copies"] > 500 if max_num_seqs > 1 else seen["copies"] == 0


@pytest.mark.parametrize("snapshots", [None, 0, 3])
def test_wide_requests_on_one_crowded_worker_give_each_answer(snapshots):
    preemptions = 0
    for seed in range(60):
        rng = random.Random(seed)
        worker = FakeWorker(rng.randint(18, 24), 4, rng.randint(4, 16), rng.randint(1, 20), snapshots)
        pair = Pair(worker, FakeWorker(1), seed)
        requests = [random_request(rng, str(number), 4) for number in range(10)]
        for request in requests:
            worker.scheduler.submit(request)
        pair.run(1500)
        assert [pair.answer(request) for request in requests] == list(map(expected_tokens, requests)), seed
        pair.assert_idle()
        preemptions += worker.scheduler.counters.preemptions
    assert preemptions > 20


def prefix_hits(worker, prompts):
    """The prefix hit of each prompt, sent one after another."""
    pair = Pair(worker, FakeWorker(1), seed=0)
    found = []
    for number, prompt in enumerate(prompts):
        before = worker.scheduler.counters.cached_tokens
        request = Request(str(number), prompt, 3)
        worker.scheduler.submit(request)
        pair.run(60)
        assert pair.answer(request) == expected_tokens(request)
        found.append(worker.scheduler.counters.cached_tokens - before)
    return found


def test_a_hit_ends_at_a_snapshot_and_a_shared_prefix_earns_one():
    prompt = [*range(1, 23)]
    parting = [prompt[:13] + [token] * 6 for token in (5, 6)]
    # The first leaves snapshots at 8 and 16, where its chunks end, and at 20, before its last token.
    assert prefix_hits(FakeWorker(99, budget=9, snapshots=9), [prompt, prompt, *parting]) == [0, 20, 8, 12]
    assert prefix_hits(FakeWorker(99, budget=9), [prompt, prompt, *parting]) == [0, 20, 12, 12]


def test_snapshots_stay_within_their_budget_and_the_oldest_goes_first():
    a, b, c = ([token] * 5 for token in (1, 2, 3))  # their answers reach no block boundary
    assert prefix_hits(FakeWorker(99, snapshots=2), [a, b, a, c, a, b]) == [0, 0, 4, 0, 4, 0]
    assert prefix_hits(FakeWorker(99, snapshots=0), [a, a]) == [0, 0]


def test_a_refused_copy_fails_its_request_alone_and_leaves_no_snapshot():
    scheduler = FakeWorker(20, budget=8, snapshots=2).scheduler
    prompts = {"bad": [1] * 4, "good": [2] * 4}
    for name, prompt in prompts.items():
        scheduler.submit(Request(name, prompt, 1))
    scheduler.update_from_output(
        scheduler.schedule(), RunnerOutput([7, 7], num_copy_violations=1, copy_errors={0: "table row 0"})
    )
    failure, output = scheduler.take_actions()
    assert (failure.request_id, output.request_id) == ("bad", "good")
    assert "table row 0" in failure.reason
    for name, prompt in prompts.items():
        scheduler.submit(Request(name, [*prompt, 3], 1))
    assert {each.request.id: each.chunk.start for each in scheduler.schedule().scheduled} == {
        "bad": 0,
        "good": 4,
    }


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
    scheduler = FakeWorker(blocks=4).scheduler
    request = Request(id="r", prompt=[1, 2, 3], max_tokens=5)
    scheduler.reserve(request, "prefill")
    scheduler.schedule()
    altered = structs.replace(request, prompt=prompt)
    choices = [ChoiceState(tokens=tokens) for tokens in outputs]
    scheduler.on_transfer_ended("r", Handoff("r", altered.digest(), choices, cached_tokens=0))
    failure = scheduler.take_actions()[-1]
    assert isinstance(failure, Failure)
    assert cause in failure.reason
    assert (scheduler.schedule(), num_free_blocks(scheduler)) == (None, 4)


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [
        ([2], "not for the request"),
        ([4, 4], "not for the request"),
        ([30], "no room"),
        ([5], "KV covers [5]"),
    ],
)
def test_a_migration_with_the_wrong_kv_or_no_room_is_refused(lengths, cause):
    scheduler = FakeWorker(blocks=10).scheduler
    request = Request(id="r", prompt=[1, 2, 3], max_tokens=35)
    scheduler.submit(Request(id="other", prompt=[1] * 20, max_tokens=1))
    scheduler.schedule()
    scheduler.reserve(request, "decode", migrating=True)
    scheduler.on_transfer_offered("r", lengths)
    scheduler.on_transfer_ended("r", Handoff("r", request.digest(), [ChoiceState([5, 6])], cached_tokens=0))
    (failure,) = (action for action in scheduler.take_actions() if isinstance(action, Failure))
    assert cause in failure.reason
    assert num_free_blocks(scheduler) == 5


@pytest.mark.parametrize("seed", range(5))
def test_local_prompts_and_handoffs_take_turns_by_age(seed):
    pair = Pair(FakeWorker(blocks=9), FakeWorker(blocks=20, seqs=1), seed)
    requests = [Request(id=str(n), prompt=[n + 1] * 3, max_tokens=6, ignore_eos=True) for n in range(12)]
    for request in requests:
        if request.id == "3":
            pair.prefill.scheduler.submit(request, "decode")
            pair.decode.scheduler.reserve(request, "prefill")
        else:
            pair.decode.scheduler.submit(request)
    while pair.answer(requests[3]) != expected_tokens(requests[3]):
        pair.run(1)
    assert pair.answer(requests[2]) == expected_tokens(requests[2])
    assert not pair.answer(requests[5])


@pytest.mark.parametrize(("token", "cause"), [(NOT_FINITE, "not finite"), (DEAD_END, "no token is allowed")])
def test_a_row_with_no_sample_fails_its_request_alone(token, cause):
    scheduler = FakeWorker(blocks=4).scheduler
    for name in "bad", "good":
        scheduler.submit(Request(id=name, prompt=[1, 2], max_tokens=1))
    scheduler.update_from_output(scheduler.schedule(), RunnerOutput([token, 7]))
    failure, output = scheduler.take_actions()
    assert failure.request_id == "bad"
    assert (output.request_id, output.tokens) == ("good", [7])
    assert num_free_blocks(scheduler) == 4
    assert cause in failure.reason
    assert scheduler.counters.dead_ends == (token == DEAD_END)


def test_kv_that_was_received_enters_the_cache_only_after_a_finite_step():
    for not_finite, cached in ({0}, 0), (set(), 2):
        scheduler = FakeWorker(blocks=4).scheduler
        request = Request(id="r", prompt=[1] * 8, max_tokens=5)
        scheduler.reserve(request, "prefill")
        scheduler.schedule()
        scheduler.on_transfer_ended("r", Handoff("r", request.digest(), [ChoiceState([5])], cached_tokens=0))
        step = scheduler.schedule()
        scheduler.precompute_block_hashes(step)
        assert scheduler.stats().blocks_cached == 0
        scheduler.update_from_output(
            step, RunnerOutput([NOT_FINITE if not_finite else 7], not_finite_chunks=not_finite)
        )
        assert scheduler.stats().blocks_cached == cached


def test_a_request_that_is_cancelled_while_it_compiles_releases_its_grammar():
    scheduler = FakeWorker(blocks=4).scheduler
    scheduler.submit(Request(id="r", prompt=[1], max_tokens=2, grammar="any"))
    scheduler.cancel("r")
    assert scheduler.take_actions()[-1] == ReleaseGrammar("r")


def test_a_request_that_waits_for_its_masks_yields_its_blocks_without_them():
    scheduler = FakeWorker(blocks=3).scheduler
    scheduler.submit(Request(id="stream", prompt=[1] * 3, max_tokens=10))
    scheduler.submit(Request(id="late", prompt=[2] * 3, max_tokens=10))
    step = scheduler.schedule()
    (saved,) = scheduler.sampling_input(step, {"late"}).logits_to_save
    scheduler.update_from_output(step, RunnerOutput([7, 7]))
    for _ in range(9):
        step = scheduler.schedule()
        assert [each.request.id for each in step.scheduled] == ["stream"]
        scheduler.update_from_output(step, RunnerOutput([7]))
    scheduler.on_masks_ready("late")
    step = scheduler.schedule()
    assert [(each.request.id, each.chunk.token_ids) for each in step.scheduled] == [("late", [2] * 3)]
    assert scheduler.sampling_input(step, set()).logits_to_drop == [saved]


@pytest.mark.parametrize("needs", [{"stop_strings": ["a"]}, {"n": 5}, {"stop_tokens": [VOCAB]}])
def test_a_request_that_the_worker_cannot_run_is_refused(needs):
    scheduler = FakeWorker(blocks=40).scheduler
    scheduler.submit(Request(id="r", prompt=[1], max_tokens=2, **needs))
    (failure,) = scheduler.take_actions()
    assert failure.refused
    assert scheduler.schedule() is None


def test_a_transfer_keeps_its_blocks_after_its_request_is_gone():
    scheduler = FakeWorker(blocks=4, snapshots=0).scheduler
    scheduler.reserve(Request(id="r", prompt=[1] * 8, max_tokens=5), "prefill")
    scheduler.schedule()
    scheduler.cancel("r")
    stats = scheduler.stats()
    assert (stats.running, stats.blocks_in_use, stats.state_slots_in_use, stats.is_idle) == (0, 3, 1, False)
    scheduler.on_transfer_ended("r", error="cancelled")
    stats = scheduler.stats()
    assert (stats.blocks_in_use, stats.state_slots_in_use, stats.is_idle) == (0, 0, True)


def test_a_transfer_can_pin_a_cached_prefix_that_has_no_request():
    worker = FakeWorker(blocks=3)
    scheduler = worker.scheduler
    assert prefix_hits(worker, [[1] * 8]) == [0]
    cached_blocks = scheduler.kv_cache.groups[0].pool.cached_blocks()
    scheduler.transfers.offer("prefix", "peer", [SequenceKV([cached_blocks], 0, 8)], num_computed_tokens=8)
    scheduler.submit(Request(id="other", prompt=[2] * 8, max_tokens=1))
    assert scheduler.schedule() is None
    scheduler.on_transfer_ended("prefix")
    assert [each.request.id for each in scheduler.schedule().scheduled] == ["other"]


def test_a_handoff_that_outruns_its_withdrawal_does_not_exceed_max_num_seqs():
    scheduler = FakeWorker(blocks=20, seqs=1).scheduler
    reserved = Request(id="reserved", prompt=[1] * 4, max_tokens=5)
    scheduler.reserve(reserved, "prefill")
    scheduler.schedule()
    scheduler.submit(Request(id="local", prompt=[2] * 4, max_tokens=5))
    assert scheduler.schedule() is None  # it withdraws the reservation
    assert scheduler.schedule() is None
    scheduler.on_transfer_ended("reserved", Handoff("reserved", reserved.digest(), [ChoiceState([5])], 0))
    assert [each.request.id for each in scheduler.schedule().scheduled] == ["reserved"]
