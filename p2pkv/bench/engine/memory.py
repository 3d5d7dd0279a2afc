"""Whether a daemon grows over many requests."""

import asyncio

import torch
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row, against
from p2pkv.net.addresses import split_address

WARM_UP = 3000  # fills the prefix cache and the allocators' free lists
REQUESTS = 10000
CLIENTS = 50


def measure(device: torch.device) -> list[Row]:
    flags = ["--device", device, "--load-format", "dummy", "--num-blocks", 1024]
    with models.made_up(**models.TINY) as model, daemons.running("serve", model, *flags) as port:
        ports = {"proxy": port}
        ports |= {
            worker["role"]: split_address(worker["metrics_address"])[1] for worker in daemons.workers(port)
        }
        uvloop.run(_load(port, WARM_UP))
        before = {name: _resident_mib(each) for name, each in ports.items()}
        uvloop.run(_load(port, REQUESTS))
        return [
            against(f"{name} after {REQUESTS} requests", _resident_mib(each), "before", before[name], "MiB")
            for name, each in sorted(ports.items())
        ]


async def _load(port: int, requests: int) -> None:
    async def one_client() -> None:
        for _ in range(requests // CLIENTS):
            (await client.stream(port, 40, 4)).events()

    await asyncio.gather(*(one_client() for _ in range(CLIENTS)))


def _resident_mib(port: int) -> float:
    families = text_string_to_metric_families(daemons.get(port, "/metrics")[1].decode())
    resident = next(each for each in families if each.name == "process_resident_memory_bytes")
    return resident.samples[0].value / 2**20
