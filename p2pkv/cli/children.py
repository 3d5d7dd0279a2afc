"""The processes that `p2pkv serve` starts, restarts and stops."""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from p2pkv.cli.process import CHILD_NAME, GRACE_S

log = logging.getLogger(__name__)

LONGEST_PAUSE_S = 60
STEADY_S = 300  # a child that has run for this long is restarted at once


class Child:
    def __init__(self, name: str, arguments: list[str], environment: dict[str, str]) -> None:
        self.name, self._arguments, self._environment = name, arguments, environment
        self.process, self._started_at = self._start(), time.monotonic()
        self._restart_at: float | None = None
        self._pause_s = 0.0

    def revive(self) -> None:
        """Restart a child that has died, ever more slowly if it keeps dying. A drained one stays away."""
        now = time.monotonic()
        if self._restart_at is None and (status := self.process.poll()):
            pause_s = 0 if now - self._started_at > STEADY_S else self._pause_s
            log.error("%s exited with status %d; restarting it in %g s", self.name, status, pause_s)
            self._restart_at, self._pause_s = now + pause_s, min(2 * pause_s + 1, LONGEST_PAUSE_S)
        if self._restart_at is not None and now >= self._restart_at:
            self._started_at = now
            self._restart_at = None
            try:
                self.process = self._start()
            except OSError as error:  # out of memory, processes or descriptors; the next call tries later
                log.error("cannot start %s: %s", self.name, error.strerror)

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-m", "p2pkv", *self._arguments],
            stdin=subprocess.PIPE,
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", CHILD_NAME: self.name} | self._environment,
            process_group=0,  # Ctrl-C reaches us alone, and we end them in order
        )


def stop(children: list[Child]) -> None:
    for child in children:
        child.process.send_signal(signal.SIGINT)
    deadline = time.monotonic() + GRACE_S
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.process.wait()
