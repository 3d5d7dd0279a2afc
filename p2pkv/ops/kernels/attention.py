"""Plans and launches paged attention, whose kernels are in `attention_tasks`."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from p2pkv.ops.attention_plan import AttentionPlanner
from p2pkv.ops.kernels.attention_tasks import LOG2_E, merge_partials, run_tasks
from p2pkv.ops.kernels.fp8 import as_argument
from p2pkv.ops.kernels.overlap import can_overlap
from p2pkv.ops.kernels.tiling import launch_first_fitting, num_multiprocessors, uses_tensor_cores
from p2pkv.ops.metadata import AttentionMetadata

WIDE_ROWS = 256  # of a wide task's matrix products; such a task fills a multiprocessor
WIDE_LATENT_ROWS = 64  # each row's result is a whole latent, so fewer fit
NARROW_TASKS_PER_MULTIPROCESSOR = 2
CROWDED_TASKS_PER_MULTIPROCESSOR = 3  # with more than these, fp8 is read faster by smaller programs
# A step with no more tokens than these is faster with smaller programs, since it has less work to share out.
FEW_TOKENS = 256
SOME_TOKENS = 1024
MERGE_TILE = 16  # the partial results that the merge reads at a time


class Tiling(NamedTuple):
    row_tile: int
    key_tile: int
    num_warps: int
    num_stages: int


def _wide_tilings(
    has_tensor_cores: bool, padded_dim: int, fp8_queries: bool, num_tokens: int
) -> list[Tiling]:
    """The fastest tiling comes first. The later ones are for GPUs with less shared memory."""
    if not has_tensor_cores:
        return [Tiling(row_tile, 16, 8, 1) for row_tile in (128, 64, 32, 16)]
    key_tile = min(64, (16384 if fp8_queries else 8192) // padded_dim)
    if num_tokens <= FEW_TOKENS:
        fastest = Tiling(64, key_tile, 4, 5)
    elif num_tokens <= SOME_TOKENS or padded_dim > 128:
        fastest = Tiling(128, key_tile, 8, 5)
    elif fp8_queries:  # two of these fit a multiprocessor, and one converts values while the other multiplies
        fastest = Tiling(128, key_tile, 4, 5)
    else:
        fastest = Tiling(WIDE_ROWS, key_tile, 8, 5)
    return [fastest, Tiling(64, key_tile, 4, 3), Tiling(32, 16, 4, 2), Tiling(16, 16, 4, 1)]


def _narrow_tilings(has_tensor_cores: bool, padded_dim: int, is_fp8: bool, is_crowded: bool) -> list[Tiling]:
    if not has_tensor_cores:
        return [Tiling(16, 16, 4, 1)]
    key_tile = min(128, 16384 // padded_dim)
    fastest = Tiling(16, key_tile, 4, 3)
    if is_fp8:  # with more stages, as many bytes are on their way
        fastest = Tiling(16, key_tile // 2, 2, 5) if is_crowded else Tiling(16, key_tile, 4, 5)
    return [fastest, Tiling(16, 16, 4, 2), Tiling(16, 16, 4, 1)]


def _latent_tilings(has_tensor_cores: bool, num_rows: int) -> list[Tiling]:
    """For tasks of either kind. All heads read the same latent, so one program takes as many as it can."""
    smallest = Tiling(16, 16, 4, 1)
    if not has_tensor_cores:
        return [smallest]
    if num_rows <= 16:
        return [Tiling(16, 32, 4, 5), Tiling(16, 32, 4, 3), smallest]
    return [
        Tiling(min(WIDE_LATENT_ROWS, triton.next_power_of_2(num_rows)), 32, 8, 4),
        Tiling(32, 16, 8, 2),
        smallest,
    ]


def latent_attention_planner(num_heads: int, block_size: int, device: torch.device) -> AttentionPlanner:
    planner = attention_planner(num_heads, 1, block_size, None, device)
    return replace(planner, tokens_per_wide_task=max(1, WIDE_LATENT_ROWS // num_heads))


def attention_planner(
    num_heads: int, num_kv_heads: int, block_size: int, window: int | None, device: torch.device
) -> AttentionPlanner:
    num_programs = num_multiprocessors(device)
    return AttentionPlanner(
        block_size=block_size,
        window=window,
        tokens_per_wide_task=max(1, WIDE_ROWS * num_kv_heads // num_heads),
        narrow_wave=max(1, NARROW_TASKS_PER_MULTIPROCESSOR * num_programs // num_kv_heads),
        wide_wave=max(1, num_programs // num_kv_heads),
    )


def latent_attention(
    q: Tensor,
    latent_cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    latent_dim: int,
    kv_scales: Tensor | None = None,
) -> Tensor:
    return attention(q, latent_cache, metadata, scale, kv_scales=kv_scales, rope_dim=q.shape[2] - latent_dim)


def attention(
    q: Tensor,
    kv_cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    sinks: Tensor | None = None,
    kv_scales: Tensor | None = None,
    fp8_queries: bool = False,
    rope_dim: int = 0,
) -> Tensor:
    plan = metadata.plan
    assert plan
    num_heads = q.shape[1]
    head_dim = q.shape[2] - rope_dim
    num_kv_heads = kv_cache.shape[1]
    queries_per_kv = num_heads // num_kv_heads
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    out = q.new_empty(len(q), num_heads, head_dim)
    # An empty tensor has no address to give to a kernel.
    num_partials = max(1, plan.num_partials)
    partial_outputs = q.new_empty(num_partials, num_heads, head_dim, dtype=torch.float32)
    partial_log_sums = q.new_empty(num_partials, num_heads, dtype=torch.float32)
    shape_args = (
        q.stride(0),
        num_kv_heads,
        queries_per_kv,
        head_dim,
        padded_dim,
        rope_dim,
        max(16, triton.next_power_of_2(rope_dim)),
        metadata.block_size,
        metadata.window,
    )

    def launch(is_wide: bool, tiling: Tiling) -> None:
        tasks = plan.wide_tasks if is_wide else plan.narrow_tasks
        num_rows = queries_per_kv * (plan.tokens_per_wide_task if is_wide else 1)
        # The tasks are the slowest axis, so that programs start in the plan's order: the longest first.
        run_tasks[num_kv_heads, triton.cdiv(num_rows, tiling.row_tile), tasks.grid_size](
            tasks.items, tasks.length, plan.entries, q, out, partial_outputs, partial_log_sums,
            as_argument(kv_cache), metadata.positions, metadata.block_tables, sinks, kv_scales,
            scale * LOG2_E.value, *shape_args, is_wide, fp8_queries, tiling.row_tile, tiling.key_tile,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, launch_pdl=can_overlap(q.device),
        )  # fmt: skip

    has_tensor_cores = uses_tensor_cores(q.dtype, q.device)
    variant = q.dtype, kv_cache.dtype, fp8_queries, shape_args
    if rope_dim:
        narrow_tilings = _latent_tilings(has_tensor_cores, num_heads)
        wide_tilings = _latent_tilings(has_tensor_cores, num_heads * plan.tokens_per_wide_task)
    else:
        is_crowded = len(q) * num_kv_heads > CROWDED_TASKS_PER_MULTIPROCESSOR * num_multiprocessors(q.device)
        narrow_tilings = _narrow_tilings(has_tensor_cores, padded_dim, kv_scales is not None, is_crowded)
        wide_tilings = _wide_tilings(has_tensor_cores, padded_dim, fp8_queries, len(q))
    if plan.narrow_tasks.grid_size:
        launch_narrow = functools.partial(launch, False)
        launch_first_fitting("decode attention", q.device, variant, narrow_tilings, launch_narrow)
    if plan.wide_tasks.grid_size:
        launch_wide = functools.partial(launch, True)
        launch_first_fitting("prefill attention", q.device, variant, wide_tilings, launch_wide)
    if plan.merges.grid_size:
        merge_partials[num_heads, plan.merges.grid_size](
            plan.merges.items, plan.merges.length, partial_outputs, partial_log_sums, sinks, out,
            num_heads, head_dim, padded_dim, MERGE_TILE, num_warps=triton.cdiv(padded_dim, 256), num_stages=1,
            launch_pdl=can_overlap(q.device),
        )  # fmt: skip
    return out
