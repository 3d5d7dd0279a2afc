"""All that an engine needs from its host: a clock, sockets, links and threads.

`SystemRuntime` has the real ones. The tests' simulator runs the same engine on a runtime of its own.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from msgspec import structs

from p2pkv.net.keys import Keys
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Open, PeerInfo, Transport
from p2pkv.transfer.channel.mailbox import FindChannel, Mailbox
from p2pkv.transfer.channel.peer_channel import Connection, ZmqConnection
from p2pkv.transfer.cuda import StreamPool, spawn
from p2pkv.transfer.link import Link, OnLinkEvent, ReceiveLink, SendLink
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.staging import StagingPool
from p2pkv.transfer.transports.endpoint import LinkConfig, ReceiveEndpoint, SendEndpoint
from p2pkv.transfer.transports.ipc import IpcReceiveEndpoint, IpcSendEndpoint
from p2pkv.transfer.transports.nccl import NcclReceiveEndpoint, NcclSendEndpoint
from p2pkv.transfer.transports.tcp import DataPort, TcpReceiveEndpoint, TcpSendEndpoint

log = logging.getLogger(__name__)

TICK_S = 0.25  # between two rounds of pings and deadline checks
FAULT_PAUSE_S = 0.01
CLOSE_TIMEOUT_S = 3

_SEND_ENDPOINTS: dict[Transport, Callable[[LinkConfig], SendEndpoint]] = {
    "cuda-ipc": IpcSendEndpoint,
    "nccl": NcclSendEndpoint,
    "tcp": TcpSendEndpoint,
}


@dataclass(frozen=True)
class RuntimeConfig:
    device: torch.device
    host: str  # to listen on
    advertised_host: str
    port: int
    data_port: int
    keys: Keys | None
    info: PeerInfo  # without the addresses, which the runtime adds
    timeout_s: float
    find_channel: FindChannel  # for each envelope that arrives
    tick: Callable[[float], None]  # to call every `TICK_S`, with the time from before the last read


class Runtime(Protocol):
    port: int
    info: PeerInfo  # of this engine
    now: Callable[[], float]

    @property
    def bad_frames(self) -> int: ...

    def start(self) -> None:
        """Begin to deliver envelopes and ticks."""

    def connect(self, address: str) -> Connection: ...

    def open_send_link(
        self,
        transport: Transport,
        peer_host: str,
        peer_info: PeerInfo,
        pools: list[PagedPool],
        on_event: OnLinkEvent,
    ) -> SendLink: ...

    def open_receive_link(
        self, invitation: Open, peer_host: str, peer_info: PeerInfo, on_event: OnLinkEvent
    ) -> ReceiveLink: ...

    def poll(self, is_pending: Callable[[], bool], seconds: float) -> None:
        """Deliver envelopes on the caller's thread, while `is_pending` and for at most this long."""

    def on_tick_error(self, error: Exception) -> None: ...

    def on_callback_error(self, error: Exception) -> None: ...

    def close(self, links: list[Link]) -> None:
        """Stop, and wait a bounded time for these closed links to end."""


