"""`p2pkv bench plan`: a plan's predictions against real daemons, on loads that no profile is fitted to.

Both get the same requests at the same times. The daemons may share one device, because only one worker is
busy whenever anything is measured.
"""

import logging
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from msgspec import structs

from p2pkv.bench import daemons
from p2pkv.bench.report import Row
from p2pkv.bench.serve.prompts import TokenPrompt
from p2pkv.planner.bench_loads import RANGE_RATIO, scaled, varied_lengths, workload_of
from p2pkv.planner.layouts import lasting_rate_of_one_worker
from p2pkv.planner.profile import Profile
from p2pkv.planner.profiler import POOL_SHARE
from p2pkv.planner.replay import Timeline, replay_on_daemons, replay_simulated
from p2pkv.planner.search import Search
from p2pkv.planner.simulation.fleet import Layout, silence_daemons
from p2pkv.planner.simulation.sizes import context_len
from p2pkv.planner.workload import Workload
from p2pkv.protocol.costs import StepShape
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)


class Load(NamedTuple):
    """The lengths are means. A load with one output token is prefill's alone."""

    input_len: int
    output_len: int
    num_streams: int = 0  # if there are any, they all begin at once and the load is decode's alone

    @property
    def max_len(self) -> float:
        return (1 + RANGE_RATIO) * (self.input_len + self.output_len)


COLOCATED_LOADS = Load(300, 100), Load(1200, 128), Load(5000, 64)
SPLIT_LOADS = Load(700, 1), Load(3500, 1), Load(500, 320, num_streams=100), Load(5000, 320, num_streams=14)
MIN_REQUESTS = 20
ATTAINMENT = 0.9
# The limits are these multiples of what an idle worker takes.
TPOT_IN_STEPS = 4
TTFT_IN_PROMPTS = 8
LATENCY_LOAD_SHARE = 0.6  # the mean latencies are taken at this share of the predicted goodput
FIRST_STEP = 1.06  # the measured goodput's search begins at the predicted one
TARGET_ERRORS = {"tpot_ms": 0.05, "ttft_ms": 0.15, "goodput": 0.10}

Replay = Callable[[Workload, float], list[Timeline]]  # it takes the rate


class _Deployment(NamedTuple):
    role: str  # that is measured
    profile: Profile
    simulated: Replay
    real: Replay


def run(profile: Profile, device: torch.device, seconds: float) -> Iterator[Row]:
    """Yields each figure as soon as it is measured. Each run's requests arrive within about `seconds`."""
    silence_daemons()
    step_tokens = profile.max_num_batched_tokens
    for layout, loads in (
        (Layout(colocated=1, max_num_batched_tokens=step_tokens), COLOCATED_LOADS),
        (Layout(prefill=1, decode=1, max_num_batched_tokens=step_tokens), SPLIT_LOADS),
    ):
        log.info("starting %s", layout.name)
        flags = *profile.flags, *layout.flags, "--device", device.type
        with daemons.running("serve", profile.model, *flags) as port:
            statuses = daemons.workers(port)
            # Workers that share a GPU have smaller pools than the one that was profiled.
            sized = structs.replace(profile, num_blocks=min(each["blocks_total"] for each in statuses))
            simulated = partial(replay_simulated, sized, layout)
            real = partial(replay_on_daemons, port, statuses[0]["vocab_size"])
            for load in loads:
                role = "colocated" if layout.colocated else "decode" if load.num_streams else "prefill"
                yield from _check(_Deployment(role, sized, simulated, real), load, seconds)


def mean_errors(rows: list[Row]) -> list[Row]:
    means: list[Row] = []
    for figure, target in TARGET_ERRORS.items():
        errors = [abs(float(row["error"] or 0)) for row in rows if row["figure"] == figure]
        if errors:
            name = f"mean of {len(errors)} loads"
            means.append(
                {"load": name, "figure": figure, "error": statistics.fmean(errors), "target": target}
            )
    return means


def _check(deployment: _Deployment, load: Load, seconds: float) -> Iterator[Row]:
    load = Load(*(scaled(deployment.profile, count) for count in load))
    name = f"{deployment.role}, {load.input_len} in and {load.output_len} out"
    if load.max_len > context_len(deployment.profile):
        log.warning("skipping %s, which is too long for the profile's context", name)
    elif load.num_streams:
        yield from _check_streams(deployment, load, name)
    else:
        yield from _check_arrivals(deployment, load, name, seconds)


