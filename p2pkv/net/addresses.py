"""`HOST:PORT` strings, and listeners whose errors say which flag to change."""

import ipaddress
import random
import re
import resource
import socket
from contextlib import suppress
from typing import NamedTuple

import psutil

from p2pkv.protocol.errors import SetupError

LOOPBACK = "127.0.0.1"
# Without a free descriptor an accept fails, and leaves its connection waiting. A retry at once would spin.
ACCEPT_PAUSE_S = 0.1
_HOST = re.compile(r"\w[\w.-]*|\[[0-9a-fA-F:.]+\]", re.ASCII)


class Hosts(NamedTuple):
    """Where a daemon listens, and where its peers reach it."""

    listening: str
    advertised: str

    @classmethod
    def given(cls, host: str | None, advertise_host: str | None) -> "Hosts":
        """Each defaults to the other, and with neither, the daemon stays on loopback."""
        listening = host or advertise_host or LOOPBACK
        return cls(listening, advertise_host or listening)

    def check(self, setting: str) -> None:
        """`setting` is where users give the advertised host. It may be a name that only peers can resolve."""
        listening, advertised = self
        if not _HOST.fullmatch(join_address(advertised, 0).removesuffix(":0")):
            raise SetupError(f"{advertised!r} is no host name or IP address")
        if advertised in ("0.0.0.0", "::") or (advertised == listening and is_wildcard(listening)):
            raise SetupError(f"peers cannot reach {advertised}; set {setting}")


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not _HOST.fullmatch(host) or not port.isdecimal() or not 0 < int(port) < 65536:
        raise SetupError(f"{address!r} is not an address of the form HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> str:
    """The IP address to listen on. ZMQ binds to no names."""
    try:
        return host if ":" in host else socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot resolve the host {host!r}: {error}") from error


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def is_wildcard(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_unspecified


def interface_of(host: str) -> str | None:
    """The network interface of this machine that has the address, if one does."""
    address = resolve(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return str(name).partition(":")[0]  # without an alias's label
    return None


def names_loopback(host: str) -> bool:
    """As `is_loopback`, for a host that a peer gave us: it is never looked up."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listen_error(host: str, port: int, purpose: str, cause: str | None) -> SetupError:
    return SetupError(f"cannot listen on {join_address(host, port)} for {purpose}: {cause}")


def listen(host: str, port: int, purpose: str) -> socket.socket:
    """A listening TCP socket. Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((resolve(host), port), family=family, backlog=4096)
    except OSError as error:
        raise listen_error(host, port, purpose, error.strerror) from error


def free_ports(count: int) -> list[int]:
    """Loopback ports for processes yet to start. They lie below those that the kernel gives out unasked."""
    ports = []
    for port in random.SystemRandom().sample(range(12000, 30000), 1000):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise SetupError("found no free port")


def raise_descriptor_limit() -> None:
    """Each stream is a descriptor, and the usual soft limit of 1,024 would cap them unseen."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard if 0 < hard < 1 << 31 else 10240), hard))
