"""The blocks of sliding windows, with the fake model. It fails if a step reads a wrong or a missing token."""

import itertools
import random
from collections import Counter

from msgspec import structs

from p2pkv.protocol.requests import ChoiceState, Failure, Output, Request
from p2pkv.scheduling.transfers import OfferKV, SendHandoff
from tests.support.fake_model import VOCAB, expected_tokens, random_request, scheduler_config
from tests.support.scheduler_pair import FakeWorker, Pair

_request_numbers = itertools.count()


def tokens_of(length, seed):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def tight_worker(rng, window, num_seqs):
    """Its pool of windows is the smallest that promises to take such a request of any length."""
    block_size = rng.choice([2, 4, 8])
    budget = rng.randint(4, 12)
    config = scheduler_config(0, block_size, 4, budget, window=window)
    num_window_blocks = config.window_blocks_to_prefill + (num_seqs + 1) * config.blocks_per_window
    return FakeWorker(
        1000, block_size, rng.randint(4, 16), budget, window=window, window_blocks=num_window_blocks
    )


def take_turn(worker, prompt, max_tokens=10):
    """Returns the prompt with its answer, and the number of cached tokens."""
    request = Request(f"r{next(_request_numbers)}", prompt, max_tokens, ignore_eos=True)
    worker.scheduler.submit(request)
    while worker.scheduler.stats().running or worker.scheduler.stats().waiting:
        worker.step()
    outputs = [action for action in worker.scheduler.take_actions() if isinstance(action, Output)]
    answer = [token for output in outputs for token in output.tokens]
    assert [answer] == expected_tokens(request)
    return prompt + answer, outputs[0].cached_tokens


def test_long_prompts_in_the_smallest_pools_all_end_with_their_answers():
    seen = Counter()
    for seed in range(25):
        rng = random.Random(seed)
        window = rng.choice([1, 3, 8, 13])
        max_num_seqs = rng.choice([1, 3])
        prefill = tight_worker(rng, window, num_seqs=1)
        decode = tight_worker(rng, window, max_num_seqs)
        pair = Pair(prefill, decode, seed)
        history = tokens_of(120, seed)
        requests = []
        for number in range(10):
            request = random_request(rng, str(number), max_num_seqs, max_tokens=40)
            requests.append(structs.replace(request, prompt=history[: rng.randint(0, 120)] + request.prompt))
            decode.scheduler.reserve(requests[-1], "prefill")
        for request in rng.sample(requests, len(requests)):
            prefill.scheduler.submit(request, "decode")
            pair.run(rng.randint(0, 30))
        pair.run_until_idle(2500)
        assert [pair.answer(request) for request in requests] == list(map(expected_tokens, requests)), seed
        pair.assert_idle()
        seen.update(cached=prefill.scheduler.counters.cached_tokens, copies=decode.runner.num_block_copies)
    assert seen["cached"] > 500
    assert seen["copies"] > 50


def test_samples_and_beams_that_the_pool_of_the_windows_preempts_all_end_with_their_answers():
    num_preemptions = 0
    for seed in range(30):
        rng = random.Random(seed)
        worker = FakeWorker(1000, 2, seqs=30, budget=16, window=rng.choice([8, 13]), window_blocks=36)
        pair = Pair(worker, FakeWorker(1), seed)
        requests = [random_request(rng, str(number), 3, max_tokens=40) for number in range(12)]
        for request in requests:
            worker.scheduler.submit(request)
        pair.run_until_idle(5000)
        assert [pair.answer(request) for request in requests] == list(map(expected_tokens, requests)), seed
        pair.assert_idle()
        num_preemptions += worker.scheduler.counters.preemptions
    assert num_preemptions > 30


def test_samples_that_resume_with_long_outputs_fork_from_the_window_at_the_prompts_end():
    worker = FakeWorker(1000, block_size=2, budget=64, window=3, window_blocks=200)
    request = Request("r", tokens_of(20, seed=0), max_tokens=40, n=2, ignore_eos=True)
    expected = expected_tokens(request)
    worker.scheduler.submit(request, resume=[ChoiceState(tokens=tokens[:30]) for tokens in expected])
    pair = Pair(worker, FakeWorker(1), seed=0)
    pair.run_until_idle(200)
    assert [tokens[-10:] for tokens in pair.answer(request)] == [tokens[-10:] for tokens in expected]


def test_short_prompts_never_take_the_blocks_that_a_long_one_needs_to_reach_its_end():
    """No decode worker takes anything here, so every prompt that is admitted keeps its last window."""
    for num_blocks in range(32, 52):
        worker = FakeWorker(1000, block_size=2, seqs=16, budget=8, window=5, window_blocks=num_blocks)
        for number, length in enumerate([4] * 13 + [100, 4, 4]):
            request = Request(str(number), tokens_of(length, number), max_tokens=5)
            worker.scheduler.submit(request, decode_worker="decode")
        for _ in range(100):
            worker.step()
        kinds = Counter(type(action) for action in worker.scheduler.take_actions())
        assert kinds[OfferKV] == kinds[SendHandoff] >= 3, num_blocks


def test_conversations_keep_their_windows_while_long_prompts_pass():
    worker = FakeWorker(1000, block_size=4, budget=16, window=8, window_blocks=110)
    histories = [take_turn(worker, tokens_of(100, seed))[0] for seed in range(6)]
    for turn in range(3):
        for index, history in enumerate(histories):
            histories[index], num_cached = take_turn(worker, history + tokens_of(30, turn))
            assert num_cached == (len(history) - 1) // 4 * 4
    changed = histories[0][:-5] + tokens_of(5, seed=99)
    assert take_turn(worker, changed)[1] == (len(changed) - 5) // 4 * 4


def test_a_hit_ends_where_a_whole_window_is_held_and_a_branch_is_then_kept():
    worker = FakeWorker(1000, block_size=4, budget=8, window=8, window_blocks=40)
    system_prompt = tokens_of(120, seed=0)
    hits = []
    for seed in range(1, 4):
        hits.append(take_turn(worker, system_prompt + tokens_of(100, seed))[1])
        for other in range(5):  # their windows evict most of what was cached only in passing
            take_turn(worker, tokens_of(22, 10 * seed + other), max_tokens=1)
    assert hits[0] == 0
    assert hits[1] < 120
    assert hits[2] == 120


def test_a_request_that_the_pool_of_the_windows_can_never_hold_is_refused():
    worker = FakeWorker(1000, block_size=4, budget=8, window=8, window_blocks=25)
    take_turn(worker, tokens_of(200, seed=0))
    worker.scheduler.submit(Request("wide", tokens_of(200, seed=0), max_tokens=10, n=4))
    (failure,) = worker.scheduler.take_actions()
    assert failure == Failure("wide", "4 sequences of 209 tokens can never fit on this worker", refused=True)
