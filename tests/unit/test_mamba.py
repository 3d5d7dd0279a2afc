"""The Mamba2 operations of both backends, against the recurrence taken one token at a time in float64."""

import pytest
import torch
import torch.nn.functional as F

from p2pkv.ops.batch import OWN, Dynamics
from tests.support.batches import DTYPES, assert_close, make_batch

# Tokens already in the state, and new ones: around the window, a scan's tile and a query tile.
CHUNKS = [(0, 1), (1, 1), (70, 1), (0, 2), (2, 2), (9, 3), (0, 17), (5, 131)]
SLOTS = 12


def randn(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def step_of(device, shape):
    """A batch, its runs, and a pool that is NaN but for the states that go on. Its slots lie apart."""
    chunks = CHUNKS + [(300, 1500)] * (device == "cuda")
    batch = make_batch(chunks, 16, 256, device, slots=SLOTS)
    pool = torch.full((SLOTS, 2, *shape), torch.nan, device=device)[:, 0]
    runs = []
    for (old, _), (first, count), row in zip(
        chunks, batch.states.runs.tolist(), batch.states.table.tolist(), strict=False
    ):
        state = torch.zeros(shape, device=device)
        if old:
            pool[row[OWN]] = state = randn(device, *shape)
        runs.append((range(first, first + count), row[OWN], state.double()))
    return batch, runs, pool


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "biased"), [(4, True), (2, False)])
def test_the_convolution_continues_from_each_window(backend, dtype, count, biased):
    (ops, device), channels = backend, 72
    batch, runs, windows = step_of(device, (count - 1, channels))
    xbc = randn(device, len(batch.positions), channels + 24, dtype=dtype)[:, 16:-8]
    taps = randn(device, channels, 1, count, dtype=dtype) / 2
    bias = randn(device, channels, dtype=dtype) if biased else None
    expected, expected_windows = torch.empty_like(xbc), windows.clone()
    for tokens, slot, window in runs:
        for token in tokens:
            seen = torch.cat((window, xbc[token, None]))
            expected[token], window = F.silu((seen * taps[:, 0].T).sum(0) + (bias if biased else 0)), seen[1:]
        expected_windows[slot] = window
    assert_close(ops.convolve(xbc, taps, bias, windows, batch), expected, dtype)
    assert_close(windows, expected_windows, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "head_dim", "groups", "size", "limits"),
    [(2, 64, 1, 128, (0.0, float("inf"))), (6, 24, 2, 12, (0.05, 0.3))],
)
def test_the_scan_continues_from_each_state(backend, dtype, heads, head_dim, groups, size, limits):
    check_scan(*backend, dtype, heads, head_dim, groups, size, limits)


@pytest.mark.gpu
@pytest.mark.parametrize("index", [1, 2])
def test_the_scan_is_the_same_with_the_tiles_of_a_smaller_gpu(monkeypatch, index):
    from p2pkv.ops import kernels

    monkeypatch.setattr(kernels.mamba, "SCAN_TILINGS", [kernels.mamba.SCAN_TILINGS[index]])
    torch.manual_seed(0)
    check_scan(kernels, "cuda", torch.bfloat16, 2, 64, 1, 128, (0.0, float("inf")))


def check_scan(ops, device, dtype, heads, head_dim, groups, size, limits):
    batch, runs, matrices = step_of(device, (heads, head_dim, size))
    xbc = randn(device, len(batch.positions), heads * head_dim + 2 * groups * size, dtype=dtype)
    xbc[:, heads * head_dim :] /= size**0.5
    dt = (2 * randn(device, len(xbc), heads + 8, dtype=dtype))[:, 8:]
    log_decay = torch.linspace(-5, 2, heads).to(device, dtype)
    dt_bias, skip = randn(device, 2, heads, dtype=dtype).clone().unbind()
    dynamics = Dynamics(dt_bias - 2, log_decay, skip.clone(), limits)

    expected, expected_matrices = torch.empty(len(xbc), heads, head_dim, device=device), matrices.clone()
    for tokens, slot, state in runs:
        for token in tokens:
            x, b, c = xbc[token].double().split([heads * head_dim, groups * size, groups * size])
            b, c = (each.view(groups, 1, size).repeat_interleave(heads // groups, 0) for each in (b, c))
            x = x.view(heads, head_dim)
            step = F.softplus(dt[token].double() + dynamics.dt_bias).clamp(*limits)[:, None, None]
            decay = torch.exp(-step * log_decay.double().exp()[:, None, None])
            state = decay * state + step * x[..., None] * b
            expected[token] = (state * c).sum(2) + skip[:, None] * x
        expected_matrices[slot] = state
    assert_close(ops.scan(xbc, dt, dynamics, matrices, batch), expected.flatten(1), dtype)
    assert_close(matrices, expected_matrices, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("groups", [1, 3])
def test_the_gated_norm_takes_each_group_alone(backend, dtype, groups):
    ops, device = backend
    y, weight = randn(device, 5, 120, dtype=dtype), randn(device, 120, dtype=dtype)
    gate = randn(device, 5, 200, dtype=dtype)[:, :120]
    parts = (y.double() * F.silu(gate.double())).chunk(groups, 1)
    expected = torch.cat([part / (part.square().mean(1, keepdim=True) + 0.01).sqrt() for part in parts], 1)
    assert_close(ops.gated_rms_norm(y, gate, weight, groups, 0.01), expected * weight, dtype)


@pytest.mark.parametrize("backend", ["kernel"], indirect=True)
def test_the_padding_of_a_graph_touches_no_slot(backend):
    ops, device = backend
    batch = make_batch([(3, 1), (3, 1)], 8, 2, device, slots=2)
    batch.positions[1] = -1
    windows, matrices = randn(device, 2, 3, 48), randn(device, 2, 1, 16, 16)
    before = windows.clone(), matrices.clone()
    xbc = ops.convolve(randn(device, 2, 48), randn(device, 48, 1, 4), None, windows, batch)
    dynamics = Dynamics(*(randn(device, 1) for _ in range(3)), (0.0, 9.0))
    ops.scan(xbc, randn(device, 2, 1), dynamics, matrices, batch)
    for pool, old in zip((windows, matrices), before, strict=True):
        assert (pool != old).flatten(1).any(1).nonzero().tolist() == [[int(batch.states.table[0, OWN])]]


@pytest.mark.parametrize("slot", [-1, 2, (1 << 31) - 1])
def test_a_slot_outside_the_pool_is_never_written_and_gives_nan(backend, slot):
    ops, device = backend
    batch = make_batch([(3, 1), (0, 2)], 8, 2, device, slots=2)
    batch.states.table[:, OWN] = slot
    windows, matrices = (
        randn(device, 3, 2, 3, 48),
        randn(device, 3, 2, 1, 16, 16),
    )  # with a layer on each side
    before = windows.clone(), matrices.clone()
    xbc = ops.convolve(randn(device, 3, 48), randn(device, 48, 1, 4), None, windows[1], batch)
    dynamics = Dynamics(*(randn(device, 1) for _ in range(3)), (0.0, 9.0))
    assert ops.scan(xbc, randn(device, 3, 1), dynamics, matrices[1], batch).isnan().all()
    assert all(map(torch.equal, (windows, matrices), before))
