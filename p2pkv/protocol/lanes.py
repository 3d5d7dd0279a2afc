"""Puts one peer's envelopes back in order. They come by ZMQ, and on one machine also by a shortcut."""

from collections import deque

from p2pkv.protocol.peers import Envelope
from p2pkv.protocol.transfers import MAX_REMEMBERED

# Several for each transfer that may wait. Beyond that the oldest are dropped, and count as lost.
MAX_HELD = 8 * MAX_REMEMBERED


class Lanes:
    """Each method gives the envelopes that are now due.

    The shortcut is never the slower: what was sent on it before a ZMQ frame must be given before that frame.
    """

    def __init__(self) -> None:
        self._incarnation: str | None = None
        self._posted = 0
        self._held = deque[Envelope](maxlen=MAX_HELD)

    def by_zmq(self, envelope: Envelope) -> list[Envelope]:
        if envelope.incarnation != self._incarnation:
            self._incarnation = envelope.incarnation
            self._held.clear()
        self._posted = envelope.posted
        behind_lost_frames = self._release(envelope.posted - 1)
        return [*behind_lost_frames, envelope, *self._release(envelope.posted)]

    def by_shortcut(self, envelope: Envelope) -> list[Envelope]:
        if envelope.incarnation == self._incarnation:
            self._held.append(envelope)
        return self._release(self._posted)

    def _release(self, posted: int) -> list[Envelope]:
        due = []
        while self._held and self._held[0].posted <= posted:
            due.append(self._held.popleft())
        return due
