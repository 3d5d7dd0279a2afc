"""Puts a worker together, and runs it until it is told to stop."""

import gc
import logging
import os
import secrets
import signal
import sys
import time

import torch
from msgspec import structs

from p2pkv.net.addresses import is_wildcard, join_address, split_address
from p2pkv.net.keys import cluster_key, require_key
from p2pkv.protocol.control import Heartbeat, Role, WorkerInfo, WorkerStats
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.membership import Membership, Stop
from p2pkv.protocol.spelling import Spelling
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.transfer import TransferEngine
from p2pkv.transfer.cuda import installed_cupy
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.control import Control
from p2pkv.worker.cores import Cores
from p2pkv.worker.devices import choose_devices
from p2pkv.worker.handoffs import Handoffs
from p2pkv.worker.loading import identity, load_grammars, load_runner, load_tokenizer
from p2pkv.worker.loop import Inbox, StepLoop
from p2pkv.worker.monitor import Monitor
from p2pkv.worker.watchdog import watch

log = logging.getLogger(__name__)


def _check_addresses(proxies: list[str], config: WorkerConfig) -> None:
    for proxy in proxies:
        split_address(proxy)
        if proxies.count(proxy) > 1:
            raise SetupError(f"--proxy {proxy} is given twice")
    host, advertised = config.listening_host, config.advertised_host
    try:
        split_address(join_address(advertised, 1))
    except SetupError:
        raise SetupError(f"{advertised!r} is no host name or IP address") from None
    if advertised in ("0.0.0.0", "::") or (advertised == host and is_wildcard(host)):
        raise SetupError(f"--advertise-host must say where peers find this worker, and {advertised} does not")
    require_key(host, config.insecure)


class Worker:
    def __init__(self, role: Role, model: str, proxies: list[str], config: WorkerConfig) -> None:
        started = time.monotonic()
        _check_addresses(proxies, config)
        self._id, self._config = f"worker-{secrets.token_hex(4)}", config
        device = choose_devices(config.device)[0]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._cores = Cores() if device.type == "cpu" else None
        # The listeners come first, so that a wrong port or installation shows before the weights load.
        self._engine = self._open_engine(role, device)
        self._membership = Membership(self._id, role, proxies, config.drain_timeout)
        monitor = Monitor(config.listening_host, config.metrics_port, lambda: self._membership.ready)
        runner = load_runner(model, config, device)
        limits, spell, grammars = runner.limits, None, None
        if (tokenizer := load_tokenizer(model, config)) is not None:
            spell, grammars = Spelling(tokenizer.backend_tokenizer).spell, load_grammars(tokenizer, limits)

        self._inbox = Inbox()
        self._scheduler = Scheduler(limits, spell)
        self._control = Control(self._membership, self._heartbeat, self._inbox.put)
        cache, states = (
            self._engine.register(pool) if len(pool) else None for pool in (runner.cache, runner.states)
        )
        handoffs = Handoffs(self._engine, cache, states, config.kv_streaming, self._inbox.put)
        self._loop = StepLoop(self._scheduler, runner, handoffs, grammars, self._inbox, self._control.report)
        self._info = WorkerInfo(
            id=self._id,
            role=role,
            pid=os.getpid(),
            device=str(device),
            kv_address=self._engine.address,
            metrics_address=join_address(config.advertised_host, monitor.port),
            identity=identity(model, config, runner, tokenizer),
            vocab_size=limits.vocab_size,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            block_size=limits.block_size,
            blocks_total=limits.num_blocks,
            prefix_caching=limits.prefix_caching,
            state_slots_total=runner.states.shape[1],
        )
        monitor.export(self._stats, self._info)
        log.info("%s is up for %s on %s after %.1f s", self._id, role, device, time.monotonic() - started)

    def run(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self._inbox.put(Stop()))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self._control, "leaving", True))
        gc.freeze()  # a full collection over torch and transformers would stall a step by 100 ms
        sys.setswitchinterval(0.0005)  # link threads should not wait 5 ms for a busy step loop
        self._control.start()
        watch(self._loop, self._engine.device, self._config.step_timeout)
        try:
            self._loop.run(self._cores)
        finally:
            self._control.close()
            self._engine.close()

    def _open_engine(self, role: Role, device: torch.device) -> TransferEngine:
        """A colocated worker has one too, for drains."""
        config = self._config
        if (
            role != "colocated"
            and device.type == "cuda"
            and config.transport == "auto"
            and not installed_cupy()
        ):
            raise SetupError(
                "moving KV between GPUs needs CuPy: install p2pkv with its cuda12 or cuda13 extra, "
                "or accept the slow --transport tcp"
            )
        return TransferEngine(
            self._id,
            device=device,
            host=config.listening_host,
            advertise_host=config.advertise_host,
            port=config.kv_port,
            data_port=config.kv_data_port,
            transport=config.transport,
            verify=config.verify_kv,
            timeout=config.transfer_timeout,
            queue_timeout=config.queue_timeout,
            cluster_key=cluster_key(),
        )

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._info, self._stats(), self._engine.links())

    def _stats(self) -> WorkerStats:
        transfers, stats = self._engine.stats(), self._scheduler.stats()
        return structs.replace(
            stats,
            copy_violations=stats.copy_violations + transfers.copy_violations,
            kv_bytes_sent=transfers.bytes_sent,
            kv_bytes_received=transfers.bytes_received,
            staging_bytes=transfers.staging_bytes,
            checksum_mismatches=transfers.checksum_mismatches,
            links_broken=transfers.links_broken,
            bad_frames=transfers.bad_frames + self._control.bad_frames,
        )
