"""The table of a request's statuses, and the manual's diagram of it."""

import re
from pathlib import Path

import pytest

from p2pkv.protocol.requests import Request
from p2pkv.scheduling.queues import RequestQueues
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.status import TRANSITIONS, Status

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_diagram_in_the_manual_shows_exactly_the_legal_transitions():
    drawn = set(re.findall(r"(\w+) --> (\w+):", ARCHITECTURE.read_text(encoding="utf-8")))
    assert drawn == {(old.name, new.name) for old, targets in TRANSITIONS.items() for new in targets}


def test_every_status_can_be_reached():
    assert set(TRANSITIONS) == set(Status)
    reached = {status for targets in TRANSITIONS.values() for status in targets}
    assert set(Status) - reached == {Status.WAITING_FOR_GRAMMAR, Status.FINISHED}


def test_a_transition_that_the_table_lacks_is_refused_and_stages_are_reported_once():
    stages = []
    queues = RequestQueues(on_stage=lambda request_id, stage: stages.append(stage))
    request = WorkerRequest(Request("r", [1], max_tokens=1), arrival_index=0, block_size=8)
    queues.add(request)
    with pytest.raises(AssertionError, match="WAITING_FOR_GRAMMAR to RUNNING"):
        queues.set_status(request, Status.RUNNING)
    for status in Status.WAITING_FOR_PREFILL, Status.RESERVED, Status.RECEIVING, Status.FINISHED:
        queues.set_status(request, status)
    assert stages == ["expect", "receive", None]
