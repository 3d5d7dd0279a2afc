"""A plan gives each token every key that it sees, once, in tasks of similar length."""

import random
from collections import defaultdict
from itertools import accumulate, chain, count

import pytest

from p2pkv.ops.attention_plan import KEY_START, KEY_STOP, NO_PARTIAL, AttentionPlanner, PlannedChunks

BLOCK_SIZE = 16


def planner_for(window=None, tokens_per_wide_task=32, narrow_wave=66, wide_wave=33):
    return AttentionPlanner(
        block_size=BLOCK_SIZE,
        window=window,
        tokens_per_wide_task=tokens_per_wide_task,
        narrow_wave=narrow_wave,
        wide_wave=wide_wave,
    )


def step_of(chunks, prefixes=()):
    """A chunk is its first position and its length. Its table begins with its item of `prefixes`."""
    new_blocks = count(1 << 20)
    tables = []
    for index, (start, length) in enumerate(chunks):
        table = list(prefixes[index])[: start // BLOCK_SIZE] if prefixes else []
        tables.append(
            table + [next(new_blocks) for _ in range(len(table), (start + length - 1) // BLOCK_SIZE + 1)]
        )
    starts, lengths = zip(*chunks, strict=True)
    return PlannedChunks(starts, lengths, tables, list(accumulate(map(len, tables), initial=0))[:-1])


def num_keys(tasks):
    return (tasks[:, KEY_STOP] - tasks[:, KEY_START]).tolist()


@pytest.mark.parametrize("seed", range(60))
def test_each_token_gets_each_of_its_keys_once_and_the_plan_fits_its_buffers(seed):
    rng = random.Random(seed)
    window = rng.choice([None, None, 5, 700])
    planner = planner_for(window, rng.choice([1, 18, 128]), rng.choice([1, 66]), rng.choice([1, 33]))
    contexts = [0, 63, 255, 256, 300, 1000, 9000, 70000]
    chunks = [(rng.choice(contexts), 1) for _ in range(rng.choice([0, 1, 5, 50]))]
    chunks += [(rng.choice(contexts), rng.choice([2, 40, 300])) for _ in range(rng.choice([0, 1, 4]))]
    trunk = range(rng.choice([16, 45, 500]))
    families = [[], trunk, [*trunk, *range(1000, 1100)], [*trunk, *range(2000, 2030)], range(3000, 3600)]
    step = step_of(chunks or [(0, 1)], [rng.choice(families) for _ in range(len(chunks) + 1)])
    plan = planner.plan(step)

    tokens = [
        (start + offset, table)
        for start, length, table in zip(step.starts, step.lengths, step.block_tables, strict=True)
        for offset in range(length)
    ]
    all_tables = list(chain(*step.block_tables))
    ranges = defaultdict(list)
    partials = defaultdict(list)
    for first, num_entries, table_start, start, stop in plan.narrow_tasks.tolist() + plan.wide_tasks.tolist():
        assert num_entries <= planner.tokens_per_wide_task
        entries = plan.entries[first : first + num_entries].tolist()
        assert len({partial == NO_PARTIAL for _, partial in entries}) == 1
        for token, partial in entries:
            _, table = tokens[token]
            blocks = slice(start // BLOCK_SIZE, (stop - 1) // BLOCK_SIZE + 1)
            assert all_tables[table_start + blocks.start : table_start + blocks.stop] == table[blocks]
            ranges[token].append((start, stop))
            partials[token].append(partial)
    assert (plan.narrow_tasks[:, 1] == 1).all()

    merges = {token: list(range(first, first + number)) for token, first, number in plan.merges.tolist()}
    for token, (position, _) in enumerate(tokens):
        starts, stops = zip(*sorted(ranges[token]), strict=True)
        assert starts[1:] == stops[:-1]
        assert starts[0] <= (max(0, position + 1 - window) if window else 0)
        assert stops[-1] > position
        assert sorted(partials[token]) == merges.get(token, [NO_PARTIAL])
    assert sorted(chain(*merges.values())) == list(range(plan.sizes.num_partials))
    for size, most in zip(plan.sizes, planner.max_sizes(len(tokens), len(step.lengths)), strict=True):
        assert size <= most


def test_one_long_context_among_short_ones_is_spread_over_the_gpu():
    plan = planner_for().plan(step_of([(65535, 1)] + [(299, 1)] * 63))
    assert sum(num_keys(plan.narrow_tasks)) == 65536 + 63 * 300
    assert max(num_keys(plan.narrow_tasks)) < 1500
    assert plan.merges[:, 0].tolist() == [0]


def test_a_short_chunk_after_a_long_prefix_fills_one_wave_and_no_more():
    plan = planner_for().plan(step_of([(32768, 64)]))
    assert 30 <= len(plan.wide_tasks) <= 33


def test_a_long_chunk_needs_no_partial_results():
    assert len(planner_for().plan(step_of([(8192, 8192)])).merges) == 0


def test_beams_under_one_system_prompt_read_it_once_and_each_prompt_once():
    system = range(128)
    prefixes = [
        [*system, *range(1000 * request, 1000 * request + 64)] for request in (1, 2, 3) for _ in range(4)
    ]
    plan = planner_for().plan(step_of([(3072 + 9, 1)] * 12, prefixes))
    assert sum(num_keys(plan.wide_tasks)) == 2048 + 3 * 1024
    assert num_keys(plan.narrow_tasks) == [10] * 12


def test_two_requests_that_part_early_leave_the_others_their_sharing():
    plan = planner_for().plan(step_of([(8192, 1)] * 10, [range(512)] * 8 + [range(16), range(32)]))
    assert sum(num_keys(plan.wide_tasks)) == 8192
    assert sum(num_keys(plan.narrow_tasks)) == 10 + (8192 - 256) + (8192 - 512)


def test_a_little_sharing_is_not_worth_another_kernel():
    assert len(planner_for().plan(step_of([(600, 1)] * 2, [range(32)] * 2)).wide_tasks) == 0
