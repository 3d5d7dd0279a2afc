"""The stages of a request. Each daemon times its own stages, under one metric with the same buckets."""

from typing import Literal

WorkerStage = Literal[
    "grammar", "queue", "fetch", "prefill", "send", "expect", "room", "receive", "decode", "move"
]

# The metric's name and its description.
STAGE_METRIC = ("p2pkv_stage_duration_seconds", "How long a request stayed in a stage.")

_BUCKETS_UNDER_10_S = [
    round(mantissa * 10**exponent, 6) for exponent in range(-3, 1) for mantissa in (1, 1.5, 2, 3, 5, 7.5)
]
BUCKETS_S = (*_BUCKETS_UNDER_10_S, 10, 20, 40, 80, 160, 320, 640)
