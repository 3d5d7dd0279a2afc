"""A simulated proxy: the real control plane, with clients that check every output that they are given."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Heartbeat, Migrate, decode_to_proxy
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.control_plane import ControlPlane
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.outbox import Deliver, Fail, Send
from p2pkv_proxy.core.worker import Load
from tests.sim.world import Process

CLIENT_RETRY_S = 0.2


class OpenRequest(NamedTuple):
    request: Request
    tokens_by_choice: defaultdict


class Proxy(Process):
    """Takes the place of the dispatcher and of the clients. It calls `on_migration` when one begins."""

    def __init__(self, world, address, name, policy, on_migration):
        super().__init__(world, address)
        self.control_plane = ControlPlane(name, {}, policy)
        self.open = {}  # by request id
        self.answers = {}  # the tokens of each choice by request id, or None if the client hung up
        self.on_answer = {}  # by request id, what to call with its answer
        self._on_migration = on_migration
        self.every(HEARTBEAT_INTERVAL_S, lambda: self.control_plane.tick(world.now))

    def submit(self, request):
        try:
            placement = self.control_plane.router.choose(request, self.world.now)
        except ApiError as error:
            assert error.status == 503, error.message
            self.world.after(CLIENT_RETRY_S, partial(self.do, partial(self.submit, request)))
            return
        self.open[request.id] = OpenRequest(request, defaultdict(list))
        self.control_plane.tracker.open(request, placement)

    def hang_up(self, request_id):
        if request_id in self.open:
            del self.open[request_id]
            self.answers[request_id] = None
            self.control_plane.tracker.close(request_id)

    def reset_caches(self):
        with suppress(ApiError):  # no worker has joined yet
            self.control_plane.caches.begin_reset(self.world.now)

    def on_message(self, frame):
        message = decode_to_proxy(frame)
        if isinstance(message, Heartbeat):
            self.control_plane.heartbeat(message, self.world.now)
        else:
            self.control_plane.report(message, self.world.now)

    def after_event(self):
        while actions := self.control_plane.take_actions():
            for action in actions:
                if isinstance(action, Send):
                    self._send(action.worker, encode(action.message))
                    if isinstance(action.message, Migrate):
                        self._on_migration()
                elif isinstance(action, Deliver):
                    self._deliver(action.request_id, action.output)
                elif isinstance(action, Fail):
                    raise AssertionError(f"{action.request_id} was lost: {action.error.message}")

    def is_free(self):
        """Whether the control plane tracks no request, and counts no load on any worker."""
        workers = self.control_plane.fleet.workers.values()
        counts_load = any(worker.num_attempts or worker.own_load != Load() for worker in workers)
        return self.control_plane.tracker.is_idle and not counts_load

    def _send(self, worker, frame):
        # A send to a dead worker may succeed, because ZMQ does not notice its death at once.
        if self.world.at[worker.id].alive or self.world.rng.random() < 0.5:
            self.world.send(self, worker.id, lambda receiver: receiver.on_message(self.address, frame))
        else:
            self.control_plane.on_send_failed(worker, self.world.now)

    def _deliver(self, request_id, output):
        assert request_id in self.open, f"{request_id} has output after its end"
        request, tokens_by_choice = self.open[request_id]
        if output.tokens:
            tokens = tokens_by_choice[output.choice]
            assert output.position == len(tokens), f"{request_id} has a gap or a repeat"
            tokens += output.tokens
            scored_tokens = [int.from_bytes(record[:4], "little") for record in output.logprobs or []]
            expected = [] if request.logprobs is None else output.tokens
            assert scored_tokens == expected, f"{request_id} has the wrong log-probs"
        if output.last:
            del self.open[request_id]
            self.answers[request_id] = [tokens_by_choice[choice] for choice in sorted(tokens_by_choice)]
            if request_id in self.on_answer:
                self.on_answer[request_id](self.answers[request_id])
