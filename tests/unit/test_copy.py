"""The bounds-checked copy and the checksum of both backends, against plain loops."""

from types import SimpleNamespace

import pytest
import torch

from p2pkv.ops.rows import FAULT_WORDS, Rows
from p2pkv.runner.caches import AttentionCache
from p2pkv.runner.host import InputBuffer
from p2pkv.scheduling.runner_io import Chunk, ChunkBlocks
from tests.support.batches import int32
from tests.support.fake_model import scheduler_config

POISON = -1234567
NUM_WORDS = 260
TABLE = [[5, 0, 3, 1, 2], [2, 0, 3, -1, -1]]  # the source's block table, and the target's


def source_pool(device, num_words=NUM_WORDS):
    """Three layers of six blocks of 8 tokens."""
    return torch.randint(-(1 << 31), 1 << 31, (3, 6, 8, num_words), dtype=torch.int32).to(device)


def target_pool(device):
    """Three layers of four blocks of 16 tokens."""
    return torch.full((3, 4, 16, NUM_WORDS), POISON, dtype=torch.int32, device=device)


def last_two_layers(pool, row, start, num_tokens):
    return Rows(pool, row=row, first_layer=1, layers=2, start=start, tokens=num_tokens)


def copy(ops, source, target, table):
    """Returns the fault record."""
    device = source.pool.device
    faults = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=device)
    ops.copy_rows(source, target, int32(table, device), faults)
    return faults.tolist()


def expected_target(source, table, tokens):
    source_blocks, target_blocks = table
    expected = target_pool(source.device)
    for token in tokens:
        expected[1:, target_blocks[token // 16], token % 16] = source[
            1:, source_blocks[token // 8], token % 8
        ]
    return expected


def test_copies_between_unequal_block_sizes(backend):
    ops, device = backend
    source = source_pool(device)
    target = target_pool(device)
    source_rows = last_two_layers(source, row=0, start=3, num_tokens=34)
    target_rows = last_two_layers(target, row=1, start=3, num_tokens=34)
    assert copy(ops, source_rows, target_rows, TABLE) == [0, 0, 0, 0]
    assert torch.equal(target, expected_target(source, TABLE, range(3, 37)))


def test_gather_then_scatter_equals_the_direct_copy(backend):
    ops, device = backend
    source = source_pool(device)
    target = target_pool(device)
    buffer = torch.full((30000,), POISON, dtype=torch.int32, device=device)
    staging = Rows.packed(buffer, layers=2, tokens=34, words=NUM_WORDS)
    copy(ops, last_two_layers(source, row=0, start=3, num_tokens=34), staging, TABLE)
    copy(ops, staging, last_two_layers(target, row=1, start=3, num_tokens=34), TABLE)
    assert torch.equal(target, expected_target(source, TABLE, range(3, 37)))


@pytest.mark.parametrize(
    ("source_row", "target_row", "table", "num_tokens", "copied_tokens", "record"),
    [
        pytest.param(0, 1, [[5, 6], [2, 0]], 16, range(8), [8, 0, 1, 6], id="source block"),
        pytest.param(0, 1, [[-3, 1], [2, 0]], 16, range(8, 16), [8, 0, 0, -3], id="negative block"),
        pytest.param(0, 1, [[5, 1], [4, 0]], 16, [], [16, 1, 0, 4], id="target block"),
        pytest.param(0, 1, [[5, 1], [(1 << 31) - 1, 0]], 16, [], [16, 1, 0, (1 << 31) - 1], id="huge block"),
        pytest.param(0, 1, [[5, 1], [2, 0]], 20, range(16), [4, 0, 2, -1], id="column"),
        pytest.param(0, 2, [[5, 1], [2, 0]], 8, [], [8, 2, 0, -1], id="row"),
        pytest.param(-1, 1, [[5, 1], [2, 0]], 8, [], [8, -1, 0, -1], id="negative row"),
    ],
)
def test_an_address_out_of_bounds_copies_nothing_and_is_recorded(
    backend, source_row, target_row, table, num_tokens, copied_tokens, record
):
    ops, device = backend
    source = source_pool(device)
    target = target_pool(device)
    source_rows = last_two_layers(source, source_row, 0, num_tokens)
    target_rows = last_two_layers(target, target_row, 0, num_tokens)
    assert copy(ops, source_rows, target_rows, table) == record
    assert torch.equal(target, expected_target(source, table, copied_tokens))


def test_a_negative_column_is_refused(backend):
    ops, device = backend
    target = target_pool(device)
    source_rows = last_two_layers(source_pool(device), row=1, start=-8, num_tokens=8)
    target_rows = last_two_layers(target, row=0, start=0, num_tokens=8)
    assert copy(ops, source_rows, target_rows, [[2, 1], [1, 0]]) == [8, 1, -1, -1]
    assert (target == POISON).all()


def test_the_checksum_sees_a_flipped_bit_and_swapped_tokens(backend):
    ops, device = backend
    source = source_pool(device, num_words=8)

    def checksum(block_table):
        status = torch.zeros(FAULT_WORDS + 1, dtype=torch.int64, device=device)
        faults, total = status.split([FAULT_WORDS, 1])
        rows = last_two_layers(source, row=0, start=0, num_tokens=20)
        ops.checksum_rows(rows, int32([block_table], device), faults, total)
        return int(total)

    words = source[1:, [4, 2, 0]].flatten(1, 2)[:, :20].flatten().tolist()
    undamaged = checksum([4, 2, 0])
    assert undamaged % 2**64 == sum(word * (2 * index + 1) for index, word in enumerate(words)) % 2**64
    assert checksum([2, 4, 0]) != undamaged
    source[2, 0, 3, 7] ^= -(1 << 31)
    assert checksum([4, 2, 0]) != undamaged


@pytest.mark.gpu
def test_offsets_past_32_bits():
    from p2pkv.ops import kernels

    pool = torch.empty(2, 140_000, 16, 1024, dtype=torch.int32, device="cuda")  # over 2**31 words a layer
    pool[:, :2] = POISON
    pool[:, -2:] = POISON
    data = torch.arange(16 * 1024, dtype=torch.int32, device="cuda").view(16, 1024)
    pool[1, -1] = data
    source = Rows(pool, row=0, first_layer=1, layers=1, start=0, tokens=16)
    target = Rows(pool, row=1, first_layer=1, layers=1, start=0, tokens=16)
    num_faults, *_ = copy(kernels, source, target, [[139_999], [139_998]])
    assert num_faults == 0
    assert torch.equal(pool[1, -2], data)
    assert (pool[:, :2] == POISON).all()
    assert (pool[0, -2:] == POISON).all()


@pytest.mark.parametrize(
    ("first_target", "last_target", "failed_chunks"), [(1, 3, []), (1, 99, [2]), (-5, 99, [0, 2])]
)
def test_a_refused_block_copy_fails_its_own_chunk(backend, first_target, last_target, failed_chunks):
    ops, device = backend
    model = SimpleNamespace(
        ops=ops,
        device=torch.device(device),
        new_cache=lambda *_: source_pool(device),
        attention_planner=lambda *_: None,
    )
    cache = AttentionCache(model, scheduler_config(6, 8, 3, 3), index=0, buffer=InputBuffer())
    copies = (0, first_target), None, (2, last_target)
    launched = cache.copy_before([Chunk(0, [], [ChunkBlocks([], each)]) for each in copies])
    num_refused, errors = launched.errors(launched.faults.view(torch.int32).cpu().numpy())
    assert num_refused == 8 * len(failed_chunks)
    assert list(errors) == failed_chunks
