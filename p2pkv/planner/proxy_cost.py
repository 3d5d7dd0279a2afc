"""`p2pkv bench fleet-size`: the control plane's CPU time for each request, in a small and in a large fleet.

The fleets are simulated, and the load grows with them. HTTP and the tokenizer, which cost the same in any
fleet, are left out. Heartbeats, ticks and the encoding of every message are counted.
"""

import gc
import time
from collections.abc import Callable

from msgspec import structs

from p2pkv.bench.report import Row, against
from p2pkv.bench.serve.config import PromptsConfig
from p2pkv.planner.bench_loads import workload_of
from p2pkv.planner.config import DEFAULT_LINK_BYTES_PER_S
from p2pkv.planner.profile import StepCosts, read_profile
from p2pkv.planner.simulation.clients import Clients
from p2pkv.planner.simulation.fleet import Layout, SimulatedFleet, silence_daemons
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import Heartbeat, Report, decode_to_proxy
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.outbox import Send
from p2pkv_proxy.core.policy import Targets

REQUESTS_PER_WORKER_S = 4
STEP_TOKENS = 8192
SECONDS = 8  # long enough for the balancer to decide
PROMPTS = PromptsConfig(input_len=768, random_prefix_len=256, output_len=32)
TARGETS = Targets(ttft_s=0.5, tpot_s=0.03)
# Only their order of magnitude matters here. It is that of a model of 8B parameters on a large GPU.
COSTS = StepCosts(tuple(max(0.007, 23e-6 * 2**power) for power in range(14)), 0, 4e-8, 1e-9)


class _TimedFleet(SimulatedFleet):
    proxy_s = 0.0

    def submit(self, request: Request) -> None:
        self._time(lambda: SimulatedFleet.submit(self, request))

    def on_message(self, message: Heartbeat | Report) -> None:
        frame = encode(message)

        def receive() -> None:
            decode_to_proxy(frame)
            SimulatedFleet.on_message(self, message)

        self._time(receive)

    def tick(self) -> None:
        self._time(super().tick)

    def send(self, action: Send) -> None:
        encode(action.message)
        super().send(action)

    def _time(self, work: Callable[[], None]) -> None:
        started_at = time.thread_time()
        work()
        self.proxy_s += time.thread_time() - started_at


def run(small: int, large: int) -> list[Row]:
    silence_daemons()
    cases = [
        ("split", 0.5, None),
        ("split, with targets", 0.5, TARGETS),
        ("colocated, with targets", 0, TARGETS),
    ]
    rows = []
    for name, prefill_share, targets in cases:
        small_ms, large_ms = (
            _ms_per_request(_layout(size, prefill_share, targets)) for size in (small, large)
        )
        rows.append(against(f"{large} workers, {name}", large_ms, f"{small} workers", small_ms))
    return rows


def _layout(num_workers: int, prefill_share: float, targets: Targets | None) -> Layout:
    num_prefill = int(prefill_share * num_workers)
    others = "decode" if num_prefill else "colocated"
    counts = {"prefill": num_prefill, others: num_workers - num_prefill}
    return Layout(**counts, max_num_batched_tokens=STEP_TOKENS, targets=targets)


def _ms_per_request(layout: Layout) -> float:
    profile = structs.replace(
        read_profile("smollm2-135m-cpu"), costs=COSTS, is_gpu=True, max_num_batched_tokens=STEP_TOKENS
    )
    rate = REQUESTS_PER_WORKER_S * sum(layout.counts.values())
    workload = workload_of(profile, rate * SECONDS, PROMPTS)
    clients = Clients(
        profile, layout, DEFAULT_LINK_BYTES_PER_S, workload, limits_ms={}, fleet_class=_TimedFleet
    )
    fleet = clients.fleet
    assert isinstance(fleet, _TimedFleet)
    fleet.proxy_s = 0
    gc.disable()  # a collection would mostly go through the workers' objects
    try:
        clients.run(rate)
    finally:
        gc.enable()
    return 1000 * fleet.proxy_s / workload.num_requests
