"""A mixture of experts, one expert at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.metadata import Experts
from p2pkv.ops.quantized import ProductInput, Weight, takes_fp8
from p2pkv.ops.reference.layers import activate, plain_linear
from p2pkv.ops.reference.quantized import dequantize, quantize
from p2pkv.ops.routing import Routing


def route(logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The ids of each token's experts, and their weights in float32. Both are [tokens, top_k]."""
    logits = logits[:, : routing.num_experts].float()
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    preferences = scores if selection_bias is None else scores + selection_bias
    if routing.top_groups < routing.num_groups:
        by_group = preferences.view(len(logits), routing.num_groups, -1)
        best_groups = by_group.topk(2).values.sum(2).topk(routing.top_groups).indices
        is_dropped = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
        # A bias can make every preference negative, so 0 would not rule an expert out.
        preferences = by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    expert_ids = preferences.topk(routing.top_k).indices
    weights = scores.gather(1, expert_ids)
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return expert_ids, weights * routing.scale


def mixture_of_experts(
    x: ProductInput,
    logits: Tensor,
    routing: Routing,
    selection_bias: Tensor | None,
    experts: Experts,
    shared_output: Tensor | None = None,
) -> Tensor:
    expert_ids, weights = route(logits, routing, selection_bias)
    local_ids = expert_ids - experts.first_id
    rows = x if isinstance(x, Tensor) else dequantize(x)
    out = torch.zeros_like(rows, dtype=torch.float32)
    for expert in local_ids.unique().tolist():
        if not 0 <= expert < experts.down.shape[0]:
            continue
        tokens, choices = torch.where(local_ids == expert)
        gate_up = _expert_linear(rows[tokens], experts.gate_up, experts.gate_up_bias, expert)
        gates_first = gate_up.unflatten(1, (-1, experts.activation.num_inputs)).mT.flatten(1)
        hidden = activate(gates_first, experts.activation)
        if takes_fp8(experts.down):
            hidden = dequantize(quantize(hidden))
        y = _expert_linear(hidden, experts.down, experts.down_bias, expert)
        out.index_add_(0, tokens, y * weights[tokens, choices, None])
    if shared_output is not None:
        has_gate = logits.shape[1] > routing.num_experts
        out += shared_output * logits[:, -1:].float().sigmoid() if has_gate else shared_output
    return out.to(experts.down.dtype)


def _expert_linear(x: Tensor, weights: Weight, biases: Tensor | None, expert: int) -> Tensor:
    bias = None if biases is None else biases[expert]
    if isinstance(weights, Tensor):
        return plain_linear(x, weights[expert], bias)
    product = F.linear(x.float(), weights.dequantize(expert), None if bias is None else bias.float())
    return product.to(weights.dtype)
