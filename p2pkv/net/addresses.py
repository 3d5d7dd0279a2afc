"""Parses and checks hosts and `HOST:PORT` addresses, and opens listeners with errors that users can fix."""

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
# An accept that finds no free descriptor fails, and leaves its connection waiting. Without this pause before
# the next attempt, the accepting thread would spin.
ACCEPT_PAUSE_S = 0.1
_HOST_PATTERN = re.compile(r"\w[\w.-]*|\[[0-9a-fA-F:.]+\]", re.ASCII)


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
        """Raise an error that names `setting` if peers could not reach the advertised host.

        An advertised name is not looked up, because only the peers may be able to resolve it.
        """
        listening, advertised = self
        if not _HOST_PATTERN.fullmatch(_bracket_ipv6(advertised)):
            raise SetupError(f"{advertised!r} is no host name or IP address")
        if advertised in ("0.0.0.0", "::") or (advertised == listening and is_wildcard(listening)):
            raise SetupError(f"peers cannot reach {advertised}; set {setting}")


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not _HOST_PATTERN.fullmatch(host) or not port.isdecimal() or not 0 < int(port) < 65536:
        raise SetupError(f"{address!r} is not an address of the form HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"{_bracket_ipv6(host)}:{port}"


def _bracket_ipv6(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def resolve(host: str) -> str:
    """Return the host's IP address. ZMQ cannot bind to a name."""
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
        # An IPv6 address may end in a zone, as in fe80::1%eth0.
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return str(name).partition(":")[0]  # an alias such as eth0:1 belongs to eth0
    return None


def names_loopback(host: str) -> bool:
    """Like `is_loopback`, but it never looks a name up, so it is safe for a host that a peer gave us."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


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
    """Find loopback ports for processes yet to start, below the range from which the kernel assigns ports."""
    ports = []
    for port in random.SystemRandom().sample(range(12000, 30000), 1000):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise SetupError("found no free port")


def raise_descriptor_limit() -> None:
    """Each HTTP stream takes a descriptor, so the usual soft limit of 1,024 would silently cap them."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    hard_is_finite = 0 < hard < 1 << 31
    wanted = hard if hard_is_finite else 10240
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
