"""How a worker divides its memory, on a described device."""

from types import SimpleNamespace

import pytest

from p2pkv.protocol.errors import SetupError
from p2pkv.runner import sizing
from p2pkv.runner.sizing import Sizes
from p2pkv.scheduling.limits import Limits

ROOM, SLOT_BYTES = 3000, 100


@pytest.fixture
def size(monkeypatch):
    monkeypatch.setattr(sizing, "CPU_POOL_BYTES", ROOM)
    monkeypatch.setattr(sizing, "_gpu_room", lambda *_: ROOM)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (2 * ROOM, 2 * ROOM))

    def size(asked, device="cuda", block_bytes=10, slot_bytes=SLOT_BYTES, seats=64, caching=True):
        model = SimpleNamespace(
            device=SimpleNamespace(type=device),
            new_cache=lambda *_: SimpleNamespace(nbytes=block_bytes),
            new_states=lambda _: SimpleNamespace(nbytes=slot_bytes),
        )
        limits = Limits(0, 16, seats, 512, 1600, 9, frozenset(), caching)
        limits = sizing.size_pools(model, limits, Sizes(*asked), 0.9)
        assert limits.max_num_seqs == min(seats, limits.num_state_slots or seats)
        return limits.num_blocks, limits.num_state_slots, limits.num_state_snapshots

    return size


@pytest.mark.parametrize(
    ("asked", "setting", "expected"),
    [
        ((None, None, None), {"slot_bytes": 0}, (300, 0, 0)),
        ((None, None, None), {}, (100, 16, 4)),
        ((None, None, None), {"seats": 5}, (100, 5, 15)),
        ((None, None, None), {"caching": False}, (100, 20, 0)),
        ((None, None, None), {"block_bytes": 0}, (2400, 24, 6)),
        ((None, None, None), {"device": "cpu"}, (300, 24, 6)),
        ((250, None, None), {}, (250, 4, 1)),
        ((None, 25, None), {}, (50, 25, 0)),
        ((None, None, 2), {}, (100, 18, 2)),
        ((7, 99, 8), {}, (7, 99, 8)),
    ],
)
def test_what_is_not_given_takes_what_fits(size, asked, setting, expected):
    assert size(asked, **setting) == expected


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ((None, None, 20), "none for a running sequence"),
        ((299, None, None), "none for a running sequence"),
        ((None, 31, None), "more memory than there is"),
    ],
)
def test_what_leaves_no_room_for_the_rest_is_refused(size, asked, cause):
    with pytest.raises(SetupError, match=cause):
        size(asked)
