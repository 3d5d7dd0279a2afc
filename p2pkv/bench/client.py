"""A streaming client for benchmarks. It only timestamps bytes while it measures, and parses them later."""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from p2pkv.bench.models import fresh_prompt

NUM_WARM_UPS = 2


class Event(NamedTuple):
    """One server-sent event."""

    arrived_at: float
    num_tokens: int


@dataclass(frozen=True)
class FirstTokens:
    """The time from sending a request to its first token, and to its second."""

    first_ms: float
    second_ms: float


@dataclass
class Stream:
    """A finished response. All times are from `time.monotonic`."""

    sent_at: float
    reads: list[tuple[float, bytes]]  # the time and the data of each read from the socket
    num_expected_tokens: int

    def events(self) -> list[Event]:
        """Parse the response. Raises if it lacks tokens, so that a failure never counts as a fast run."""
        events = []
        partial_line = b""
        for arrived_at, data in self.reads:
            *lines, partial_line = (partial_line + data).split(b"\n")
            for line in lines:
                if line.startswith(b'data: {"id"'):
                    choice = json.loads(line.removeprefix(b"data: "))["choices"][0]
                    events.append(Event(arrived_at, len(choice["token_ids"])))
        if sum(event.num_tokens for event in events) != self.num_expected_tokens:
            _, last_data = self.reads[-1]
            raise RuntimeError(f"a stream ended early: {last_data[-400:]!r}")
        return events

    def token_times(self) -> list[float]:
        return [event.arrived_at for event in self.events() for _ in range(event.num_tokens)]


def gaps_ms(times: list[float]) -> list[float]:
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


class _Recorder(asyncio.Protocol):
    def __init__(self) -> None:
        self.reads: list[tuple[float, bytes]] = []
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.monotonic(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


async def stream(port: int, prompt: int | list[int], max_tokens: int) -> Stream:
    """Stream a greedy completion. `prompt` is a list of token ids, or the length of a random prompt."""
    tokens = fresh_prompt(prompt) if isinstance(prompt, int) else prompt
    return await stream_from(port, "/v1/completions", {"prompt": tokens}, max_tokens)


async def stream_from(port: int, route: str, fields: Mapping[str, object], max_tokens: int) -> Stream:
    options = {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
    body = json.dumps({**options, **fields, "max_tokens": max_tokens})
    head = f"POST {route} HTTP/1.1\r\nHost: p2pkv\r\nConnection: close\r\nContent-Length: {len(body)}"
    connection, recorder = await asyncio.get_running_loop().create_connection(_Recorder, "127.0.0.1", port)
    sent_at = time.monotonic()
    connection.write(f"{head}\r\n\r\n{body}".encode())
    await recorder.closed
    return Stream(sent_at, recorder.reads, max_tokens)


async def streams(port: int, prompts: list[int] | list[list[int]], max_tokens: int) -> list[Stream]:
    """Send all the requests at once."""
    return await asyncio.gather(*(stream(port, prompt, max_tokens) for prompt in prompts))


async def time_first_tokens(port: int, prompt_len: int, repeats: int) -> list[FirstTokens]:
    """Send requests one at a time, so that each finds the server idle."""
    results = []
    for _ in range(NUM_WARM_UPS + repeats):
        await asyncio.sleep(0.05)
        response = await stream(port, prompt_len, max_tokens=4)
        first_at, second_at, *_ = response.token_times()
        results.append(
            FirstTokens(1000 * (first_at - response.sent_at), 1000 * (second_at - response.sent_at))
        )
    return results[NUM_WARM_UPS:]
