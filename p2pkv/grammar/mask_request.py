"""A request as the mask threads see it: the masks that it waits for, and its budget of CPU time."""

from p2pkv.grammar.events import Emit, GrammarFailed, MasksReady
from p2pkv.grammar.matcher import CompiledGrammar, GrammarMatcher

SLOW_STEP_S = 0.02  # a request is slow if its masks for one step take more CPU time than this

BUDGET_PER_TOKEN_S = 0.05  # each token of each choice adds this to the request's budget
MAX_BUDGET_S = 2.0  # a request starts with this budget, and can never save up more
OVER_BUDGET = (
    f"the grammar is too slow to follow: its masks may take {1000 * BUDGET_PER_TOKEN_S:g} ms of CPU time a "
    f"token, and went {MAX_BUDGET_S:g} s over that. An ambiguous grammar is the usual cause"
)


class MaskRequest:
    """Owns one request's budget, and sends its events. Callers hold the lock of the `MaskBuilder`."""

    def __init__(self, request_id: str, grammar: CompiledGrammar, emit: Emit) -> None:
        self.id = request_id
        self.grammar = grammar
        self.waiting_matchers: dict[GrammarMatcher, None] = {}  # an ordered set of those without a mask
        self.is_closed = False  # it has ended or failed, and gets no more masks
        self.is_slow = False  # in this step or the one before
        self.budget_s = MAX_BUDGET_S
        self.due_at = 0.0  # the request that is due first gets the next free thread
        self._emit = emit
        self._is_late = False
        self._step_cost_s = 0.0

    def add(self, matcher: GrammarMatcher) -> None:
        if not self.waiting_matchers:  # a new step begins
            self.is_slow = self._step_cost_s > SLOW_STEP_S
            self._step_cost_s = 0.0
        self.waiting_matchers[matcher] = None

    def mark_late(self) -> None:
        """A step goes on without this request, so the step loop must hear when its masks are ready."""
        self._is_late = True

    def on_mask_built(self, matcher: GrammarMatcher) -> None:
        del self.waiting_matchers[matcher]
        if self._is_late and not self.waiting_matchers:
            self._is_late = False
            self._emit(MasksReady(self.id))

    def charge(self, cost_s: float, num_tokens: int, now: float) -> None:
        self.budget_s = min(MAX_BUDGET_S, self.budget_s + num_tokens * BUDGET_PER_TOKEN_S - cost_s)
        self._step_cost_s += cost_s
        if self._step_cost_s > SLOW_STEP_S:
            self.is_slow = True
        # After a long call, a request gives way to the others for the same length of time.
        self.due_at = max(self.due_at, now) + cost_s

    def close(self) -> None:
        self.is_closed = True

    def fail(self, reason: str, *, is_culprit: bool) -> None:
        """A culprit is refused. Any other request fails over, and that costs it no attempt."""
        if not self.is_closed:
            self.is_closed = True
            self._emit(GrammarFailed(self.id, reason, refused=is_culprit, unrelated=not is_culprit))
