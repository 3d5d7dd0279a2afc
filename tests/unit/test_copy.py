"""The bounded copy and the checksum, in both backends, against plain loops."""

from types import SimpleNamespace

import pytest
import torch

from p2pkv.ops.rows import FAULT_WORDS, Rows
from p2pkv.runner.caches import AttentionCache
from p2pkv.scheduling.runner_io import Chunk, ChunkBlocks
from tests.support.fake_model import scheduler_config

POISON = -1234567


def pools(device, words=260):
    source = torch.randint(-(1 << 31), 1 << 31, (3, 6, 8, words), dtype=torch.int32).to(device)
    return source, torch.full((3, 4, 16, words), POISON, dtype=torch.int32, device=device)


def copy(ops, source, target, table):
    faults = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=source.pool.device)
    ops.copy_rows(source, target, torch.tensor(table, dtype=torch.int32, device=faults.device), faults)
    return faults.tolist()


def by_hand(source, target, table, tokens):
    expected = torch.full_like(target, POISON)
    for token in tokens:
        expected[1:, table[1][token // 16], token % 16] = source[1:, table[0][token // 8], token % 8]
    return expected


def test_copies_between_unequal_block_sizes(backend):
    ops, device = backend
    (source, target), table = pools(device), [[5, 0, 3, 1, 2], [2, 0, 3, -1, -1]]
    assert copy(ops, Rows(source, 0, 1, 2, 3, 34), Rows(target, 1, 1, 2, 3, 34), table) == [0, 0, 0, 0]
    assert torch.equal(target, by_hand(source, target, table, range(3, 37)))


def test_gather_then_scatter_equals_the_direct_copy(backend):
    ops, device = backend
    (source, target), table = pools(device), [[5, 0, 3, 1, 2], [2, 0, 3, -1, -1]]
    staging = Rows.packed(torch.full((30000,), POISON, dtype=torch.int32, device=device), 2, 34, 260)
    copy(ops, Rows(source, 0, 1, 2, 3, 34), staging, table)
    copy(ops, staging, Rows(target, 1, 1, 2, 3, 34), table)
    assert torch.equal(target, by_hand(source, target, table, range(3, 37)))


@pytest.mark.parametrize(
    ("rows", "table", "tokens", "copied", "record"),
    [
        ((0, 1), [[5, 6], [2, 0]], 16, range(8), [8, 0, 1, 6]),
        ((0, 1), [[-3, 1], [2, 0]], 16, range(8, 16), [8, 0, 0, -3]),
        ((0, 1), [[5, 1], [4, 0]], 16, [], [16, 1, 0, 4]),
        ((0, 1), [[5, 1], [(1 << 31) - 1, 0]], 16, [], [16, 1, 0, (1 << 31) - 1]),
        ((0, 1), [[5, 1], [2, 0]], 20, range(16), [4, 0, 2, -1]),
        ((0, 2), [[5, 1], [2, 0]], 8, [], [8, 2, 0, -1]),
        ((-1, 1), [[5, 1], [2, 0]], 8, [], [8, -1, 0, -1]),
    ],
    ids=["source block", "negative block", "target block", "huge block", "column", "row", "negative row"],
)
def test_an_address_out_of_bounds_copies_nothing_and_is_recorded(
    backend, rows, table, tokens, copied, record
):
    ops, device = backend
    source, target = pools(device)
    assert (
        copy(ops, Rows(source, rows[0], 1, 2, 0, tokens), Rows(target, rows[1], 1, 2, 0, tokens), table)
        == record
    )
    assert torch.equal(target, by_hand(source, target, table, copied))


def test_a_negative_column_is_refused(backend):
    ops, device = backend
    source, target = pools(device)
    record = copy(ops, Rows(source, 1, 1, 2, -8, 8), Rows(target, 0, 1, 2, 0, 8), [[2, 1], [1, 0]])
    assert record == [8, 1, -1, -1]
    assert (target == POISON).all()


def test_the_checksum_sees_a_flipped_bit_and_swapped_tokens(backend):
    ops, device = backend
    source, _ = pools(device, words=8)

    def checksum(table):
        status = torch.zeros(FAULT_WORDS + 1, dtype=torch.int64, device=device)
        blocks = torch.tensor([table], dtype=torch.int32, device=device)
        ops.checksum_rows(Rows(source, 0, 1, 2, 0, 20), blocks, status[:FAULT_WORDS], status[FAULT_WORDS:])
        return int(status[-1])

    words = source[1:, [4, 2, 0]].flatten(1, 2)[:, :20].flatten().tolist()
    clean = checksum([4, 2, 0])
    assert clean % 2**64 == sum(word * (2 * place + 1) for place, word in enumerate(words)) % 2**64
    assert checksum([2, 4, 0]) != clean
    source[2, 0, 3, 7] ^= -(1 << 31)
    assert checksum([4, 2, 0]) != clean


@pytest.mark.gpu
def test_offsets_past_32_bits():
    from p2pkv.ops import kernels

    pool = torch.empty(2, 140_000, 16, 1024, dtype=torch.int32, device="cuda")  # over 2**31 words a layer
    pool[:, :2] = pool[:, -2:] = POISON
    pool[1, -1] = data = torch.arange(16 * 1024, dtype=torch.int32, device="cuda").view(16, 1024)
    assert (
        copy(kernels, Rows(pool, 0, 1, 1, 0, 16), Rows(pool, 1, 1, 1, 0, 16), [[139_999], [139_998]])[0] == 0
    )
    assert torch.equal(pool[1, -2], data)
    assert (pool[:, :2] == POISON).all() and (pool[0, -2:] == POISON).all()


@pytest.mark.parametrize(("targets", "spoiled"), [((1, 3), []), ((1, 99), [2]), ((-5, 99), [0, 2])])
def test_a_refused_fork_spoils_its_own_chunk(backend, targets, spoiled):
    ops, device = backend
    model = SimpleNamespace(ops=ops, device=torch.device(device), new_cache=lambda *_: pools(device)[0])
    cache = AttentionCache(model, scheduler_config(6, 8, 3, 3), index=0)
    copies = (0, targets[0]), None, (2, targets[1])
    launch = cache.copy_before([Chunk(0, [], [ChunkBlocks([], each)]) for each in copies])
    count, why = launch.errors(launch.faults.view(torch.int32).cpu().numpy())
    assert (count, list(why)) == (8 * len(spoiled), spoiled)
