"""The leader's side of the other ranks. It starts them, talks to them, and ends the worker if one fails."""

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
from p2pkv.worker.kv_transfer.messages import RankEvent
from p2pkv.worker.ranks.follower import Follower
from p2pkv.worker.ranks.messages import RankFailed, RankHeartbeat, RankLoaded, ToFollower, decode_to_leader

log = logging.getLogger(__name__)

START_TIMEOUT_S = 60  # for a rank to open its device and its ports
PR_SET_PDEATHSIG = 1


class Followers:
    """Owns the followers' processes and pipes, with a thread that reads each pipe.

    It forks, which saves each rank its imports. So it must be made before any use of ZMQ or CUDA.
    """

    def __init__(
        self, worker_id: str, model: str, config: WorkerConfig, emit: Callable[[RankEvent], None]
    ) -> None:
        ranks = range(1, config.tensor_parallel_size)
        self.rendezvous = listen(LOOPBACK, 0, "the other ranks") if ranks else None
        self._emit = emit
        self._timeout_s = config.step_timeout
        self._pipes: list[Connection] = []
        self._pids: list[int] = []
        self._heartbeats: dict[int, RankHeartbeat] = {}
        self._heartbeat_times: dict[int, float] = {}
        self._loaded_ranks: set[int] = set()
        self._closing = threading.Lock()  # never released: one thread ends the worker, and the others wait
        for rank in ranks:
            leader_end, follower_end = Pipe()
            self._pipes.append(leader_end)
            pid = os.fork()
            if pid == 0:
                self._become_follower(follower_end, worker_id, rank, model, config)
            follower_end.close()
            self._pids.append(pid)
        for rank in ranks:
            threading.Thread(target=self._watch, args=(rank,), name=f"p2pkv-rank-{rank}", daemon=True).start()

    def are_responsive(self) -> bool:
        """A worker with a frozen rank is a frozen worker, and must look like one to the proxy."""
        now = time.monotonic()
        return all(
            now - heard_at < 2 * HEARTBEAT_INTERVAL_S for heard_at in list(self._heartbeat_times.values())
        )

    def wait_until_loaded(self) -> None:
        """A follower may still be pinning its host tier, and may fail to. That ends the worker."""
        if len(self._loaded_ranks) < len(self._pipes):
            log.info("waiting for the other ranks to allocate their memory")
        while min(len(self._loaded_ranks), len(self._heartbeats)) < len(self._pipes):
            time.sleep(0.01)

    def heartbeats(self) -> list[RankHeartbeat]:
        """Each follower's latest. Call this only after `wait_until_loaded`."""
        return [self._heartbeats[rank] for rank in sorted(self._heartbeats)]

    def broadcast(self, message: ToFollower) -> None:
        if not self._pipes:
            return
        frame = encode(message)
        for pipe in self._pipes:
            with suppress(OSError):  # the thread that watches this pipe is about to end the worker
                pipe.send_bytes(frame)

    def close(self) -> None:
        self._closing.acquire()
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)
        for pid in self._pids:
            os.waitpid(pid, 0)

    def _become_follower(
        self, pipe: Connection, worker_id: str, rank: int, model: str, config: WorkerConfig
    ) -> None:
        """Runs in the forked process, and never returns."""
        try:
            if sys.platform == "linux":  # a frozen rank cannot see its pipe close
                ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            for leader_end in self._pipes:  # otherwise a pipe would stay open after the leader's death
                leader_end.close()
            for number in signal.SIGINT, signal.SIGTERM:  # all ranks may get these, but only the leader acts
                signal.signal(number, signal.SIG_IGN)
            for package in "p2pkv.models", "p2pkv.runner", "p2pkv.worker.loading":
                logging.getLogger(package).setLevel(logging.ERROR)  # the leader logs the same lines
            disable_progress_bars()
            assert self.rendezvous
            Follower(pipe).run(worker_id, rank, model, config, self.rendezvous)
        except Exception:
            log.exception("rank %d could not start", rank)
        finally:
            logging.shutdown()
            os._exit(1)

    def _watch(self, rank: int) -> None:
        try:
            reason = self._read_until_failure(rank)
        except (EOFError, OSError):
            reason = "its process has ended"
        if not self._closing.locked():
            log.critical("exiting, since rank %d has failed: %s", rank, reason)
            logging.shutdown()
        self.close()
        os._exit(1)

    def _read_until_failure(self, rank: int) -> str:
        pipe = self._pipes[rank - 1]
        # Silence is counted in polls and not by the clock, so a pause of the whole worker blames no rank.
        silent_s = 0.0
        while silent_s <= (self._timeout_s if rank in self._heartbeats else START_TIMEOUT_S):
            if not pipe.poll(HEARTBEAT_INTERVAL_S):
                silent_s += HEARTBEAT_INTERVAL_S
                continue
            silent_s = 0
            message = decode_to_leader(pipe.recv_bytes())
            if isinstance(message, RankFailed):
                return message.reason
            if isinstance(message, RankHeartbeat):
                self._heartbeat_times[rank] = time.monotonic()
                self._heartbeats[rank] = message
            elif isinstance(message, RankLoaded):
                self._loaded_ranks.add(rank)
            else:
                self._emit(message)
        return f"it has been silent for {silent_s:g} s"
