"""A streaming client that does little while it measures: it notes when bytes come, and parses them later."""

import asyncio
import json
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from p2pkv.bench.models import fresh_prompt


@dataclass
class Stream:
    sent_at: float
    arrivals: list[tuple[float, bytes]]
    expected: int

    def events(self) -> list[tuple[float, int]]:
        """When each event came, and how many tokens it held. A short stream is an error."""
        events, pending = [], b""
        for moment, data in self.arrivals:
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b'data: {"id"'):
                    events.append((moment, len(json.loads(line[6:])["choices"][0]["token_ids"])))
        if sum(count for _, count in events) != self.expected:
            raise RuntimeError(f"a stream ended early: {self.arrivals[-1][1][-400:]!r}")
        return events

    def token_times(self) -> list[float]:
        return [moment for moment, count in self.events() for _ in range(count)]


def gaps_ms(times: list[float]) -> list[float]:
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


class _Recorder(asyncio.Protocol):
    def __init__(self) -> None:
        self.arrivals: list[tuple[float, bytes]] = []
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.arrivals.append((time.monotonic(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


async def stream(port: int, prompt: int | list[int], max_tokens: int) -> Stream:
    """A greedy completion of this prompt, or of a fresh one of this length."""
    fields: dict[str, Any] = {"prompt": fresh_prompt(prompt) if isinstance(prompt, int) else prompt}
    fields.update(max_tokens=max_tokens, temperature=0, ignore_eos=True, stream=True, return_token_ids=True)
    body = json.dumps(fields)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: p2pkv\r\nConnection: close\r\nContent-Length: {len(body)}"
    transport, recorder = await asyncio.get_running_loop().create_connection(_Recorder, "127.0.0.1", port)
    sent_at = time.monotonic()
    transport.write(f"{head}\r\n\r\n{body}".encode())
    await recorder.closed
    return Stream(sent_at, recorder.arrivals, max_tokens)


async def streams(port: int, prompts: list[int] | list[list[int]], max_tokens: int) -> list[Stream]:
    return await asyncio.gather(*(stream(port, prompt, max_tokens) for prompt in prompts))


async def one_by_one(port: int, prompt: int, repeats: int) -> list[list[float]]:
    """On an idle server: the milliseconds to the first and the second token of each request."""
    times = []
    for _ in range(2 + repeats):
        await asyncio.sleep(0.05)
        result = await stream(port, prompt, 4)
        times.append([1000 * (moment - result.sent_at) for moment in result.token_times()[:2]])
    return times[2:]
