"""What every rank of a worker has: a device, a transfer engine, and its share of the model."""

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
from p2pkv.ops.group import Group
from p2pkv.runner.runner import Runner
from p2pkv.transfer import TransferEngine
from p2pkv.transfer.wires import nccl
from p2pkv.transfer.wires.nccl_conf import current_settings
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.cores import Cores
from p2pkv.worker.devices import choose_devices, spread
from p2pkv.worker.heads import Heads
from p2pkv.worker.loading import load_runner
from p2pkv.worker.orders import LegEvent, engine_name
from p2pkv.worker.transfers import Holding, Transfers

log = logging.getLogger(__name__)


def tune_interpreter() -> None:
    """Once a rank has loaded everything."""
    gc.freeze()  # a full collection over torch and transformers would stall a step by 100 ms
    sys.setswitchinterval(0.0005)  # link threads should not wait 5 ms for a busy step loop


class Rank:
    """Listens at once, so that a wrong port or installation shows before the weights load."""

    def __init__(self, worker: str, rank: int, config: WorkerConfig) -> None:
        self._group, self._config = Group(rank, config.tensor_parallel_size), config
        self._devices = spread(choose_devices(config.device)[0], self._group.size, torch.cuda.device_count())
        self.device = self._devices[rank]
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            if not rank and (gpus := [each.index for each in self._devices]) != sorted(set(gpus)):
                log.warning("too few GPUs follow --device, so the ranks take %s", gpus)
        self.cores = Cores() if self.device.type == "cpu" else None
        self.engine = TransferEngine(  # a colocated worker has one too, for drains
            engine_name(worker, rank),
            device=self.device,
            host=config.hosts.listening,
            advertise_host=config.hosts.advertised,
            port=config.kv_port and config.kv_port + rank,
            data_port=config.kv_data_port and config.kv_data_port + rank,
            transport=config.transport,
            verify=config.verify_kv,
            timeout=config.transfer_timeout,
            queue_timeout=config.queue_timeout,
            cluster_key=cluster_key(),
        )

    def load(
        self, model: str, meeting: socket.socket | None, emit: Callable[[LegEvent], None]
    ) -> tuple[Runner, Transfers]:
        """All ranks call this together. `meeting` is a listener that they share."""
        config, rank, size = self._config, self._group.rank, self._group.size
        if meeting:
            self._join(meeting)
        share = config.gpu_memory_utilization / self._devices.count(self.device)
        runner = load_runner(model, replace(config, gpu_memory_utilization=share), self.device, self._group)
        cache, states = (
            self.engine.register(pool) if len(pool) else None for pool in (runner.cache, runner.states)
        )
        kv_heads = runner.model.config.kv_heads
        heads = Heads(self.engine, cache, kv_heads, rank, size) if cache else None
        holding = Holding(rank, size, kv_heads, heads, states)
        return runner, Transfers(self.engine, holding, config.kv_streaming, emit)

    def _join(self, meeting: socket.socket) -> None:
        """Form torch's process group. The ranks are on one machine, so they meet on loopback."""
        rank, size, port = self._group.rank, self._group.size, meeting.getsockname()[1]
        options: dict[str, Any] = {"backend": "gloo"}
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(LOOPBACK) or "lo")
        if self.device.type == "cuda":
            options = {"backend": "nccl", "device_id": self.device}
            if crowded := len(set(self._devices)) < size:
                # Each needs its own, so one that was given to the whole worker is only a prefix.
                prefix = current_settings().get("NCCL_HOSTID") or uuid.uuid4().hex
                os.environ["NCCL_HOSTID"] = f"{prefix}-{rank}"
            nccl.configure(self._config.hosts.advertised, shares_gpu=crowded, ranks=size)
        with meeting:
            listener = None if rank else meeting.detach()
        store = dist.TCPStore(LOOPBACK, port, size, not rank, master_listen_fd=listener)  # type: ignore[attr-defined]
        dist.init_process_group(store=store, rank=rank, world_size=size, **options)
