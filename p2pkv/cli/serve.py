"""`p2pkv serve`: a whole deployment as child processes, which end when it does."""

import http.client
import json
import logging
import os
import shlex
import signal
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from p2pkv.cli.children import Child, stop
from p2pkv.cli.flags import as_environment
from p2pkv.cli.logs import LogConfig
from p2pkv.cli.process import GRACE_S
from p2pkv.models.checkpoint import locate
from p2pkv.models.families import read_supported
from p2pkv.net.addresses import LOOPBACK, free_ports, is_wildcard, join_address, listen
from p2pkv.protocol.control import Role
from p2pkv.protocol.errors import SetupError
from p2pkv.transfer.transports.nccl import SHARED_GPU_BUFFERS
from p2pkv.transfer.transports.nccl_conf import without_user_settings
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.devices import choose_devices, spread
from p2pkv_proxy.app.config import ProxyConfig

log = logging.getLogger(__name__)

POLL_S = 0.2


def usual_control_port() -> int:
    """The default port, or a free one if another deployment has it."""
    with suppress(SetupError), listen(LOOPBACK, ProxyConfig.control_port, "workers"):
        return ProxyConfig.control_port
    return free_ports(1)[0]


@dataclass(frozen=True)
class Placement:
    name: str
    role: Role
    config: WorkerConfig
    environment: dict[str, str]


def place(
    counts: dict[Role, int], config: WorkerConfig, devices: list[torch.device], gpus: int
) -> list[Placement]:
    """Deal the workers out over the devices, of `gpus` in all. Those that share one divide its memory."""
    workers = [(role, number) for role, count in counts.items() for number in range(count)]
    size = config.tensor_parallel_size
    dealt = [spread(devices[index * size % len(devices)], size, gpus) for index in range(len(workers))]
    holders = Counter(device for ranks in dealt for device in set(ranks))
    if size > 1:
        _warn_of_sharing(holders, len(workers), size)
    placements = []
    for index, ((role, number), ranks) in enumerate(zip(workers, dealt, strict=True)):
        name, sharers = f"{role}-{number}", max(holders[device] for device in ranks)
        environment: dict[str, str] = {}
        if config.transport == "nccl" and len(workers) * size > len(holders):
            # A worker would choose these at its first link, which may not be the one on its own GPU.
            environment |= SHARED_GPU_BUFFERS
            if sharers > 1:
                environment["NCCL_HOSTID"] = f"p2pkv-{os.getpid()}-{name}"
        strides = {"kv_port": size, "kv_data_port": size, "metrics_port": 1}
        ports = {
            port: (first := getattr(config, port)) and first + index * each for port, each in strides.items()
        }
        own = replace(
            config,
            device=str(ranks[0]),
            gpu_memory_utilization=config.gpu_memory_utilization / sharers,
            **ports,
        )
        placements.append(Placement(name, role, own, environment))
    return placements


def _warn_of_sharing(holders: Counter[torch.device], workers: int, size: int) -> None:
    """`holders` counts the workers that have a rank on each device."""
    shared = [str(device) for device, count in holders.items() if count > 1 and device.type == "cuda"]
    if shared:
        log.warning(
            "%d workers of %d ranks need %d GPUs, so several workers share %s. They divide the memory, and "
            "each step waits for the rank whose GPU is busiest. "
            "Lower --tensor-parallel-size or the number of workers, or let --device allow more GPUs",
            workers,
            size,
            workers * size,
            ", ".join(shared),
        )


