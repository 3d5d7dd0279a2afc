"""`--only latent`: one layer of DeepSeek-V3's decode attention alone, with the heads of one rank in eight."""

import torch
from torch import Tensor

from p2pkv.bench.report import Row, against
from p2pkv.bench.timing import device_copy_ms, graph_ms
from p2pkv.ops.attention_plan import Ints, PlannedChunks
from p2pkv.ops.backend import Ops, ops_for
from p2pkv.ops.metadata import AttentionMetadata, DevicePlan, WorkList

NUM_HEADS = 16
LATENT_DIM = 512
ROW_SIZE = LATENT_DIM + 64  # with the rotated key
BLOCK_SIZE = 16
BATCHES_AND_CONTEXTS = (64, 8192), (8, 32768), (200, 1500)
REPEATS = 8  # in one timed graph


def measure(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    return [_row(device, batch_size, context_len) for batch_size, context_len in BATCHES_AND_CONTEXTS]


def _row(device: torch.device, batch_size: int, context_len: int) -> Row:
    ops = ops_for(device)
    metadata = _decode_step(ops, device, batch_size, context_len)
    num_slots = len(metadata.block_tables) * BLOCK_SIZE
    cache = torch.randn(num_slots, 1, ROW_SIZE, dtype=torch.bfloat16, device=device)
    q = torch.randn(batch_size, NUM_HEADS, ROW_SIZE, dtype=torch.bfloat16, device=device)

    def attend_repeatedly() -> list[Tensor]:
        return [ops.latent_attention(q, cache, metadata, ROW_SIZE**-0.5, LATENT_DIM) for _ in range(REPEATS)]

    read_ms = device_copy_ms(cache) / 2  # a copy both reads and writes each byte
    work = f"latent attention, batch {batch_size}, context {context_len}"
    return against(work, graph_ms(attend_repeatedly) / REPEATS, "one read", read_ms)


def _decode_step(ops: Ops, device: torch.device, batch_size: int, context_len: int) -> AttentionMetadata:
    """Every sequence's blocks are scattered over the pool."""
    table_len = -(-context_len // BLOCK_SIZE)
    tables = torch.randperm(batch_size * table_len, dtype=torch.int32).view(batch_size, table_len)
    table_starts = torch.arange(batch_size, dtype=torch.int32) * table_len
    positions = torch.full_like(table_starts, context_len - 1)
    planner = ops.latent_attention_planner(NUM_HEADS, BLOCK_SIZE, device)
    assert planner
    plan = planner.plan(
        PlannedChunks(positions.tolist(), [1] * batch_size, tables.tolist(), table_starts.tolist())
    )
    return AttentionMetadata(
        positions=positions.to(device),
        block_tables=tables.flatten().to(device),
        block_table_starts=table_starts.to(device),
        block_size=BLOCK_SIZE,
        plan=DevicePlan(
            narrow_tasks=_work_list(plan.narrow_tasks, device),
            wide_tasks=_work_list(plan.wide_tasks, device),
            merges=_work_list(plan.merges, device),
            entries=torch.from_numpy(plan.entries).to(device),
            num_partials=plan.sizes.num_partials,
            tokens_per_wide_task=planner.tokens_per_wide_task,
        ),
        query_tiles=positions.new_empty(0, 2),
        num_decodes=batch_size,
    )


def _work_list(items: Ints, device: torch.device) -> WorkList:
    length = torch.tensor([len(items)], dtype=torch.int32, device=device)
    return WorkList(torch.from_numpy(items).to(device), length, grid_size=len(items))
