"""The real transfer engine, on a runtime that has the world's clock and network, and no threads or kernels.

As over CUDA IPC, a piece is read from the sender's pool only when it lands. That is the latest possible
moment, so a block that is reused too early shows as wrong data.
"""

from collections import deque
from functools import partial

from p2pkv.net.addresses import join_address, split_address
from p2pkv.protocol.codec import encode
from p2pkv.protocol.peers import Open, Opened, Piece, decode_envelope
from p2pkv.transfer.channel.peer_channel import Connection
from p2pkv.transfer.copier import CopyResult
from p2pkv.transfer.cuda import StreamPool
from p2pkv.transfer.link import (
    PROBE_NUMBER,
    PROBE_REGION,
    PROBE_ROW_BYTES,
    PieceLanded,
    ReceiveLink,
    SendLink,
)
from p2pkv.transfer.runtime import Runtime
from p2pkv.transfer.transports.endpoint import Endpoint, LinkConfig, LinkError
from p2pkv.transfer.worker_engine import WorkerEngine
from p2pkv.worker.kv_transfer.sharding import engine_name
from tests.support.fake_model import ROW_BYTES

FIRST_PORT = 1  # rank 0's engine has its worker's address, and the other ranks have the following ports
NEVER_S = 1e9


class SimulatedEngine(WorkerEngine):
    _idle_link_s = 0.5

    def __init__(self, process, rank, timeout_s):
        self._process = process
        host, _ = split_address(process.address)
        super().__init__(
            engine_name(process.address, rank),
            host=host,
            port=FIRST_PORT + rank,
            timeout=timeout_s,
            queue_timeout=NEVER_S,  # nothing may depend on this timeout to get unstuck
        )

    def has_transfers(self):
        return any(peer.num_transfers for peer in self._peers.values())

    def _create_runtime(self, config):
        self.runtime = SimulatedRuntime(self._process, config)
        return self.runtime


class SimulatedRuntime(Runtime):
    """The worker calls `tick`, and the world's network calls `receive_frame`."""

    bad_frames = 0

    def __init__(self, process, config):
        self.port = config.port
        self.info = config.info
        self._process = process
        self._config = config

    def tick(self):
        self._config.tick(self.now())

    def receive_frame(self, frame):
        envelope = decode_envelope(frame)
        if channel := self._config.find_channel(envelope.sender):
            channel.receive(envelope, from_unix_socket=False, now=self.now())

    def now(self):
        return self._process.world.now

    def start(self):
        pass

    def connect(self, address):
        return _Connection(self._process, address)

    def open_send_link(self, transport, peer_host, peer_info, pools, on_event):
        config = self._link_config(peer_host, peer_info)
        link = _SendLink(self._process, transport, config, pools, on_event)
        link.start()
        return link

    def open_receive_link(self, invitation, peer_host, peer_info, on_event):
        link = _ReceiveLink(self._process, invitation, self._link_config(peer_host, peer_info), on_event)
        link.start()
        return link

    def poll(self, is_pending, seconds):
        raise AssertionError("nothing may wait in the simulator")

    def on_tick_error(self, error):
        raise error

    def on_callback_error(self, error):
        raise error

    def close(self, links):
        pass

    def _link_config(self, peer_host, peer_info):
        process = self._process
        lane = object()  # all that the link's threads would do happens in order, after random delays
        return LinkConfig(
            device=self._config.device,
            streams=StreamPool(self._config.device),
            host=self._config.advertised_host,
            info=self.info,
            peer_host=peer_host,
            peer_info=peer_info,
            timeout_s=self._config.timeout_s,
            now=self.now,
            start_thread=lambda target: process.world.in_order(lane, partial(process.do, target)),
        )


class _Connection(Connection):
    def __init__(self, process, address):
        self._process = process
        self._host, self._port = split_address(address)

    def send(self, envelope):
        frame = encode(envelope)

        def arrive(worker):
            worker.ranks[self._port - FIRST_PORT].engine.runtime.receive_frame(frame)

        worker_address = join_address(self._host, FIRST_PORT)
        self._process.world.send(self._process, worker_address, arrive, socket=(envelope.sender, self._port))

    def reconnect(self):
        pass

    def close(self):
        pass


class _Endpoint(Endpoint):
    window = 3

    def __init__(self, piece_bytes):
        self.piece_bytes = piece_bytes
        self.stream_bytes = piece_bytes
        self.is_revoked = False

    def is_mapped_by_peer(self, pool):
        return False

    def revoke(self):
        self.is_revoked = True

    def close(self):
        pass


class _Stepwise:
    """A real link's thread blocks between its jobs. Here each job is a step of its own in the world."""

    def _schedule(self, step):
        def run():
            try:
                step()
            except LinkError as error:
                self._fail(error)

        self._config.start_thread(run)


class _SendLink(_Stepwise, SendLink):
    def __init__(self, process, transport, config, pools, on_event):
        super().__init__(transport, _Endpoint(piece_bytes=12 * ROW_BYTES), config, pools, on_event)
        self.process = process
        self.unread_spans = deque()  # the span of each announced piece
        process.world.send_links[self.id] = self

    def start(self):
        self._schedule(partial(self._report, Open(self.id, self.transport)))

    def submit(self, job):
        self._schedule(partial(self._announce, job))

    def _announce(self, job):
        if isinstance(job, Opened):
            self._report(Piece(self.id, PROBE_NUMBER, "probe", 0, PROBE_REGION, PROBE_ROW_BYTES, checksum=0))
        else:
            number = self._num_announced
            self._report(Piece(self.id, number, job.key, job.round, job.region, ROW_BYTES, checksum=0))
            self.unread_spans.append(job.span)


class _ReceiveLink(_Stepwise, ReceiveLink):
    def __init__(self, process, invitation, config, on_event):
        probe_bytes = PROBE_REGION.layers * PROBE_REGION.tokens * PROBE_ROW_BYTES
        super().__init__(invitation, _Endpoint(piece_bytes=probe_bytes), config, on_event)
        self._process = process
        self._is_stuck = False  # once the network has lost a piece, nothing more arrives on this link

    def start(self):
        self._schedule(partial(self._report, Opened(self.id)))

    def receive(self, job):
        self._schedule(partial(self._copy_from_sender, job))

    def _copy_from_sender(self, job):
        world = self._process.world
        sender = world.send_links[self.id]
        if world.is_cut(sender.process.address, self._process.address):
            self._is_stuck = True
        if self.is_closed or self._is_stuck:
            return
        if sender.endpoint.is_revoked or not sender.process.alive:
            raise LinkError("the sender is gone")
        checksum = 0
        if job.piece.number != PROBE_NUMBER:
            source = sender.unread_spans.popleft()
            is_damaged = self._process.corrupts_pieces_until > world.now
            checksum = int(is_damaged)
            if job.span:
                _copy_piece(job.piece, source, job.span, is_damaged)
        self._report(PieceLanded(job.piece, CopyResult(violations=0, error=None, checksum=checksum)))


def _copy_piece(piece, source, target, is_damaged):
    region = piece.region
    for layer in range(region.first_layer, region.first_layer + region.layers):
        for token in range(region.start, region.start + region.tokens):
            value = None if is_damaged else source.pool.read(layer, source.blocks, token)
            target.pool.write(piece.key, layer, target.blocks, token, value)
