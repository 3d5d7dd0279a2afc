"""A rank beyond the first. It runs the leader's forward passes and its own legs, and decides nothing."""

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
from p2pkv.protocol.requests import Request
from p2pkv.scheduling.choice import Choice, Rules
from p2pkv.scheduling.plan import Chunk
from p2pkv.transfer.cuda import spawn
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.orders import Feed, Forward, News, Order, RankFailed, RankStatus, decode_order
from p2pkv.worker.rank import Rank, tune_interpreter
from p2pkv.worker.watchdog import check_device

log = logging.getLogger(__name__)

IDLE_S = 0.05  # without an order, after which other workers may have our cores
_ANY_CHOICE = Choice.first(Rules(Request("any", [0], 1), frozenset()))


class Follower:
    def __init__(self, leader: Connection) -> None:
        self._leader, self._sending = leader, threading.Lock()
        self._loaded = False
        self._orders = queue.SimpleQueue[Order]()
        threading.Thread(target=self._listen, name="p2pkv-leader", daemon=True).start()

    def run(self, worker: str, number: int, model: str, config: WorkerConfig, meeting: socket.socket) -> None:
        """Returns only after a fault, which the leader has been told of."""
        try:
            rank = Rank(worker, number, config)
            spawn(partial(self._beat, rank), rank.device, "p2pkv-status")
            runner, transfers = rank.load(model, meeting, self._send)
            self._loaded = True
            tune_interpreter()
            while True:
                if isinstance(order := self._next(rank), Forward):
                    transfers.launch([chunk_of(feed) for feed in order.feeds], runner.forward)
                else:
                    transfers.perform(order)
        except SetupError as error:
            self._send(RankFailed(str(error)))
        except Exception as error:
            # If another rank's death is the cause, the worker ends meanwhile, without this noise.
            time.sleep(HEARTBEAT_INTERVAL_S)
            log.exception("rank %d met a fault", number)
            logging.shutdown()  # the leader kills us once it hears, so the traceback must be out by then
            self._send(RankFailed(repr(error)))

    def _next(self, rank: Rank) -> Order:
        try:
            order = self._orders.get(timeout=IDLE_S)
        except queue.Empty:
            if rank.cores:
                rank.cores.release()
            order = self._orders.get()
        if rank.cores and isinstance(order, Forward):
            rank.cores.claim()
        return order

    def _listen(self) -> None:
        """On a thread of its own, since a collective may never notice that the leader has died."""
        with suppress(EOFError, OSError):
            while True:
                self._orders.put(decode_order(self._leader.recv_bytes()))
        os._exit(0)

    def _beat(self, rank: Rank) -> None:
        try:
            while True:
                self._send(RankStatus(rank.engine.address, rank.engine.stats(), rank.engine.links()))
                time.sleep(HEARTBEAT_INTERVAL_S)
                if self._loaded:  # while graphs are captured, the default stream must be left alone
                    check_device(rank.device)
        except RuntimeError as error:
            self._send(RankFailed(f"{rank.device} is beyond use: {error}"))

    def _send(self, news: News) -> None:
        with self._sending, suppress(OSError):  # `_listen` is about to end this process
            self._leader.send_bytes(encode(news))


def chunk_of(feed: Feed) -> Chunk:
    """Only the leader samples, so any options and any choices will do."""
    request, choices = Request(feed.request, [0], 1), [_ANY_CHOICE] * feed.samples
    return Chunk(request, feed.start, feed.tokens, feed.blocks, choices, feed.targets, feed.copies)
