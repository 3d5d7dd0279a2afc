"""Fetches, served pulls and write-backs, one event at a time, with the fake model."""

import itertools
import random
from collections import defaultdict

import pytest

from p2pkv.protocol.prefixes import PrefixHashes, PrefixSource, PullAnswer, PullRequest, Reuse, TokenRun
from p2pkv.protocol.requests import Output, Request
from p2pkv.scheduling.kv_cache.block_pool import BlockPool
from p2pkv.scheduling.reuse.commands import CopyBlocks, PullPrefix, ServePrefix
from p2pkv.scheduling.reuse.server import MAX_SERVED_PULLS, PIN_TIMEOUTS
from p2pkv.scheduling.reuse.transfers import LET_GO_S, Outcome
from p2pkv.scheduling.transfers import CancelKV
from tests.support.fake_model import NUM_LAYERS, VOCAB, FakePool, expected_tokens
from tests.support.scheduler_pair import FakeWorker

BLOCK = 4
TIMEOUT_S = 2
_request_numbers = itertools.count()


def prompt_of(length, seed):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


class Worker(FakeWorker):
    """Nothing that it begins ends until the test says so."""

    def __init__(self, blocks, **settings):
        super().__init__(blocks, BLOCK, **settings)
        self.memory = {"device": self.pools, "host": [FakePool(pool.block_size) for pool in self.pools]}
        self.commands = defaultdict(list)  # by their type
        self.outputs = defaultdict(list)  # by request id
        self.counters = self.scheduler.counters

    def submit(self, prompt, max_tokens=1, source_tokens=0, branch_points=None, **hints):
        request = Request(
            f"r{next(_request_numbers)}", prompt, max_tokens, ignore_eos=True, branch_points=branch_points
        )
        source = PrefixSource("peer", BLOCK, source_tokens, TIMEOUT_S) if source_tokens else None
        self.scheduler.submit(request, reuse=Reuse(source=source, **hints))
        return request

    def run(self, num_steps=60):
        for _ in range(num_steps):
            self.step()
            for action in self.scheduler.take_actions():
                if isinstance(action, Output):
                    self.outputs[action.request_id].append(action)
                else:
                    self.commands[type(action)].append(action)

    def compute(self, prompt, **fields):
        """Run a request and its host copies to their end. Returns its number of cached tokens."""
        request = self.submit(prompt, **fields)
        for _ in range(3):
            self.run()
            self.finish_copies()
        return self.cached_tokens(request)

    def cached_tokens(self, request):
        """The request must have ended with the right answer."""
        outputs = self.outputs[request.id]
        assert [[token for output in outputs for token in output.tokens]] == expected_tokens(request)
        return outputs[0].cached_tokens

    def end(self, command, **outcome):
        self.scheduler.prefixes.transfers.on_ended(command.transfer_id, Outcome(**outcome))

    def finish_copies(self):
        for command in self.commands.pop(CopyBlocks, []):
            for group, pairs in enumerate(command.groups):
                ends = [(self.memory["device"][group], pairs.device_blocks)]
                ends.append((self.memory["host"][group], pairs.host_blocks))
                copy_blocks(*(ends if command.target == "host" else reversed(ends)))
            self.end(command)

    def answer(self, pull):
        self.scheduler.prefixes.server.serve("peer", pull.request)
        self.run(1)
        return self.commands[ServePrefix].pop()

    def assert_idle(self):
        stats = self.scheduler.stats()
        assert stats.is_idle
        assert stats.host_blocks_in_use == stats.state_slots_in_use == 0


def copy_blocks(source, target):
    (source_pool, source_blocks), (target_pool, target_blocks) = source, target
    rows = range(len(source_blocks) * source_pool.block_size)
    target_pool.claim("a copy", target_blocks, rows)
    for layer, row in itertools.product(range(NUM_LAYERS), rows):
        target_pool.write("a copy", layer, target_blocks, row, source_pool.read(layer, source_blocks, row))
    target_pool.release(lambda writer: writer == "a copy")