class Deployment:
    def __init__(
        self, model: str, counts: dict[Role, int], proxy: ProxyConfig, worker: WorkerConfig, logs: LogConfig
    ) -> None:
        if bool(counts["prefill"]) != bool(counts["decode"]) or not any(counts.values()):
            raise SetupError("a deployment needs both prefill and decode workers, or colocated ones")
        # --host opens the HTTP API alone. The workers are on this machine, so the rest stays on loopback.
        self._proxy = replace(proxy, control_host=proxy.control_host or LOOPBACK)
        self._proxy.check_exposure()
        if worker.advertise_host is None or worker.host == LOOPBACK:
            worker = replace(worker, host=worker.advertise_host or LOOPBACK)
        self._model, self._counts, self._worker, self._logs = model, counts, worker, logs
        self._placements = place(counts, worker, choose_devices(worker.device), torch.cuda.device_count())
        self._children: list[Child] = []
        self._signals: list[int] = []

    def run(self) -> None:
        proxy, worker = self._proxy, self._worker
        # What is wrong for all children is said once, and the weights are downloaded once.
        listen(proxy.host, proxy.port, "HTTP (--port)").close()
        read_supported(folder := locate(self._model, worker.revision, weights=False))
        if worker.tensor_parallel_size > 1:  # only then, since this imports transformers
            from p2pkv.models.config import read_config
            from p2pkv.models.shards import check_split

            check_split(read_config(folder), worker.tensor_parallel_size)
        locate(self._model, worker.revision, weights=worker.load_format != "dummy")
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                signal.signal(number, lambda number, _: self._signals.append(number))
        try:
            self._start()
            self._supervise()
        finally:
            self._end_children()

    def _start(self) -> None:
        proxy = self._proxy
        control = join_address(_reachable(proxy.control_host or LOOPBACK), proxy.control_port)
        self._children.append(Child("proxy", ["proxy", self._model], as_environment(proxy, self._logs)))
        for each in self._placements:
            log.info("starting %s on %s", each.name, each.config.device)
            environment = as_environment(each.config, self._logs) | without_user_settings(each.environment)
            self._children.append(Child(each.name, [each.role, self._model, "--proxy", control], environment))

    def _supervise(self) -> None:
        ready = False
        proxy, *workers = self._children
        while not self._signals:
            time.sleep(POLL_S)
            for child in self._children:
                if (status := child.process.poll()) is not None and (not ready or child is proxy):
                    raise SetupError(f"{child.name} exited with status {status}; its messages are above")
            for worker in workers:
                worker.revive()
            if not ready and (ready := self._is_ready()):
                print(self._banner(), flush=True)

    def _is_ready(self) -> bool:
        workers = self._status()
        links = [link for worker in workers for link in worker["links"]]
        for link in links:
            if link["state"] == "failed":
                raise SetupError(f"no transport works to {link['peer']}: {link['reason']}")
        pids = {child.process.pid for child in self._children[1:]}
        opened = sum(link["state"] == "open" for link in links)
        return (
            pids <= {worker["pid"] for worker in workers}
            and opened >= self._counts["prefill"] * self._counts["decode"]
        )

    def _status(self) -> list[dict[str, Any]]:
        proxy = self._proxy
        host = _reachable(proxy.host)
        headers = {"Authorization": f"Bearer {proxy.api_key[0]}".encode()} if proxy.api_key else {}
        try:
            with closing(http.client.HTTPConnection(host, proxy.port, timeout=2)) as connection:
                connection.request("GET", "/status", headers=headers)
                return list(json.load(connection.getresponse())["workers"])
        except OSError:
            return []

    def _banner(self) -> str:
        proxy = self._proxy
        url = f"http://{join_address(_reachable(proxy.host), proxy.port)}"
        body = {"model": proxy.model_names(self._model)[0], "prompt": "The capital of France is"}
        key = ' -H "Authorization: Bearer $P2PKV_API_KEY"' if proxy.api_key else ""
        hint = "With your key in P2PKV_API_KEY, try" if key else "Try"
        workers = ", ".join(f"{count} {role}" for role, count in self._counts.items() if count)
        return (
            f"\np2pkv is ready at {url} with {workers} (control port {proxy.control_port}). {hint}:\n\n"
            f"  curl {url}/v1/completions -H 'Content-Type: application/json'{key} "
            f"-d {shlex.quote(json.dumps(body))}\n"
        )

    def _end_children(self) -> None:
        """After SIGTERM the proxy first finishes its streams, unless another signal comes."""
        if self._signals == [signal.SIGTERM] and self._children:
            proxy = self._children[0].process
            proxy.terminate()
            deadline = time.monotonic() + self._proxy.drain_timeout + GRACE_S
            while proxy.poll() is None and len(self._signals) == 1 and time.monotonic() < deadline:
                time.sleep(POLL_S)
        stop(self._children)


def _reachable(host: str) -> str:
    return ("::1" if ":" in host else LOOPBACK) if is_wildcard(host) else host
