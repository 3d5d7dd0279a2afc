"""Times the stages that the scheduler reports, for a histogram of each and a log line for each request."""

import logging
import time
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram

from p2pkv.protocol.control import attempt_fields
from p2pkv.protocol.stages import BUCKETS_S, STAGE_METRIC, WorkerStage

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Timing:
    stage: WorkerStage
    entered_at: float
    seconds_by_stage: dict[WorkerStage, float] = field(default_factory=dict)


class StageTimer:
    """Owns the timings of the unfinished requests. Only the step loop may call it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        histogram = Histogram(*STAGE_METRIC, ["stage"], buckets=BUCKETS_S, registry=registry)
        self._histograms = {stage: histogram.labels(stage) for stage in get_args(WorkerStage)}
        self._timings: dict[str, _Timing] = {}

    def on_stage(self, request_id: str, stage: WorkerStage | None) -> None:
        """A request has entered a stage, or with None, has finished."""
        now = time.monotonic()
        seconds_by_stage: dict[WorkerStage, float] = {}
        if timing := self._timings.pop(request_id, None):
            seconds_by_stage = timing.seconds_by_stage
            seconds_by_stage[timing.stage] = seconds_by_stage.get(timing.stage, 0) + now - timing.entered_at
        if stage:
            self._timings[request_id] = _Timing(stage, now, seconds_by_stage)
            return
        fields = attempt_fields(request_id)
        for past_stage, seconds in seconds_by_stage.items():
            self._histograms[past_stage].observe(seconds)
            fields[f"{past_stage}_ms"] = round(1000 * seconds, 1)
        log.info("released", extra={"fields": fields})
