"""Puts a worker together, and runs it until it is told to stop."""

import gc
import logging
import os
import secrets
import signal
import sys
import time
from dataclasses import asdict

import torch

from p2pkv.net.addresses import is_wildcard, join_address, split_address
from p2pkv.protocol.control import Heartbeat, Report, Role, WorkerInfo, WorkerStats
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.requests import Failure, Output
from p2pkv.protocol.spelling import Spelling
from p2pkv.scheduling.job import Phase
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.transfer import TransferEngine
from p2pkv.transfer.cuda import installed_cupy
from p2pkv.transfer.site import TransferStats
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.control import Control
from p2pkv.worker.cores import Cores
from p2pkv.worker.devices import choose_devices
from p2pkv.worker.handoffs import Handoffs
from p2pkv.worker.loading import identity, load_grammars, load_runner, load_tokenizer
from p2pkv.worker.loop import Inbox, StepLoop, Stop
from p2pkv.worker.metrics import serve_metrics

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, role: Role, model: str, proxy: str, config: WorkerConfig) -> None:
        started = time.monotonic()
        split_address(proxy)
        advertised = config.advertise_host or config.host
        try:
            split_address(join_address(advertised, 1))
        except SetupError:
            raise SetupError(f"{advertised!r} is no host name or IP address") from None
        if config.advertise_host is None and is_wildcard(config.host):
            raise SetupError(
                f"with --host {config.host}, --advertise-host must say where peers find this worker"
            )
        self._id = f"{role}-{secrets.token_hex(4)}"
        device = choose_devices(config.device)[0]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._cores = Cores() if device.type == "cpu" else None
        # The engine comes first, so that a wrong port or installation shows before the weights load.
        self._engine = None if role == "colocated" else self._open_engine(config, device)
        if role == "colocated" and (unused := config.changed_transfer_flags()):
            log.warning("a colocated worker moves no KV, and has no use for %s", ", ".join(unused))
        runner = load_runner(model, config, device)
        limits, spell, grammars = runner.limits, None, None
        if (tokenizer := load_tokenizer(model, config)) is not None:
            spell, grammars = Spelling(tokenizer.backend_tokenizer).spell, load_grammars(tokenizer, limits)

        self._inbox = Inbox()
        self._scheduler = Scheduler(limits, spell)
        self._control = Control(proxy, self._id, self._heartbeat, self._inbox.put)
        handoffs = None
        if self._engine:
            pool = self._engine.register(runner.cache)
            handoffs = Handoffs(self._engine, pool, role == "prefill", config.kv_streaming, self._inbox.put)
        self._loop = StepLoop(self._scheduler, runner, handoffs, grammars, self._inbox, self._report)
        metrics_port = serve_metrics(config.host, config.metrics_port, self._stats, limits.num_blocks)
        self._info = WorkerInfo(
            id=self._id,
            role=role,
            pid=os.getpid(),
            device=str(device),
            kv_address=join_address(advertised, self._engine.port) if self._engine else None,
            metrics_address=join_address(advertised, metrics_port),
            identity=identity(model, config, runner, tokenizer),
            vocab_size=limits.vocab_size,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            block_size=limits.block_size,
            blocks_total=limits.num_blocks,
        )
        log.info("%s is up on %s after %.1f s", self._id, device, time.monotonic() - started)

    def run(self) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: self._inbox.put(Stop()))
        gc.freeze()  # a full collection over torch and transformers would stall a step by 100 ms
        sys.setswitchinterval(0.0005)  # link threads should not wait 5 ms for a busy step loop
        self._control.start()
        try:
            self._loop.run(self._cores)
        finally:
            self._control.close()
            if self._engine:
                self._engine.close()

    def _open_engine(self, config: WorkerConfig, device: torch.device) -> TransferEngine:
        if device.type == "cuda" and config.transport == "auto" and not installed_cupy():
            raise SetupError(
                "moving KV between GPUs needs CuPy: install p2pkv with its cuda12 or cuda13 extra, "
                "or accept the slow --transport tcp"
            )
        return TransferEngine(
            self._id,
            device=device,
            host=config.host,
            port=config.kv_port,
            data_port=config.kv_data_port,
            transport=config.transport,
            verify=config.verify_kv,
            timeout=config.transfer_timeout,
            queue_timeout=config.queue_timeout,
        )

    def _report(self, outputs: list[Output], failures: list[Failure]) -> None:
        self._control.report(Report(worker=self._id, outputs=outputs, failures=failures))

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(
            info=self._info, stats=self._stats(), links=self._engine.links() if self._engine else []
        )

    def _stats(self) -> WorkerStats:
        """Read from other threads while the loop runs, so the figures may be a moment apart."""
        scheduler = self._scheduler
        transfers = self._engine.stats() if self._engine else TransferStats()
        waiting = scheduler.count(Phase.COMPILING, Phase.EXPECTED, Phase.OFFERED, Phase.WAITING)
        counters = asdict(scheduler.counters)
        counters["copy_violations"] += transfers.copy_violations
        return WorkerStats(
            running=scheduler.count(
                Phase.RESERVED, Phase.RECEIVING, Phase.RUNNING, Phase.SENDING, Phase.EVICTED
            ),
            waiting=waiting,
            blocks_in_use=scheduler.pool.size - scheduler.pool.free,
            **counters,
            kv_bytes_sent=transfers.bytes_sent,
            kv_bytes_received=transfers.bytes_received,
            staging_bytes=transfers.staging_bytes,
            checksum_mismatches=transfers.checksum_mismatches,
            links_broken=transfers.links_broken,
            bad_frames=transfers.bad_frames + self._control.reader.bad_frames,
        )
