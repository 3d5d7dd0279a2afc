"""The leader's hold on the other ranks: starts them, passes on orders, and ends the worker if one fails."""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from p2pkv.net.addresses import LOOPBACK, listen
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.follower import Follower
from p2pkv.worker.orders import LegEvent, Order, RankFailed, RankStatus, decode_news

log = logging.getLogger(__name__)

START_TIMEOUT_S = 60  # for a rank to open its device and its ports
PR_SET_PDEATHSIG = 1


class Followers:
    """Forks, which saves each rank its imports. So it must come before any use of ZMQ or CUDA."""

    def __init__(
        self, worker: str, model: str, config: WorkerConfig, emit: Callable[[LegEvent], None]
    ) -> None:
        ranks = range(1, config.tensor_parallel_size)
        self.meeting = listen(LOOPBACK, 0, "the other ranks") if ranks else None
        self._emit, self._timeout_s = emit, config.step_timeout
        self._lines: list[Connection] = []
        self._pids: list[int] = []
        self._heard: dict[int, tuple[float, RankStatus]] = {}
        self._ending = threading.Lock()  # never released: one thread ends the worker, and the others wait
        for rank in ranks:
            ours, theirs = Pipe()
            self._lines.append(ours)
            if not (pid := os.fork()):
                self._follow(theirs, worker, rank, model, config)
            theirs.close()
            self._pids.append(pid)
        for rank in ranks:
            threading.Thread(
                target=self._listen, args=(rank,), name=f"p2pkv-rank-{rank}", daemon=True
            ).start()

    @property
    def responsive(self) -> bool:
        """A worker with a frozen rank is a frozen worker, and must look like one."""
        return all(time.monotonic() - at < 2 * HEARTBEAT_INTERVAL_S for at, _ in list(self._heard.values()))

    def statuses(self) -> list[RankStatus]:
        """Each rank's latest. The first call may wait for them."""
        while len(self._heard) < len(self._lines):
            time.sleep(0.01)
        return [self._heard[rank][1] for rank in sorted(self._heard)]

    def tell(self, order: Order) -> None:
        frame = encode(order)
        for line in self._lines:
            with suppress(OSError):  # its listener is about to end this process
                line.send_bytes(frame)

    def close(self) -> None:
        self._ending.acquire()
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)
        for pid in self._pids:
            os.waitpid(pid, 0)

    def _follow(self, leader: Connection, worker: str, rank: int, model: str, config: WorkerConfig) -> None:
        try:
            if sys.platform == "linux":  # a frozen rank cannot see its pipe close
                ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            for line in self._lines:  # or a pipe would outlive the leader
                line.close()
            for number in signal.SIGINT, signal.SIGTERM:  # sent to all ranks, they are the leader's to act on
                signal.signal(number, signal.SIG_IGN)
            for package in "p2pkv.models", "p2pkv.runner", "p2pkv.worker.loading":
                logging.getLogger(package).setLevel(logging.ERROR)  # the leader says the same
            disable_progress_bars()
            assert self.meeting
            Follower(leader).run(worker, rank, model, config, self.meeting)
        except Exception:
            log.exception("rank %d could not start", rank)
        finally:
            logging.shutdown()
            os._exit(1)

    def _listen(self, rank: int) -> None:
        line, silent_s = self._lines[rank - 1], 0.0
        try:
            # Intervals are counted, not timed, so that a rank is not blamed for a pause of the whole worker.
            while silent_s <= (self._timeout_s if rank in self._heard else START_TIMEOUT_S):
                if not line.poll(HEARTBEAT_INTERVAL_S):
                    silent_s += HEARTBEAT_INTERVAL_S
                    continue
                news, silent_s = decode_news(line.recv_bytes()), 0
                if isinstance(news, RankFailed):
                    why = news.reason
                    break
                if isinstance(news, RankStatus):
                    self._heard[rank] = time.monotonic(), news
                else:
                    self._emit(news)
            else:
                why = f"it has been silent for {silent_s:g} s"
        except (EOFError, OSError):
            why = "its process has ended"
        if not self._ending.locked():
            log.critical("exiting, since rank %d has failed: %s", rank, why)
            logging.shutdown()
        self.close()
        os._exit(1)
