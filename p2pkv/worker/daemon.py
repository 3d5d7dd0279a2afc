"""Puts a worker together, and runs it until it is told to stop."""

import logging
import os
import secrets
import signal
import time

from msgspec import structs

from p2pkv.net.addresses import join_address, split_address
from p2pkv.net.keys import require_key
from p2pkv.protocol.control import Heartbeat, Role, WorkerStats
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.membership import ControlEvent, Membership, Stop
from p2pkv.protocol.token_bytes import TokenBytes
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.transfer.cuda import installed_cupy
from p2pkv.worker.config import WorkerConfig, check_host_memory
from p2pkv.worker.control import Control
from p2pkv.worker.cost_fit import CostFit
from p2pkv.worker.info import describe_worker
from p2pkv.worker.kv_transfer.coordinator import TransferCoordinator
from p2pkv.worker.loading import identity, load_grammars, load_tokenizer
from p2pkv.worker.loop import Inbox, StepLoop, with_hashes
from p2pkv.worker.monitoring.metrics import WorkerMetrics
from p2pkv.worker.monitoring.server import MonitoringServer
from p2pkv.worker.monitoring.stages import StageTimer
from p2pkv.worker.monitoring.watchdog import start_watchdog
from p2pkv.worker.ranks.followers import Followers
from p2pkv.worker.ranks.rank import Rank, tune_interpreter

log = logging.getLogger(__name__)


class Worker:
    """The process of rank 0. Making it loads the model, and `run` serves."""

    def __init__(self, role: Role, model: str, proxies: list[str], config: WorkerConfig) -> None:
        started_at = time.monotonic()
        _check_addresses(proxies, config)
        check_host_memory(config.kv_offloading_size or 0)
        worker_id = f"worker-{secrets.token_hex(4)}"
        self._config = config
        self._inbox = Inbox()

        # Whatever can fail quickly comes before the weights load.
        self._followers = Followers(worker_id, model, config, self._inbox.put)
        self._rank = Rank(worker_id, 0, config)
        device = self._rank.device
        needs_cupy = role != "colocated" and device.type == "cuda" and config.transport == "auto"
        if needs_cupy and not installed_cupy():
            raise SetupError(
                "moving KV between GPUs needs CuPy: install p2pkv with its cuda12 or cuda13 extra, "
                "or accept the slow --transport tcp"
            )
        membership = Membership(worker_id, role, proxies, config.drain_timeout)
        monitoring = MonitoringServer(config.hosts.listening, config.metrics_port, lambda: membership.ready)

        runner, rank_transfers = self._rank.load(model, self._followers.rendezvous, self._inbox.put)
        scheduler_config = runner.config
        tokenizer = load_tokenizer(model, config)
        bytes_of_token = None
        grammars = None
        if tokenizer is not None:
            bytes_of_token = TokenBytes(tokenizer.backend_tokenizer).bytes_of
            grammars = load_grammars(tokenizer, scheduler_config)
        self._followers.wait_until_loaded()

        self._scheduler = Scheduler(
            scheduler_config, bytes_of_token, StageTimer(monitoring.registry).on_stage
        )
        self._control = Control(membership, self._heartbeat, self._followers.are_responsive, self._post)
        self._coordinator = TransferCoordinator(rank_transfers, self._followers.broadcast, self._inbox.put)
        self._costs = CostFit(self._rank.start_up_steps, scheduler_config.max_num_batched_tokens)
        self._loop = StepLoop(
            self._scheduler,
            runner,
            self._inbox,
            self._control.report,
            coordinator=self._coordinator,
            costs=self._costs,
            grammars=grammars,
            broadcast=self._followers.broadcast,
        )
        self._info = describe_worker(
            worker_id,
            role,
            scheduler_config,
            bytes_per_token=[
                runner.model.group_bytes_per_block(group, block_size=1) * config.tensor_parallel_size
                for group in scheduler_config.cache_groups
            ],
            kv_addresses=[
                self._rank.engine.address,
                *(each.address for each in self._followers.heartbeats()),
            ],
            identity=identity(model, config, runner, tokenizer),
            takes_priorities=config.scheduling_policy == "priority",
            pid=os.getpid(),
            device=str(device),
            metrics_address=join_address(config.hosts.advertised, monitoring.port),
        )
        monitoring.registry.register(WorkerMetrics(self._heartbeat, membership))
        log.info("%s is up for %s on %s after %.1f s", worker_id, role, device, time.monotonic() - started_at)

    def run(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self._inbox.put(Stop()))
        signal.signal(signal.SIGTERM, lambda *_: self._control.request_drain())
        tune_interpreter()
        self._control.start()
        start_watchdog(self._loop, self._rank.device, self._config.step_timeout)
        try:
            self._loop.run(self._rank.cpu_cores)
        finally:
            self._control.close()
            self._rank.engine.close()
            self._followers.close()

    def _post(self, event: ControlEvent) -> None:
        """The control thread calls this, so a prompt is hashed while the step loop goes on."""
        self._inbox.put(with_hashes(event, self._scheduler.config))

    def _heartbeat(self) -> Heartbeat:
        links = self._rank.engine.links()
        for follower in self._followers.heartbeats():
            links += follower.links
        return Heartbeat(
            self._info, self._stats(), self._coordinator.merge_links(links), costs=self._costs.refit()
        )

    def _stats(self) -> WorkerStats:
        """The scheduler's figures, and the sums over all ranks' transfer engines."""
        engines = [self._rank.engine.stats(), *(follower.stats for follower in self._followers.heartbeats())]
        stats = self._scheduler.stats()
        return structs.replace(
            stats,
            copy_violations=stats.copy_violations + sum(engine.copy_violations for engine in engines),
            kv_bytes_sent=sum(engine.bytes_sent for engine in engines),
            kv_bytes_received=sum(engine.bytes_received for engine in engines),
            staging_bytes=sum(engine.staging_bytes for engine in engines),
            checksum_mismatches=sum(engine.checksum_mismatches for engine in engines),
            links_broken=sum(engine.links_broken for engine in engines),
            bad_frames=self._control.bad_frames + sum(engine.bad_frames for engine in engines),
        )


def _check_addresses(proxies: list[str], config: WorkerConfig) -> None:
    for proxy in proxies:
        split_address(proxy)
        if proxies.count(proxy) > 1:
            raise SetupError(f"--proxy {proxy} is given twice")
    config.hosts.check("--advertise-host")
    require_key(config.hosts.listening, config.insecure)
