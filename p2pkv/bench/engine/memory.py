"""`--only memory`: whether a daemon's resident memory grows over many requests."""

import asyncio

import torch
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row, against
from p2pkv.net.addresses import split_address

NUM_WARM_UP_REQUESTS = 3000  # fills the prefix cache and the allocators' free lists
NUM_REQUESTS = 10000
NUM_CLIENTS = 50


def measure(device: torch.device) -> list[Row]:
    flags = ["--device", device, "--load-format", "dummy", "--num-blocks", 1024]
    with models.dummy_model(**models.TINY) as model, daemons.running("serve", model, *flags) as port:
        metrics_ports = {"proxy": port}
        for worker in daemons.workers(port):
            _, metrics_ports[worker["role"]] = split_address(worker["metrics_address"])
        uvloop.run(_send_requests(port, NUM_WARM_UP_REQUESTS))
        before = {name: _resident_mib(metrics_port) for name, metrics_port in metrics_ports.items()}
        uvloop.run(_send_requests(port, NUM_REQUESTS))
        after = {name: _resident_mib(metrics_port) for name, metrics_port in metrics_ports.items()}
    return [
        against(f"{name} after {NUM_REQUESTS} requests", after[name], "before", before[name], "MiB")
        for name in sorted(after)
    ]


async def _send_requests(port: int, num_requests: int) -> None:
    async def one_client() -> None:
        for _ in range(num_requests // NUM_CLIENTS):
            response = await client.stream(port, prompt=40, max_tokens=4)
            response.events()  # raises if the request failed

    await asyncio.gather(*(one_client() for _ in range(NUM_CLIENTS)))


def _resident_mib(port: int) -> float:
    _, page = daemons.get(port, "/metrics")
    families = text_string_to_metric_families(page.decode())
    resident = next(family for family in families if family.name == "process_resident_memory_bytes")
    return resident.samples[0].value / 2**20
