"""Puts a clock to the scheduler's stages: a histogram of each, and a log line for each request."""

import logging
import time
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram

from p2pkv.protocol.control import attempt_fields
from p2pkv.protocol.stages import BUCKETS_S, STAGE_METRIC, WorkerStage
from p2pkv.scheduling.job import Job

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Stay:
    stage: WorkerStage
    since: float
    spent_s: dict[WorkerStage, float] = field(default_factory=dict)


class Stages:
    def __init__(self, registry: CollectorRegistry) -> None:
        histogram = Histogram(*STAGE_METRIC, ["stage"], buckets=BUCKETS_S, registry=registry)
        self._histograms = {stage: histogram.labels(stage) for stage in get_args(WorkerStage)}
        self._stays: dict[Job, _Stay] = {}

    def enter(self, job: Job) -> None:
        """The job's stage has changed. It has none once it has ended."""
        now, stay = time.monotonic(), self._stays.pop(job, None)
        spent_s = stay.spent_s if stay else {}
        if stay:
            spent_s[stay.stage] = spent_s.get(stay.stage, 0) + now - stay.since
        if job.stage:
            self._stays[job] = _Stay(job.stage, now, spent_s)
            return
        for stage, seconds in spent_s.items():
            self._histograms[stage].observe(seconds)
        times = {f"{stage}_ms": round(1000 * seconds, 1) for stage, seconds in spent_s.items()}
        log.info("released", extra={"fields": attempt_fields(job.request.id) | times})
