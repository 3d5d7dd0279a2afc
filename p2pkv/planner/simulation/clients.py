"""Runs a workload on a simulated fleet, and times its requests as `p2pkv bench serve` would."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.fleet import Layout, SimulatedFleet
from p2pkv.planner.simulation.worker import OUTPUT_TOKEN
from p2pkv.planner.workload import Workload
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.outbox import Deliver, Fail

MAX_IDLE_S = 10


@dataclass(slots=True)
class _Stream:
    conversation: int
    turn: int
    request: Request
    sent_at: float
    first_token_at: float | None = None
    last_token_at: float = 0
    longest_gap_s: float = 0
    has_missed: bool = False


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """If the run was given up, the figures are of the requests that had ended by then."""

    attainment: float  # the share of the requests that met every limit
    mean_ms: dict[str, float]  # by the names of --goodput's limits; `itl` is each request's longest gap
    hit_rate: float
    num_role_changes: int
    final_roles: dict[str, int]


class Clients:
    """Owns the open requests and the results so far. It is for one run."""

    def __init__(
        self,
        profile: Profile,
        layout: Layout,
        link_bytes_per_s: float,
        workload: Workload,
        limits_ms: dict[str, float],
        fleet_class: type[SimulatedFleet] = SimulatedFleet,
    ) -> None:
        self.fleet = fleet_class(profile, layout, link_bytes_per_s, self._on_action)
        self._overhead_s = profile.request_overhead_s
        self._workload = workload
        self._limits_ms = limits_ms
        self._streams: dict[str, _Stream] = {}
        self._latencies_ms: dict[str, list[float]] = {"ttft": [], "tpot": [], "itl": [], "e2el": []}
        self._gaps_s: list[float] = []  # before each conversation
        self._num_open_conversations = 0
        self._num_ended = 0
        self._num_missed = 0
        self._num_prompt_tokens = 0
        self._num_cached_tokens = 0

    def run(self, rate: float, give_up_below: float = 0) -> Outcome:
        """`rate` counts conversations. The run ends early once it cannot reach that attainment."""
        clock = self.fleet.clock
        num_requests = self._workload.num_requests
        max_missed = (1 - give_up_below) * num_requests + 1e-9
        offsets_s = [offset / rate for offset in self._workload.offsets_at_one_per_s]
        self._gaps_s = [later - earlier for earlier, later in pairwise([0, *offsets_s])]
        self._wait_for(0, self._gaps_s[0])
        clock.run_until(lambda: self._num_ended == num_requests or self._num_missed > max_missed)
        members = [worker.membership for worker in self.fleet.workers.values()]
        balancer = self.fleet.control_plane.balancer
        return Outcome(
            attainment=1 - self._num_missed / num_requests,
            mean_ms={name: statistics.fmean(values) for name, values in self._latencies_ms.items() if values},
            hit_rate=self._num_cached_tokens / max(1, self._num_prompt_tokens),
            num_role_changes=balancer.role_changes.total() if balancer else 0,
            final_roles=dict(Counter(each.role for each in members)),
        )

    def _wait_for(self, conversation: int, wait_s: float) -> None:
        """An idle fleet only sends heartbeats, so a long pause is cut short."""
        clock = self.fleet.clock
        if not self._num_open_conversations:
            wait_s = min(wait_s, MAX_IDLE_S)
        if wait_s > MAX_IDLE_S:
            clock.at(clock.now + MAX_IDLE_S, self._wait_for, conversation, wait_s - MAX_IDLE_S)
        else:
            clock.at(clock.now + wait_s, self._begin, conversation)

    def _begin(self, conversation: int) -> None:
        self._num_open_conversations += 1
        self._send(conversation, 0, [])
        if conversation + 1 < len(self._gaps_s):
            self._wait_for(conversation + 1, self._gaps_s[conversation + 1])

    def _send(self, conversation: int, turn: int, history: list[int]) -> None:
        new_text = self._workload.conversations[conversation][turn]
        prompt = history + new_text.body(is_chat=False)["prompt"]
        request = Request(f"r{conversation}-{turn}", prompt, new_text.num_output_tokens, ignore_eos=True)
        clock = self.fleet.clock
        self._streams[request.id] = _Stream(conversation, turn, request, clock.now)
        clock.at(clock.now + self._overhead_s, self.fleet.submit, request)

    def _on_action(self, action: Deliver | Fail) -> None:
        assert isinstance(action, Deliver), "no simulated worker fails"
        stream = self._streams[action.request_id]
        now = self.fleet.clock.now
        if stream.first_token_at is None:
            stream.first_token_at = now
            self._record(stream, "ttft", now - stream.sent_at)
            self._num_prompt_tokens += len(stream.request.prompt)
            self._num_cached_tokens += action.output.cached_tokens
        elif now - stream.last_token_at > stream.longest_gap_s:
            stream.longest_gap_s = now - stream.last_token_at
        stream.last_token_at = now
        if action.output.last:
            self._end(stream, decoding_s=now - stream.first_token_at)

    def _end(self, stream: _Stream, decoding_s: float) -> None:
        request = stream.request
        del self._streams[request.id]
        self._num_ended += 1
        self._record(stream, "e2el", stream.last_token_at - stream.sent_at)
        if request.max_tokens > 1:
            self._record(stream, "tpot", decoding_s / (request.max_tokens - 1))
            self._record(stream, "itl", stream.longest_gap_s)
        if stream.turn + 1 < len(self._workload.conversations[stream.conversation]):
            history = request.prompt + [OUTPUT_TOKEN] * request.max_tokens
            due_at = stream.last_token_at + self._workload.turn_delay_s
            self.fleet.clock.at(due_at, self._send, stream.conversation, stream.turn + 1, history)
        else:
            self._num_open_conversations -= 1

    def _record(self, stream: _Stream, name: str, seconds: float) -> None:
        self._latencies_ms[name].append(1000 * seconds)
        if 1000 * seconds > self._limits_ms.get(name, math.inf) and not stream.has_missed:
            stream.has_missed = True
            self._num_missed += 1
