"""A proxy's real control plane with its simulated workers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.clock import Clock
from p2pkv.planner.simulation.network import Network
from p2pkv.planner.simulation.worker import PROXY, SimulatedWorker
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Heartbeat, Report, Role
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.control_plane import ControlPlane
from p2pkv_proxy.core.outbox import Deliver, Fail, Send
from p2pkv_proxy.core.policy import Policy, Targets

START_UP_S = 2  # by then the workers have joined, and their links are open


def silence_daemons() -> None:
    """Keep the messages of simulated daemons out of this process's log."""
    for name in "p2pkv_proxy", "p2pkv.protocol", "p2pkv.scheduling", "p2pkv.worker":
        logging.getLogger(name).setLevel(logging.ERROR)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The workers that a fleet starts with. With targets, the balancer takes it from there."""

    prefill: int = 0
    decode: int = 0
    colocated: int = 0
    max_num_batched_tokens: int
    targets: Targets | None = None

    @property
    def counts(self) -> dict[Role, int]:
        return {"prefill": self.prefill, "decode": self.decode, "colocated": self.colocated}

    @property
    def flags(self) -> list[str]:
        """Those of `p2pkv serve` that start these workers."""
        return [word for role, count in self.counts.items() if count for word in (f"--{role}", str(count))]

    @property
    def kind(self) -> Literal["split", "colocated", "balanced"]:
        if self.targets:
            return "balanced"
        return "colocated" if self.colocated else "split"

    @property
    def name(self) -> str:
        if self.targets:
            return "balanced"
        if self.colocated:
            return f"colocated, {self.max_num_batched_tokens} tokens a step"
        return f"{self.prefill}P{self.decode}D"


class SimulatedFleet:
    """Owns the clock, the control plane and the workers. Messages between them take no time."""

    def __init__(
        self,
        profile: Profile,
        layout: Layout,
        link_bytes_per_s: float,
        to_client: Callable[[Deliver | Fail], None],
    ) -> None:
        self.clock = Clock()
        self.control_plane = ControlPlane(PROXY, {}, Policy(targets=layout.targets))
        self.workers: dict[str, SimulatedWorker] = {}
        self._to_client = to_client
        network = Network(
            self.clock, profile, link_bytes_per_s, lambda name, event: self.workers[name].post(event)
        )
        roles = [role for role, count in layout.counts.items() for _ in range(count)]
        for index, role in enumerate(roles):
            name = f"worker-{index}"
            self.workers[name] = SimulatedWorker(
                name, role, profile, layout.max_num_batched_tokens, self.clock, network, self.on_message
            )
            self.clock.at(index / len(roles) * HEARTBEAT_INTERVAL_S, self.workers[name].beat)
        self.clock.at(0, self.tick)
        self.clock.run_until(lambda: self.clock.now >= START_UP_S)

    def submit(self, request: Request) -> None:
        placement = self.control_plane.router.choose(request, self.clock.now)
        self.control_plane.tracker.open(request, placement)
        self._carry_out_actions()

    def on_message(self, message: Heartbeat | Report) -> None:
        if isinstance(message, Report):
            self.control_plane.report(message, self.clock.now)
        else:
            self.control_plane.heartbeat(message, self.clock.now)
        self._carry_out_actions()

    def tick(self) -> None:
        self.clock.at(self.clock.now + HEARTBEAT_INTERVAL_S, self.tick)
        self.control_plane.tick(self.clock.now)
        self._carry_out_actions()

    def _carry_out_actions(self) -> None:
        while actions := self.control_plane.take_actions():
            for action in actions:
                if isinstance(action, Deliver | Fail):
                    self._to_client(action)
                elif isinstance(action, Send):
                    self.send(action)

    def send(self, action: Send) -> None:
        self.clock.at(self.clock.now, self.workers[action.worker.id].on_message, action.message)
