"""Carries the mover's counts to vLLM's log and its `/metrics`."""

from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

_BYTES = {
    "bytes_sent": ("p2pkv_kv_sent_bytes", "KV sent through p2pkv."),
    "bytes_received": ("p2pkv_kv_received_bytes", "KV received through p2pkv."),
}
_OUTCOMES = {
    "holds": (
        "Prompts whose blocks were held for a decode server.",
        ("sent", "released", "expired", "failed"),
    ),
    "loads": ("Loads from a prefill server.", ("loaded", "refused", "failed")),
}


class Stats(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self, config: Any, metric_types: dict[type, type], labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        super().__init__(config, metric_types, labels, engines)
        (values,) = engines.values()  # data parallelism is refused
        self._counters = {
            count: self._counter_cls(name, text, labels).labels(*values)
            for count, (name, text) in _BYTES.items()
        }
        for kind, (text, outcomes) in _OUTCOMES.items():
            counter = self._counter_cls(f"p2pkv_{kind}", text, [*labels, "outcome"])
            self._counters |= {f"{kind}_{outcome}": counter.labels(*values, outcome) for outcome in outcomes}

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name].inc(count)
