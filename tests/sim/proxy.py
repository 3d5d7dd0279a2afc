"""A proxy made of the real hub, with clients that check what they are given."""

from collections import defaultdict
from functools import partial

from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Heartbeat, Migrate, decode_to_proxy
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.hub import Hub
from p2pkv_proxy.core.tracker import Deliver, Send
from tests.sim.world import Process


class Proxy(Process):
    def __init__(self, world, address, name, policy, moving):
        super().__init__(world, address)
        self.hub, self._moving = Hub(name, {}, policy), moving
        self.open = {}  # each request's tokens, by choice
        self.answers = {}  # None for a client that hung up
        self.every(HEARTBEAT_INTERVAL_S, lambda: self.hub.tick(world.now))

    def submit(self, request):
        try:
            route = self.hub.router.choose(request, self.world.now)
        except ApiError as error:
            assert error.status == 503, error.message
            return self.world.after(0.2, partial(self.do, partial(self.submit, request)))
        self.open[request.id] = request, defaultdict(list)
        self.hub.tracker.open(request, route)

    def hang_up(self, request):
        if self.open.pop(request, None):
            self.answers[request] = None
            self.hub.tracker.close(request)

    def hear(self, frame):
        message = decode_to_proxy(frame)
        (self.hub.heartbeat if isinstance(message, Heartbeat) else self.hub.report)(message, self.world.now)

    def after_event(self):
        while actions := self.hub.tracker.take_actions():
            for action in actions:
                if isinstance(action, Send):
                    self._send(action.worker, encode(action.message))
                    if isinstance(action.message, Migrate):
                        self._moving()
                elif isinstance(action, Deliver):
                    self._deliver(action.request, action.output)
                else:
                    raise AssertionError(f"{action.request} was lost: {action.error.message}")

    def is_free(self):
        tracker, workers = self.hub.tracker, self.hub.fleet.workers.values()
        counted = any(each.attempts or each.ours != type(each.ours)() for each in workers)
        return not (tracker._entries or tracker._attempts or counted)

    def _send(self, worker, frame):
        if self.world.at[worker.id].alive or self.world.rng.random() < 0.5:  # ZMQ may not know yet
            self.world.send(self, worker.id, lambda receiver: receiver.hear(self.address, frame))
        else:
            self.hub.disconnected(worker, self.world.now)

    def _deliver(self, name, output):
        assert name in self.open, f"{name} has output after its end"
        request, choices = self.open[name]
        if output.tokens:
            assert output.position == len(choices[output.choice]), f"{name} has a gap or a repeat"
            choices[output.choice] += output.tokens
            scored = [int.from_bytes(record[:4], "little") for record in output.logprobs or []]
            assert scored == output.tokens * (request.logprobs is not None), f"{name} has the wrong log-probs"
        if output.last:
            self.answers[name] = [tokens for _, tokens in sorted(self.open.pop(name)[1].items())]
