"""A clock, processes that can freeze and die, and a network that delays and loses messages."""

import heapq
import itertools
import random
from functools import partial

USUAL_DELAY_S = 0.004
LONG_DELAY_S = 0.3
LONG_DELAY_ODDS = 0.01
MAX_EVENTS_PER_RUN = 50_000


class World:
    """Owns the time and the queue of events. Everything random comes from `rng`, so a seed replays a run."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.at = {}  # the latest process at each address
        self.send_links = {}  # by id, so that a receiver can read its sender's memory
        self._events = []  # a heap of (time, number, action)
        self._event_numbers = itertools.count()
        self._last_time_by_lane = {}
        self._cut_until = {}  # by source and target address

    def after(self, delay_s, action):
        self._schedule(self.now + delay_s, action)

    def in_order(self, lane, action):
        """Run an action after a random delay, but never before the earlier actions of the same lane."""
        max_delay_s = LONG_DELAY_S if self.rng.random() < LONG_DELAY_ODDS else USUAL_DELAY_S
        time = max(self._last_time_by_lane.get(lane, 0), self.now + self.rng.random() * max_delay_s)
        self._last_time_by_lane[lane] = time
        self._schedule(time, action)

    def send(self, sender, address, action, socket=None):
        """Run `action(receiver)` at the address, unless it is lost. One socket's messages stay in order."""
        receiver = self.at.get(address)
        if receiver is None:
            return

        def arrive():
            if self.at[address] is receiver and not self.is_cut(sender.address, address):
                receiver.do(partial(action, receiver))

        self.in_order((sender, address, socket), arrive)

    def cut(self, source, target, seconds):
        """Lose all that goes from one address to another, for a while."""
        self._cut_until[source, target] = self.now + seconds

    def is_cut(self, source, target):
        return self._cut_until.get((source, target), 0) > self.now

    def run(self, seconds):
        end = self.now + seconds
        num_events = 0
        while self._events:
            time, _, action = self._events[0]
            if time > end:
                break
            assert num_events < MAX_EVENTS_PER_RUN, "something spins without end"
            num_events += 1
            heapq.heappop(self._events)
            self.now = time
            action()
        self.now = end

    def _schedule(self, time, action):
        heapq.heappush(self._events, (time, next(self._event_numbers), action))


class Process:
    """All of a process's code runs through `do`. A frozen process runs it later, and a dead one never."""

    def __init__(self, world, address):
        self.world = world
        self.address = address
        self.alive = True
        self._backlog = None  # a list while the process is frozen
        world.at[address] = self

    def do(self, action):
        if self._backlog is not None:
            self._backlog.append(action)
        elif self.alive:
            action()
            self.after_event()

    def after_event(self):
        """A subclass carries out here whatever the last action has decided."""

    def every(self, interval_s, action):
        def repeat():
            self.world.after(interval_s, partial(self.do, repeat))
            action()

        self.world.after(self.world.rng.random() * interval_s, partial(self.do, repeat))

    def freeze(self, seconds):
        if self._backlog is None:
            self._backlog = []
            self.world.after(seconds, self._thaw)

    def _thaw(self):
        backlog = self._backlog
        self._backlog = None
        for action in backlog:
            self.do(action)
