"""Finds each layout's goodput, by simulating it at several rates on all of the machine's cores."""

import gc
import logging
import math
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.clients import Clients, Outcome
from p2pkv.planner.simulation.fleet import Layout
from p2pkv.planner.workload import Workload
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

FIRST_STEP = 1.2  # from the first rate to the second; each further step is the square of the last
MAX_DISTANCE = 64  # from the first rate, in either direction
PRECISION = 1.025
# A layout that cannot come within this share of the best is searched only to the rough precision.
CONTENDER_SHARE = 0.85
ROUGH_PRECISION = 1.2


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """All that the simulations of one plan have in common."""

    profile: Profile
    workload: Workload
    link_bytes_per_s: float
    limits_ms: dict[str, float]
    attainment: float

    def run(self, layout: Layout, rate: float, may_give_up: bool = True) -> Outcome:
        clients = Clients(self.profile, layout, self.link_bytes_per_s, self.workload, self.limits_ms)
        return clients.run(rate, self.attainment if may_give_up else 0)


@dataclass
class Search:
    """What is known of one layout."""

    first_rate: float
    goodput: float = 0  # the highest rate that has passed
    failing_rate: float = math.inf  # the lowest that has failed
    at_goodput: Outcome | None = None
    at_given_rate: Outcome | None = None
    _step: float = field(default=FIRST_STEP, repr=False)

    @property
    def is_unbounded(self) -> bool:
        """Whether every rate has passed, so that its goodput is only where the search stopped."""
        return math.isinf(self.failing_rate)

    def next_rate(self, best_goodput: float) -> float | None:
        if not self.goodput and self.is_unbounded:
            return self.first_rate
        if not self.goodput:
            return (
                self.failing_rate / self._step if self.failing_rate > self.first_rate / MAX_DISTANCE else None
            )
        if self.is_unbounded:
            return self.goodput * self._step if self.goodput < self.first_rate * MAX_DISTANCE else None
        precision = PRECISION if self.failing_rate > CONTENDER_SHARE * best_goodput else ROUGH_PRECISION
        is_precise = self.failing_rate <= precision * self.goodput * (1 + 1e-9)
        return None if is_precise else math.sqrt(self.goodput * self.failing_rate)

    def add(self, rate: float, outcome: Outcome, has_passed: bool) -> None:
        if rate != self.first_rate:
            self._step = min(self._step**2, 4)
        if has_passed:
            self.goodput = rate
            self.at_goodput = outcome
        else:
            self.failing_rate = rate


def search(
    experiment: Experiment, first_rates: dict[Layout, float], given_rate: float | None
) -> dict[Layout, Search]:
    """The searches go in rounds, so that their results do not depend on which simulation ends first."""
    try:
        return _search(experiment, first_rates, given_rate)
    except BrokenProcessPool as error:
        raise SetupError(
            "a simulation's process was killed; if memory ran out, lower --num-prompts"
        ) from error


def _search(
    experiment: Experiment, first_rates: dict[Layout, float], given_rate: float | None
) -> dict[Layout, Search]:
    searches = {layout: Search(rate) for layout, rate in first_rates.items()}
    num_processes = min(os.cpu_count() or 1, len(searches))
    with ProcessPoolExecutor(
        num_processes, multiprocessing.get_context("fork"), _start_process, (experiment,)
    ) as pool:
        while True:
            best_goodput = max(each.goodput for each in searches.values())
            rates = {
                layout: rate for layout, each in searches.items() if (rate := each.next_rate(best_goodput))
            }
            if not rates:
                break
            log.info("simulating %d of the %d layouts at another rate", len(rates), len(searches))
            for layout, outcome in zip(rates, pool.map(_run, rates, rates.values()), strict=True):
                searches[layout].add(
                    rates[layout], outcome, outcome.attainment >= experiment.attainment - 1e-9
                )
        if given_rate:
            runs = {layout: pool.submit(_run, layout, given_rate, may_give_up=False) for layout in searches}
            for layout, run in runs.items():
                searches[layout].at_given_rate = run.result()
    return searches


_experiment: Experiment  # in each of the pool's processes, which gets it once and not with every run


def _start_process(experiment: Experiment) -> None:
    global _experiment
    _experiment = experiment
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.disable(logging.WARNING)  # the simulated daemons' own messages
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()
    gc.disable()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run(layout: Layout, rate: float, may_give_up: bool = True) -> Outcome:
    """A run makes little garbage until it ends, so searching for any meanwhile would only slow it."""
    outcome = _experiment.run(layout, rate, may_give_up)
    gc.collect()
    return outcome
