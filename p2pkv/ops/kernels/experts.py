"""A mixture of experts: the routing, two grouped products, and the weighted sum.

An assignment is one token going to one of its experts. It has the number `token * top_k + choice`, and that
is its row in every intermediate result. The routing kernel lists each expert's assignments, and the products
gather their rows through those lists. So nothing is sorted, and the host never needs to know a count.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.activation import Activation
from p2pkv.ops.kernels.fp8 import quantize
from p2pkv.ops.kernels.layers import activation_args, squared_relu, with_gate
from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.kernels.products import (
    SMALLER_TILINGS,
    Tiling,
    fit_to_groups,
    group_size_of,
    multiply_tile,
    operands_of,
)
from p2pkv.ops.kernels.tiling import launch_first_fitting, uses_tensor_cores
from p2pkv.ops.metadata import Experts
from p2pkv.ops.quantized import ProductInput, Weight, takes_fp8
from p2pkv.ops.routing import Routing

COUNT_STRIDE = 8  # each expert's count has 32 bytes to itself, so that the atomic adds run side by side
SUM_TILE = 512  # the columns that one program of the weighted sum takes
_COUNT_STRIDE = tl.constexpr(COUNT_STRIDE)


@triton.jit
def _clear_counts(counts, NUM_LOCAL: tl.constexpr, PADDED_LOCAL: tl.constexpr, launch_pdl: tl.constexpr):
    """Unlike torch's own kernel for this, it lets its neighbours overlap with it."""
    wait_for_earlier_kernels(launch_pdl)
    experts = tl.arange(0, PADDED_LOCAL)
    tl.store(counts + experts * _COUNT_STRIDE, 0, experts < NUM_LOCAL)


