"""Runs each disturbance beside a stream, on a fresh 1P1D deployment."""

import json
import logging
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import psutil
import torch

from p2pkv.bench import client, daemons
from p2pkv.bench.isolation.cases import CASES, TIMEOUT_S, Case
from p2pkv.bench.isolation.model import checkpoint
from p2pkv.bench.report import Row
from p2pkv.net.addresses import LOOPBACK
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

QUIET_S = 2  # of the stream alone, before the disturbance and after it
MIB = 1 << 20


def run(device: torch.device, only: list[str]) -> list[Row]:
    if unknown := [name for name in only if name not in CASES]:
        raise SetupError(f"--only takes {', '.join(CASES)}, not {unknown[0]!r}")
    rows: list[Row] = []
    with checkpoint() as model:
        for name in only or CASES:
            log.info("measuring %s", name)
            case = CASES[name]()
            with _deployment(model, device, case.broken_output) as (port, proxy):
                rows.append({"case": name, **_measure(case, port, proxy)})
    return rows


@contextmanager
def _deployment(
    model: Path, device: torch.device, broken_output: bool
) -> Iterator[tuple[int, psutil.Process]]:
    """Gives the HTTP port and the proxy's process."""
    flags = "--device", device, "--num-blocks", 16384
    with ExitStack() as stack:
        output = None
        if broken_output:
            output = stack.enter_context(open("/dev/full", "wb")).fileno(), subprocess.PIPE
        port = stack.enter_context(daemons.running("serve", model, *flags, output=output))
        descendants = psutil.Process().children(recursive=True)
        yield port, next(each for each in descendants if "proxy" in each.cmdline())


def _measure(case: Case, port: int, proxy: psutil.Process) -> Row:
    with closing(_Bystander(port, proxy)) as bystander:
        time.sleep(QUIET_S)
        gap_alone_ms, memory_before = bystander.take()
        started = time.monotonic()
        outcome = case.send(port)
        answered_s = time.monotonic() - started
        time.sleep(QUIET_S)
        gap_ms, peak_memory = bystander.take()
    return {
        "body_mib": case.body_bytes / MIB,
        "outcome": outcome,
        "after_s": answered_s,
        "longest_gap_alone_ms": gap_alone_ms,
        "longest_gap_ms": gap_ms,
        "proxy_growth_mib": (peak_memory - memory_before) / MIB,
    }


class _Bystander:
    """An endless stream, and a watch on the proxy's memory. Each has a thread."""

    def __init__(self, port: int, proxy: psutil.Process) -> None:
        fields = {"prompt": [10], "max_tokens": 100_000, "temperature": 0, "ignore_eos": True, "stream": True}
        self._connection = HTTPConnection(LOOPBACK, port, timeout=TIMEOUT_S)
        self._connection.request("POST", "/v1/completions", json.dumps(fields))
        self._response = self._connection.getresponse()
        self._last_event = self._response.readline()
        self._proxy = proxy
        self._event_times = [time.monotonic()]
        self._peak_memory = 0
        self._closed = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def take(self) -> tuple[float, int]:
        """The longest gap in milliseconds, and the proxy's peak memory in bytes, since the last call."""
        if not self._reader.is_alive():
            raise SetupError(f"the stream ended early, with {self._last_event[:400]!r}")
        times = self._event_times
        peak_memory = self._peak_memory
        self._event_times = times[-1:]
        self._peak_memory = 0
        return max(client.gaps_ms([*times, time.monotonic()])), peak_memory

    def close(self) -> None:
        self._closed.set()
        self._reader.join()
        self._connection.close()

    def _read(self) -> None:
        for line in self._response:
            if self._closed.is_set():
                return
            if line.startswith(b"data: {"):
                self._last_event = line
                self._event_times.append(time.monotonic())

    def _watch_memory(self) -> None:
        while not self._closed.wait(0.005):
            self._peak_memory = max(self._peak_memory, self._proxy.memory_info().rss)
