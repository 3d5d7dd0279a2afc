"""The class that vLLM loads, once in its scheduler and once in its worker. It only translates calls."""

import hashlib
import json
import logging
import time
from dataclasses import dataclass
from typing import Any

import vllm
from torch import Tensor
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request, RequestStatus

from p2pkv.integrations.vllm.metrics import Metrics, Stats
from p2pkv.integrations.vllm.mover import Mover
from p2pkv.integrations.vllm.planner import Plan, Planner
from p2pkv.integrations.vllm.settings import check_supported, read_settings
from p2pkv.integrations.vllm.tickets import Endpoint
from p2pkv.transfer import SetupError


@dataclass
class Introduction(KVConnectorHandshakeMetadata):
    """From the worker to its scheduler, once."""

    endpoint: Endpoint
    traits: dict[str, str]


@dataclass
class Step(KVConnectorMetadata):
    """From the scheduler to its worker, every step."""

    plan: Plan


class P2pkvConnector(KVConnectorBase_V1):
    _cache_hit_source = CacheHitSource.P2P
    _planner: Planner  # in the scheduler
    _mover: Mover  # in the worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, current_platform.device_type)
        self._settings = read_settings(vllm_config.kv_transfer_config)
        _log_through_vllm()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        """Keeps the cache in one fixed allocation, which CUDA IPC can export. vLLM 0.32 does not ask."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        managers = kv_cache_manager.coordinator.single_type_managers
        # Any other keeps recurrent state, or frees blocks that have left its window.
        if (kinds := [type(manager).__name__ for manager in managers]) != ["FullAttentionManager"]:
            raise SetupError(f"p2pkv's connector needs one cache group of full attention, not {kinds}")
        self._block_size: int = managers[0].block_size

    def set_xfer_handshake_metadata(self, metadata: dict[int, Introduction]) -> None:
        (worker,) = metadata.values()
        traits = {"the block size": str(self._block_size)} | worker.traits
        self._planner = Planner(self._settings, worker.endpoint, traits, self._block_size)

    def on_new_request(self, request: Request) -> None:
        self._planner.arrive(request, time.time())

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._planner.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._planner.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        completed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        return self._planner.finish(request, block_ids, completed, time.time())

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return Step(self._planner.take_plan())

    # In the worker. vLLM keeps stepping while blocks are held, so deadlines fire on an idle server too.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self._mover = Mover(self._settings, kv_caches.values(), self._kv_cache_config.num_blocks)
        self._layer = next(iter(kv_caches.values()))

    def get_handshake_metadata(self) -> Introduction:
        return Introduction(self._mover.endpoint, _traits(self._vllm_config, self._layer))

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._mover.start(self._get_connector_metadata().plan, time.monotonic())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = self._mover.poll(time.monotonic())
        return KVConnectorTransferResults(
            finished_sending=set(ended.holds),
            finished_recving=set(ended.loads),
            failed_recving={request for request, outcome in ended.loads.items() if outcome != "loaded"},
        )

    def get_kv_connector_stats(self) -> Stats | None:
        counts = self._mover.take_counts() if hasattr(self, "_mover") else None
        return Stats(counts) if counts else None

    def shutdown(self) -> None:
        if hasattr(self, "_mover"):
            self._mover.close()

    # Whole prompts move between steps, so a forward pass has nothing to wait for.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _traits(config: VllmConfig, layer: Tensor) -> dict[str, str]:
    """What decides a block's bytes, in the order in which a difference is best explained."""
    model = config.model_config
    hf_config = json.loads(model.hf_config.to_json_string())
    hf_config.pop("transformers_version", None)
    attention = config.compilation_config.static_forward_context.values()
    traits = {
        "the vLLM version": vllm.__version__.partition("+")[0],
        "the model": model.model_weights or model.model,
        "the revision": getattr(model.revision, "resolved", model.revision),  # a hub branch's commit
        "the use of dummy weights": config.load_config.load_format == "dummy",
        "the dtype": model.dtype,
        "the quantization": model.quantization,
        "the KV cache dtype": config.cache_config.cache_dtype,
        "the model's config": hashlib.sha256(json.dumps(hf_config, sort_keys=True).encode()).hexdigest()[:16],
        "the attention backend": sorted(backend.get_name() for backend in get_current_attn_backends(config)),
        # The CPU backend packs a block for its instruction set.
        "the CPU attention kernel": sorted({each.isa for each in attention if hasattr(each, "isa")}),
        "the KV cache layout": config.cache_config.get_resolved_kv_cache_layout().name,
        "the shape of a block": tuple(layer.shape[1:]),
    }
    return {name: str(value) for name, value in traits.items()}


def _log_through_vllm() -> None:
    """vLLM gives handlers to its own logger alone, and the reason for a link's transport would be lost."""
    ours, theirs = logging.getLogger("p2pkv"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.setLevel(theirs.level)
        for handler in theirs.handlers:
            ours.addHandler(handler)
