"""Sends a workload of single requests to real daemons or to a simulated fleet, and times every token."""

import asyncio
import time
import uuid
from typing import NamedTuple

import uvloop

from p2pkv.bench import client
from p2pkv.planner.config import DEFAULT_LINK_BYTES_PER_S
from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.clients import Clients
from p2pkv.planner.simulation.fleet import Layout
from p2pkv.planner.workload import Workload
from p2pkv_proxy.core.outbox import Deliver, Fail


class Timeline(NamedTuple):
    sent_at: float
    token_times: list[float]

    @property
    def ttft_s(self) -> float:
        return self.token_times[0] - self.sent_at

    @property
    def tpot_s(self) -> float:
        """It is 0 for a single token."""
        return (self.token_times[-1] - self.token_times[0]) / max(1, len(self.token_times) - 1)


class _RecordingClients(Clients):
    timelines: dict[str, Timeline]

    def _on_action(self, action: Deliver | Fail) -> None:
        sent_at = self._streams[action.request_id].sent_at
        timeline = self.timelines.setdefault(action.request_id, Timeline(sent_at, []))
        timeline.token_times.append(self.fleet.clock.now)
        super()._on_action(action)


def replay_simulated(profile: Profile, layout: Layout, workload: Workload, rate: float) -> list[Timeline]:
    clients = _RecordingClients(profile, layout, DEFAULT_LINK_BYTES_PER_S, workload, limits_ms={})
    clients.timelines = {}
    clients.run(rate)
    return list(clients.timelines.values())


def replay_on_daemons(port: int, vocab_size: int, workload: Workload, rate: float) -> list[Timeline]:
    """Each call has a salt of its own, so it finds nothing of an earlier one in the caches."""
    # Greedy streams of a dummy model fall into the same tokens, and so into the same experts.
    options = {"cache_salt": uuid.uuid4().hex, "temperature": 1}
    requests = [request for (request,) in workload.conversations]
    prompts = [[token % vocab_size for token in each.body(is_chat=False)["prompt"]] for each in requests]

    async def send_all() -> list[client.Stream]:
        started_at = time.monotonic()
        tasks = []
        for request, prompt, offset in zip(requests, prompts, workload.offsets_at_one_per_s, strict=True):
            await asyncio.sleep(started_at + offset / rate - time.monotonic())
            fields = {"prompt": prompt, **options}
            stream = client.stream_from(port, "/v1/completions", fields, request.num_output_tokens)
            tasks.append(asyncio.ensure_future(stream))
        return await asyncio.gather(*tasks)

    return [Timeline(each.sent_at, each.token_times()) for each in uvloop.run(send_all())]
