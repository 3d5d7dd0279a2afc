"""The Mamba2 operations of both backends, against the recurrence computed token by token in float64."""

import pytest
import torch
import torch.nn.functional as F

from p2pkv.ops.metadata import OWN_COLUMN, ScanParameters
from tests.support.batches import DTYPES, assert_close, int32, recurrent_metadata
from tests.support.recurrent_steps import make_step, randn

NO_DT_LIMITS = (0.0, float("inf"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("conv_kernel", "has_bias"), [(4, True), (2, False)])
def test_the_convolution_continues_from_each_conv_state(backend, dtype, conv_kernel, has_bias):
    ops, device = backend
    num_channels = 72
    metadata, sequences, conv_states = make_step(device, (conv_kernel - 1, num_channels))
    xbc = randn(device, len(metadata.positions), num_channels + 24, dtype=dtype)[:, 16:-8]
    weight = randn(device, num_channels, 1, conv_kernel, dtype=dtype) / 2
    bias = randn(device, num_channels, dtype=dtype) if has_bias else None

    expected = torch.empty_like(xbc)
    expected_states = conv_states.clone()
    for tokens, slot, state in sequences:
        for token in tokens:
            inputs = torch.cat((state, xbc[token, None]))
            total = (inputs * weight[:, 0].T).sum(0)
            expected[token] = F.silu(total + bias if has_bias else total)
            state = inputs[1:]
        expected_states[slot] = state
    assert_close(ops.causal_conv1d(xbc, weight, bias, conv_states, metadata), expected, dtype)
    assert_close(conv_states, expected_states, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("num_heads", "head_dim", "num_groups", "state_size", "dt_limits"),
    [(2, 64, 1, 128, NO_DT_LIMITS), (6, 24, 2, 12, (0.05, 0.3))],
)
def test_the_scan_continues_from_each_state(
    backend, dtype, num_heads, head_dim, num_groups, state_size, dt_limits
):
    ops, device = backend
    check_scan(ops, device, dtype, num_heads, head_dim, num_groups, state_size, dt_limits)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling_index", [1, 2])
def test_the_scan_is_the_same_with_the_tiles_of_a_smaller_gpu(monkeypatch, tiling_index):
    from p2pkv.ops import kernels

    monkeypatch.setattr(kernels.mamba, "SCAN_TILINGS", [kernels.mamba.SCAN_TILINGS[tiling_index]])
    torch.manual_seed(0)
    check_scan(
        kernels,
        "cuda",
        torch.bfloat16,
        num_heads=2,
        head_dim=64,
        num_groups=1,
        state_size=128,
        dt_limits=NO_DT_LIMITS,
    )


def check_scan(ops, device, dtype, num_heads, head_dim, num_groups, state_size, dt_limits):
    metadata, sequences, ssm_states = make_step(device, (num_heads, head_dim, state_size))
    x_size = num_heads * head_dim
    b_size = num_groups * state_size
    xbc = randn(device, len(metadata.positions), x_size + 2 * b_size, dtype=dtype)
    xbc[:, x_size:] /= state_size**0.5
    dt = (2 * randn(device, len(xbc), num_heads + 8, dtype=dtype))[:, 8:]
    a_log = torch.linspace(-5, 2, num_heads).to(device, dtype)
    dt_bias, d = randn(device, 2, num_heads, dtype=dtype)
    parameters = ScanParameters(dt_bias=dt_bias - 2, a_log=a_log, d=d.clone(), dt_limits=dt_limits)

    def repeat_for_heads(by_group):
        return by_group.view(num_groups, 1, state_size).repeat_interleave(num_heads // num_groups, 0)

    expected = torch.empty(len(xbc), num_heads, head_dim, device=device)
    expected_states = ssm_states.clone()
    for tokens, slot, state in sequences:
        for token in tokens:
            x, b, c = xbc[token].double().split([x_size, b_size, b_size])
            x = x.view(num_heads, head_dim)
            time_step = F.softplus(dt[token].double() + parameters.dt_bias).clamp(*dt_limits)[:, None, None]
            decay = torch.exp(-time_step * a_log.double().exp()[:, None, None])
            state = decay * state + time_step * x[..., None] * repeat_for_heads(b)
            expected[token] = (state * repeat_for_heads(c)).sum(2) + d[:, None] * x
        expected_states[slot] = state
    assert_close(ops.selective_scan(xbc, dt, parameters, ssm_states, metadata), expected.flatten(1), dtype)
    assert_close(ssm_states, expected_states, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_groups", [1, 3])
def test_the_gated_norm_normalizes_each_group_separately_and_padding_gets_zeros(backend, dtype, num_groups):
    ops, device = backend
    y = randn(device, 5, 120, dtype=dtype)
    weight = randn(device, 120, dtype=dtype)
    gate = randn(device, 5, 200, dtype=dtype)[:, :120]
    groups = (y.double() * F.silu(gate.double())).chunk(num_groups, 1)
    expected = torch.cat([each / (each.square().mean(1, keepdim=True) + 0.01).sqrt() for each in groups], 1)
    y[4] = torch.nan
    expected[4] = 0
    positions = int32([9, 0, 1, 2, -1], device)
    assert_close(ops.gated_rms_norm(y, gate, weight, num_groups, 0.01, positions), expected * weight, dtype)


def run_mixer(ops, device, conv_states, ssm_states, metadata):
    """Run the convolution and the scan on random inputs, with one head of 16 and a state size of 16."""
    num_tokens = len(metadata.positions)
    xbc = randn(device, num_tokens, 48)
    xbc = ops.causal_conv1d(xbc, randn(device, 48, 1, 4), None, conv_states, metadata)
    parameters = ScanParameters(
        dt_bias=randn(device, 1), a_log=randn(device, 1), d=randn(device, 1), dt_limits=(0.0, 9.0)
    )
    return ops.selective_scan(xbc, randn(device, num_tokens, 1), parameters, ssm_states, metadata)


def changed_slots(pool, before):
    return (pool != before).flatten(1).any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("backend", ["kernel"], indirect=True)
def test_the_padding_of_a_graph_touches_no_slot(backend):
    ops, device = backend
    metadata = recurrent_metadata([(3, 1), (3, 1)], num_slots=2, device=device)
    metadata.decodes = metadata.decodes._replace(length=int32([1], device), grid_size=2)
    conv_states = randn(device, 2, 3, 48)
    ssm_states = randn(device, 2, 1, 16, 16)
    conv_before = conv_states.clone()
    ssm_before = ssm_states.clone()
    run_mixer(ops, device, conv_states, ssm_states, metadata)
    own_slot = int(metadata.state_table[0, OWN_COLUMN])
    assert changed_slots(conv_states, conv_before) == [own_slot]
    assert changed_slots(ssm_states, ssm_before) == [own_slot]


@pytest.mark.parametrize("slot", [-1, 2, (1 << 31) - 1])
def test_a_slot_outside_the_pool_is_never_written_and_gives_nan(backend, slot):
    ops, device = backend
    metadata = recurrent_metadata([(3, 1), (0, 2)], num_slots=2, device=device)
    metadata.state_table[:, OWN_COLUMN] = slot
    # The mixer runs on the middle one of three layers, so a write just outside its pool would show.
    conv_states = randn(device, 3, 2, 3, 48)
    ssm_states = randn(device, 3, 2, 1, 16, 16)
    conv_before = conv_states.clone()
    ssm_before = ssm_states.clone()
    assert run_mixer(ops, device, conv_states[1], ssm_states[1], metadata).isnan().all()
    assert torch.equal(conv_states, conv_before)
    assert torch.equal(ssm_states, ssm_before)
