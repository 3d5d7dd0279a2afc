"""The state copy's guards, in both backends. Whatever is not a sound copy's target stays bit for bit."""

import pytest
import torch

from p2pkv.ops.batch import NULL_SLOT
from p2pkv.ops.rows import FAULT_WORDS

SLOTS = 12
# A column past one row's end would be the next row's sound slot.
TABLE = [[0, 1, 2], [3, 4, 5], [6, NULL_SLOT, 7], [8, SLOTS, -2], [9, (1 << 31) - 1, 10]]
SOUND = (2, 0, 2)  # slot 6 to slot 7


def copy(ops, pool, table, copies, offset=0):
    """The fault record, and which copies were refused."""
    table, copies = (torch.tensor(each, dtype=torch.int32, device=pool.device) for each in (table, copies))
    faults = torch.zeros(FAULT_WORDS + len(copies), dtype=torch.int64, device=pool.device)
    ops.copy_states(pool, table, copies, offset, faults)
    return faults[:FAULT_WORDS].tolist(), faults[FAULT_WORDS:].tolist()


def random_pool(device, slots=SLOTS, words=2060):
    return torch.randint(-(1 << 31), 1 << 31, (2, slots, words), dtype=torch.int32).to(device)


def after(pool, moves):
    expected = pool.clone()
    for source, target in moves:
        expected[:, target] = pool[:, source]
    return expected


@pytest.mark.parametrize("count", [2, 5, 70])
def test_a_permutation_reads_nothing_that_it_has_overwritten(backend, count):
    ops, device = backend
    pool, order = random_pool(device, count + 1, 260), torch.randperm(count).tolist()
    moves = list(zip(order, order[1:] + order[:1], strict=True))
    expected = after(pool, moves)
    assert copy(ops, pool, moves, [(row, 0, 1) for row in range(count)]) == ([0] * 4, [0] * count)
    assert torch.equal(pool, expected)


def test_one_source_serves_several_targets_and_the_offset_moves_both_columns(backend):
    ops, device = backend
    expected = after(pool := random_pool(device), [(1, 2), (1, 5)])
    assert copy(ops, pool, [[0, 1, 2], [3, 1, 5]], [(0, 0, 1), (1, 0, 1)], offset=1)[0] == [0] * 4
    assert torch.equal(pool, expected)


def test_the_null_slot_is_skipped_and_is_no_fault(backend):
    ops, device = backend
    expected = after(pool := random_pool(device), [(0, 1)])
    assert copy(ops, pool, TABLE, [(2, 0, 1), (2, 1, 2), (0, 0, 1)]) == ([0] * 4, [0] * 3)
    assert torch.equal(pool, expected)


@pytest.mark.parametrize(
    ("bad", "offender"),
    [
        pytest.param((0, 0, 3), [0, 3, -1], id="target past the row"),
        pytest.param((0, 4, 1), [0, 4, -1], id="source past the row"),
        pytest.param((2, 3, 1), [2, 3, -1], id="source past the row, to the null slot"),
        pytest.param((1, -1, 1), [1, -1, -1], id="negative source column"),
        pytest.param((1, 0, -(1 << 31)), [1, -(1 << 31), -1], id="negative target column"),
        pytest.param((-1, 0, 2), [-1, 0, -1], id="negative row"),
        pytest.param((5, 0, 2), [5, 0, -1], id="row past the table"),
        pytest.param((0x55555556, 0, 1), [0x55555556, 0, -1], id="row that wraps in 32 bits"),
        pytest.param((3, 0, 1), [3, 1, SLOTS], id="slot past the pool"),
        pytest.param((3, 2, 0), [3, 2, -2], id="negative slot"),
        pytest.param((4, 1, 2), [4, 1, (1 << 31) - 1], id="huge slot"),
    ],
)
def test_a_copy_out_of_bounds_is_recorded_and_refused_alone(backend, bad, offender):
    ops, device = backend
    expected = after(pool := random_pool(device), [(6, 7)])
    assert copy(ops, pool, TABLE, [SOUND, bad]) == ([1, *offender], [0, 1])
    assert torch.equal(pool, expected)


@pytest.mark.parametrize(
    ("columns", "offset", "column"),
    [((0, 2), 1, 3), ((2, 0), 1, 3), ((0, 1), -1, -1), ((3, 2), -1, 3), ((1, 0), (1 << 31) - 1, 1 << 31)],
    ids=["target", "source", "into the row before", "back from outside", "beyond 32 bits"],
)
def test_an_offset_never_reaches_another_row(backend, columns, offset, column):
    ops, device = backend
    before = (pool := random_pool(device)).clone()
    assert copy(ops, pool, TABLE, [(1, *columns)], offset) == ([1, 1, column, -1], [1])
    assert torch.equal(pool, before)


def test_every_offender_is_counted_and_one_is_named_whole(backend):
    ops, device = backend
    (count, *offender), refused = copy(ops, random_pool(device), TABLE, [(-7, 0, 1), SOUND, (3, 0, 1)])
    assert (count, refused) == (2, [1, 0, 1]) and offender in ([-7, 0, -1], [3, 1, SLOTS])


def test_a_later_batch_may_be_larger_than_the_first(backend):
    ops, device = backend
    table = [(row, row + 6) for row in range(6)]
    pool = random_pool(device)
    for rows in range(1), range(1, 6):
        expected = after(pool, [table[row] for row in rows])
        assert copy(ops, pool, table, [(row, 0, 1) for row in rows])[0] == [0] * 4
        assert torch.equal(pool, expected)


def test_offsets_past_2_gib(backend):
    """Past 2**31 words, even. On a CPU, the pages that nothing touches are never allocated."""
    (ops, device), slots = backend, (1 << 20) + 4
    pool = torch.empty(2, slots, 1024, dtype=torch.int32, device=device)
    ends = [*range(8), *range(slots - 8, slots)]  # an offset that wrapped would land among these
    pool[:, ends] = random_pool(device, len(ends), 1024)
    expected = after(pool[:, ends], [(-1, -2), (0, -3)])
    assert copy(ops, pool, [(slots - 1, slots - 2), (0, slots - 3)], [(0, 0, 1), (1, 0, 1)])[0] == [0] * 4
    assert torch.equal(pool[:, ends], expected)
