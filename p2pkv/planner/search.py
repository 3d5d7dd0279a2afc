"""Finds each layout's goodput, by simulating it at several rates on all of the machine's cores."""

import gc
import logging
import math
import multiprocessing
import os
import signal
import threading
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial

from p2pkv.planner.config import PlanConfig
from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.clients import Clients, Outcome
from p2pkv.planner.simulation.fleet import Layout, silence_daemons
from p2pkv.planner.workload import Workload
from p2pkv.protocol.costs import StepShape
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

PRECISION = 1.025
ROUGH_PRECISION = 1.2  # for a layout that another of its kind beats
MAX_DISTANCE = 64  # from the first rate, in either direction
# From the first rate to the second. Each further step is the square of the last.
STEP_FROM_PREDICTION = 1.2
STEP_FROM_NEIGHBOUR = 1.05  # the first rate is that of a like layout
MAX_STEP = 2
CONTENDER_SHARE = 0.85  # of the highest prediction for a layout of its kind


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """All that the simulations of one plan have in common."""

    profile: Profile
    workload: Workload
    link_bytes_per_s: float
    limits_ms: dict[str, float]
    attainment: float

    @staticmethod
    def of(profile: Profile, workload: Workload, config: PlanConfig) -> "Experiment":
        return Experiment(
            profile=profile,
            workload=workload,
            link_bytes_per_s=config.link_bytes_per_s,
            limits_ms=config.limits_ms,
            attainment=config.sweep_attainment,
        )

    def run(self, layout: Layout, rate: float, may_give_up: bool = True) -> Outcome:
        clients = Clients(self.profile, layout, self.link_bytes_per_s, self.workload, self.limits_ms)
        return clients.run(rate, self.attainment if may_give_up else 0)


@dataclass
class Search:
    """Owns what is known of one layout's goodput. It says which rate to try next, and tries none itself."""

    first_rate: float
    step: float = STEP_FROM_PREDICTION
    precision: float = PRECISION
    rate_to_beat: float = 0  # a layout that fails at this rate is searched only to the rough precision
    goodput: float = 0  # the highest rate that has passed
    failing_rate: float = math.inf  # the lowest that has failed
    at_goodput: Outcome | None = None
    at_given_rate: Outcome | None = None

    @property
    def is_unbounded(self) -> bool:
        """Whether every rate has passed, so that its goodput is only where the search stopped."""
        return math.isinf(self.failing_rate)

    @property
    def is_beaten(self) -> bool:
        return self.failing_rate <= self.rate_to_beat

    def next_rate(self) -> float | None:
        if not self.goodput and self.is_unbounded:
            return self.first_rate
        if not self.goodput:
            step = max(self.step, ROUGH_PRECISION) if self.is_beaten else self.step
            return self.failing_rate / step if self.failing_rate > self.first_rate / MAX_DISTANCE else None
        if self.is_unbounded:
            if self.goodput >= self.first_rate * MAX_DISTANCE:
                return None
            rate = self.goodput * self.step
            return min(rate, self.rate_to_beat) if self.goodput < self.rate_to_beat else rate
        precision = ROUGH_PRECISION if self.is_beaten else self.precision
        is_precise = self.failing_rate <= precision * self.goodput * (1 + 1e-9)
        return None if is_precise else math.sqrt(self.goodput * self.failing_rate)

    def add(self, rate: float, has_passed: bool) -> None:
        if rate == self.rate_to_beat:
            self.step = STEP_FROM_NEIGHBOUR
        elif rate != self.first_rate:
            self.step = min(self.step**2, MAX_STEP)
        if has_passed:
            self.goodput = rate
        else:
            self.failing_rate = rate


def search(
    experiment: Experiment,
    first_rates: dict[Layout, float],
    given_rate: float | None = None,
    only_the_best: bool = False,
) -> dict[Layout, Search]:
    """With `only_the_best`, a layout's search ends once another of its kind is known to beat it."""
    num_processes = min(len(os.sched_getaffinity(0)), len(first_rates))
    try:
        with ProcessPoolExecutor(
            num_processes, multiprocessing.get_context("fork"), _start_process, (experiment,)
        ) as pool:
            searches = _search(pool, first_rates, only_the_best)
            if given_rate:
                outcomes = pool.map(partial(_run, rate=given_rate, may_give_up=False), searches)
                for each, outcome in zip(searches.values(), outcomes, strict=True):
                    each.at_given_rate = outcome
            return searches
    except BrokenProcessPool as error:
        raise SetupError(
            "a simulation's process was killed; if memory ran out, lower --num-prompts"
        ) from error


