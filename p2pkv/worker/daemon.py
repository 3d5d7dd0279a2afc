"""Puts a worker together, and runs it until it is told to stop."""

import logging
import os
import secrets
import signal
import time
from dataclasses import astuple, replace

from msgspec import structs

from p2pkv.net.addresses import join_address, split_address
from p2pkv.net.keys import require_key
from p2pkv.protocol.control import Heartbeat, Role, WorkerInfo, WorkerStats
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.membership import Membership, Stop
from p2pkv.protocol.spelling import Spelling
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.transfer.cuda import installed_cupy
from p2pkv.transfer.site import TransferStats
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.control import Control
from p2pkv.worker.followers import Followers
from p2pkv.worker.handoffs import Handoffs
from p2pkv.worker.loading import identity, load_grammars, load_tokenizer
from p2pkv.worker.loop import Inbox, StepLoop
from p2pkv.worker.metrics import WorkerMetrics
from p2pkv.worker.monitor import Monitor
from p2pkv.worker.rank import Rank, tune_interpreter
from p2pkv.worker.stages import Stages
from p2pkv.worker.watchdog import watch

log = logging.getLogger(__name__)


def _check_addresses(proxies: list[str], config: WorkerConfig) -> None:
    for proxy in proxies:
        split_address(proxy)
        if proxies.count(proxy) > 1:
            raise SetupError(f"--proxy {proxy} is given twice")
    config.hosts.check("--advertise-host")
    require_key(config.hosts.listening, config.insecure)


class Worker:
    def __init__(self, role: Role, model: str, proxies: list[str], config: WorkerConfig) -> None:
        started = time.monotonic()
        _check_addresses(proxies, config)
        if role == "decode" and config.num_state_snapshots is None:  # it seldom computes a prompt
            config = replace(config, num_state_snapshots=0)
        self._id, self._config = f"worker-{secrets.token_hex(4)}", config
        self._inbox = Inbox()
        self._followers = followers = Followers(self._id, model, config, self._inbox.put)
        self._rank = rank = Rank(self._id, 0, config)
        self._engine, device = rank.engine, rank.device
        needs_cupy = role != "colocated" and device.type == "cuda" and config.transport == "auto"
        if needs_cupy and not installed_cupy():
            raise SetupError(
                "moving KV between GPUs needs CuPy: install p2pkv with its cuda12 or cuda13 extra, "
                "or accept the slow --transport tcp"
            )
        self._membership = Membership(self._id, role, proxies, config.drain_timeout)
        monitor = Monitor(config.hosts.listening, config.metrics_port, lambda: self._membership.ready)
        runner, transfers = rank.load(model, followers.meeting, self._inbox.put)
        limits, spell, grammars = runner.limits, None, None
        if (tokenizer := load_tokenizer(model, config)) is not None:
            spell, grammars = Spelling(tokenizer.backend_tokenizer).spell, load_grammars(tokenizer, limits)

        self._scheduler = Scheduler(limits, spell, Stages(monitor.registry).enter)
        self._control = Control(
            self._membership, self._heartbeat, lambda: followers.responsive, self._inbox.put
        )
        tell = followers.tell if config.tensor_parallel_size > 1 else None
        self._handoffs = Handoffs(transfers, tell, self._inbox.put)
        self._loop = StepLoop(
            self._scheduler, runner, self._handoffs, grammars, self._inbox, self._control.report
        )
        self._info = WorkerInfo(
            id=self._id,
            role=role,
            pid=os.getpid(),
            device=str(device),
            kv_address=self._engine.address,
            metrics_address=join_address(config.hosts.advertised, monitor.port),
            identity=identity(model, config, runner, tokenizer),
            vocab_size=limits.vocab_size,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            block_size=limits.block_size,
            blocks_total=limits.num_blocks,
            prefix_caching=limits.prefix_caching,
            state_slots_total=runner.states.shape[1],
            follower_addresses=tuple(each.address for each in followers.statuses()),
        )
        monitor.registry.register(WorkerMetrics(self._heartbeat, self._membership))
        log.info("%s is up for %s on %s after %.1f s", self._id, role, device, time.monotonic() - started)

    def run(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self._inbox.put(Stop()))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self._control, "leaving", True))
        tune_interpreter()
        self._control.start()
        watch(self._loop, self._engine.device, self._config.step_timeout)
        try:
            self._loop.run(self._rank.cores)
        finally:
            self._control.close()
            self._engine.close()
            self._followers.close()

    def _heartbeat(self) -> Heartbeat:
        links = self._engine.links() + [link for each in self._followers.statuses() for link in each.links]
        return Heartbeat(self._info, self._stats(), self._handoffs.links(links))

    def _stats(self) -> WorkerStats:
        ranks = [self._engine.stats(), *(each.stats for each in self._followers.statuses())]
        transfers = TransferStats(*map(sum, zip(*map(astuple, ranks), strict=True)))
        stats = self._scheduler.stats()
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
