"""`p2pkv serve`: runs a proxy and its workers as child processes, which exit when it does."""

import json
import logging
import os
import shlex
import signal
import ssl
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from p2pkv.cli.children import Child, stop_children
from p2pkv.cli.flags import as_environment
from p2pkv.cli.logs import LogConfig
from p2pkv.cli.operate import ControlClient
from p2pkv.cli.process import GRACE_S
from p2pkv.models.checkpoint import locate
from p2pkv.models.families import read_supported
from p2pkv.models.quantization import read_quantization, with_flag
from p2pkv.net.addresses import LOOPBACK, free_ports, is_wildcard, join_address, listen
from p2pkv.protocol.control import Command, Role
from p2pkv.protocol.errors import SetupError
from p2pkv.transfer.transports.nccl import SHARED_GPU_BUFFERS
from p2pkv.transfer.transports.nccl_conf import without_user_settings
from p2pkv.worker.config import WorkerConfig, check_host_memory
from p2pkv.worker.devices import choose_devices, spread
from p2pkv_proxy.app.chat_flags import check_chat_flags
from p2pkv_proxy.app.config import ProxyConfig
from p2pkv_proxy.app.tls import load_tls_context

log = logging.getLogger(__name__)

POLL_S = 0.2
STATUS_TIMEOUT_S = 1  # signals and exits go unnoticed for this long while the proxy starts


def default_control_port() -> int:
    """The proxy's default port, or a free one if another deployment has taken it."""
    with suppress(SetupError), listen(LOOPBACK, ProxyConfig.control_port, "workers"):
        return ProxyConfig.control_port
    return free_ports(1)[0]


@dataclass(frozen=True)
class WorkerPlan:
    """How to start one worker."""

    name: str
    role: Role
    config: WorkerConfig
    environment: dict[str, str]


def plan_workers(
    worker_counts: dict[Role, int], config: WorkerConfig, devices: list[torch.device], num_gpus: int
) -> list[WorkerPlan]:
    """Assign the workers to `devices` in rotation, and give each its own ports.

    Workers that share a device divide its memory. `num_gpus` counts all of the machine's GPUs, because a
    worker's further ranks take the GPUs after its first, whether or not those are in `devices`.
    """
    workers = [(role, number) for role, count in worker_counts.items() for number in range(count)]
    num_ranks = config.tensor_parallel_size
    devices_by_worker = [
        spread(devices[index * num_ranks % len(devices)], num_ranks, num_gpus)
        for index in range(len(workers))
    ]
    workers_per_device = Counter(device for rank_devices in devices_by_worker for device in set(rank_devices))
    if num_ranks > 1:
        _warn_if_gpus_are_shared(workers_per_device, len(workers), num_ranks)
    any_device_is_shared = len(workers) * num_ranks > len(workers_per_device)

    plans = []
    for index, (role, number) in enumerate(workers):
        name = f"{role}-{number}"
        rank_devices = devices_by_worker[index]
        num_sharing = max(workers_per_device[device] for device in rank_devices)
        environment: dict[str, str] = {}
        if config.transport == "nccl" and any_device_is_shared:
            # A worker would otherwise choose these settings when its first link opens, and that link may
            # not be the one to the peer on its own GPU.
            environment |= SHARED_GPU_BUFFERS
            if num_sharing > 1:
                environment["NCCL_HOSTID"] = f"p2pkv-{os.getpid()}-{name}"
        worker_config = replace(
            config,
            device=str(rank_devices[0]),
            gpu_memory_utilization=config.gpu_memory_utilization / num_sharing,
            kv_port=_offset_port(config.kv_port, index * num_ranks),
            kv_data_port=_offset_port(config.kv_data_port, index * num_ranks),
            metrics_port=_offset_port(config.metrics_port, index),
        )
        plans.append(WorkerPlan(name, role, worker_config, environment))
    return plans


def _offset_port(first_port: int, offset: int) -> int:
    """Port 0 stays 0, which lets the OS choose."""
    return first_port + offset if first_port else 0