def _search(pool: Executor, first_rates: dict[Layout, float], only_the_best: bool) -> dict[Layout, Search]:
    """First the contenders of each fixed kind race. Then the other layouts start from the winners' results.

    So no result depends on which simulation ends first.
    """
    races = []
    for kind in "split", "colocated":
        rates = {layout: rate for layout, rate in first_rates.items() if layout.kind == kind}
        least_rate = CONTENDER_SHARE * max(rates.values(), default=0)
        races.append({layout: rate for layout, rate in rates.items() if rate >= least_rate})
    searches: dict[Layout, Search] = {}
    for results in pool.map(partial(_race, only_the_best=only_the_best), races):
        searches |= results

    by_goodput = sorted(searches, key=lambda layout: searches[layout].goodput)
    winners = {layout.kind: layout for layout in by_goodput}
    best_goodput = searches[by_goodput[-1]].goodput
    rest = {}
    for layout in sorted(first_rates, key=lambda each: each.kind != "balanced"):  # the longest goes first
        rate = first_rates[layout]
        if layout.kind == "balanced":
            rest[layout] = Search(best_goodput, STEP_FROM_NEIGHBOUR) if best_goodput else Search(rate)
        elif layout not in searches:
            winner = winners[layout.kind]
            rest[layout] = _challenge(searches[winner], rate / first_rates[winner], rate, only_the_best)
    done = pool.map(partial(_complete, only_the_best=only_the_best), rest, rest.values())
    searches.update(zip(rest, done, strict=True))
    return {layout: searches[layout] for layout in first_rates}


def _challenge(leader: Search, share: float, prediction: float, only_the_best: bool) -> Search:
    """The search for a layout that is predicted to reach this share of the leader's goodput."""
    if leader.is_unbounded or not leader.goodput:
        return Search(prediction)
    rate = leader.failing_rate if only_the_best or share >= CONTENDER_SHARE else share * leader.goodput
    return Search(rate, rate_to_beat=leader.failing_rate)


_experiment: Experiment  # in each of the pool's processes, which gets it once and not with every run


def _start_process(experiment: Experiment) -> None:
    global _experiment
    _experiment = experiment
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    silence_daemons()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()
    gc.disable()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _race(first_rates: dict[Layout, float], only_the_best: bool) -> dict[Layout, Search]:
    """Each layout challenges the best so far. That takes the fewest runs if the best comes first."""
    limits_ms = _experiment.limits_ms
    target_s = min(limits_ms.get("tpot", math.inf), limits_ms.get("itl", math.inf)) / 1000
    costs = _experiment.profile.costs.model()

    def doubt(layout: Layout) -> tuple[float, float]:
        """Colocated workers tend to do best with steps that take about as long as their streams can bear."""
        step_s = costs.step_s(StepShape(layout.max_num_batched_tokens, 1))
        return abs(math.log(step_s / target_s)) if math.isfinite(target_s) else -step_s, -first_rates[layout]

    searches: dict[Layout, Search] = {}
    for layout in sorted(first_rates, key=doubt):
        search = Search(first_rates[layout])
        if leader := max(searches.values(), key=lambda each: each.goodput, default=None):
            search = _challenge(leader, 1, first_rates[layout], only_the_best)
        searches[layout] = _complete(layout, search, only_the_best)
    return searches


def _complete(layout: Layout, search: Search, only_the_best: bool) -> Search:
    while (rate := search.next_rate()) and not (only_the_best and search.is_beaten):
        outcome = _run(layout, rate)
        has_passed = outcome.attainment >= _experiment.attainment - 1e-9
        search.add(rate, has_passed)
        if has_passed:
            search.at_goodput = outcome
    log.info("%s passes at %.3g, and fails at %.3g", layout.name, search.goodput, search.failing_rate)
    return search


def _run(layout: Layout, rate: float, may_give_up: bool = True) -> Outcome:
    """A run makes little garbage until it ends, so searching for any meanwhile would only slow it."""
    outcome = _experiment.run(layout, rate, may_give_up)
    gc.collect()
    return outcome
