"""The delta net's operations on both backends, against the rule computed token by token in float64."""

import pytest
import torch
import torch.nn.functional as F

from p2pkv.ops.metadata import OWN_COLUMN, DecayParameters
from tests.support.batches import DTYPES, assert_close, int32, recurrent_metadata
from tests.support.recurrent_steps import make_step, randn


def check_rule(ops, device, dtype, num_heads, head_dim, num_groups, key_dim, has_alike_keys=False):
    metadata, sequences, states = make_step(device, (num_heads, head_dim, key_dim))
    keys_size = num_groups * key_dim
    qkv = randn(device, len(metadata.positions), 2 * keys_size + num_heads * head_dim, dtype=dtype)
    ba = 2 * randn(device, len(qkv), 2 * num_heads, dtype=dtype)
    if has_alike_keys:  # and every token overwrites what the state recalls for them
        qkv[:, keys_size : 2 * keys_size] += 20
        ba[:, :num_heads] += 8
    a_log = torch.linspace(-7, 2, num_heads, device=device)
    parameters = DecayParameters(dt_bias=randn(device, num_heads) - 2, a_log=a_log)

    def unit_vectors(by_group):
        return F.normalize(by_group.view(num_groups, key_dim, 1)).repeat_interleave(
            num_heads // num_groups, 0
        )

    expected = torch.empty(len(qkv), num_heads, head_dim, 1, device=device)
    expected_states = states.clone()
    for tokens, slot, state in sequences:
        for token in tokens:
            q, k, v = qkv[token].double().tensor_split([keys_size, 2 * keys_size])
            k = unit_vectors(k)
            b, a = ba[token].double().chunk(2)
            state = state * torch.exp(-a_log.exp() * F.softplus(a + parameters.dt_bias))[:, None, None]
            error = v.view(num_heads, head_dim, 1) - state @ k
            state = state + b.sigmoid()[:, None, None] * error @ k.mT
            expected[token] = state @ unit_vectors(q) / key_dim**0.5
        expected_states[slot] = state
    assert_close(ops.gated_delta_rule(qkv, ba, parameters, states, metadata), expected.flatten(1), dtype)
    assert_close(states, expected_states, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(2, 40, 1, 128), (4, 24, 2, 12)])
def test_the_rule_continues_from_each_state(backend, dtype, sizes):
    ops, device = backend
    check_rule(ops, device, dtype, *sizes)


@pytest.mark.parametrize("backend", ["kernel"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tiling_index", [0, 1])
def test_larger_tiles_stay_accurate_when_all_keys_are_alike(monkeypatch, backend, dtype, tiling_index):
    """A run of one token gives such keys."""
    ops, device = backend
    monkeypatch.setattr(ops.delta_net, "CHUNK_TILINGS", [ops.delta_net.CHUNK_TILINGS[tiling_index]])
    check_rule(ops, device, dtype, num_heads=2, head_dim=16, num_groups=1, key_dim=16, has_alike_keys=True)


@pytest.mark.parametrize("slot", [-1, 2, (1 << 31) - 1])
def test_a_slot_outside_the_pool_is_never_written_and_gives_nan(backend, slot):
    ops, device = backend
    metadata = recurrent_metadata([(3, 1), (0, 2)], num_slots=2, device=device)
    metadata.state_table[:, OWN_COLUMN] = slot
    # The rule runs on the middle one of three layers, so a write just outside its pool would show.
    states = randn(device, 3, 2, 1, 16, 16)
    before = states.clone()
    qkv = ops.causal_conv1d(
        randn(device, 3, 48), randn(device, 48, 1, 4), None, randn(device, 2, 3, 48), metadata
    )
    parameters = DecayParameters(dt_bias=randn(device, 1), a_log=randn(device, 1))
    assert ops.gated_delta_rule(qkv, randn(device, 3, 2), parameters, states[1], metadata).isnan().all()
    assert torch.equal(states, before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_head_is_normalized_before_its_gate_and_padding_gets_zeros(backend, dtype):
    ops, device = backend
    y = randn(device, 3, 10 * 12, dtype=dtype)
    gate = randn(device, 3, 200, dtype=dtype)[:, 16:136]
    weight = randn(device, 12, dtype=dtype)
    heads = [each / (each.square().mean(1, keepdim=True) + 0.01).sqrt() for each in y.double().chunk(10, 1)]
    expected = torch.cat([each * weight for each in heads], 1) * F.silu(gate.double())
    y[2] = torch.nan
    expected[2] = 0
    assert_close(ops.rms_norm_then_gate(y, gate, weight, 0.01, int32([7, 0, -1], device)), expected, dtype)
