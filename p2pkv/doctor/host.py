"""Checks the machine's ports and resource limits, and the cluster key."""

import errno
import resource
import shutil
from collections.abc import Iterator
from contextlib import suppress

import psutil

from p2pkv.doctor.finding import Finding
from p2pkv.net import keys
from p2pkv.net.addresses import is_loopback, join_address, listen
from p2pkv.protocol.errors import SetupError

MIN_SHARED_BYTES = 1 << 30
MIN_DESCRIPTORS = 8192  # twice the proxy's default --max-requests


def check_ports(host: str, port_by_flag: dict[str, int]) -> Iterator[Finding]:
    flag_by_port: dict[int, str] = {}
    for flag, port in port_by_flag.items():
        if port not in flag_by_port:
            flag_by_port[port] = flag
            yield _check_port(host, port, flag)
        else:
            yield Finding("fail", flag, f"{flag_by_port[port]} is {port} too", f"Choose another {flag}.")


def _check_port(host: str, port: int, flag: str) -> Finding:
    try:
        listen(host, port, flag).close()
    except SetupError as error:
        if getattr(error.__cause__, "errno", None) == errno.EADDRINUSE:
            detail = f"{join_address(host, port)} is taken{_describe_listener(port)}"
            return Finding("fail", flag, detail, f"Stop what listens there, or choose another {flag}.")
        fix = "--host must be an address of this machine, and a port below 1024 needs root."
        return Finding("fail", flag, str(error), fix)
    return Finding("ok", flag, f"{join_address(host, port)} is free")


def _describe_listener(port: int) -> str:
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port and connection.pid:
                return f" by process {connection.pid}, {psutil.Process(connection.pid).name()}"
    return ""


def check_key(host: str) -> Finding:
    try:
        keys.derive(keys.cluster_key())
        with suppress(SetupError):  # `check_ports` reports an invalid host
            if not (is_loopback(host) or keys.cluster_key()):
                fix = f"Set {keys.VARIABLE} to one secret on every daemon; `openssl rand -hex 32` makes one."
                return Finding("warn", "Cluster key", f"there is none, and {host} is not loopback", fix)
    except SetupError as error:
        return Finding("fail", "Cluster key", str(error), f"Set {keys.VARIABLE} to a longer secret.")
    return Finding("ok", "Cluster key", "set" if keys.cluster_key() else "not needed on loopback")


def check_limits(on_gpu: bool) -> Iterator[Finding]:
    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)  # a daemon raises its own soft limit
    if 0 <= max_descriptors < MIN_DESCRIPTORS:
        fix = "Each stream takes one. Raise the hard limit, `ulimit -Hn`."
        yield Finding("warn", "Open files", f"at most {max_descriptors}", fix)
    if not on_gpu:
        return
    with suppress(FileNotFoundError):
        shared_bytes = shutil.disk_usage("/dev/shm").free
        if shared_bytes < MIN_SHARED_BYTES:
            fix = "NCCL uses it between GPUs. Give a container `--ipc host` or `--shm-size 8g`."
            yield Finding("warn", "/dev/shm", f"{shared_bytes >> 20} MiB free", fix)
    max_locked_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if max_locked_bytes != resource.RLIM_INFINITY:
        fix = "Only RDMA needs more: `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container."
        yield Finding("warn", "Locked memory", f"at most {max_locked_bytes >> 10} KiB", fix)
