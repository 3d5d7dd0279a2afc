"""Finds each layout's goodput, by simulating it at several rates on all of the machine's cores."""

import gc
import logging
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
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
MAX_STEP = 1.44
MAX_SPLITS_FOR_THE_BEST = 3  # the one with the highest prediction, and as a rule its two neighbours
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
    experiment: Experiment, first_rates: dict[Layout, float], given_rate: float | None
) -> dict[Layout, Search]:
    with _pool(experiment, len(first_rates)) as pool:
        searches = _search(pool, first_rates)
        if given_rate:
            outcomes = pool.map(partial(_run, rate=given_rate, may_give_up=False), searches)
            for each, outcome in zip(searches.values(), outcomes, strict=True):
                each.at_given_rate = outcome
    return searches


def search_for_the_best(experiment: Experiment, first_rates: dict[Layout, float]) -> dict[Layout, Search]:
    """Only the best layout of each kind. That takes far fewer runs than a goodput for every layout.

    If a fixed layout passes at every rate, the balanced one is left out.
    """
    with _pool(experiment, 2) as pool:
        splits = _of_kind(first_rates, "split")
        promising = sorted(splits, key=splits.__getitem__)[-MAX_SPLITS_FOR_THE_BEST:]
        kinds = {layout: splits[layout] for layout in promising}, _of_kind(first_rates, "colocated")
        searches = dict(pool.map(_find_best, kinds))
        if any(each.is_unbounded for each in searches.values()):
            return searches
        best_goodput = max(each.goodput for each in searches.values())
        for layout, rate in _of_kind(first_rates, "balanced").items():
            searches[layout] = pool.submit(_complete, layout, _for_balanced(best_goodput, rate)).result()
    return searches


@contextmanager
def _pool(experiment: Experiment, num_tasks: int) -> Iterator[Executor]:
    num_processes = min(len(os.sched_getaffinity(0)), num_tasks)
    try:
        with ProcessPoolExecutor(
            num_processes, multiprocessing.get_context("fork"), _start_process, (experiment,)
        ) as pool:
            yield pool
    except BrokenProcessPool as error:
        raise SetupError(
            "a simulation's process was killed; if memory ran out, lower --num-prompts"
        ) from error


def _of_kind(first_rates: dict[Layout, float], kind: str) -> dict[Layout, float]:
    return {layout: rate for layout, rate in first_rates.items() if layout.kind == kind}


def _for_balanced(best_fixed_goodput: float, prediction: float) -> Search:
    return Search(best_fixed_goodput, STEP_FROM_NEIGHBOUR) if best_fixed_goodput else Search(prediction)


def _search(pool: Executor, first_rates: dict[Layout, float]) -> dict[Layout, Search]:
    """First the contenders of each fixed kind race. Then the other layouts start from the winners' results.

    So no result depends on which simulation ends first.
    """
    races = []
    for kind in "split", "colocated":
        rates = _of_kind(first_rates, kind)
        least_rate = CONTENDER_SHARE * max(rates.values(), default=0)
        races.append({layout: rate for layout, rate in rates.items() if rate >= least_rate})
    searches: dict[Layout, Search] = {}
    for results in pool.map(_race, races):
        searches |= results

    by_goodput = sorted(searches, key=lambda layout: searches[layout].goodput)
    winners = {layout.kind: layout for layout in by_goodput}
    best_goodput = searches[by_goodput[-1]].goodput
    rest = {}
    for layout in sorted(first_rates, key=lambda each: each.kind != "balanced"):  # the longest goes first
        rate = first_rates[layout]
        if layout.kind == "balanced":
            rest[layout] = _for_balanced(best_goodput, rate)
        elif layout not in searches:
            winner = winners[layout.kind]
            rest[layout] = _challenge(searches[winner], rate / first_rates[winner], rate)
    done = pool.map(_complete, rest, rest.values())
    searches.update(zip(rest, done, strict=True))
    return {layout: searches[layout] for layout in first_rates}


def _challenge(leader: Search, share: float, prediction: float) -> Search:
    """The search for a layout that is predicted to reach this share of the leader's goodput."""
    if leader.is_unbounded or not leader.goodput:
        return Search(prediction)
    rate = leader.failing_rate if share >= CONTENDER_SHARE else share * leader.goodput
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


def _by_promise(first_rates: dict[Layout, float]) -> list[Layout]:
    """Colocated workers tend to do best with steps that take about as long as their streams can bear."""
    limits_ms = _experiment.limits_ms
    target_s = min(limits_ms.get("tpot", math.inf), limits_ms.get("itl", math.inf)) / 1000
    costs = _experiment.profile.costs.model()

    def doubt(layout: Layout) -> tuple[float, float]:
        step_s = costs.step_s(StepShape(layout.max_num_batched_tokens, 1))
        return abs(math.log(step_s / target_s)) if math.isfinite(target_s) else -step_s, -first_rates[layout]

    return sorted(first_rates, key=doubt)


def _race(first_rates: dict[Layout, float]) -> dict[Layout, Search]:
    """Each layout challenges the best so far. That takes the fewest runs if the best comes first."""
    searches: dict[Layout, Search] = {}
    for layout in _by_promise(first_rates):
        search = Search(first_rates[layout])
        if leader := max(searches.values(), key=lambda each: each.goodput, default=None):
            search = _challenge(leader, 1, first_rates[layout])
        searches[layout] = _complete(layout, search)
    return searches


def _find_best(first_rates: dict[Layout, float]) -> tuple[Layout, Search]:
    """A rate passes if any layout does. Those that fail where another passes are out."""
    layouts = _by_promise(first_rates)
    search = Search(max(first_rates.values()))
    while rate := search.next_rate():
        passing = (index for index, layout in enumerate(layouts) if _passes(_run(layout, rate)))
        index = next(passing, None)
        search.add(rate, has_passed=index is not None)
        layouts = layouts[index:]
    _log_result(layouts[0], search)
    return layouts[0], search


def _complete(layout: Layout, search: Search) -> Search:
    while rate := search.next_rate():
        outcome = _run(layout, rate)
        search.add(rate, _passes(outcome))
        if _passes(outcome):
            search.at_goodput = outcome
    _log_result(layout, search)
    return search


def _passes(outcome: Outcome) -> bool:
    return outcome.attainment >= _experiment.attainment - 1e-9


def _log_result(layout: Layout, search: Search) -> None:
    if search.is_unbounded or not search.goodput:
        log.info("%s meets the limits at %s rate", layout.name, "every" if search.goodput else "no")
    else:
        log.info("%s passes at %.3g, and fails at %.3g", layout.name, search.goodput, search.failing_rate)


def _run(layout: Layout, rate: float, may_give_up: bool = True) -> Outcome:
    """A run makes little garbage until it ends, so searching for any meanwhile would only slow it."""
    outcome = _experiment.run(layout, rate, may_give_up)
    gc.collect()
    return outcome
