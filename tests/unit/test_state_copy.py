"""The state copy's bounds checks, in both backends. Only the targets of valid copies may change."""

from typing import NamedTuple

import pytest
import torch

from p2pkv.ops.metadata import NULL_SLOT
from p2pkv.ops.rows import FAULT_WORDS
from tests.support.batches import int32

NUM_SLOTS = 12
# Each row starts with a valid slot, so a column just past the row before would go unnoticed without a check.
TABLE = [[0, 1, 2], [3, 4, 5], [6, NULL_SLOT, 7], [8, NUM_SLOTS, -2], [9, (1 << 31) - 1, 10]]
VALID_COPY = (2, 0, 2)  # from slot 6 to slot 7
NO_FAULTS = [0] * FAULT_WORDS


class Faults(NamedTuple):
    record: list[int]  # the count, and then one refused copy's row, column and slot
    refused: list[int]  # 1 for each copy that was refused


def copy(ops, pool, table, copies, column_offset=0):
    faults = torch.zeros(FAULT_WORDS + len(copies), dtype=torch.int64, device=pool.device)
    ops.copy_states(pool, int32(table, pool.device), int32(copies, pool.device), column_offset, faults)
    return Faults(faults[:FAULT_WORDS].tolist(), faults[FAULT_WORDS:].tolist())


def random_pool(device, num_slots=NUM_SLOTS, num_words=2060):
    return torch.randint(-(1 << 31), 1 << 31, (2, num_slots, num_words), dtype=torch.int32).to(device)


def pool_after(pool, slot_pairs):
    expected = pool.clone()
    for source, target in slot_pairs:
        expected[:, target] = pool[:, source]
    return expected


@pytest.mark.parametrize("num_copies", [2, 5, 70])
def test_a_permutation_reads_nothing_that_it_has_overwritten(backend, num_copies):
    ops, device = backend
    pool = random_pool(device, num_copies + 1, num_words=260)
    cycle = torch.randperm(num_copies).tolist()
    slot_pairs = list(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    expected = pool_after(pool, slot_pairs)
    copies = [(row, 0, 1) for row in range(num_copies)]
    assert copy(ops, pool, slot_pairs, copies) == Faults(NO_FAULTS, [0] * num_copies)
    assert torch.equal(pool, expected)


def test_one_source_serves_several_targets_and_the_offset_applies_to_both_columns(backend):
    ops, device = backend
    pool = random_pool(device)
    expected = pool_after(pool, [(1, 2), (1, 5)])
    assert (
        copy(ops, pool, [[0, 1, 2], [3, 1, 5]], [(0, 0, 1), (1, 0, 1)], column_offset=1).record == NO_FAULTS
    )
    assert torch.equal(pool, expected)


def test_the_null_slot_is_skipped_and_is_not_a_fault(backend):
    ops, device = backend
    pool = random_pool(device)
    expected = pool_after(pool, [(0, 1)])
    assert copy(ops, pool, TABLE, [(2, 0, 1), (2, 1, 2), (0, 0, 1)]) == Faults(NO_FAULTS, [0, 0, 0])
    assert torch.equal(pool, expected)


@pytest.mark.parametrize(
    ("bad_copy", "recorded_address"),
    [
        pytest.param((0, 0, 3), [0, 3, -1], id="target past the row"),
        pytest.param((0, 4, 1), [0, 4, -1], id="source past the row"),
        pytest.param((2, 3, 1), [2, 3, -1], id="source past the row, to the null slot"),
        pytest.param((1, -1, 1), [1, -1, -1], id="negative source column"),
        pytest.param((1, 0, -(1 << 31)), [1, -(1 << 31), -1], id="negative target column"),
        pytest.param((-1, 0, 2), [-1, 0, -1], id="negative row"),
        pytest.param((5, 0, 2), [5, 0, -1], id="row past the table"),
        pytest.param((0x55555556, 0, 1), [0x55555556, 0, -1], id="row that wraps in 32 bits"),
        pytest.param((3, 0, 1), [3, 1, NUM_SLOTS], id="slot past the pool"),
        pytest.param((3, 2, 0), [3, 2, -2], id="negative slot"),
        pytest.param((4, 1, 2), [4, 1, (1 << 31) - 1], id="huge slot"),
    ],
)
def test_a_copy_out_of_bounds_is_recorded_and_refused_alone(backend, bad_copy, recorded_address):
    ops, device = backend
    pool = random_pool(device)
    expected = pool_after(pool, [(6, 7)])
    assert copy(ops, pool, TABLE, [VALID_COPY, bad_copy]) == Faults([1, *recorded_address], [0, 1])
    assert torch.equal(pool, expected)


@pytest.mark.parametrize(
    ("columns", "column_offset", "recorded_column"),
    [((0, 2), 1, 3), ((2, 0), 1, 3), ((0, 1), -1, -1), ((3, 2), -1, 3), ((1, 0), (1 << 31) - 1, 1 << 31)],
    ids=["target", "source", "into the row before", "back from outside", "beyond 32 bits"],
)
def test_an_offset_never_reaches_another_row(backend, columns, column_offset, recorded_column):
    ops, device = backend
    pool = random_pool(device)
    before = pool.clone()
    assert copy(ops, pool, TABLE, [(1, *columns)], column_offset) == Faults([1, 1, recorded_column, -1], [1])
    assert torch.equal(pool, before)


def test_every_refused_copy_is_counted_and_the_record_describes_one_of_them(backend):
    ops, device = backend
    faults = copy(ops, random_pool(device), TABLE, [(-7, 0, 1), VALID_COPY, (3, 0, 1)])
    count, *address = faults.record
    assert count == 2
    assert faults.refused == [1, 0, 1]
    assert address in ([-7, 0, -1], [3, 1, NUM_SLOTS])


def test_a_later_batch_may_be_larger_than_the_first(backend):
    ops, device = backend
    table = [(row, row + 6) for row in range(6)]
    pool = random_pool(device)
    for rows in range(1), range(1, 6):
        expected = pool_after(pool, [table[row] for row in rows])
        assert copy(ops, pool, table, [(row, 0, 1) for row in rows]).record == NO_FAULTS
        assert torch.equal(pool, expected)


def test_offsets_past_2_gib(backend):
    """The pool has more than 2**31 words. On a CPU, the pages that nothing touches are never allocated."""
    ops, device = backend
    num_slots = (1 << 20) + 4
    pool = torch.empty(2, num_slots, 1024, dtype=torch.int32, device=device)
    # An offset that wrapped around would land in one of the first or last slots.
    watched = [*range(8), *range(num_slots - 8, num_slots)]
    pool[:, watched] = random_pool(device, len(watched), num_words=1024)
    expected = pool_after(pool[:, watched], [(-1, -2), (0, -3)])
    table = [(num_slots - 1, num_slots - 2), (0, num_slots - 3)]
    assert copy(ops, pool, table, [(0, 0, 1), (1, 0, 1)]).record == NO_FAULTS
    assert torch.equal(pool[:, watched], expected)