def deliver(source, served, puller, pull):
    kv_start, *snapshot_starts = pull.request.starts
    starts = [kv_start, *(max(start, served.stop - 1) for start in snapshot_starts)]
    assert PullAnswer(served.stop, [run.tokens for run in served.runs]).fits(pull.request, starts, pull.stop)
    unfilled = list(pull.blocks)
    for run in served.runs:
        group = run.tokens.group
        copy_blocks((source.memory[run.tier][group], run.blocks), (puller.pools[group], unfilled[group]))
        unfilled[group] = unfilled[group][len(run.blocks) :]
    source.end(served)
    puller.end(pull, stop=served.stop)
    puller.run()


def begin_pull(puller, prompt, num_tokens, **fields):
    request = puller.submit(prompt, source_tokens=num_tokens, **fields)
    puller.run(2)
    return request, puller.commands[PullPrefix].pop()


def test_a_name_depends_on_the_salt_and_on_every_token_before_it_but_on_no_block_size():
    tokens = prompt_of(1100, seed=0)
    names = PrefixHashes("", tokens).of_blocks(8)
    assert len(set(names)) == len(names) == 137
    assert PrefixHashes("", tokens).of_blocks(512) == [names[63], names[127]]
    grown = PrefixHashes("", tokens[:300])
    grown.of_blocks(4)
    grown.extend(tokens[300:])
    assert grown.at(1096) == PrefixHashes("", tokens).at(1096) == names[-1]
    assert set(names).isdisjoint(PrefixHashes("salt", tokens).of_blocks(8))
    changed = PrefixHashes("", [*tokens[:9], 0, *tokens[10:]]).of_blocks(8)
    assert set(changed) & set(names) == {names[0]}


@pytest.mark.parametrize("mishap", ["evicted", "killed", "late", "cancelled", "reset"])
def test_whatever_happens_between_lookup_and_read_the_rest_is_computed_and_the_pins_go(mishap):
    source = Worker(12)
    puller = Worker(30)
    for seed in range(50):
        prompt = prompt_of(41, seed)
        source.compute(prompt)
        request, pull = begin_pull(puller, prompt, 40)
        if mishap == "evicted":
            source.compute(prompt_of(28, 100 + seed))  # this leaves the first five blocks
        served = source.answer(pull)
        if mishap == "reset":
            puller.scheduler.prefixes.drop(None)
        if mishap in ("evicted", "reset"):
            deliver(source, served, puller, pull)
        else:
            if mishap == "cancelled":
                puller.scheduler.cancel(request.id)
            elif mishap == "late":
                puller.scheduler.prefixes.set_time((seed + 1) * TIMEOUT_S)
                puller.run()
                assert puller.cached_tokens(request) == 0
                assert puller.scheduler.stats().blocks_in_use == 10  # the transfer may still write to these
            source.end(served, error="failed")
            puller.end(pull, error="failed")
            puller.run()
        if mishap != "cancelled":
            assert puller.cached_tokens(request) == (20 if mishap == "evicted" else 0)
        source.assert_idle()
        puller.assert_idle()
    counter = {"evicted": "short", "killed": "failed", "reset": "failed"}.get(mishap, mishap)
    assert getattr(puller.counters, f"pulls_{counter}") == 50
    assert puller.counters.peer_tokens == puller.counters.cached_tokens


def test_two_workers_with_no_free_block_or_sequence_slot_serve_each_others_pulls():
    workers = [Worker(6, seqs=1, host_blocks=20) for _ in range(2)]
    prompts = [prompt_of(21, seed) for seed in range(2)]
    for worker, prompt in zip(workers, prompts, strict=True):
        worker.compute(prompt)
    pulls = [begin_pull(worker, prompt, 20) for worker, prompt in zip(workers, prompts[::-1], strict=True)]
    assert [worker.scheduler.stats().blocks_in_use for worker in workers] == [6, 6]
    answers = [source.answer(pull) for source, (_, pull) in zip(workers[::-1], pulls, strict=True)]
    for source, served, puller, (request, pull) in zip(workers[::-1], answers, workers, pulls, strict=True):
        deliver(source, served, puller, pull)
        assert puller.cached_tokens(request) == 20