def _check_streams(deployment: _Deployment, load: Load, name: str) -> Iterator[Row]:
    profile = deployment.profile
    num_fitting = max(1, int(POOL_SHARE * profile.num_blocks * profile.block_size / load.max_len))
    count = min(load.num_streams, profile.max_num_seqs, num_fitting)
    workload = _workload(profile, load, count)
    predicted = _tpot_ms_once_prefill_is_idle(deployment.simulated(workload, math.inf))
    measured = _tpot_ms_once_prefill_is_idle(deployment.real(workload, math.inf))
    yield _row(f"{name}, {count} streams", "tpot_ms", predicted, measured)


def _check_arrivals(deployment: _Deployment, load: Load, name: str, seconds: float) -> Iterator[Row]:
    profile = deployment.profile
    costs = profile.costs.model()
    tpot_limit_s = TPOT_IN_STEPS * costs.step_s(StepShape(1, 1))
    prompt_s = profile.request_overhead_s + costs.step_s(StepShape().with_chunk(0, load.input_len))
    ttft_limit_s = TTFT_IN_PROMPTS * prompt_s
    first_rate = lasting_rate_of_one_worker(profile, _workload(profile, load, MIN_REQUESTS), tpot_limit_s)
    workload = _workload(profile, load, max(MIN_REQUESTS, round(first_rate * seconds)))

    def find_goodput(replay: Replay, search: Search) -> float:
        while rate := search.next_rate():
            timelines = replay(workload, rate)
            num_good = sum(each.ttft_s <= ttft_limit_s and each.tpot_s <= tpot_limit_s for each in timelines)
            search.add(rate, has_passed=num_good >= ATTAINMENT * len(timelines))
        if search.is_unbounded or not search.goodput:
            raise SetupError(f"{name}: {'every' if search.goodput else 'no'} rate meets the limits")
        return math.sqrt(search.goodput * search.failing_rate)

    goodput = find_goodput(deployment.simulated, Search(first_rate))
    rate = LATENCY_LOAD_SHARE * goodput
    predicted = deployment.simulated(workload, rate)
    measured = deployment.real(workload, rate)
    name_at_rate = f"{name}, {rate:.3g} requests/s"
    yield _row(name_at_rate, "ttft_ms", _mean_ttft_ms(predicted), _mean_ttft_ms(measured))
    if load.output_len > 1:
        yield _row(name_at_rate, "tpot_ms", _mean_tpot_ms(predicted), _mean_tpot_ms(measured))
    search = Search(goodput, FIRST_STEP, precision=FIRST_STEP)
    limits = f"ttft:{1000 * ttft_limit_s:.0f} tpot:{1000 * tpot_limit_s:.0f}"
    yield _row(f"{name}, {limits}", "goodput", goodput, find_goodput(deployment.real, search))


def _workload(profile: Profile, load: Load, count: int) -> Workload:
    workload = workload_of(profile, count, varied_lengths(load.input_len, load.output_len))
    if load.output_len > 1:
        return workload
    # A second token would keep the decode worker busy too.
    requests = [request.body(is_chat=False)["prompt"] for (request,) in workload.conversations]
    return replace(workload, conversations=[[TokenPrompt((prompt,), 1)] for prompt in requests])


def _mean_ttft_ms(timelines: list[Timeline]) -> float:
    return 1000 * statistics.fmean(each.ttft_s for each in timelines)


def _mean_tpot_ms(timelines: list[Timeline]) -> float:
    return 1000 * statistics.fmean(each.tpot_s for each in timelines)


def _tpot_ms_once_prefill_is_idle(timelines: list[Timeline]) -> float:
    """A stream's second token shows that its prompt has been computed and sent."""
    idle_from = max(each.token_times[1] for each in timelines)
    gaps_s = [
        later - earlier
        for each in timelines
        for earlier, later in pairwise(each.token_times)
        if earlier >= idle_from
    ]
    return 1000 * statistics.fmean(gaps_s)


def _row(load: str, figure: str, predicted: float, measured: float) -> Row:
    error = predicted / measured - 1
    return {"load": load, "figure": figure, "predicted": predicted, "measured": measured, "error": error}