@triton.jit
def _drop_groups(preferences, groups, NUM_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Rule out the experts of all but the best groups. `groups` has each expert's group."""
    experts = tl.arange(0, preferences.shape[0])
    group_scores = tl.full(preferences.shape, -float("inf"), tl.float32)  # each expert has its group's
    for group in range(NUM_GROUPS):
        members = tl.where(groups == group, preferences, -float("inf"))
        best, best_expert = tl.max(members, 0, return_indices=True)
        second_best = tl.max(tl.where(experts == best_expert, -float("inf"), members))
        group_scores = tl.where(groups == group, best + second_best, group_scores)
    kept = tl.full(preferences.shape, -float("inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        best_group = tl.min(tl.where(group_scores == tl.max(group_scores), groups, NUM_GROUPS))
        kept = tl.where(groups == best_group, preferences, kept)
        group_scores = tl.where(groups == best_group, -float("inf"), group_scores)
    return kept


@triton.jit
def _route(
    logits, selection_bias, weights, counts, assignments,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, IS_SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr, NUM_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    FIRST_LOCAL: tl.constexpr, NUM_LOCAL: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one token. An assignment to another rank's expert is left out, and gets weight 0."""
    wait_for_earlier_kernels(launch_pdl)
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    exists = experts < NUM_EXPERTS
    scores = tl.load(logits + token * LOGITS_STRIDE + experts, exists, -float("inf")).to(tl.float32)
    if IS_SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    preferences = scores
    if selection_bias is not None:
        preferences += tl.load(selection_bias + experts, exists, 0.0)
    # Even a token that has overflowed must choose different experts, or a list could outgrow its room.
    preferences = tl.where(tl.abs(preferences) < 1e30, preferences, 0.0)
    preferences = tl.where(exists, preferences, -float("inf"))
    if TOP_GROUPS < NUM_GROUPS:
        preferences = _drop_groups(
            preferences, experts // (NUM_EXPERTS // NUM_GROUPS), NUM_GROUPS, TOP_GROUPS
        )

    choices = tl.full([PADDED_EXPERTS], -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        is_best = experts == tl.argmax(preferences, 0)
        choices = tl.where(is_best, choice, choices)
        preferences = tl.where(is_best, -float("inf"), preferences)
    is_chosen = choices >= 0
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20

    local_experts = experts - FIRST_LOCAL
    is_local = is_chosen & (local_experts >= 0) & (local_experts < NUM_LOCAL)
    numbers = token * TOP_K + choices
    tl.store(weights + numbers, tl.where(is_local, scores * SCALE, 0.0), is_chosen)
    # The order within a list varies from run to run. No row's result depends on it.
    places = tl.atomic_add(counts + local_experts * _COUNT_STRIDE, 1, is_local, sem="relaxed")
    tl.store(assignments + local_experts * tl.num_programs(0) + places, numbers, is_local)


@triton.jit
def _product_tile(
    x, x_scales, weights, weight_scales, biases, out, assignments, num_assignments, expert, output_tile,
    NUM_INPUTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    ASSIGNMENTS_PER_ROW: tl.constexpr, ROW_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr, ACTIVATION_INPUTS: tl.constexpr, SLOPE: tl.constexpr, CUBIC: tl.constexpr,
    LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, num_stages: tl.constexpr,
):  # fmt: skip
    """Compute one tile of an expert's outputs, for the first `ROW_TILE` of these assignments."""
    row_mask = tl.arange(0, ROW_TILE) < num_assignments
    numbers = tl.load(assignments + tl.arange(0, ROW_TILE), row_mask, 0).to(tl.int64)
    # Outputs beyond the end repeat real ones, so that the product needs no mask for them.
    outputs = (output_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)) % NUM_OUTPUTS
    acc = multiply_tile(
        x, x_scales, weights, weight_scales, expert, numbers // ASSIGNMENTS_PER_ROW, row_mask, outputs,
        NUM_INPUTS, NUM_OUTPUTS, GROUP_SIZE, INPUT_TILE, num_stages,
    )  # fmt: skip
    if biases is not None:
        acc += tl.load(biases + expert * NUM_OUTPUTS + outputs)[None, :].to(tl.float32)

    if ACTIVATION_INPUTS == 2:
        gate, up = tl.split(tl.reshape(acc, [ROW_TILE, OUTPUT_TILE // 2, 2]))
        result = with_gate(gate, up, SLOPE, CUBIC, LIMIT, UP_OFFSET)
    elif ACTIVATION_INPUTS == 1:
        result = squared_relu(acc)
    else:
        result = acc
    num_columns: tl.constexpr = NUM_OUTPUTS // 2 if ACTIVATION_INPUTS == 2 else NUM_OUTPUTS
    columns = (output_tile * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    tl.store(
        out + numbers[:, None] * num_columns + columns, result, row_mask[:, None] & (columns < num_columns)
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_product(
    x, x_scales, weights, weight_scales, biases, out, counts, assignments, num_tokens,
    NUM_LOCAL: tl.constexpr, PADDED_LOCAL: tl.constexpr, NUM_INPUTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, ASSIGNMENTS_PER_ROW: tl.constexpr, ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr, ACTIVATION_INPUTS: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    num_stages: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one tile of one expert's assignments, and one tile of that expert's outputs.

    The grid has room for the most row tiles that any routing could need. The programs beyond do nothing.
    """
    wait_for_earlier_kernels(launch_pdl)
    num_output_tiles: tl.constexpr = (NUM_OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    row_tile = tl.program_id(0) // num_output_tiles
    output_tile = tl.program_id(0) % num_output_tiles
    experts = tl.arange(0, PADDED_LOCAL)
    all_counts = tl.load(counts + experts * _COUNT_STRIDE, experts < NUM_LOCAL, 0)
    all_num_tiles = tl.cdiv(all_counts, ROW_TILE)
    is_earlier = tl.cumsum(all_num_tiles, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= NUM_LOCAL:
        return
    first_place = (row_tile - tl.sum(tl.where(is_earlier, all_num_tiles, 0))) * ROW_TILE
    remaining = assignments + expert * num_tokens + first_place
    num_remaining = tl.sum(tl.where(experts == expert, all_counts, 0)) - first_place
    # Large tiles are bound by arithmetic, and an expert's last one is often nearly empty.
    if ROW_TILE >= 128 and num_remaining <= ROW_TILE // 2:
        _product_tile(
            x, x_scales, weights, weight_scales, biases, out, remaining, num_remaining, expert, output_tile,
            NUM_INPUTS, NUM_OUTPUTS, GROUP_SIZE, ASSIGNMENTS_PER_ROW, ROW_TILE // 2, OUTPUT_TILE, INPUT_TILE,
            ACTIVATION_INPUTS, SLOPE, CUBIC, LIMIT, UP_OFFSET, num_stages,
        )  # fmt: skip
    else:
        _product_tile(
            x, x_scales, weights, weight_scales, biases, out, remaining, num_remaining, expert, output_tile,
            NUM_INPUTS, NUM_OUTPUTS, GROUP_SIZE, ASSIGNMENTS_PER_ROW, ROW_TILE, OUTPUT_TILE, INPUT_TILE,
            ACTIVATION_INPUTS, SLOPE, CUBIC, LIMIT, UP_OFFSET, num_stages,
        )  # fmt: skip


@triton.jit
def _weighted_sum(
    y, weights, shared_output, shared_gate, out, GATE_STRIDE: tl.constexpr, TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(launch_pdl)
    token = tl.program_id(0).to(tl.int64) // tl.cdiv(SIZE, TILE)
    columns = tl.program_id(0) % tl.cdiv(SIZE, TILE) * TILE + tl.arange(0, TILE)
    choices = tl.arange(0, PADDED_K)[:, None]
    numbers = token * TOP_K + choices
    row_weights = tl.load(weights + numbers, choices < TOP_K, 0.0)
    # A row with weight 0 may never have been written.
    rows = tl.load(y + numbers * SIZE + columns[None, :], (row_weights != 0) & (columns < SIZE)[None, :], 0.0)
    shared = 0.0
    if shared_output is not None:
        shared = tl.load(shared_output + token * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    if shared_gate is not None:
        shared *= tl.sigmoid(tl.load(shared_gate + token * GATE_STRIDE).to(tl.float32))
    total = tl.sum(rows.to(tl.float32) * row_weights, 0) + shared
    tl.store(out + token * SIZE + columns, total, columns < SIZE)


# The fastest tilings on Hopper, by the most assignments that an expert gets on average. With few, a product
# only reads weights. With many, it is bound by arithmetic. MXFP4's are for gpt-oss-20b, and the others for
# Qwen3-30B-A3B.
TILINGS = {
    0.125: Tiling(16, 128, 128, 8, 4),
    8: Tiling(16, 64, 256, 4, 3),
    24: Tiling(32, 128, 128, 4, 3),
    96: Tiling(64, 256, 64, 8, 4),
    float("inf"): Tiling(128, 256, 64, 8, 4),
}
FP8_TILINGS = {
    0.125: Tiling(16, 64, 128, 4, 8),
    8: Tiling(16, 64, 128, 4, 6),
    24: Tiling(32, 128, 128, 4, 3),
    float("inf"): Tiling(128, 128, 128, 4, 3),
}
# With this few inputs, a program needs more outputs to make up for the time that it takes to find its rows.
MAX_FEW_INPUTS = 1024
FP8_TILINGS_FOR_FEW_INPUTS = FP8_TILINGS | {8: Tiling(16, 128, 128, 4, 4)}
MXFP4_TILINGS = {
    0.25: Tiling(16, 64, 32, 4, 8),
    8: Tiling(16, 32, 32, 2, 5),
    24: Tiling(32, 64, 32, 4, 4),
    float("inf"): Tiling(128, 128, 32, 4, 3),
}


def _tilings(weights: Weight, device: torch.device, assignments_per_expert: float) -> list[Tiling]:
    if not uses_tensor_cores(weights.dtype, device):
        return [Tiling(32, 64, 32, 4, 1)]
    if isinstance(weights, Tensor):
        table = TILINGS
    elif weights.is_mxfp4:
        table = MXFP4_TILINGS
    else:
        table = FP8_TILINGS if weights.num_inputs > MAX_FEW_INPUTS else FP8_TILINGS_FOR_FEW_INPUTS
    fastest = next(tiling for most, tiling in table.items() if assignments_per_expert <= most)
    same_rows = [each for each in table.values() if each.row_tile == fastest.row_tile and each != fastest]
    return [fastest, *same_rows, *SMALLER_TILINGS]


class _Lists(NamedTuple):
    """The assignments of each of this rank's experts."""

    counts: Tensor  # [experts, COUNT_STRIDE], of which only the first column is used
    assignments: Tensor  # [experts, tokens]
    routing: Routing


def mixture_of_experts(
    x: ProductInput,
    logits: Tensor,
    routing: Routing,
    selection_bias: Tensor | None,
    experts: Experts,
    shared_output: Tensor | None = None,
) -> Tensor:
    num_tokens = len(logits)
    num_local, hidden_size, _ = experts.down.shape
    launch_pdl = can_overlap(logits.device)
    weights = logits.new_empty(num_tokens, routing.top_k, dtype=torch.float32)
    lists = _Lists(
        logits.new_empty(num_local, COUNT_STRIDE, dtype=torch.int32),
        logits.new_empty(num_local, num_tokens, dtype=torch.int32),
        routing,
    )
    _clear_counts[(1,)](lists.counts, num_local, triton.next_power_of_2(num_local), launch_pdl=launch_pdl)
    _route[(num_tokens,)](
        logits, selection_bias, weights, lists.counts, lists.assignments,
        routing.num_experts, routing.top_k, routing.scoring == "softmax", routing.renormalize,
        float(routing.scale), routing.num_groups, routing.top_groups,
        experts.first_id, num_local, triton.next_power_of_2(routing.num_experts), logits.stride(0),
        num_warps=1, launch_pdl=launch_pdl,
    )  # fmt: skip
    hidden = _product(x, experts.gate_up, experts.gate_up_bias, lists, experts.activation)
    down_input = quantize(hidden) if takes_fp8(experts.down) else hidden
    y = _product(down_input, experts.down, experts.down_bias, lists, activation=None)
    out = y.new_empty(num_tokens, hidden_size)
    shared_gate = logits[:, -1] if logits.shape[1] > routing.num_experts else None
    _weighted_sum[(num_tokens * triton.cdiv(hidden_size, SUM_TILE),)](
        y, weights, shared_output, shared_gate, out, logits.stride(0), routing.top_k,
        triton.next_power_of_2(routing.top_k), hidden_size, SUM_TILE, num_warps=2, launch_pdl=launch_pdl,
    )  # fmt: skip
    return out


def _product(
    x: ProductInput, weights: Weight, biases: Tensor | None, lists: _Lists, activation: Activation | None
) -> Tensor:
    """A row for each assignment. With an activation, it is the first product, and `x` has a row per token."""
    operands = operands_of(x, weights)
    num_local, num_outputs, num_inputs = weights.shape
    num_tokens = lists.assignments.shape[1]
    top_k = lists.routing.top_k
    num_assignments = num_tokens * top_k
    num_columns = num_outputs // activation.num_inputs if activation else num_outputs
    out = operands.x.new_empty(num_assignments, num_columns, dtype=weights.dtype)
    shape_args = (
        num_local,
        triton.next_power_of_2(num_local),
        num_inputs,
        num_outputs,
        group_size_of(weights),
        top_k if activation else 1,
    )

    def launch(tiling: Tiling) -> None:
        tiling = fit_to_groups(tiling, weights)
        max_row_tiles = min(
            num_assignments,
            num_assignments // tiling.row_tile + num_local,
            num_local * triton.cdiv(num_tokens, tiling.row_tile),
        )
        _grouped_product[(max_row_tiles * triton.cdiv(num_outputs, tiling.output_tile),)](
            *operands, biases, out, lists.counts, lists.assignments, num_tokens, *shape_args,
            tiling.row_tile, tiling.output_tile, tiling.input_tile,
            activation.num_inputs if activation else 0, *activation_args(activation or Activation()),
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, launch_pdl=can_overlap(out.device),
        )  # fmt: skip

    tilings = _tilings(weights, out.device, num_assignments / lists.routing.num_experts)
    variant = operands.x.dtype, operands.weights.dtype, activation, shape_args
    launch_first_fitting("experts", out.device, variant, tilings, launch)
    return out
