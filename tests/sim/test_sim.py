"""Whole fleets on a fake clock and network. `python -m tests.sim.run FIRST STOP` runs any seeds."""

import inspect
import sys
import textwrap

import pytest

from p2pkv.protocol.membership import Membership
from p2pkv.scheduling.admission import Admission
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.states import States
from p2pkv_proxy.core.ledger import Ledger
from tests.sim.run import run


def test_each_request_ends_once_with_the_right_tokens_and_everything_is_freed():
    seen = run(range(300))
    assert seen["answers"] > 3000 and seen["failovers"] > 500 and min(seen["moves"], seen["preemptions"]) > 50
    assert seen["late_masks"] > 1000


def test_a_seed_replays_its_run():
    assert run([7, 8]) == run([7, 8])


@pytest.mark.parametrize(
    ("owner", "method", "right", "wrong", "symptom"),
    [
        (Admission, "settle", " or job.lent", "", "two writers"),
        (States, "chunk_length", "stop = min(stop, prompt)", "pass", "a wrong state"),
        (Choice, "replayed", "= state.score,", "= 0.0,", "wrong tokens"),
        (Membership, "_on_roster", "roster.orders != session.orders", "False", "never ended|not free"),
        (Ledger, "_call_off", "self._end(entry.move)", "pass", "never ended|not free|after its end|was lost"),
    ],
    ids=[
        "blocks freed under a transfer",
        "a state forked too late",
        "beam scores lost",
        "lost orders unnoticed",
        "failed move not undone",
    ],
)
def test_a_bug_planted_in_the_real_code_is_caught(monkeypatch, owner, method, right, wrong, symptom):
    source, scope = textwrap.dedent(inspect.getsource(getattr(owner, method))), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(sys.modules[owner.__module__]), scope)
    monkeypatch.setattr(owner, method, scope[method])
    with pytest.raises(AssertionError, match=symptom):
        run(range(300))
