"""The process of a rank other than rank 0. It runs the leader's forward passes and transfer commands."""

import logging
import os
import queue
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S
from p2pkv.protocol.errors import SetupError
from p2pkv.scheduling.runner_io import ForwardInput
from p2pkv.transfer.cuda import spawn
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.devices import check_device
from p2pkv.worker.ranks.messages import (
    RankFailed,
    RankHeartbeat,
    RankLoaded,
    ToFollower,
    ToLeader,
    decode_to_follower,
)
from p2pkv.worker.ranks.rank import Rank, tune_interpreter

log = logging.getLogger(__name__)

IDLE_S = 0.05  # after this long without a message, other CPU workers may have this rank's cores


class Follower:
    """Its main thread acts on the leader's messages. Two others read the pipe and send heartbeats."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._send_lock = threading.Lock()
        self._is_loaded = False
        self._inbox = queue.SimpleQueue[ToFollower]()
        threading.Thread(target=self._read_pipe, name="p2pkv-leader", daemon=True).start()

    def run(
        self, worker_id: str, rank_index: int, model: str, config: WorkerConfig, rendezvous: socket.socket
    ) -> None:
        """Returns only after a fault, which it has reported to the leader."""
        try:
            rank = Rank(worker_id, rank_index, config)
            spawn(partial(self._send_heartbeats, rank), rank.device, "p2pkv-status")
            runner, transfers = rank.load(model, rendezvous, self._send)
            self._is_loaded = True
            tune_interpreter()
            self._send(RankLoaded())
            while True:
                message = self._next_message(rank)
                if isinstance(message, ForwardInput):
                    runner.forward(message, samples=[], on_written=transfers.stream_callback(message.chunks))
                else:
                    transfers.run(message)
        except SetupError as error:
            self._send(RankFailed(str(error)))
        except Exception as error:
            # If another rank's death is the cause, the worker ends during this pause, without more noise.
            time.sleep(HEARTBEAT_INTERVAL_S)
            log.exception("rank %d met a fault", rank_index)
            logging.shutdown()  # the leader kills this process once it hears, so the traceback must be out
            self._send(RankFailed(repr(error)))

    def _next_message(self, rank: Rank) -> ToFollower:
        try:
            message = self._inbox.get(timeout=IDLE_S)
        except queue.Empty:
            if rank.cpu_cores:
                rank.cpu_cores.release()
            message = self._inbox.get()
        if rank.cpu_cores and isinstance(message, ForwardInput):
            rank.cpu_cores.claim()
        return message

    def _read_pipe(self) -> None:
        """This has its own thread, because a collective may never notice that the leader has died."""
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(decode_to_follower(self._pipe.recv_bytes()))
        os._exit(0)

    def _send_heartbeats(self, rank: Rank) -> None:
        try:
            while True:
                self._send(RankHeartbeat(rank.engine.address, rank.engine.stats(), rank.engine.links()))
                time.sleep(HEARTBEAT_INTERVAL_S)
                if self._is_loaded:  # while graphs are captured, the default stream must be left alone
                    check_device(rank.device)
        except RuntimeError as error:
            self._send(RankFailed(f"{rank.device} is beyond use: {error}"))

    def _send(self, message: ToLeader) -> None:
        with self._send_lock, suppress(OSError):  # `_read_pipe` is about to end this process
            self._pipe.send_bytes(encode(message))
