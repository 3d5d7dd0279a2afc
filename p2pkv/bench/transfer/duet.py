"""Two processes that run the same function, one as sender and one as receiver."""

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


class Duet:
    def __init__(self, sends: bool, pipe: Connection, repeats: int) -> None:
        self.sends, self.pipe, self._repeats = sends, pipe, repeats

    def swap(self, value: T) -> T:
        """Give a value and get the other side's. This is also a barrier."""
        if self.sends:
            self.pipe.send(value)
        theirs: T = self.pipe.recv()
        if not self.sends:
            self.pipe.send(value)
        return theirs

    def median_ms(
        self, send: Action, receive: Action, prepare: Action = lambda: None, idle_s: float = 0
    ) -> float:
        """From the sender's call until `receive` returns, on the machine's one monotonic clock."""
        times = []
        for _ in range(2 + self._repeats):
            prepare()
            self.swap(None)
            if self.sends:
                if idle_s:
                    time.sleep(idle_s)
                moment = time.monotonic()
                send()
            else:
                receive()
                moment = time.monotonic()
            times.append(abs(moment - self.swap(moment)))
        return 1000 * statistics.median(times[2:])


def _play(
    sends: bool, pipe: Connection, result: Connection, repeats: int, part: Any, *arguments: Any
) -> None:
    try:
        result.send(part(Duet(sends, pipe, repeats), *arguments))
    except SetupError as error:
        result.send(error)
    except Exception:
        result.send(RuntimeError(traceback.format_exc()))


def _start_deaf(process: BaseProcess) -> None:
    """Ctrl-C reaches children too, and each would print a traceback. Their parent ends them."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # which they inherit
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)


def perform(repeats: int, part: Callable[..., T], *arguments: Any) -> T:
    """Run `part(duet, *arguments)` in two fresh processes, and return the sender's result."""
    context = multiprocessing.get_context("spawn")
    results = [context.Pipe(duplex=False) for _ in range(2)]
    processes = [
        context.Process(target=_play, args=(sends, pipe, result, repeats, part, *arguments), daemon=True)
        for sends, pipe, (_, result) in zip((True, False), context.Pipe(), results, strict=True)
    ]
    values: dict[object, T] = {}
    try:
        for process, (_, result) in zip(processes, results, strict=True):
            _start_deaf(process)
            result.close()  # a crash then shows as the end of its pipe
        while waiting := [reader for reader, _ in results if reader not in values]:
            reader: Any = wait(waiting)[0]
            values[reader] = value = reader.recv()
            if isinstance(value, Exception):
                raise value
        return values[results[0][0]]
    finally:
        for process in processes:
            process.kill()
            process.join()