class SystemRuntime:
    """Owns an engine's ports, CUDA streams, staging memory and thread. Any thread may call it.

    The engine's thread reads the mailbox and runs the ticks. Every deadline depends on it, so no fault may
    stop it.
    """

    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config
        self._mailbox = Mailbox(config.host, config.port, config.keys, config.device, config.find_channel)
        try:
            self._data_port = DataPort(config.host, config.data_port)
        except SetupError:
            self._mailbox.close()
            raise
        self.port = self._mailbox.port
        self.info = structs.replace(
            config.info, data_port=self._data_port.port, unix_socket=self._mailbox.unix_socket
        )
        self.now: Callable[[], float] = time.monotonic
        self._streams = StreamPool(config.device)
        device_send_staging = StagingPool.on_device(config.device)
        self._send_staging: dict[Transport, StagingPool] = {
            "cuda-ipc": device_send_staging,
            "nccl": device_send_staging,
            "tcp": StagingPool.on_host(config.device),
        }
        self._receive_staging: dict[Transport, StagingPool] = {
            "nccl": StagingPool.on_device(config.device),
            "tcp": StagingPool.on_host(config.device),
        }
        self._is_closed = False
        self._num_faults = 0

    @property
    def bad_frames(self) -> int:
        return self._mailbox.bad_frames

    def start(self) -> None:
        self._thread = spawn(self._run, self._config.device, "p2pkv-engine")

    def connect(self, address: str) -> Connection:
        return ZmqConnection(address, self._config.keys)

    def open_send_link(
        self,
        transport: Transport,
        peer_host: str,
        peer_info: PeerInfo,
        pools: list[PagedPool],
        on_event: OnLinkEvent,
    ) -> SendLink:
        config = self._link_config(transport, peer_host, peer_info, self._send_staging[transport])
        link = SendLink(transport, _SEND_ENDPOINTS[transport](config), config, pools, on_event)
        link.start()
        return link

    def open_receive_link(
        self, invitation: Open, peer_host: str, peer_info: PeerInfo, on_event: OnLinkEvent
    ) -> ReceiveLink:
        staging = self._receive_staging.get(invitation.transport)
        config = self._link_config(invitation.transport, peer_host, peer_info, staging)
        endpoint: ReceiveEndpoint
        if invitation.transport == "tcp":
            endpoint = TcpReceiveEndpoint(config, self._data_port, invitation.link)
        elif invitation.transport == "nccl":
            endpoint = NcclReceiveEndpoint(config)
        else:
            endpoint = IpcReceiveEndpoint(config)
        link = ReceiveLink(invitation, endpoint, config, on_event)
        link.start()
        return link

    def poll(self, is_pending: Callable[[], bool], seconds: float) -> None:
        self._mailbox.poll(is_pending, seconds)

    def on_tick_error(self, error: Exception) -> None:
        self._survive(error)

    def on_callback_error(self, error: Exception) -> None:
        # The callback may be the user's, and this thread may serve other transfers.
        log.error("a transfer callback failed", exc_info=error)

    def close(self, links: list[Link]) -> None:
        self._is_closed = True
        self._data_port.close()
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        for thread in self._thread, *(link.thread for link in links):
            if thread:
                thread.join(max(0, deadline - time.monotonic()))
        for staging in *self._send_staging.values(), *self._receive_staging.values():
            staging.free_idle_buffers()

    def _link_config(
        self, transport: Transport, peer_host: str, peer_info: PeerInfo, staging: StagingPool | None
    ) -> LinkConfig:
        device = self._config.device

        def start_thread(target: Callable[[], None]) -> threading.Thread:
            return spawn(target, device, f"p2pkv-{transport}")

        return LinkConfig(
            device=device,
            streams=self._streams,
            host=self._config.advertised_host,
            info=self.info,
            peer_host=peer_host,
            peer_info=peer_info,
            timeout_s=self._config.timeout_s,
            now=self.now,
            start_thread=start_thread,
            staging=staging,
        )

    def _run(self) -> None:
        next_tick_at = 0.0
        while not self._is_closed:
            # The tick checks its deadlines against the time before the read, not after it. Otherwise a
            # process that was frozen, or was held up by a copy on a busy GPU, would take a peer for silent
            # while that peer's messages wait to be read. The read is bounded, so that our pings are not late.
            now = time.monotonic()
            try:
                self._mailbox.read(wait_s=next_tick_at - now, max_read_s=TICK_S)
            except Exception as error:
                self._survive(error)
            if now >= next_tick_at:
                next_tick_at = now + TICK_S
                self._config.tick(now)
        self._mailbox.close()

    def _survive(self, error: Exception) -> None:
        """A fault that lasts must neither spin the engine's thread nor fill the log."""
        self._num_faults += 1
        if self._num_faults.bit_count() == 1:
            log.error("the transfer engine met fault number %d", self._num_faults, exc_info=error)
        time.sleep(FAULT_PAUSE_S)
