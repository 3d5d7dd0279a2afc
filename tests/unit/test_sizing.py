"""How a worker divides its memory. Pool sizes are the numbers of blocks, state slots and snapshots."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from p2pkv.protocol.errors import SetupError
from p2pkv.runner import sizing
from p2pkv.runner.sizing import PoolSizes
from tests.support.fake_model import scheduler_config

BUDGET = 3000
SLOT_BYTES = 100


@pytest.fixture
def size_pools(monkeypatch):
    """Sizes the pools on a fake device, which has `BUDGET` bytes for them."""
    monkeypatch.setattr(sizing, "CPU_POOL_BYTES", BUDGET)
    monkeypatch.setattr(sizing, "_gpu_budget", lambda *_, min_bytes: BUDGET)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (2 * BUDGET, 2 * BUDGET))

    def size_pools(
        given, device="cuda", block_bytes=10, slot_bytes=SLOT_BYTES, max_num_seqs=64, caching=True
    ):
        model = SimpleNamespace(
            device=SimpleNamespace(type=device),
            bytes_per_block=lambda kind, _: {"full": block_bytes, "state": slot_bytes}.get(kind, 0),
        )
        config = replace(
            scheduler_config(0, 16, max_num_seqs, 512), max_model_len=1600, enable_prefix_caching=caching
        )
        config = sizing.size_pools(model, config, PoolSizes(*given), 0.9)
        assert config.max_num_seqs == min(max_num_seqs, config.num_state_slots or max_num_seqs)
        return config.num_blocks, config.num_state_slots, config.num_state_snapshots

    return size_pools


@pytest.mark.parametrize(
    ("given", "settings", "expected"),
    [
        ((None, None, None), {"slot_bytes": 0}, (300, 0, 0)),
        ((None, None, None), {}, (100, 16, 4)),
        ((None, None, None), {"max_num_seqs": 5}, (100, 5, 15)),
        ((None, None, None), {"caching": False}, (100, 20, 0)),
        ((None, None, None), {"block_bytes": 0}, (2400, 24, 6)),
        ((None, None, None), {"device": "cpu"}, (300, 24, 6)),
        ((250, None, None), {}, (250, 4, 1)),
        ((None, 25, None), {}, (50, 25, 0)),
        ((None, None, 2), {}, (100, 18, 2)),
        ((7, 99, 8), {}, (7, 99, 8)),
    ],
)
def test_a_pool_whose_size_is_not_given_takes_what_fits(size_pools, given, settings, expected):
    assert size_pools(given, **settings) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((None, None, 20), "none for a running sequence"),
        ((299, None, None), "none for a running sequence"),
        ((None, 31, None), "more memory than there is"),
    ],
)
def test_a_size_that_leaves_no_room_for_the_other_pools_is_refused(size_pools, given, cause):
    with pytest.raises(SetupError, match=cause):
        size_pools(given)


def size_windows(block_bytes, window_bytes, **given):
    """A window takes 7 blocks here, and one request of any length 25."""
    sizes = {"full": block_bytes, "window": window_bytes}
    model = SimpleNamespace(
        device=SimpleNamespace(type="cuda"), bytes_per_block=lambda kind, _: sizes.get(kind, 0)
    )
    config = replace(scheduler_config(0, 4, 64, 8, window=8), max_model_len=1600)
    given = PoolSizes(None, None, None)._replace(**given)
    config = sizing.size_pools(model, config, given, 0.9)
    return config.num_blocks, config.num_window_blocks


@pytest.mark.usefixtures("size_pools")
def test_the_windows_share_the_budget_and_never_crowd_out_full_attention():
    assert size_windows(10, 10) == (183, 25 + 91)
    assert size_windows(2, 10) == (689, 25 + 137)  # five layers in six have a window
    assert size_windows(0, 10) == (64 * 400, 300)
    assert size_windows(0, 10, num_blocks=70) == (70, 70)
    assert size_windows(10, 10, num_blocks=20) == (20, 20)
    assert size_windows(10, 10, num_window_blocks=40) == (260, 40)
    with pytest.raises(SetupError, match="leaves too little memory for the other layers"):
        size_windows(10, 10, num_window_blocks=299)
