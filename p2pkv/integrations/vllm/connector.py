"""The class that vLLM loads, once in its scheduler and once in its worker. It only passes calls on."""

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

from p2pkv.integrations.vllm.metadata import ConnectorMetadata, ServerInfo
from p2pkv.integrations.vllm.metrics import P2pkvConnectorStats, P2pkvPromMetrics
from p2pkv.integrations.vllm.scheduler import ConnectorScheduler
from p2pkv.integrations.vllm.settings import check_supported, read_settings
from p2pkv.integrations.vllm.worker import ConnectorWorker
from p2pkv.transfer import SetupError


@dataclass
class P2pkvHandshakeMetadata(KVConnectorHandshakeMetadata):
    """Goes from the worker side to the scheduler side, once at the start."""

    server: ServerInfo
    compatibility: dict[str, str]


@dataclass
class P2pkvConnectorMetadata(KVConnectorMetadata):
    """Gives our metadata the base class that vLLM requires, which metadata.py cannot import."""

    contents: ConnectorMetadata


class P2pkvConnector(KVConnectorBase_V1):
    _cache_hit_source = CacheHitSource.P2P
    # An instance gets only one of these, once vLLM has set up its KV cache.
    connector_scheduler: ConnectorScheduler
    connector_worker: ConnectorWorker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, current_platform.device_type)
        self._settings = read_settings(vllm_config.kv_transfer_config)
        _log_through_vllm()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        """Ask for a cache in one fixed allocation, which CUDA IPC can export. vLLM 0.32 never calls this."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    # Scheduler side.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        managers = kv_cache_manager.coordinator.single_type_managers
        kinds = [type(manager).__name__ for manager in managers]
        # Every other kind of manager keeps recurrent state, or frees blocks that have left its window.
        if kinds != ["FullAttentionManager"]:
            raise SetupError(f"p2pkv's connector needs one cache group of full attention, not {kinds}")
        self._block_size: int = managers[0].block_size

    def set_xfer_handshake_metadata(self, metadata: dict[int, P2pkvHandshakeMetadata]) -> None:
        (handshake,) = metadata.values()
        compatibility = {"the block size": str(self._block_size)} | handshake.compatibility
        self.connector_scheduler = ConnectorScheduler(
            self._settings, handshake.server, compatibility, self._block_size
        )

    def on_new_request(self, request: Request) -> None:
        self.connector_scheduler.on_new_request(request, time.time())

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_tokens = self.connector_scheduler.get_num_new_matched_tokens(request, num_computed_tokens)
        load_is_async = bool(num_tokens)
        return num_tokens, load_is_async

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        (block_ids,) = blocks.get_block_ids()  # there is one cache group
        self.connector_scheduler.update_state_after_alloc(request, block_ids, num_external_tokens)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        completed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        return self.connector_scheduler.request_finished(request, block_ids, completed, time.time())

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> P2pkvConnectorMetadata:
        return P2pkvConnectorMetadata(self.connector_scheduler.build_connector_meta())

    # Worker side. vLLM keeps stepping while any blocks are pinned, so deadlines fire on an idle server too.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self.connector_worker = ConnectorWorker(
            self._settings, kv_caches.values(), self._kv_cache_config.num_blocks
        )
        self._first_layer = next(iter(kv_caches.values()))

    def get_handshake_metadata(self) -> P2pkvHandshakeMetadata:
        return P2pkvHandshakeMetadata(
            self.connector_worker.server, _compatibility(self._vllm_config, self._first_layer)
        )

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self.connector_worker.start_load_kv(self._get_connector_metadata().contents, time.monotonic())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        finished = self.connector_worker.get_finished(time.monotonic())
        failed_recving = {
            request_id for request_id, outcome in finished.recving.items() if outcome != "loaded"
        }
        return KVConnectorTransferResults(
            finished_sending=set(finished.sending),
            finished_recving=set(finished.recving),
            failed_recving=failed_recving,
        )

    def get_kv_connector_stats(self) -> P2pkvConnectorStats | None:
        if not hasattr(self, "connector_worker"):
            return None
        stats = self.connector_worker.take_stats()
        return P2pkvConnectorStats(stats) if stats else None

    def shutdown(self) -> None:
        if hasattr(self, "connector_worker"):
            self.connector_worker.shutdown()

    # A prompt is transferred whole, apart from any forward pass, so these have nothing to do.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> P2pkvConnectorStats:
        return P2pkvConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> P2pkvPromMetrics:
        return P2pkvPromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _compatibility(config: VllmConfig, layer: Tensor) -> dict[str, str]:
    """What decides a block's bytes. A refusal names the first difference, so causes precede effects."""
    model = config.model_config
    hf_config = json.loads(model.hf_config.to_json_string())
    hf_config.pop("transformers_version", None)
    attention_layers = config.compilation_config.static_forward_context.values()
    properties = {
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
        "the CPU attention kernel": sorted({attn.isa for attn in attention_layers if hasattr(attn, "isa")}),
        "the KV cache layout": config.cache_config.get_resolved_kv_cache_layout().name,
        "the shape of a block": tuple(layer.shape[1:]),
    }
    return {name: str(value) for name, value in properties.items()}


def _log_through_vllm() -> None:
    """vLLM sets up only its own logger. Without this, the log would not say why a link has its transport."""
    p2pkv_logger = logging.getLogger("p2pkv")
    vllm_logger = logging.getLogger("vllm")
    if not p2pkv_logger.hasHandlers():
        p2pkv_logger.setLevel(vllm_logger.level)
        for handler in vllm_logger.handlers:
            p2pkv_logger.addHandler(handler)
