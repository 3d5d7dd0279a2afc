"""A proxy's real control plane, for tests that play its workers one message at a time."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from p2pkv.protocol.control import (
    Heartbeat,
    LinkStatus,
    Order,
    PeerList,
    Report,
    Submit,
    WorkerInfo,
    WorkerStats,
)
from p2pkv.protocol.prefixes import CacheUpdate, PrefixHashes
from p2pkv.protocol.requests import Failure, Migrated, Output, Request
from p2pkv_proxy.core.control_plane import ControlPlane
from p2pkv_proxy.core.outbox import Deliver, EndReset, Fail
from p2pkv_proxy.core.policy import Policy

ROLE_BY_INITIAL = {"p": "prefill", "d": "decode", "c": "colocated"}
# The ids of the first request's attempts.
FIRST = "x/r0.1"
SECOND = "x/r0.2"
THIRD = "x/r0.3"


class Sent(NamedTuple):
    worker: str
    order: Order


@dataclass
class Effects:
    """What the control plane did in answer to an event, apart from sending peer lists."""

    sent: list = field(default_factory=list)
    delivered: list = field(default_factory=list)  # the tokens of each output
    errors: list = field(default_factory=list)
    resets: list = field(default_factory=list)  # the error of each that ended, or None

    @property
    def submitted(self):
        """The ids of the attempts that were begun."""
        return [order.request.id for _, order in self.sent if isinstance(order, Submit)]

    @property
    def error_codes(self):
        return [error.code for error in self.errors]


NOTHING = Effects()


class ScriptedFleet:
    """A real control plane, whose workers and clock the test plays.

    Each keyword names a worker, and lists the peers that it has a link to. Its initial gives its role.
    """

    def __init__(self, policy=None, **peers_by_worker):
        self.control_plane = ControlPlane("x", {}, policy or Policy())
        self.now = 0
        self._num_opened = 0
        self.receivers = {}  # from each worker's latest peer list
        for name, peers in peers_by_worker.items():
            self.join(name, peers)

    def join(self, name, peers=(), **info_fields):
        info = WorkerInfo(
            id=name,
            role=ROLE_BY_INITIAL[name[0]],
            pid=1,
            device="cpu",
            metrics_address="m",
            identity={},
            vocab_size=9,
            max_model_len=9999,
            max_num_seqs=64,
            block_size=8,
            blocks_total=2000,
            kv_address="kv",
        )
        links = [LinkStatus(peer, "open", "") for peer in peers]
        heartbeat = Heartbeat(structs.replace(info, **info_fields), WorkerStats(), links)
        self.control_plane.heartbeat(heartbeat, self.now)
        return self

    def worker(self, name):
        return self.control_plane.fleet.workers[name]

    def heartbeat(self, name, **changes):
        worker = self.worker(name)
        self.control_plane.heartbeat(
            structs.replace(worker.heartbeat, reports=worker.num_reports, **changes), self.now
        )

    def open(self, prompt=(1,), **options):
        """Open a request, and return the workers that it is sent to."""
        return [sent.worker for sent in self.send(prompt, **options)]

    def send(self, prompt=(1,), max_tokens=9, **options):
        """Open a request, and return its orders."""
        request = Request(f"r{self._num_opened}", list(prompt), max_tokens, **options)
        self._num_opened += 1
        self.take_effects()
        self.control_plane.tracker.open(request, self.control_plane.router.choose(request, self.now))
        return self.take_effects().sent

    def names_of(self, name, tokens, start=0):
        """The names of a worker's full blocks of these tokens, from the one that has position `start`."""
        block_size = self.worker(name).info.block_size
        return PrefixHashes("", list(tokens)).of_blocks(block_size, start // block_size)

    def store(self, name, tokens, tier="device", start=0):
        self.report(name, CacheUpdate(0, tier, self.names_of(name, tokens, start), []))

    def store_snapshot(self, name, tokens, tier="device"):
        self.report(name, CacheUpdate(1, tier, self.names_of(name, tokens)[-1:], []))

    def open_asked_links(self):
        """Each worker opens exactly the links of its latest peer list."""
        self.take_effects()
        for name in self.control_plane.fleet.workers:
            self.heartbeat(name, links=[LinkStatus(peer, "open", "") for peer in self.receivers[name]])

    def report(self, name, item):
        report = Report(
            worker=name,
            number=self.worker(name).num_reports,
            outputs=[item] if isinstance(item, Output) else [],
            failures=[item] if isinstance(item, Failure) else [],
            migrated=[item] if isinstance(item, Migrated) else [],
            cache_updates=[item] if isinstance(item, CacheUpdate) else [],
            finished_resets=[item] if isinstance(item, str) else [],
        )
        self.control_plane.report(report, self.now)
        return self.take_effects()

    def kill(self, name):
        self.control_plane.lose_worker(self.worker(name), "died", self.now)
        return self.take_effects()

    def end_registration(self, name, lost_orders=False):
        """The worker says that it has dropped the proxy's requests."""
        self.heartbeat(name, ended_registration=self.worker(name).registration, lost_orders=lost_orders)
        return self.take_effects()

    def lose_a_report(self, name):
        self.control_plane.report(Report(name, self.worker(name).num_reports + 1, [], [], []), self.now)
        return self.take_effects()

    def lose_an_order(self, name):
        return self.end_registration(name, lost_orders=True)

    def pause_proxy(self, seconds):
        """The proxy does not run for a while, and then ticks before it has read any message."""
        self.now += seconds
        self.control_plane.discount_pause(seconds, self.now)
        self.control_plane.tick(self.now)
        return self.take_effects()

    def wait(self, seconds):
        """Time passes, every worker sends a heartbeat, and the proxy ticks."""
        self.now += seconds
        for name in list(self.control_plane.fleet.workers):
            self.heartbeat(name)
        self.control_plane.tick(self.now)
        return self.take_effects()

    def take_effects(self):
        effects = Effects()
        while actions := self.control_plane.take_actions():
            for action in actions:
                if isinstance(action, Deliver):
                    effects.delivered.append(action.output.tokens)
                elif isinstance(action, Fail):
                    effects.errors.append(action.error)
                elif isinstance(action, EndReset):
                    effects.resets.append(action.error)
                elif isinstance(action.message, PeerList):
                    self.receivers[action.worker.id] = action.message.receivers
                else:
                    effects.sent.append(Sent(action.worker.id, action.message))
        return effects
