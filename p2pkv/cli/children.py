"""The processes that `p2pkv serve` starts, restarts and stops."""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from p2pkv.cli.process import CHILD_NAME_VARIABLE, GRACE_S

log = logging.getLogger(__name__)

MAX_BACKOFF_S = 60
STABLE_AFTER_S = 300  # a child that has run for this long is restarted without a delay


class Child:
    """Owns one daemon's process and the backoff between its restarts. Only the main thread may call it."""

    def __init__(self, name: str, arguments: list[str], environment: dict[str, str]) -> None:
        self.name = name
        self._arguments = arguments
        self._environment = environment
        self.process = self._start()
        self._started_at = time.monotonic()
        self._restart_at: float | None = None
        self._backoff_s = 0.0

    def restart_if_failed(self) -> None:
        """Call this regularly. A child that exits with status 0 was drained, and is not restarted."""
        now = time.monotonic()
        if self._restart_at is None:
            status = self.process.poll()
            if status is None or status == 0:
                return
            was_stable = now - self._started_at > STABLE_AFTER_S
            delay_s = 0 if was_stable else self._backoff_s
            log.error("%s exited with status %d; restarting it in %g s", self.name, status, delay_s)
            self._restart_at = now + delay_s
            self._backoff_s = min(2 * delay_s + 1, MAX_BACKOFF_S)
        if now >= self._restart_at:
            self._started_at = now
            self._restart_at = None
            try:
                self.process = self._start()
            except OSError as error:
                # The machine is out of memory, processes or descriptors. The next call schedules a retry.
                log.error("cannot start %s: %s", self.name, error.strerror)

    def _start(self) -> subprocess.Popen[bytes]:
        child_settings = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", CHILD_NAME_VARIABLE: self.name}
        return subprocess.Popen(
            # Without -P, another clone in the working directory would replace the installed package.
            [sys.executable, "-P", "-m", "p2pkv", *self._arguments],
            stdin=subprocess.PIPE,  # the child exits when this pipe closes
            env=os.environ | child_settings | self._environment,
            process_group=0,  # Ctrl-C then reaches only `serve`, which stops the children itself
        )


def stop_children(children: list[Child]) -> None:
    """Interrupt them all, and kill those that have not exited within the grace period."""
    for child in children:
        child.process.send_signal(signal.SIGINT)
    deadline = time.monotonic() + GRACE_S
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.process.wait()
