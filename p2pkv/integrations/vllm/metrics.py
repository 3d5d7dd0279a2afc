"""Reports the worker side's counts in vLLM's log and on its `/metrics`."""

from collections import Counter
from typing import Any, Self, get_args

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from p2pkv.integrations.vllm.receiver import LoadOutcome
from p2pkv.integrations.vllm.sender import SendOutcome

# The key in the stats, and the name and description of its counter.
_BYTE_COUNTERS = {
    "bytes_sent": ("p2pkv_kv_sent_bytes", "KV sent through p2pkv."),
    "bytes_received": ("p2pkv_kv_received_bytes", "KV received through p2pkv."),
}
# The prefix of the keys in the stats, and the description and outcomes of their counter.
_OUTCOME_COUNTERS = {
    "holds": ("Prompts whose blocks were held for a decode server.", get_args(SendOutcome)),
    "loads": ("Loads from a prefill server.", get_args(LoadOutcome)),
}


class P2pkvConnectorStats(KVConnectorStats):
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


class P2pkvPromMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        (labelvalues,) = per_engine_labelvalues.values()  # there is one engine, without data parallelism
        self._counters = {}  # by their key in the stats
        for key, (name, description) in _BYTE_COUNTERS.items():
            self._counters[key] = self._counter_cls(name, description, labelnames).labels(*labelvalues)
        for prefix, (description, outcomes) in _OUTCOME_COUNTERS.items():
            counter = self._counter_cls(f"p2pkv_{prefix}", description, [*labelnames, "outcome"])
            for outcome in outcomes:
                self._counters[f"{prefix}_{outcome}"] = counter.labels(*labelvalues, outcome)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for key, count in transfer_stats_data.items():
            self._counters[key].inc(count)
