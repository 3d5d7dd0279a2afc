"""The machine's ports and limits, and the cluster key."""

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

LEAST_SHARED_BYTES = 1 << 30
LEAST_DESCRIPTORS = 8192  # twice the streams of a full proxy


def check_ports(host: str, ports: dict[str, int]) -> Iterator[Finding]:
    """`ports` are by their flags."""
    owners: dict[int, str] = {}
    for flag, port in ports.items():
        if (owner := owners.setdefault(port, flag)) == flag:
            yield _check_port(host, port, flag)
        else:
            yield Finding("fail", flag, f"{owner} is {port} too", f"Choose another {flag}.")


def _check_port(host: str, port: int, flag: str) -> Finding:
    try:
        listen(host, port, flag).close()
    except SetupError as error:
        if getattr(error.__cause__, "errno", None) == errno.EADDRINUSE:
            fact = f"{join_address(host, port)} is taken{_holder(port)}"
            return Finding("fail", flag, fact, f"Stop what listens there, or choose another {flag}.")
        fix = "--host must be an address of this machine, and a port below 1024 needs root."
        return Finding("fail", flag, str(error), fix)
    return Finding("ok", flag, f"{join_address(host, port)} is free")


def _holder(port: int) -> str:
    with suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr.port == port and each.pid:
                return f" by process {each.pid}, {psutil.Process(each.pid).name()}"
    return ""


def check_key(host: str) -> Finding:
    try:
        keys.derive(keys.cluster_key())
        with suppress(SetupError):  # a host that is wrong in itself is the ports' finding
            if not (is_loopback(host) or keys.cluster_key()):
                fix = f"Set {keys.VARIABLE} to one secret on every daemon; `openssl rand -hex 32` makes one."
                return Finding("warn", "Cluster key", f"there is none, and {host} is not loopback", fix)
    except SetupError as error:
        return Finding("fail", "Cluster key", str(error), f"Set {keys.VARIABLE} to a longer secret.")
    return Finding("ok", "Cluster key", "set" if keys.cluster_key() else "not needed on loopback")


def check_limits(on_gpu: bool) -> Iterator[Finding]:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= descriptors < LEAST_DESCRIPTORS:
        fix = "Each stream takes one. Raise the hard limit, `ulimit -Hn`."
        yield Finding("warn", "Open files", f"at most {descriptors}", fix)
    if not on_gpu:
        return
    with suppress(FileNotFoundError):
        if (shared := shutil.disk_usage("/dev/shm").free) < LEAST_SHARED_BYTES:
            fix = "NCCL uses it between GPUs. Give a container `--ipc host` or `--shm-size 8g`."
            yield Finding("warn", "/dev/shm", f"{shared >> 20} MiB free", fix)
    if (locked := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) != resource.RLIM_INFINITY:
        fix = "Only RDMA needs more: `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container."
        yield Finding("warn", "Locked memory", f"at most {locked >> 10} KiB", fix)