def test_a_fetch_loads_the_start_pulls_the_rest_and_counts_each():
    puller = Worker(20, host_blocks=20)
    prompt = prompt_of(12, seed=0)
    puller.compute([*prompt, 1])
    puller.scheduler.kv_cache.groups[0].cache.drop(PrefixHashes("", prompt).of_blocks(BLOCK)[1:])
    # The source keeps only the answer, as a decode worker does when its prefill worker keeps the prompt.
    source = Worker(8, host_blocks=20)
    (answer,) = expected_tokens(Request("", prompt, 14, ignore_eos=True))
    source.compute(prompt, max_tokens=14, offloads_prompt=False)
    source.compute(prompt_of(32, seed=1), offloads_prompt=False)
    assert source.scheduler.stats().host_blocks_cached == 3

    request, pull = begin_pull(puller, prompt + answer, 24)
    puller.finish_copies()
    deliver(source, source.answer(pull), puller, pull)
    assert puller.cached_tokens(request) == 24
    counters = puller.counters
    assert (counters.device_tokens, counters.host_tokens, counters.peer_tokens) == (4, 8, 12)


def test_requests_that_share_a_prefix_share_its_pull():
    source = Worker(20)
    puller = Worker(40)
    system_prompt = prompt_of(20, seed=0)
    source.compute([*system_prompt, 1])
    requests = [puller.submit([*system_prompt, token], source_tokens=20) for token in (2, 3, 4)]
    puller.run()
    (pull,) = puller.commands[PullPrefix]
    deliver(source, source.answer(pull), puller, pull)
    assert [puller.cached_tokens(request) for request in requests] == [20] * 3
    assert puller.commands[PullPrefix] == [pull]


@pytest.mark.parametrize("tier", ["host", "peer"])
def test_a_hybrid_hit_ends_at_the_last_snapshot_however_much_kv_there_is(tier):
    prompt = prompt_of(41, seed=0)
    holder = Worker(12, budget=16, snapshots=9, host_blocks=20)
    holder.compute(prompt, branch_points=[16])
    attention, recurrent = holder.scheduler.kv_cache.groups
    for pool in attention.cache, recurrent.cache:
        pool.drop(pool.cached_hashes())
    recurrent.host.drop(PrefixHashes("", prompt).of_blocks(BLOCK)[4:])
    assert attention.host.num_cached == 10
    if tier == "host":
        assert holder.compute(prompt) == 16
    else:
        puller = Worker(12, snapshots=2)
        request, pull = begin_pull(puller, prompt, 40)
        deliver(holder, holder.answer(pull), puller, pull)
        assert puller.cached_tokens(request) == 16


def test_a_hybrid_prefix_ends_at_a_snapshot_that_has_its_kv_and_suits_the_peers_block_size():
    prompt = prompt_of(41, seed=0)
    hashes = PrefixHashes("", prompt).of_blocks(BLOCK)
    worker = Worker(12, budget=64, snapshots=9)
    worker.compute(prompt, branch_points=[16, 28])  # this leaves snapshots after 4, 7 and 10 blocks
    kv_cache = worker.scheduler.kv_cache
    attention, _ = kv_cache.groups
    assert kv_cache.longest_local_prefix(hashes, starts=[0, 0]) == 10

    attention.cache.drop(hashes[9:])
    assert kv_cache.longest_local_prefix(hashes, starts=[0, 0]) == 7

    attention.cache.drop(hashes[7:])
    assert kv_cache.longest_local_prefix(hashes[:9], starts=[0, 0], multiple_of=2) == 4


def test_hybrid_conversations_with_one_system_prompt_all_come_back_from_the_host_at_once():
    worker = Worker(200, seqs=8, budget=64, snapshots=16, host_blocks=200)
    prompts = [prompt_of(8, seed=100) + prompt_of(33, seed) for seed in range(8)]
    for prompt in prompts:
        worker.compute(prompt)
    for group in worker.scheduler.kv_cache.groups:
        group.cache.drop(group.cache.cached_hashes())
    requests = [worker.submit(prompt) for prompt in prompts]
    worker.run()
    worker.finish_copies()
    worker.run()
    assert [worker.cached_tokens(request) for request in requests] == [40] * 8


