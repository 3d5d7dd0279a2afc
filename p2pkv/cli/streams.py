"""Standard output and error, which may be a full disk, a closed pipe, or a pipe that nobody reads.

A daemon must keep serving whatever happens to them, so it writes through a `QueuedOutput`. Any other
command uses a `DirectOutput`: it may wait for a slow reader, but after a write error it must finish its work
and only then report that its output was lost.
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
FLUSH_TIMEOUT_S = 2
STDOUT = 1
STDERR = 2


class _Output(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self.name = descriptor  # Python gives this name to any file that is opened by descriptor
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def _write_some(self, data: bytes) -> bytes:
        """Write what fits, or wait until there is room. Return the bytes that are left to write."""
        try:
            return data[os.write(self._descriptor, data) :]
        except BlockingIOError:  # a daemon's children inherit its non-blocking pipe
            poller = select.poll()
            poller.register(self._descriptor, select.POLLOUT)
            poller.poll()
            return data


class DirectOutput(_Output):
    """Records the first write error instead of raising it, and discards all later writes."""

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
    """Owns a bounded queue of output, and the thread that writes it to the descriptor.

    Any thread may call `write`, which never waits for the descriptor and never fails. `_changed` guards all
    state. A full queue drops its oldest lines, so the lines that explain a crash are kept. Once the
    descriptor accepts data again, the text of `describe_dropped(num_lines)` replaces the dropped lines.
    """

    def __init__(self, descriptor: int, describe_dropped: Callable[[int], str]) -> None:
        super().__init__(descriptor)
        self._describe_dropped = describe_dropped
        self._reset_and_start()
        # A forked child starts afresh: it lacks the writer thread, may have inherited a held lock, and must
        # not repeat its parent's lines.
        os.register_at_fork(after_in_child=self._reset_and_start)

    def write(self, data: Any) -> int:
        with self._changed:
            self._queue.append(bytes(data))
            self._queued_bytes += len(data)
            while self._queued_bytes > MAX_QUEUED_BYTES:
                self._dropped_lines += self._pop_oldest().count(b"\n")
            self._changed.notify_all()
        return len(data)

    def wait_until_written(self, deadline: float) -> None:
        """Wait until everything that is queued has been written, or until the deadline."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._is_writing or self._has_work()), deadline - time.monotonic()
            )

    def _reset_and_start(self) -> None:
        # A condition's default lock is reentrant, which matters: a signal handler or a finalizer may write.
        self._changed = threading.Condition()
        self._queue = deque[bytes]()
        self._queued_bytes = 0
        self._dropped_lines = 0
        self._is_writing = False
        threading.Thread(target=self._run, name="p2pkv-output", daemon=True).start()

    def _has_work(self) -> bool:
        return bool(self._queue or self._dropped_lines)

    def _pop_oldest(self) -> bytes:
        data = self._queue.popleft()
        self._queued_bytes -= len(data)
        return data

    def _run(self) -> None:
        while True:
            batch = self._next_batch()
            while batch:
                try:
                    batch = self._write_some(batch)
                except OSError:  # a full disk may get free space, and a named pipe may get a new reader
                    time.sleep(RETRY_S)

    def _next_batch(self) -> bytes:
        """Wait for output, and join queued writes up to `PIPE_BUF` bytes.

        A pipe writes that much atomically, so the lines of daemons that share a pipe do not interleave.
        """
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()
            self._changed.wait_for(self._has_work)
            self._is_writing = True
            batch = b""
            if self._dropped_lines:
                batch = self._describe_dropped(self._dropped_lines).encode()
                self._dropped_lines = 0
            while self._queue and (not batch or len(batch) + len(self._queue[0]) <= select.PIPE_BUF):
                batch += self._pop_oldest()
            return batch


_stdout = DirectOutput(STDOUT)
_queues: list[QueuedOutput] = []


def install_direct_outputs() -> None:
    """Replace `sys.stdout` and `sys.stderr`. Every command calls this before it writes anything."""
    for descriptor, stream in (STDOUT, sys.stdout), (STDERR, sys.stderr):
        if stream is None:
            # The descriptor was closed when the process started. Occupy its number, so that a socket cannot
            # get it. The placeholder is read-only, so writes still fail.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
            os.set_inheritable(descriptor, True)
    sys.stdout = _as_text(_stdout)
    sys.stderr = _as_text(DirectOutput(STDERR))


def check_stdout() -> None:
    """End the command if a write to standard output has failed."""
    sys.stdout.flush()
    if isinstance(
        _stdout.error, BrokenPipeError
    ):  # a reader such as `head` has exited, which needs no message
        sys.exit(1)
    if _stdout.error:
        raise SetupError(f"cannot write to standard output: {_stdout.error.strerror}")


def install_queued_outputs(describe_dropped: Callable[[int], str]) -> None:
    """Make a daemon's writes non-blocking. The daemon must call `flush_queues` before it exits."""
    stdout = QueuedOutput(os.dup(STDOUT), describe_dropped)
    stderr = QueuedOutput(os.dup(STDERR), describe_dropped)
    _queues.extend([stderr, stdout])
    sys.stdout = _as_text(stdout)
    sys.stderr = _as_text(stderr)
    for descriptor in STDOUT, STDERR:
        _unblock_pipe(descriptor)


def flush_queues() -> None:
    """Wait up to `FLUSH_TIMEOUT_S` for the queued output to be written."""
    sys.stdout.flush()
    sys.stderr.flush()
    deadline = time.monotonic() + FLUSH_TIMEOUT_S
    for queue in _queues:
        queue.wait_until_written(deadline)


def _unblock_pipe(descriptor: int) -> None:
    """Let the writes of native code, such as NCCL's log, fail on a full pipe instead of waiting.

    Those writes bypass the queue, so that a message before an abort still gets out. Other processes share
    the flags of the inherited descriptor, so the pipe is opened again instead of changing them. That works
    only on Linux, and only for the user who owns the pipe.
    """
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        with suppress(OSError):
            reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK)
            os.dup2(reopened, descriptor)
            os.close(reopened)


def _as_text(output: _Output) -> io.TextIOWrapper:
    encoding = sys.__stdout__.encoding if sys.__stdout__ else None
    return io.TextIOWrapper(output, encoding, errors="backslashreplace", line_buffering=True)
