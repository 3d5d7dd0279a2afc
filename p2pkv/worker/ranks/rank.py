"""What every rank of a worker has: a device, a transfer engine, and its shard of the model."""

import gc
import logging
import os
import socket
import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from p2pkv.net.addresses import LOOPBACK, interface_of
from p2pkv.net.keys import cluster_key
from p2pkv.ops.group import TensorParallelGroup
from p2pkv.runner.host_memory import new_host_blocks
from p2pkv.runner.runner import ModelRunner
from p2pkv.runner.start_up_timing import time_steps
from p2pkv.transfer import PagedPool
from p2pkv.transfer.transports import nccl
from p2pkv.transfer.transports.nccl_conf import current_settings
from p2pkv.transfer.worker_engine import WorkerEngine
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.devices import choose_devices, spread
from p2pkv.worker.kv_transfer.host_copier import GroupMemory, HostCopier
from p2pkv.worker.kv_transfer.messages import RankEvent
from p2pkv.worker.kv_transfer.rank_transfers import HostTierAccess, RankTransferRunner
from p2pkv.worker.kv_transfer.sharding import ShardedHostPool, ShardedPool, engine_name
from p2pkv.worker.loading import load_runner
from p2pkv.worker.ranks.cpu_cores import CpuCores

log = logging.getLogger(__name__)


def tune_interpreter() -> None:
    """Call this once a rank has loaded everything."""
    gc.freeze()  # a full collection over torch and transformers would stall a step by 100 ms
    sys.setswitchinterval(0.0005)  # the transfer engine's threads should not wait 5 ms for the GIL


class Rank:
    """Its engine listens at once, so that a wrong port or installation shows before the weights load."""

    def __init__(self, worker_id: str, rank: int, config: WorkerConfig) -> None:
        self._config = config
        self._tp_group = TensorParallelGroup(rank, config.tensor_parallel_size)
        first_device = choose_devices(config.device)[0]
        self._devices = spread(first_device, config.tensor_parallel_size, torch.cuda.device_count())
        self.device = self._devices[rank]
        self.cpu_cores = CpuCores() if self.device.type == "cpu" else None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            gpus = [device.index for device in self._devices]
            if rank == 0 and gpus != sorted(set(gpus)):
                log.warning("too few GPUs follow --device, so the ranks take %s", gpus)
        # A colocated worker has an engine too, for pulls and migrations.
        self.engine = WorkerEngine(
            engine_name(worker_id, rank),
            device=self.device,
            host=config.hosts.listening,
            advertise_host=config.hosts.advertised,
            port=config.kv_port + rank if config.kv_port else 0,
            data_port=config.kv_data_port + rank if config.kv_data_port else 0,
            transport=config.transport,
            verify=config.verify_kv,
            timeout=config.transfer_timeout,
            queue_timeout=config.queue_timeout,
            cluster_key=cluster_key(),
        )

    def load(
        self, model: str, rendezvous: socket.socket | None, emit: Callable[[RankEvent], None]
    ) -> tuple[ModelRunner, RankTransferRunner]:
        """All ranks call this together. `rendezvous` is a listening socket that they share."""
        config = self._config
        rank = self._tp_group.rank
        tp_size = self._tp_group.size
        if rendezvous:
            self._init_process_group(rendezvous)
        memory_share = config.gpu_memory_utilization / self._devices.count(self.device)
        runner = load_runner(
            model, replace(config, gpu_memory_utilization=memory_share), self.device, self._tp_group
        )
        self.start_up_steps = time_steps(runner)
        pools = {
            index: ShardedPool(
                self.engine,
                runner.caches[index].tensor,
                group.spec,
                rank,
                tp_size,
                runner.model.fp8_view(group),
            )
            for index, group in enumerate(runner.config.cache_groups)
            if group.num_layers
        }
        host_tier = self._allocate_host_tier(runner, list(pools)) if runner.config.num_host_blocks else None
        transfers = RankTransferRunner(
            self.engine, pools, rank, tp_size, config.kv_streaming, emit, host_tier
        )
        return runner, transfers

    def _allocate_host_tier(self, runner: ModelRunner, group_indexes: list[int]) -> HostTierAccess:
        rank = self._tp_group.rank
        memory = {}
        pools: dict[int, ShardedPool] = {}
        for index in group_indexes:
            device_words = PagedPool(runner.caches[index].tensor).words
            host_words = new_host_blocks(device_words, runner.config.num_host_blocks[index])
            memory[index] = GroupMemory(device_words, host_words)
            group = runner.config.cache_groups[index]
            pools[index] = ShardedHostPool(
                self.engine, host_words, group.spec, rank, self._tp_group.size, runner.model.fp8_view(group)
            )
        return HostTierAccess(pools, HostCopier(self.device, memory, follows_rank_0=rank > 0))

    def _init_process_group(self, rendezvous: socket.socket) -> None:
        """The ranks are on one machine, so they meet on loopback."""
        rank = self._tp_group.rank
        tp_size = self._tp_group.size
        options: dict[str, Any] = {"backend": "gloo"}
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(LOOPBACK) or "lo")
        if self.device.type == "cuda":
            options = {"backend": "nccl", "device_id": self.device}
            shares_gpu = len(set(self._devices)) < tp_size
            if shares_gpu:
                # NCCL accepts two ranks on one GPU only if their host ids differ.
                prefix = current_settings().get("NCCL_HOSTID") or uuid.uuid4().hex
                os.environ["NCCL_HOSTID"] = f"{prefix}-{rank}"
            nccl.configure(self._config.hosts.advertised, shares_gpu=shares_gpu, ranks=tp_size)
        _, port = rendezvous.getsockname()
        is_leader = rank == 0
        with rendezvous:
            listener = rendezvous.detach() if is_leader else None
        store = dist.TCPStore(LOOPBACK, port, tp_size, is_leader, master_listen_fd=listener)  # type: ignore[attr-defined]
        dist.init_process_group(store=store, rank=rank, world_size=tp_size, **options)
