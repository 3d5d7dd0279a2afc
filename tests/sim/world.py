"""A clock, processes that can freeze and die, and a network that delays and loses messages."""

import heapq
import itertools
import random
from functools import partial


class World:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.at = {}  # the process that has each address
        self._agenda, self._order = [], itertools.count()
        self._last, self._cut_until = {}, {}

    def monotonic(self):
        return self.now

    def after(self, delay_s, action):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), action))

    def in_order(self, line, action):
        """Soon, or now and then late, but never before what is already in this line."""
        slow = self.rng.random() < 0.01
        moment = max(self._last.get(line, 0), self.now + self.rng.random() * (0.3 if slow else 0.004))
        self._last[line] = moment
        heapq.heappush(self._agenda, (moment, next(self._order), action))

    def send(self, sender, address, action, socket=None):
        """`action(receiver)` runs there, unless the message is lost. Those of one socket stay in order."""

        def arrive():
            if self.at[address] is receiver and not self.is_cut(sender.address, address):
                receiver.do(partial(action, receiver))

        if receiver := self.at.get(address):
            self.in_order((sender, address, socket), arrive)

    def cut(self, source, target, seconds):
        self._cut_until[source, target] = self.now + seconds

    def is_cut(self, source, target):
        return self._cut_until.get((source, target), 0) > self.now

    def run(self, seconds):
        end, events = self.now + seconds, itertools.count()
        while self._agenda and self._agenda[0][0] <= end:
            assert next(events) < 50_000, "something spins without end"
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        self.now = end


class Process:
    def __init__(self, world, address):
        self.world, self.address, self.alive = world, address, True
        self._backlog = None  # while it is frozen
        world.at[address] = self

    def do(self, action):
        if self._backlog is not None:
            self._backlog.append(action)
        elif self.alive:
            self.world.running = self
            action()
            self.after_event()

    def after_event(self):
        """After each event."""

    def every(self, interval_s, action):
        def again():
            self.world.after(interval_s, partial(self.do, again))
            action()

        self.world.after(self.world.rng.random() * interval_s, partial(self.do, again))

    def freeze(self, seconds):
        if self._backlog is None:
            self._backlog = []
            self.world.after(seconds, self._thaw)

    def _thaw(self):
        backlog, self._backlog = self._backlog, None
        for action in backlog:
            self.do(action)
