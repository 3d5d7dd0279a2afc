"""When an NCCL receive counts as ready. CUDA's events and the clock are driven by hand."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from p2pkv.transfer.transports import nccl


class Event:
    def record(self, stream):
        self._stream, self._place = stream, stream.queued
        stream.queued += 1

    def query(self):
        return self._place < self._stream.passed


@pytest.fixture
def wire(monkeypatch):
    """A receive queues two events, one on each side of its kernel. `passed` says how many have fired."""
    stream = SimpleNamespace(queued=0, passed=0, cuda_stream=0)
    wire = SimpleNamespace(stream=stream, now=0.0, shared=True, pause=Mock(), communicator=Mock())
    monkeypatch.setattr(nccl.torch.cuda, "Event", Event)
    monkeypatch.setattr(nccl, "time", SimpleNamespace(monotonic=lambda: wire.now))
    monkeypatch.setattr(nccl, "share_a_gpu", lambda *_: wire.shared)
    monkeypatch.setattr(nccl, "pause", wire.pause)
    end = nccl.NcclReceive(Mock(**{"streams.take.return_value": stream}))
    end._communicator = wire.communicator
    end._staging = Mock()
    wire.receive = lambda last=False, nbytes=1 << 20: end.receive(Mock(nbytes=nbytes), last).ready
    return wire


def test_each_streamed_piece_is_ready_once_the_next_receive_begins(wire):
    first, second, final = wire.receive(), wire.receive(), wire.receive(last=True)
    for ready, events in (first, 3), (second, 5), (final, 6):
        wire.stream.passed = events - 1
        assert not ready()
        wire.stream.passed = events
        assert ready()
    assert wire.pause.call_count == 2


def test_the_largest_buffered_piece_pauses_for_its_time_on_the_socket_before_it_begins(wire):
    events_before = []
    wire.pause.side_effect = lambda *_: events_before.append(wire.stream.queued)
    wire.receive(nbytes=nccl.BUFFERED_BYTES)
    wire.pause.assert_called_once_with(0, nccl.BUFFERED_BYTES / nccl.SOCKET_BYTES_PER_S)
    assert events_before == [0]


def test_an_error_of_the_communicator_shows_while_a_piece_is_held(wire):
    ready = wire.receive()
    wire.communicator.check.side_effect = RuntimeError("the peer has gone")
    with pytest.raises(RuntimeError, match="has gone"):
        ready()


def test_pauses_stop_while_the_window_stays_full_and_resume_after(wire):
    def pauses():
        wire.pause.reset_mock()
        pending.append(wire.receive())
        return wire.pause.called

    def land():
        wire.stream.passed, wire.now = wire.stream.queued, wire.now + 1
        assert pending.pop(0)()

    pending = []
    assert [pauses() for _ in range(nccl.NcclReceive.window)] == [True, True, True]
    for _ in range(2):
        land()
        assert not pauses()
    land()
    land()
    assert pauses()


@pytest.mark.parametrize("received", [True, False])
def test_with_no_next_receive_the_hold_ends_but_the_data_must_have_come(wire, received):
    ready = wire.receive()
    wire.stream.passed = 1 + received
    assert not ready()
    wire.now = nccl.NEXT_TURN_S
    assert ready() is received


@pytest.mark.parametrize(
    ("shared", "piece"), [(False, {}), (True, {"last": True}), (True, {"nbytes": nccl.BUFFERED_BYTES + 1})]
)
def test_nothing_else_is_held(wire, shared, piece):
    wire.shared = shared
    ready = wire.receive(**piece)
    wire.stream.passed = 2
    assert ready()
    wire.pause.assert_not_called()
