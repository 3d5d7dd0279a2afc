"""The real transfer engine without its threads, sockets and kernels.

As over CUDA IPC, a piece is read from the sender's pool only when it lands, which is as late as can be.
"""

from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from p2pkv.protocol.codec import encode
from p2pkv.protocol.peers import Card, Open, Opened, Piece, decode_envelope
from p2pkv.transfer import TransferEngine, channel, engine, inbound, link, outbound
from p2pkv.transfer.copier import Outcome
from p2pkv.transfer.site import Site
from p2pkv.transfer.transports.ends import LinkError
from p2pkv.worker.kv_transfer.sharding import engine_name
from tests.support.fake_model import ROW_BYTES

CPU = torch.device("cpu")


class Engine(TransferEngine):
    def __init__(self, process, rank, timeout_s):
        self.address = f"{process.address.partition(':')[0]}:{1 + rank}"
        self.name, self.device, self._peers, self._closed = engine_name(process.address, rank), CPU, {}, False
        mailbox = SimpleNamespace(bad_frames=0)
        # No queue timeout: nothing may depend on it to get unstuck.
        self._site = Site(self.name, "sim", None, CPU, Card("sim"), mailbox, None, None, timeout_s, 1e9)

    def receive_frame(self, frame):
        self._deliver(decode_envelope(frame), by_shortcut=False)

    def tick(self, now):
        for peer in self._peers.values():
            peer.tick(now)

    def open_handles(self):
        return [
            key for peer in self._peers.values() for key in peer.outbound._handles | peer.inbound._handles
        ]


class _End:
    piece_bytes = stream_bytes = 12 * ROW_BYTES
    window = 3
    worth_polling = False

    def __init__(self, *_):
        self.revoked, self.pieces = False, deque()

    def is_shared(self, pool):
        return False

    def interrupt(self):
        pass

    def revoke(self):
        self.revoked = True


class _Threadless:
    """What a link's threads would do happens in the order of a line of the world's."""

    world = None

    def _spawn(self, target):
        if target == self._main:
            self.process = self.world.running
            self._soon(self._begin)
        else:
            self._soon(target)

    def _soon(self, action):
        def guarded():
            try:
                action()
            except LinkError as error:
                self._fail(error)

        self.world.in_order(self, partial(self.process.do, guarded))


class _SendLink(_Threadless, link.SendLink):
    def _begin(self):
        self.world.links[self.id] = self
        self._post(Open(self.id, self.transport))

    def submit(self, job):
        self._soon(partial(self._announce, job))

    def _announce(self, job):
        if isinstance(job, Opened):
            return self._post(Piece(self.id, 0, "probe", 0, link.PROBE, link.PROBE_ROW_BYTES, checksum=0))
        self._post(Piece(self.id, self.pieces, job.key, job.round, job.region, ROW_BYTES))
        self.end.pieces.append(job.span)


class _ReceiveLink(_Threadless, link.ReceiveLink):
    stuck = False

    def _begin(self):
        self.end.piece_bytes = link.PROBE.layers * link.PROBE.tokens * link.PROBE_ROW_BYTES
        self._post(Opened(self.id))

    def take(self, job):
        self._soon(partial(self._land, job))

    def _land(self, job):
        sender, region = self.world.links[self.id], job.piece.region
        self.stuck |= self.world.is_cut(sender.process.address, self.process.address)
        if self.closed or self.stuck:
            return
        if sender.end.revoked or not sender.process.alive:
            raise LinkError("the sender is gone")
        source = sender.end.pieces.popleft() if job.piece.number else None
        for layer in range(region.first_layer, region.first_layer + region.layers) if job.span else []:
            for token in range(region.start, region.start + region.tokens):
                value = source.pool.read(layer, source.blocks, token)
                job.span.pool.write(job.piece.key, layer, job.span.blocks, token, value)
        with self._turn() as owner:
            owner.landed(job.piece, Outcome(0, None, 0))


def _raise_again(*_):
    raise  # the engine would only log a callback's exception


@contextmanager
def engines_in(world):
    def connect(kind, address, keys):
        socket = SimpleNamespace(sender=world.running, address=address, closed=False)
        socket.close = partial(setattr, socket, "closed", True)
        return socket

    def send(socket, envelope):
        frame, (host, port) = encode(envelope), socket.address.split(":")
        world.send(
            socket.sender,
            f"{host}:1",
            lambda to: to.ranks[int(port) - 1].engine.receive_frame(frame),
            (envelope.sender, port),
        )

    world.links = {}
    with ExitStack() as stack:
        for owner, name, value in (
            *((module, "time", world) for module in (engine, inbound, outbound, link)),
            (channel, "sockets", SimpleNamespace(connect=connect, send=send, redial=lambda *_: None)),
            (outbound, "ENDS", {"tcp": _End}),
            (inbound, "TcpReceive", _End),
            (outbound, "SendLink", _SendLink),
            (inbound, "ReceiveLink", _ReceiveLink),
            (channel, "log", SimpleNamespace(exception=_raise_again)),
            (_Threadless, "world", world),
        ):
            stack.enter_context(patch.object(owner, name, value))
        yield
