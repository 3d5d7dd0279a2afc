"""Both backends' mixture of experts, against a sum that is written out for each token."""

import importlib

import pytest
import torch

from p2pkv.ops.activation import SILU, SQUARED_RELU, Activation
from p2pkv.ops.metadata import Experts
from p2pkv.ops.routing import Routing
from tests.support.batches import DTYPES, assert_close

HIDDEN = 80  # neither size is a multiple of a tile
WIDTH = 40
CLAMPED = Activation(slope=1.702, limit=1.0, up_offset=1)
GROUPED = Routing(num_experts=12, top_k=3, scoring="sigmoid", scale=2.5, num_groups=4, top_groups=2)


def random_experts(
    num_experts, dtype, device, activation=SILU, has_bias=False, first_id=0, hidden=HIDDEN, width=WIDTH
):
    def randn(*shape):
        return (torch.randn(shape) * shape[-1] ** -0.5).to(device, dtype)

    return Experts(
        first_id=first_id,
        gate_up=randn(num_experts, activation.num_inputs * width, hidden),
        gate_up_bias=randn(num_experts, activation.num_inputs * width) if has_bias else None,
        down=randn(num_experts, hidden, width),
        down_bias=randn(num_experts, hidden) if has_bias else None,
        activation=activation,
    )


def distinct_logits(num_tokens, num_experts):
    """No two of a token's logits are equal, even in bf16."""
    return torch.stack([torch.randperm(num_experts) / 4 - 2 for _ in range(num_tokens)])


def weights_by_expert(logits, routing, bias):
    scores = (logits.softmax(0) if routing.scoring == "softmax" else logits.sigmoid()).tolist()
    preferences = [score + each for score, each in zip(scores, bias, strict=True)]
    size = routing.num_experts // routing.num_groups
    groups = [range(start, start + size) for start in range(0, routing.num_experts, size)]
    groups.sort(key=lambda group: -sum(sorted(preferences[expert] for expert in group)[-2:]))
    allowed = [expert for group in groups[: routing.top_groups] for expert in group]
    chosen = sorted(allowed, key=lambda expert: -preferences[expert])[: routing.top_k]
    total = sum(scores[expert] for expert in chosen) if routing.renormalize else 1
    return {expert: routing.scale * scores[expert] / total for expert in chosen}


def expected_output(x, logits, routing, bias, experts):
    activation = experts.activation
    limit = activation.limit or torch.inf
    biases = [0] * routing.num_experts if bias is None else bias.tolist()
    out = torch.zeros(x.shape, device=x.device)
    for token, row in enumerate(x.float()):
        for expert_id, weight in weights_by_expert(logits[token].float(), routing, biases).items():
            expert = expert_id - experts.first_id
            if not 0 <= expert < len(experts.down):
                continue
            gate_up = experts.gate_up[expert].float() @ row
            if experts.gate_up_bias is not None:
                gate_up += experts.gate_up_bias[expert]
                out[token] += weight * experts.down_bias[expert].float()
            gate = gate_up[0::2].clamp(max=limit)
            up = gate_up[1::2].clamp(-limit, limit) + activation.up_offset
            hidden = gate * (activation.slope * gate).sigmoid() * up
            if not activation.has_gate:
                hidden = gate_up.clamp(min=0) ** 2
            out[token] += weight * experts.down[expert].float() @ hidden
    return out


def check(ops, logits, routing, experts, bias=None):
    device = experts.down.device
    dtype = experts.down.dtype
    x = torch.randn(len(logits), experts.down.shape[1]).to(device, dtype)
    logits = logits.to(device, dtype)
    bias = None if bias is None else bias.to(device)
    actual = ops.mixture_of_experts(x, logits, routing, bias, experts)
    assert_close(actual, expected_output(x, logits, routing, bias, experts), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_tokens", [1, 19])
@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_routing(backend, dtype, num_tokens, renormalize):
    ops, device = backend
    routing = Routing(num_experts=6, top_k=2, renormalize=renormalize)
    check(ops, distinct_logits(num_tokens, 6), routing, random_experts(6, dtype, device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mean_bias", [-5, 7], ids=["all scores negative", "biases that bf16 would round"])
def test_a_selection_bias_and_groups_decide_the_choice_but_not_the_weights(backend, dtype, mean_bias):
    ops, device = backend
    bias = mean_bias + (torch.rand(12) - 0.5) / 5
    check(ops, distinct_logits(24, 12) / 8, GROUPED, random_experts(12, dtype, device), bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_without_a_gate(backend, dtype):
    ops, device = backend
    routing = Routing(num_experts=6, top_k=2)
    check(ops, distinct_logits(5, 6), routing, random_experts(6, dtype, device, SQUARED_RELU))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rank_adds_only_its_own_experts_with_their_biases(backend, dtype):
    ops, device = backend
    experts = random_experts(3, dtype, device, CLAMPED, has_bias=True, first_id=3)
    check(ops, distinct_logits(19, 9), Routing(num_experts=9, top_k=3), experts)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_gate", [False, True])
def test_a_shared_expert_is_added_and_its_gate_is_no_expert(backend, dtype, has_gate):
    ops, device = backend
    routing = Routing(num_experts=4, top_k=2)
    experts = random_experts(4, dtype, device)
    x, shared = torch.randn(2, 5, HIDDEN).to(device, dtype)
    logits = distinct_logits(5, 4 + has_gate).to(device, dtype)
    weights = 1 / (1 + (-logits[:, 4:].float()).exp()) if has_gate else 1
    expected = expected_output(x, logits[:, :4], routing, None, experts) + weights * shared
    assert_close(ops.mixture_of_experts(x, logits, routing, None, experts, shared), expected, dtype)


def test_every_token_may_choose_the_same_experts(backend):
    ops, device = backend
    logits = distinct_logits(1, 4).expand(70, -1).contiguous()
    check(ops, logits, Routing(num_experts=4, top_k=2), random_experts(4, torch.float32, device))


@pytest.mark.parametrize("routing", [Routing(num_experts=12, top_k=3), GROUPED], ids=["softmax", "grouped"])
def test_a_token_that_has_overflowed_harms_no_other(backend, routing):
    ops, device = backend
    experts = random_experts(12, torch.float32, device)
    x = torch.randn(5, HIDDEN, device=device)
    logits = distinct_logits(5, 12).to(device) + torch.rand(5, 12, device=device) / 10
    expected = expected_output(x, logits, routing, None, experts)
    for tensor in x, logits, expected:
        tensor[::2] = torch.nan
    assert_close(ops.mixture_of_experts(x, logits, routing, None, experts), expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "width"), [(HIDDEN, WIDTH), (512, 256)], ids=["masked", "pipelined"])
def test_every_tiling_gives_the_same_result(monkeypatch, hidden, width):
    module = importlib.import_module("p2pkv.ops.kernels.experts")
    experts = random_experts(4, torch.bfloat16, "cuda", CLAMPED, has_bias=True, hidden=hidden, width=width)
    for tiling in *module.TILINGS.values(), *module.SMALLER_TILINGS:
        monkeypatch.setattr(module, "_tilings", lambda *_, tiling=tiling: [tiling, *module.SMALLER_TILINGS])
        check(module, distinct_logits(300, 4), Routing(num_experts=4, top_k=2), experts)
