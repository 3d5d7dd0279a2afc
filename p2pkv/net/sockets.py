"""ZMQ sockets with our limits and keys. Sending never blocks, and receiving yields only valid messages."""

import logging
import math
import os
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from ipaddress import ip_address
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import zmq

from p2pkv.net.addresses import ACCEPT_PAUSE_S, join_address, listen_error, resolve, split_address
from p2pkv.net.keys import Keys
from p2pkv.protocol.codec import MAX_FRAME_BYTES, BadFrame, Decoder, Message, WrongVersion, encode

log = logging.getLogger(__name__)

Socket = zmq.Socket[bytes]
T = TypeVar("T")

# The most messages that wait for one peer. A live peer never gets near this, and a frozen one is dropped
# long before.
MAX_QUEUED = 100_000
UNLISTEN_TIMEOUT_S = 2
ACCEPTS_PER_PAUSE = 500  # ZMQ lets a blocked sender go on once half of its queue of 1,000 has been read
MAX_HOST_NAME_CONTEXTS = 16  # any further host names share these contexts

_context_numbers: dict[str, int] = {}  # by host name
_accept_pacers: WeakKeyDictionary[Socket, threading.Thread] = WeakKeyDictionary()  # by listening socket

# These are plain integers, because arithmetic on pyzmq's enums costs more than the calls that take them.
_NOBLOCK = int(zmq.NOBLOCK)
_SNDMORE = int(zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_RCVTIMEO = int(zmq.RCVTIMEO)


def _context(host: str) -> zmq.Context[Socket]:
    """A host name gets a context of its own.

    ZMQ looks a name up on the context's I/O thread, so a name server that does not answer would hold up
    every other socket of that context.
    """
    try:
        ip_address(host)
    except ValueError:
        number = _context_numbers.setdefault(host, len(_context_numbers) % MAX_HOST_NAME_CONTEXTS)
        return _numbered_context(number, os.getpid())
    return zmq.Context.instance()


@cache
def _numbered_context(number: int, pid: int) -> zmq.Context[Socket]:
    """The arguments are only the cache's key. A forked process must not use its parent's contexts."""
    return zmq.Context()


def _new_socket(kind: int, host: str) -> Socket:
    socket: Socket = _context(host).socket(kind)
    socket.linger = 200  # milliseconds
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.sndhwm = MAX_QUEUED
    socket.ipv6 = ":" in host
    # Left alone, TCP takes minutes to notice a host that has vanished, and as long to notice its return.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 4  # seconds
    socket.tcp_keepalive_intvl = 2  # seconds
    socket.tcp_maxrt = 10_000  # milliseconds
    socket.connect_timeout = 2000  # milliseconds
    return socket


def bind(kind: int, host: str, port: int, purpose: str, keys: Keys | None) -> tuple[Socket, int]:
    """A listening socket and its port. Port 0 takes a free one."""
    socket = _new_socket(kind, resolve(host))
    if keys:
        socket.curve_secretkey = keys.secret
        socket.curve_server = True
    try:
        socket.bind(f"tcp://{join_address(resolve(host), port)}")
    except zmq.ZMQError as error:
        socket.close()
        raise listen_error(host, port, purpose, zmq.strerror(error.errno or 0)) from error
    _start_accept_pacer(socket, purpose)
    _, _, bound_port = socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")
    return socket, int(bound_port)


def unlisten(socket: Socket) -> None:
    """Close a listening socket and wait until its port is free. A plain `close` returns before that."""
    socket.unbind(socket.getsockopt_string(zmq.LAST_ENDPOINT))
    _accept_pacers.pop(socket).join(UNLISTEN_TIMEOUT_S)
    socket.close()


def _start_accept_pacer(listener: Socket, purpose: str) -> None:
    address = f"inproc://{uuid.uuid4().hex}"
    events: Socket = listener.context.socket(zmq.PAIR)
    events.rcvhwm = 1
    listener.monitor(address, zmq.EVENT_ACCEPT_FAILED | zmq.EVENT_CLOSED)
    events.connect(address)
    pacer = threading.Thread(target=_pace_accepts, args=(events, purpose), name="p2pkv-accepts", daemon=True)
    _accept_pacers[listener] = pacer
    pacer.start()


def _pace_accepts(events: Socket, purpose: str) -> None:
    """Keep ZMQ from spinning while the process is out of descriptors. Returns when the listener has closed.

    ZMQ's I/O thread retries a failed accept at once, and has no option against that. But it reports each
    failure to `events`, and blocks while that queue is full. Reading the queue slowly therefore slows it
    down. Between two pauses it serves the connections that it has.
    """
    num_failures = 0
    with events, suppress(zmq.ContextTerminated):
        while True:
            event, error = struct.unpack("=HI", events.recv())
            events.recv()  # the listener's address
            if event == zmq.EVENT_CLOSED:
                return
            num_failures += 1
            if num_failures % ACCEPTS_PER_PAUSE:
                continue
            # Only pauses 1, 2, 4, 8 and so on are logged, so that a long shortage does not fill the log.
            if (num_failures // ACCEPTS_PER_PAUSE).bit_count() == 1:
                log.warning("cannot accept a connection for %s: %s", purpose, os.strerror(error))
            time.sleep(ACCEPT_PAUSE_S)


def connect(
    kind: int, address: str, keys: Keys | None, identity: bytes | None = None, watched: bool = False
) -> Socket:
    """Return a socket that keeps trying to connect to `address`.

    While it is not connected, it queues what is sent. If it has an identity, it drops those messages instead.
    """
    host, _ = split_address(address)
    socket = _new_socket(kind, host)
    if keys:
        socket.curve_serverkey = keys.public
        socket.curve_publickey = keys.public
        socket.curve_secretkey = keys.secret
    if identity:
        socket.routing_id = identity
        socket.immediate = True
    if watched:
        # `Handshakes` reads this monitor. It must exist before the first attempt, which may be the only one.
        socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
    socket.connect(f"tcp://{address}")
    return socket


def redial(socket: Socket, address: str) -> None:
    """Drop what is queued and connect again. After some kinds of failed handshake, ZMQ stops trying."""
    with suppress(zmq.ZMQError):  # it has already dropped the address
        socket.disconnect(f"tcp://{address}")
    socket.connect(f"tcp://{address}")


class HandshakeMonitor:
    """Reports the failed handshakes of a socket that was connected as `watched`. ZMQ hides them otherwise."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._events = socket.get_monitor_socket()

    def failed(self) -> bool:
        """Whether a handshake has failed since the last call."""
        failed = False
        while self._events.poll(0):
            failed = bool(self._events.recv_multipart())
        return failed

    def close(self) -> None:
        self._socket.disable_monitor()
        self._events.close()


def is_connected(socket: Socket) -> bool:
    """This works only for a socket with an identity, which is writable just while it is connected."""
    return bool(socket.poll(0, zmq.POLLOUT))


def send(socket: Socket, message: Message, to: bytes | None = None) -> bool:
    """Queue a message, for the peer `to` on a router. False if the peer is gone or its queue is full."""
    try:
        if to is not None:
            socket.send(to, _NOBLOCK | _SNDMORE)
        socket.send(encode(message), _NOBLOCK)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


class Reader(Generic[T]):
    """Reads and decodes one socket's messages, on the thread that owns the socket.

    Anyone who reaches a port can send to it, so bad frames are counted and dropped.
    """

    def __init__(self, socket: Socket, decoder: Decoder[T]) -> None:
        self.bad_frames = 0
        self._socket = socket
        self._decoder = decoder
        self._is_router = socket.type == zmq.ROUTER
        self._last_frame = zmq.Frame()

    def origin(self) -> str:
        """On a router, the IP address that the last message came from."""
        return str(self._last_frame.get("Peer-Address"))

    def drain(self, wait_s: float = 0) -> Iterator[tuple[bytes, T | WrongVersion]]:
        """Yield each queued message, with its sender on a router. Waits up to `wait_s` for the first."""
        socket = self._socket
        must_wait = wait_s > 0
        if must_wait:
            socket.set(_RCVTIMEO, math.ceil(1000 * wait_s))  # a waiting `recv` wakes sooner than a poll
        while must_wait or socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            try:
                sender, frame = self._recv_with_sender() if self._is_router else (b"", socket.recv())
            except zmq.Again:
                return
            must_wait = False
            message = self.decode(frame)
            if message is not None:
                yield sender, message

    def decode(self, frame: bytes) -> T | WrongVersion | None:
        try:
            return self._decoder(frame)
        except BadFrame as error:
            self.bad_frames += 1
            if self.bad_frames.bit_count() == 1:  # only powers of two, so that a flood does not fill the log
                log.warning("dropped bad frame number %d: %s", self.bad_frames, error)
            return error if isinstance(error, WrongVersion) else None

    def _recv_with_sender(self) -> tuple[bytes, bytes]:
        sender, *_, self._last_frame = self._socket.recv_multipart(copy=False)
        return sender.bytes, self._last_frame.bytes