def _warn_if_gpus_are_shared(
    workers_per_device: Counter[torch.device], num_workers: int, num_ranks: int
) -> None:
    shared = [
        str(device) for device, count in workers_per_device.items() if count > 1 and device.type == "cuda"
    ]
    if shared:
        log.warning(
            "%d workers of %d ranks need %d GPUs, so several workers share %s. They divide the memory, and "
            "each step waits for the rank whose GPU is busiest. "
            "Lower --tensor-parallel-size or the number of workers, or let --device allow more GPUs",
            num_workers,
            num_ranks,
            num_workers * num_ranks,
            ", ".join(shared),
        )


class Deployment:
    """Owns the proxy's and the workers' processes. None of them outlives `run`.

    Only the main thread may call it. Its signal handler only records the signal, which `run` acts on.
    """

    def __init__(
        self,
        model: str,
        worker_counts: dict[Role, int],
        proxy_config: ProxyConfig,
        worker_config: WorkerConfig,
        log_config: LogConfig,
    ) -> None:
        has_prefill = worker_counts["prefill"] > 0
        has_decode = worker_counts["decode"] > 0
        if has_prefill != has_decode or not any(worker_counts.values()):
            raise SetupError("a deployment needs both prefill and decode workers, or colocated ones")
        # --host applies only to the HTTP API. The workers are on this machine, so every other listener
        # stays on loopback unless its own flag is given.
        self._proxy_config = replace(proxy_config, control_host=proxy_config.control_host or LOOPBACK)
        self._proxy_config.check_exposure()
        if worker_config.advertise_host is None or worker_config.host == LOOPBACK:
            worker_config = replace(worker_config, host=worker_config.advertise_host or LOOPBACK)
        control_host = _connectable(proxy_config.control_host or LOOPBACK)
        self._control_address = join_address(control_host, proxy_config.control_port)
        self._model = model
        self._worker_counts = worker_counts
        self._worker_config = worker_config
        self._log_config = log_config
        devices = choose_devices(worker_config.device)
        self._plans = plan_workers(worker_counts, worker_config, devices, torch.cuda.device_count())
        self._children: list[Child] = []  # the proxy comes first
        self._received_signals: list[int] = []

    def run(self) -> None:
        """Return after a signal, or raise if the proxy exits or a child fails to start."""
        self._check_and_download()
        self._record_signals()
        try:
            self._start_children()
            self._supervise()
        finally:
            self._stop_children()

    def _check_and_download(self) -> None:
        """Report once the errors that every child would meet, and download the weights once for all."""
        config = self._worker_config
        listen(self._proxy_config.host, self._proxy_config.port, "HTTP (--port)").close()
        load_tls_context(self._proxy_config)
        check_chat_flags(self._proxy_config)
        check_host_memory(config.kv_offloading_size or 0, len(self._plans))
        folder = locate(self._model, config.revision, weights=False, download_dir=config.download_dir)
        with_flag(read_quantization(folder, read_supported(folder, config.hf_overrides)), config.quantization)
        # These checks import transformers, which takes seconds.
        has_ranks = config.tensor_parallel_size > 1 or config.enable_expert_parallel
        if has_ranks or config.hf_overrides or config.has_fp8_kv:
            from p2pkv.models.config import read_config
            from p2pkv.models.shards import check_split
            from p2pkv.worker.loading import check_fp8_kv

            model_config = read_config(folder, config.hf_overrides, config.quantization)
            check_split(model_config, config.tensor_parallel_size, config.enable_expert_parallel)
            if config.has_fp8_kv:
                check_fp8_kv(model_config)
        needs_weights = config.load_format != "dummy"
        locate(self._model, config.revision, needs_weights, config.download_dir)

    def _record_signals(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # under nohup, it must stay ignored
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, lambda received, _frame: self._received_signals.append(received))

    def _start_children(self) -> None:
        config = self._proxy_config
        self._children.append(
            Child("proxy", ["proxy", self._model], as_environment(config, self._log_config))
        )
        for plan in self._plans:
            log.info("starting %s on %s", plan.name, plan.config.device)
            arguments = [plan.role, self._model, "--proxy", self._control_address]
            environment = as_environment(plan.config, self._log_config)
            environment |= without_user_settings(plan.environment)
            self._children.append(Child(plan.name, arguments, environment))

    def _supervise(self) -> None:
        """Workers are restarted only once the fleet has been ready. Before that, any exit is fatal."""
        was_ready = False
        proxy, *workers = self._children
        while not self._received_signals:
            time.sleep(POLL_S)
            for child in self._children:
                status = child.process.poll()
                if status is not None and (child is proxy or not was_ready):
                    raise SetupError(f"{child.name} exited with status {status}; its messages are above")
            for worker in workers:
                worker.restart_if_failed()
            if not was_ready and self._is_ready(workers):
                was_ready = True
                print(self._banner(), flush=True)

    def _is_ready(self, workers: list[Child]) -> bool:
        """Whether every worker has registered, and has opened its standing links."""
        statuses = self._fetch_worker_statuses()
        have_links = [has_standing_links(status) for status in statuses]
        registered_pids = {status["pid"] for status in statuses}
        return all(have_links) and all(worker.process.pid in registered_pids for worker in workers)

    def _fetch_worker_statuses(self) -> list[dict[str, Any]]:
        """The proxy's workers, or none while it does not answer yet.

        This asks at the control port, because the HTTP API may want a client certificate that we lack.
        """
        try:
            heartbeats = ControlClient([self._control_address], STATUS_TIMEOUT_S).send(Command())
        except SetupError:
            return []
        return [heartbeat.describe() for heartbeat in heartbeats.values()]

    def _banner(self) -> str:
        config = self._proxy_config
        url = f"{config.scheme}://{join_address(_connectable(config.host), config.port)}"
        body = {"model": config.model_names(self._model)[0], "prompt": "The capital of France is"}
        curl = [f"curl {url}/v1/completions -H 'Content-Type: application/json'"]
        needs = []
        if config.api_key:
            curl.append('-H "Authorization: Bearer $P2PKV_API_KEY"')
            needs.append("your key in P2PKV_API_KEY")
        if config.ssl_cert_reqs == ssl.CERT_REQUIRED:
            curl.append('--cert "$CLIENT_CERT" --key "$CLIENT_KEY"')
            needs.append("a client's PEM files named in CLIENT_CERT and CLIENT_KEY")
        hint = f"With {' and '.join(needs)}, try" if needs else "Try"
        if config.ssl_certfile:
            curl.append("-k")
            hint += " this, where -k allows for a certificate that does not name this address"
        curl.append(f"-d {shlex.quote(json.dumps(body))}")
        workers = ", ".join(f"{count} {role}" for role, count in self._worker_counts.items() if count)
        return (
            f"\np2pkv is ready at {url} with {workers} (control port {config.control_port}). {hint}:\n\n"
            f"  {' '.join(curl)}\n"
        )

    def _stop_children(self) -> None:
        """After SIGTERM, the proxy first finishes its open streams. A second signal ends that wait."""
        if self._received_signals == [signal.SIGTERM] and self._children:
            proxy = self._children[0].process
            proxy.terminate()
            deadline = time.monotonic() + self._proxy_config.drain_timeout + GRACE_S
            while proxy.poll() is None and len(self._received_signals) == 1 and time.monotonic() < deadline:
                time.sleep(POLL_S)
        stop_children(self._children)


def has_standing_links(status: dict[str, Any]) -> bool:
    """Whether a worker in /status has no standing link left to wait for. Raises if a handoff link failed.

    A decode worker's links only serve pulls, so the fleet can do without one that has failed.
    """
    links = {link["peer"]: link for link in status["links"]}
    standing = [links.get(peer, {"state": "opening"}) for peer in status["standing_links"]]
    for link in standing:
        if link["state"] == "failed" and status["role"] == "prefill":
            raise SetupError(f"no transport works to {link['peer']}: {link['reason']}")
    return all(link["state"] != "opening" for link in standing)


def _connectable(host: str) -> str:
    """The address at which this machine reaches a listener that is bound to `host`."""
    if not is_wildcard(host):
        return host
    return "::1" if ":" in host else LOOPBACK
