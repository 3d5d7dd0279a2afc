"""Runs the real `p2pkv` commands for a benchmark, on free loopback ports."""

import http.client
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from p2pkv.net.addresses import free_ports
from p2pkv.protocol.errors import SetupError

START_TIMEOUT_S = 900


def get(port: int, route: str) -> tuple[int, bytes]:
    """The status and the body of the response."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", route)
        response = connection.getresponse()
        return response.status, response.read()


def post(port: int, route: str) -> None:
    """Send an operator's command, which has no body."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", route)
        response = connection.getresponse()
        if response.status != 200:
            raise SetupError(f"POST {route} got HTTP {response.status}: {response.read()[:300]!r}")


def workers(port: int) -> list[dict[str, Any]]:
    _, body = get(port, "/status")
    return list(json.loads(body)["workers"])


def answers(port: int, route: str) -> bool:
    with suppress(OSError):
        status, _ = get(port, route)
        return status == 200
    return False


@contextmanager
def running(
    command: str,
    model: Path | str,
    *flags: object,
    control_port: int | None = None,
    output: tuple[int, int] | None = None,
) -> Iterator[int]:
    """Run `p2pkv serve` or `p2pkv proxy` during the `with` block. Yield its HTTP port once it is ready.

    `output` is its stdout and stderr, as `Popen` takes them. By default, both are hidden unless it fails
    to start.
    """
    port, free_port = free_ports(2)
    arguments = [command, model, *flags, "--port", port, "--control-port", control_port or free_port]
    with tempfile.TemporaryFile("w+") as log:
        stdout, stderr = output or (log.fileno(), log.fileno())
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "p2pkv", *map(str, arguments)], stdout=stdout, stderr=stderr
        )
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not answers(port, "/ready"):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SetupError(f"p2pkv {command} did not come up:\n{log.read()[-4000:]}")
                time.sleep(0.1)
            yield port
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
