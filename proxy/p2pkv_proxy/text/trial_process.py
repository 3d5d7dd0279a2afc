"""The proxy's end of a process that runs `grammar_trial`."""

import logging
import multiprocessing
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from p2pkv_proxy.text import grammar_trial
from p2pkv_proxy.text.grammar_trial import Outcome, Result, Trial

log = logging.getLogger(__name__)

MAX_TRIES = 2  # the first may find that the process died while it was idle
POLL_SECONDS = 0.02  # how soon an abandoned trial ends
STUCK_SECONDS = 120  # a trial limits its own CPU time, so only a frozen or starved one takes this long


class TrialProcess:
    """Owns the process, which it starts when it is first needed and again after a failure.

    Its calls block. Only the thread of its trial queue may make them.
    """

    def __init__(self, vocabulary: str, eos_token: int | None) -> None:
        self._tokenizer = (vocabulary, eos_token)
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, trial: Trial, abandoned: threading.Event) -> Result:
        for _ in range(MAX_TRIES):
            try:
                result = self._exchange(trial, abandoned)
            except (EOFError, OSError) as error:
                self._stop()
                result = Result(Outcome.INTERRUPTED, str(error) or "its process ended")
            if result.outcome is not Outcome.INTERRUPTED or abandoned.is_set():
                break
            log.warning("the trial of a grammar was interrupted: %s", result.detail)
        return result

    def _exchange(self, trial: Trial, abandoned: threading.Event) -> Result:
        is_new = self._running is None
        if self._running is None:
            self._running = _start()
        process, connection = self._running
        watchdog = threading.Timer(STUCK_SECONDS, process.kill)
        watchdog.start()
        try:
            if is_new:
                connection.send(self._tokenizer)
            connection.send(trial)
            while not connection.poll(POLL_SECONDS):
                if abandoned.is_set():
                    connection.send(None)
                    break
            result: Result = connection.recv()
            return result
        finally:
            watchdog.cancel()

    def _stop(self) -> None:
        if self._running is not None:
            process, connection = self._running
            self._running = None
            connection.close()
            process.kill()
            process.wait()


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        # With -m the module would be `__main__`, and the messages' classes would have other names there.
        program = f"import {grammar_trial.__name__} as trials; trials.main({theirs.fileno()})"
        command = [sys.executable, "-P", "-c", program]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), ours
