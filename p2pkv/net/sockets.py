"""ZMQ sockets with our limits. Sending never blocks, and receiving yields only valid messages."""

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

# Messages queued for one peer. A live peer never comes close; a frozen one is dropped long before.
MAX_QUEUED = 100_000
UNLISTEN_TIMEOUT_S = 2
ACCEPTS_PER_PAUSE = 500  # ZMQ lets a blocked sender go on once half of its queue of 1,000 has been read
NAME_CONTEXTS = 16  # further host names share them
_names: dict[str, int] = {}
_watchers: WeakKeyDictionary[Socket, threading.Thread] = WeakKeyDictionary()  # of each listening socket

# As plain integers, since arithmetic on pyzmq's enums costs more than the calls that take them.
_NOW, _MORE, _EVENTS, _READABLE = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)
_PATIENCE = int(zmq.RCVTIMEO)


def _context(host: str) -> zmq.Context[Socket]:
    """ZMQ looks a name up on its I/O thread, where a silent name server would hold up every other socket."""
    try:
        ip_address(host)
    except ValueError:
        return _own_context(_names.setdefault(host, len(_names) % NAME_CONTEXTS), os.getpid())
    return zmq.Context.instance()


@cache
def _own_context(number: int, process: int) -> zmq.Context[Socket]:
    return zmq.Context()


def _socket(kind: int, host: str) -> Socket:
    socket: Socket = _context(host).socket(kind)
    socket.linger = 200
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.sndhwm = MAX_QUEUED
    socket.ipv6 = ":" in host
    # Left alone, TCP takes minutes to notice a host that has vanished, and as long to notice its return.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 4, 2
    socket.tcp_maxrt, socket.connect_timeout = 10_000, 2000
    return socket


def bind(kind: int, host: str, port: int, purpose: str, keys: Keys | None) -> tuple[Socket, int]:
    """A listening socket and its port. Port 0 takes a free one."""
    socket = _socket(kind, resolve(host))
    if keys:
        socket.curve_secretkey, socket.curve_server = keys.secret, True
    try:
        socket.bind(f"tcp://{join_address(resolve(host), port)}")
    except zmq.ZMQError as error:
        socket.close()
        raise listen_error(host, port, purpose, zmq.strerror(error.errno or 0)) from error
    _watch(socket, purpose)
    return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def unlisten(socket: Socket) -> None:
    """Close a listening socket and wait until its port is free, which `close` leaves to ZMQ's thread."""
    socket.unbind(socket.getsockopt_string(zmq.LAST_ENDPOINT))
    _watchers.pop(socket).join(UNLISTEN_TIMEOUT_S)
    socket.close()


def _watch(listener: Socket, purpose: str) -> None:
    address = f"inproc://{uuid.uuid4().hex}"
    events: Socket = listener.context.socket(zmq.PAIR)
    events.rcvhwm = 1
    listener.monitor(address, zmq.EVENT_ACCEPT_FAILED | zmq.EVENT_CLOSED)
    events.connect(address)
    watcher = threading.Thread(
        target=_pace_accepts, args=(events, purpose), name="p2pkv-accepts", daemon=True
    )
    _watchers[listener] = watcher
    watcher.start()


def _pace_accepts(events: Socket, purpose: str) -> None:
    """Keep ZMQ from spinning while the process is out of descriptors. Returns when the listener has closed.

    ZMQ's I/O thread retries a failed accept at once, and has no option against that. But it reports each
    failure to `events`, and blocks while that queue is full. Reading the queue slowly therefore slows it
    down. Between two pauses it serves the connections that it has.
    """
    failures = 0
    with events, suppress(zmq.ContextTerminated):
        while True:
            event, error = struct.unpack("=HI", events.recv())
            events.recv()  # the listener's address
            if event == zmq.EVENT_CLOSED:
                return
            failures += 1
            if failures % ACCEPTS_PER_PAUSE:
                continue
            if (failures // ACCEPTS_PER_PAUSE).bit_count() == 1:  # a long shortage must not fill the log
                log.warning("cannot accept a connection for %s: %s", purpose, os.strerror(error))
            time.sleep(ACCEPT_PAUSE_S)


def connect(
    kind: int, address: str, keys: Keys | None, identity: bytes | None = None, watched: bool = False
) -> Socket:
    """Keeps connecting to `address`. Until it has, it queues sends, or with an identity, drops them."""
    socket = _socket(kind, split_address(address)[0])
    if keys:
        socket.curve_serverkey = socket.curve_publickey = keys.public
        socket.curve_secretkey = keys.secret
    if identity:
        socket.routing_id, socket.immediate = identity, True
    if watched:  # for `Handshakes`; the first failure may be the only one, and comes at once
        socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
    socket.connect(f"tcp://{address}")
    return socket


def redial(socket: Socket, address: str) -> None:
    """Drop what is queued and connect anew. After some kinds of failed handshake, ZMQ never would."""
    with suppress(zmq.ZMQError):  # it has already dropped the address
        socket.disconnect(f"tcp://{address}")
    socket.connect(f"tcp://{address}")


class Handshakes:
    """ZMQ says nothing of a handshake that fails, unless the socket was connected as `watched`."""

    def __init__(self, socket: Socket) -> None:
        self._socket, self._events = socket, socket.get_monitor_socket()

    def failed(self) -> bool:
        """Whether one has since the last call."""
        failed = False
        while self._events.poll(0):
            failed = bool(self._events.recv_multipart())
        return failed

    def close(self) -> None:
        self._socket.disable_monitor()
        self._events.close()


def is_connected(socket: Socket) -> bool:
    """For a socket with an identity."""
    return bool(socket.poll(0, zmq.POLLOUT))


def send(socket: Socket, message: Message, to: bytes | None = None) -> bool:
    """Queue a message, for the peer `to` on a router. False if the peer is gone or its queue is full."""
    try:
        if to is not None:
            socket.send(to, _NOW | _MORE)
        socket.send(encode(message), _NOW)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


class Reader(Generic[T]):
    """Reads a socket. Anyone who reaches a port can send to it, so bad frames are counted and dropped."""

    def __init__(self, socket: Socket, decoder: Decoder[T]) -> None:
        self.bad_frames = 0
        self._socket = socket
        self._decoder = decoder
        self._routed = socket.type == zmq.ROUTER
        self._last = zmq.Frame()

    def origin(self) -> str:
        """On a router, the IP address that the last message came from."""
        return str(self._last.get("Peer-Address"))

    def drain(self, wait_s: float = 0) -> Iterator[tuple[bytes, T | WrongVersion]]:
        """Each waiting message, with its sender if the socket is a router. Waits this long for the first."""
        socket, waits = self._socket, wait_s > 0
        if waits:
            socket.set(_PATIENCE, math.ceil(1000 * wait_s))  # a waiting `recv` wakes sooner than a poll
        while waits or socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            try:
                sender, frame = self._addressed() if self._routed else (b"", socket.recv())
            except zmq.Again:
                return
            waits = False
            if (message := self.decode(frame)) is not None:
                yield sender, message

    def decode(self, frame: bytes) -> T | WrongVersion | None:
        try:
            return self._decoder(frame)
        except BadFrame as error:
            self.bad_frames += 1
            if self.bad_frames.bit_count() == 1:  # a flood must not fill the log
                log.warning("dropped bad frame number %d: %s", self.bad_frames, error)
            return error if isinstance(error, WrongVersion) else None

    def _addressed(self) -> tuple[bytes, bytes]:
        sender, *_, self._last = self._socket.recv_multipart(copy=False)
        return sender.bytes, self._last.bytes
