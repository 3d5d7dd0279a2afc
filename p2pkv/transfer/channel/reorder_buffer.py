"""Restores the order of one peer's envelopes, which come by ZMQ and by a Unix socket."""

from collections import deque

from p2pkv.protocol.peers import Envelope

# This is 8 for each of the 16,384 transfers that may wait. Beyond it the oldest are dropped, and are lost.
MAX_HELD_ENVELOPES = 1 << 17


class ReorderBuffer:
    """Owns the envelopes that have overtaken a ZMQ frame. One thread at a time may call it.

    Only the Unix socket can overtake, because the mailbox empties it before it passes on a ZMQ frame. Each
    envelope says how many ZMQ frames were sent up to it, and is held until that many have come.

    Both methods return the envelopes that can now be delivered, in order.
    """

    def __init__(self) -> None:
        self._incarnation: str | None = None
        self._num_zmq_frames = 0
        self._held = deque[Envelope](maxlen=MAX_HELD_ENVELOPES)

    def add_from_zmq(self, envelope: Envelope) -> list[Envelope]:
        if envelope.incarnation != self._incarnation:
            self._incarnation = envelope.incarnation
            self._held.clear()
        self._num_zmq_frames = envelope.num_zmq_frames
        earlier = self._release(envelope.num_zmq_frames - 1)  # these waited for ZMQ frames that were lost
        later = self._release(envelope.num_zmq_frames)
        return [*earlier, envelope, *later]

    def add_from_unix_socket(self, envelope: Envelope) -> list[Envelope]:
        if envelope.incarnation == self._incarnation:
            self._held.append(envelope)
        return self._release(self._num_zmq_frames)

    def _release(self, num_zmq_frames: int) -> list[Envelope]:
        released = []
        while self._held and self._held[0].num_zmq_frames <= num_zmq_frames:
            released.append(self._held.popleft())
        return released