@pytest.mark.parametrize("tier", ["device", "host"])
def test_the_snapshot_from_before_a_long_run_of_tool_calls_outlives_those_within_it(tier):
    worker = Worker(40, budget=64, snapshots=4, host_blocks=40 if tier == "host" else 0)
    recurrent = worker.scheduler.kv_cache.groups[1]
    if tier == "host":
        recurrent.host = BlockPool(4)
    history = prompt_of(120, seed=0)
    for length in range(30, 120, 10):
        worker.compute(history[:length], branch_points=[22])
    if tier == "host":
        recurrent.cache.drop(recurrent.cache.cached_hashes())
        assert worker.compute(history[:111]) == 108
    assert worker.compute([*history[:23], 0, 1, 2]) == 20


@pytest.mark.parametrize("tier", ["device", "host"])
def test_the_chunks_of_a_long_prompt_do_not_push_out_the_snapshots_at_branches(tier):
    worker = Worker(80, budget=8, snapshots=6, host_blocks=80 if tier == "host" else 0)
    recurrent = worker.scheduler.kv_cache.groups[1]
    if tier == "host":
        recurrent.host = BlockPool(5)
    earlier = prompt_of(9, seed=0)
    long = prompt_of(121, seed=1)
    worker.compute(earlier)
    worker.compute(long, branch_points=[12])
    if tier == "host":
        recurrent.cache.drop(recurrent.cache.cached_hashes())
    assert worker.compute([*earlier, 1]) == 8
    assert worker.compute([*long[:12], 0]) == 12
    assert worker.compute([*long[:118], 0]) == 116  # the end of its last whole chunk


def test_a_second_question_on_a_document_hits_a_chunks_snapshot_in_a_full_pool():
    worker = Worker(200, budget=8, snapshots=32)
    for seed in range(1, 33):
        worker.compute(prompt_of(5, seed))
    assert worker.scheduler.kv_cache.groups[1].cache.num_cached == 32
    document = prompt_of(81, seed=0)
    worker.compute(document + [1] * 24)
    assert worker.compute(document + [2] * 24) == 80


def test_a_kept_answer_begins_where_the_largest_blocks_of_its_prompt_end():
    worker = Worker(30, host_blocks=30)
    worker.compute(prompt_of(45, seed=0), max_tokens=20, offloads_prompt=False, fleet_block_size=16)
    assert worker.scheduler.stats().host_blocks_cached == (64 - 32) // BLOCK


def test_pulls_that_queue_on_a_link_each_get_their_time_and_survive_an_unrelated_drop():
    source = Worker(40)
    puller = Worker(40)
    prompts = [prompt_of(21, seed) for seed in range(3)]
    for prompt in prompts:
        source.compute(prompt)
    pulls = [begin_pull(puller, prompt, 20) for prompt in prompts]
    answers = [source.answer(pull) for _, pull in pulls]
    puller.scheduler.prefixes.drop(PrefixHashes("", prompt_of(20, seed=9)).of_blocks(BLOCK))
    for turn, (served, (request, pull)) in enumerate(zip(answers, pulls, strict=True), 1):
        for worker in source, puller:
            worker.scheduler.prefixes.set_time(0.9 * turn * TIMEOUT_S)
            worker.run(1)
        deliver(source, served, puller, pull)
        assert puller.cached_tokens(request) == 20
    assert not source.commands[CancelKV]


def test_an_answer_leaves_one_snapshot_at_its_last_boundary():
    worker = Worker(20, snapshots=9)
    prompt = prompt_of(6, seed=0)
    worker.compute(prompt, max_tokens=20)
    assert worker.scheduler.kv_cache.groups[1].cache.num_cached == 2  # the other is the prompt's
    (answer,) = expected_tokens(Request("", prompt, 20, ignore_eos=True))
    assert worker.compute(prompt + answer) == 24


