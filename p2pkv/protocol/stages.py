"""The stages of a request. Every daemon times its own, under one metric and on one scale."""

from typing import Literal

WorkerStage = Literal["grammar", "queue", "prefill", "send", "expect", "room", "receive", "decode", "move"]

STAGE_METRIC = "p2pkv_stage_duration_seconds", "How long a request stayed in a stage."
BUCKETS_S = (
    *(round(step * 10**power, 6) for power in range(-3, 1) for step in (1, 1.5, 2, 3, 5, 7.5)),
    *(10, 20, 40, 80, 160, 320, 640),
)
