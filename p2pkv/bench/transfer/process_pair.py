"""Runs one function in two processes, one as the sender and one as the receiver."""

import multiprocessing
import signal
import statistics
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from p2pkv.protocol.errors import SetupError

T = TypeVar("T")
Action = Callable[[], object]

NUM_WARM_UPS = 2


class ProcessPair:
    """One process's view of the pair. It owns its end of the pipe between the two.

    Both processes must call its methods in the same order, each from one thread.
    """

    def __init__(self, is_sender: bool, pipe: Connection, repeats: int) -> None:
        self.is_sender = is_sender
        self.name = "sender" if is_sender else "receiver"
        self.peer_name = "receiver" if is_sender else "sender"
        self.rank = 0 if is_sender else 1
        self.peer_rank = 1 - self.rank
        self.pipe = pipe
        self._repeats = repeats

    def exchange(self, value: T) -> T:
        """Send a value to the other process, and return the value that it sent."""
        if self.is_sender:
            self.pipe.send(value)
        peer_value: T = self.pipe.recv()
        if not self.is_sender:
            self.pipe.send(value)
        return peer_value

    def barrier(self) -> None:
        self.exchange(None)

    def median_ms(
        self, send: Action, receive: Action, prepare: Action = lambda: None, idle_s: float = 0
    ) -> float:
        """The time from the sender's call of `send` until the receiver's `receive` returns.

        The two processes can compare their readings, because a machine has one monotonic clock.
        """
        times = []
        for _ in range(NUM_WARM_UPS + self._repeats):
            prepare()
            self.barrier()
            if self.is_sender:
                if idle_s:
                    time.sleep(idle_s)
                timestamp = time.monotonic()
                send()
            else:
                receive()
                timestamp = time.monotonic()
            times.append(abs(timestamp - self.exchange(timestamp)))
        return 1000 * statistics.median(times[NUM_WARM_UPS:])


def run_in_pair(repeats: int, function: Callable[..., T], *arguments: Any) -> T:
    """Run `function(pair, *arguments)` in two new processes, and return the sender's result.

    An exception in either process is raised here. A crash raises EOFError.
    """
    context = multiprocessing.get_context("spawn")
    sender_pipe, receiver_pipe = context.Pipe()
    processes: list[BaseProcess] = []
    result_readers: list[Connection] = []
    try:
        for pair in ProcessPair(True, sender_pipe, repeats), ProcessPair(False, receiver_pipe, repeats):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run_side, args=(pair, writer, function, arguments), daemon=True)
            _start_ignoring_sigint(process)
            processes.append(process)
            result_readers.append(reader)
            writer.close()  # only the child holds it now, so its crash closes the pipe
        results: dict[Connection, T] = {}
        while len(results) < len(result_readers):
            ready: Any = wait([reader for reader in result_readers if reader not in results])[0]
            result = ready.recv()
            if isinstance(result, Exception):
                raise result
            results[ready] = result
        sender_reader, _ = result_readers
        return results[sender_reader]
    finally:
        for started in processes:
            started.kill()
            started.join()


def _run_side(
    pair: ProcessPair, result_writer: Connection, function: Callable[..., object], arguments: tuple[Any, ...]
) -> None:
    try:
        result_writer.send(function(pair, *arguments))
    except SetupError as error:
        result_writer.send(error)
    except Exception:
        result_writer.send(RuntimeError(traceback.format_exc()))


def _start_ignoring_sigint(process: BaseProcess) -> None:
    """Ctrl-C also reaches the children, and each would print a traceback. The parent kills them instead."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # a child inherits an ignored signal
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