@pytest.mark.parametrize("holder", ["a served pull", "a fetch"])
def test_a_running_stream_takes_blocks_from_a_pull_before_anyone_is_preempted(holder):
    worker = Worker(12)
    other = Worker(12)
    prompt = prompt_of(25, seed=0)
    (other if holder == "a fetch" else worker).compute(prompt)
    stream = worker.submit([1], max_tokens=40)
    worker.run(2)
    waiting, pull = begin_pull(worker if holder == "a fetch" else other, prompt, 24)
    transfer = pull if holder == "a fetch" else worker.answer(pull)
    worker.run()
    assert [cancel.transfer_id for cancel in worker.commands[CancelKV]] == [transfer.transfer_id]
    worker.end(transfer, error="cancelled")
    worker.run()
    assert worker.cached_tokens(stream) == 0
    assert worker.counters.preemptions == 0
    if holder == "a fetch":
        assert worker.cached_tokens(waiting) == 0


def test_a_stream_does_not_wait_long_for_the_pins_of_a_frozen_peer():
    worker = Worker(14)
    prompt = prompt_of(21, seed=0)
    worker.compute(prompt)
    streams = [worker.submit([token], max_tokens=30) for token in (1, 2)]
    for _ in range(3):
        worker.answer(begin_pull(Worker(12), prompt, 20)[1])
    worker.run()
    assert worker.scheduler.prefixes.transfers.next_deadline() == LET_GO_S
    worker.scheduler.prefixes.set_time(LET_GO_S)
    worker.run(100)
    for stream in streams:
        worker.cached_tokens(stream)
    assert worker.counters.preemptions == 1


def test_served_pulls_are_bounded_and_expire():
    source = Worker(12)
    prompt = prompt_of(21, seed=0)
    source.compute(prompt)
    pulls = [begin_pull(Worker(12), prompt, 20)[1] for _ in range(MAX_SERVED_PULLS + 1)]
    answers = [source.answer(pull) for pull in pulls]
    assert [served.stop for served in answers] == [20] * MAX_SERVED_PULLS + [0]
    source.scheduler.prefixes.set_time(PIN_TIMEOUTS * TIMEOUT_S)
    source.run(1)
    assert len(source.commands[CancelKV]) == len(pulls)


def test_a_block_is_not_reused_until_its_write_back_ends_and_a_dropped_one_does_not_come_back():
    worker = Worker(6, host_blocks=20)
    first = prompt_of(21, seed=0)
    worker.submit(first)
    second = worker.submit(prompt_of(21, seed=1))
    worker.run()
    assert not worker.outputs[second.id]
    worker.scheduler.prefixes.drop(PrefixHashes("", first).of_blocks(BLOCK))
    for _ in range(2):
        worker.finish_copies()
        worker.run()
    assert worker.cached_tokens(second) == 0
    assert worker.compute(first) == 0
    assert worker.compute(second.prompt) == 20


def test_the_host_tier_evicts_the_end_of_the_least_recent_prefix_first():
    worker = Worker(6, host_blocks=12)
    first, second, third = (prompt_of(21, seed) for seed in range(3))
    assert [worker.compute(prompt) for prompt in (first, second, first, third)] == [0, 0, 20, 0]
    assert [worker.compute(prompt) for prompt in (first, second)] == [20, 8]


@pytest.mark.parametrize(
    ("stop", "runs", "fits"),
    [
        (16, [(0, 4, 8), (0, 8, 16), (1, 0, 16)], True),
        (0, [], True),
        (16, [(0, 4, 8), (0, 12, 16), (1, 0, 16)], False),
        (16, [(0, 4, 16)], False),
        (14, [(0, 4, 14), (1, 0, 14)], False),
        (24, [(0, 4, 24), (1, 0, 24)], False),
        (16, [(0, 4, 16), (1, 0, 16), (2, 0, 16)], False),
    ],
)
def test_a_puller_accepts_only_an_answer_that_leaves_no_gap(stop, runs, fits):
    request = PullRequest("pull", starts=[4, 0], first_block=0, hashes=[], block_size=BLOCK, timeout_s=1)
    assert (
        PullAnswer(stop, [TokenRun(*run) for run in runs]).fits(request, request.starts, max_stop=20) == fits
    )
