"""Standard output and error, which may be a full disk, a closed pipe, or a pipe that nobody reads.

A daemon must go on serving whatever becomes of them, so it queues what it writes. A command that runs once
may wait for its reader, but must finish its work and then say that its output was lost.
"""

import io
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from p2pkv.protocol.errors import SetupError

MAX_QUEUED_BYTES = 1 << 20  # for each stream; about 6,000 lines of the log
RETRY_S = 0.1
DRAIN_TIMEOUT_S = 2
STDOUT = 1
STDERR = 2


class _Output(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self.name = descriptor  # as for any file that is opened by its number
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def _write_some(self, data: bytes) -> bytes:
        """Waits for room. Returns what is left to write."""
        try:
            return data[os.write(self._descriptor, data) :]
        except BlockingIOError:  # a daemon's children inherit a pipe that does not block
            poller = select.poll()
            poller.register(self._descriptor, select.POLLOUT)
            poller.poll()
            return data


class DirectOutput(_Output):
    """Keeps the first error instead of raising it, and discards what is written from then on."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                rest = bytes(data)
                while rest:
                    rest = self._write_some(rest)
            except OSError as error:
                self.error = error
        return len(data)


class QueuedOutput(_Output):
    """Any thread may write, and never waits or fails. A thread of its own passes the lines on.

    A full queue drops its oldest lines, so that a daemon's last words are kept. When the descriptor takes
    data again, the text of `describe_loss(lines)` stands in their place.
    """

    def __init__(self, descriptor: int, describe_loss: Callable[[int], str]) -> None:
        super().__init__(descriptor)
        self._describe_loss = describe_loss
        self._start()
        # A forked process has no thread, may find the lock held, and must not repeat its parent's lines.
        os.register_at_fork(after_in_child=self._start)

    def write(self, data: Any) -> int:
        with self._changed:
            self._queue.append(bytes(data))
            self._queued_bytes += len(data)
            while self._queued_bytes > MAX_QUEUED_BYTES:
                self._dropped_lines += self._take().count(b"\n")
            self._changed.notify_all()
        return len(data)

    def drain(self, deadline: float) -> None:
        """Wait until all is written, or until the deadline."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._is_writing or self._has_work()), deadline - time.monotonic()
            )

    def _start(self) -> None:
        self._changed = threading.Condition()  # reentrant, since a signal handler or a finalizer may write
        self._queue = deque[bytes]()
        self._queued_bytes = 0
        self._dropped_lines = 0
        self._is_writing = False
        threading.Thread(target=self._run, name="p2pkv-output", daemon=True).start()

    def _has_work(self) -> bool:
        return bool(self._queue or self._dropped_lines)

    def _take(self) -> bytes:
        data = self._queue.popleft()
        self._queued_bytes -= len(data)
        return data

    def _run(self) -> None:
        while True:
            batch = self._next_batch()
            while batch:
                try:
                    batch = self._write_some(batch)
                except OSError:  # a disk may get room again, and a named pipe a new reader
                    time.sleep(RETRY_S)

    def _next_batch(self) -> bytes:
        """A pipe keeps a write of up to `PIPE_BUF` bytes whole, so daemons that share one mix no lines."""
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()
            self._changed.wait_for(self._has_work)
            self._is_writing = True
            batch = b""
            if self._dropped_lines:
                batch = self._describe_loss(self._dropped_lines).encode()
                self._dropped_lines = 0
            while self._queue and (not batch or len(batch) + len(self._queue[0]) <= select.PIPE_BUF):
                batch += self._take()
            return batch


_stdout = DirectOutput(STDOUT)
_queues: list[QueuedOutput] = []


def guard() -> None:
    """For every command, before anything is written."""
    for descriptor, stream in (STDOUT, sys.stdout), (STDERR, sys.stderr):
        if stream is None:
            # It was closed when we started, and a socket must not get its number. Writes will still fail.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
            os.set_inheritable(descriptor, True)
    sys.stdout = _as_text(_stdout)
    sys.stderr = _as_text(DirectOutput(STDERR))


def check_stdout() -> None:
    """End a command whose output has been lost."""
    sys.stdout.flush()
    if isinstance(_stdout.error, BrokenPipeError):  # a reader such as `head` has had enough
        sys.exit(1)
    if _stdout.error:
        raise SetupError(f"cannot write to standard output: {_stdout.error.strerror}")


def never_block(describe_loss: Callable[[int], str]) -> None:
    """For a daemon. It must call `drain` before it exits."""
    stdout = QueuedOutput(os.dup(STDOUT), describe_loss)
    stderr = QueuedOutput(os.dup(STDERR), describe_loss)
    _queues.extend([stderr, stdout])
    sys.stdout = _as_text(stdout)
    sys.stderr = _as_text(stderr)
    for descriptor in STDOUT, STDERR:
        _unblock_pipe(descriptor)


def drain() -> None:
    """Give what is queued a moment to get out."""
    sys.stdout.flush()
    sys.stderr.flush()
    deadline = time.monotonic() + DRAIN_TIMEOUT_S
    for queue in _queues:
        queue.drain(deadline)


def _unblock_pipe(descriptor: int) -> None:
    """Let the writes of native code, such as NCCL's log, fail on a full pipe instead of waiting.

    They bypass the queue, as the message before an abort must. The pipe is opened anew, because other
    processes share the flags of the descriptor that we were given. Only Linux can, for the pipe's owner.
    """
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        with suppress(OSError):
            reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK)
            os.dup2(reopened, descriptor)
            os.close(reopened)


def _as_text(output: _Output) -> io.TextIOWrapper:
    encoding = sys.__stdout__.encoding if sys.__stdout__ else None
    return io.TextIOWrapper(output, encoding, errors="backslashreplace", line_buffering=True)
