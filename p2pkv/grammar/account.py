"""One request's claim on the mask threads, and the CPU time that it may use."""

from dataclasses import dataclass, field

from p2pkv.grammar.events import Emit
from p2pkv.grammar.matcher import CompiledGrammar, GrammarMatcher

SLOW_S = 0.02  # a request whose masks for one step take more CPU time than this is slow

# Each token of each choice earns the first, and a request can save up to the second. It starts with that.
BUDGET_PER_TOKEN_S = 0.05
BUDGET_RESERVE_S = 2.0
OVER_BUDGET = (
    f"the grammar is too slow to follow: its masks took {BUDGET_RESERVE_S:g} s of CPU time beyond "
    f"{1000 * BUDGET_PER_TOKEN_S:g} ms a token. An ambiguous grammar is the usual cause"
)


@dataclass(eq=False)
class Account:
    """Guarded by the lock of its `MaskBuilder`."""

    request: str
    grammar: CompiledGrammar
    emit: Emit
    matchers: dict[GrammarMatcher, None] = field(default_factory=dict)  # whose masks are not built yet
    late: bool = False  # it has missed a step, so the loop is owed a `MasksReady`
    closed: bool = False  # it has ended, or has run out of budget
    slow: bool = False  # in this step or the one before
    budget_s: float = BUDGET_RESERVE_S
    due: float = 0.0  # the account that is due first gets the next thread
    _step_cost_s: float = 0.0

    def add(self, matcher: GrammarMatcher) -> None:
        if not self.matchers:  # a new step begins
            self.slow = self._step_cost_s > SLOW_S
            self._step_cost_s = 0.0
        self.matchers[matcher] = None

    def charge(self, cost_s: float, tokens: int, now: float) -> None:
        self.budget_s = min(BUDGET_RESERVE_S, self.budget_s + tokens * BUDGET_PER_TOKEN_S - cost_s)
        self._step_cost_s += cost_s
        if self._step_cost_s > SLOW_S:
            self.slow = True
        # After a long call, a request gives way to the others for as long.
        self.due = max(self.due, now) + cost_s
