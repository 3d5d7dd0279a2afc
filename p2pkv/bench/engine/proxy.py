"""How many tokens a second the proxy can stream from a mock worker.

The reference is a bare uvicorn endpoint that sends one event for each token. A proxy that falls behind
merges tokens into fewer events, which is less work. So it is measured twice: with the mock worker at full
speed, and with the mock worker held to the bare endpoint's rate.
"""

import asyncio
import json
import multiprocessing
import os
import queue
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.responses import StreamingResponse

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row, against
from p2pkv.net.addresses import free_ports, raise_descriptor_limit
from p2pkv.protocol.control import Heartbeat, Submit, WorkerInfo, WorkerStats
from p2pkv.protocol.membership import ControlEvent, Membership, Results
from p2pkv.protocol.requests import Output
from p2pkv.worker.control import Control

NUM_STREAMS = 1000
NUM_TOKENS = 200  # in each stream


class Rate(NamedTuple):
    tokens_per_s: float
    tokens_per_event: float


def measure() -> list[Row]:
    raise_descriptor_limit()
    (port,) = free_ports(1)
    with run_in_process(_bare_server, port) as server:
        while server.is_alive() and not daemons.answers(port, "/ready"):
            time.sleep(0.1)
        bare_rate = _measure_rate(port).tokens_per_s
    rows = []
    for pace, step_s in ("flat out", 0.0), ("at the bare rate", NUM_STREAMS / bare_rate):
        (control_port,) = free_ports(1)
        with (
            models.dummy_model(**models.TINY) as model,
            run_in_process(partial(mock_worker, step_s, range(NUM_TOKENS)), control_port),
            daemons.running("proxy", model, control_port=control_port) as port,
        ):
            rate = _measure_rate(port)
        work = f"proxy, {NUM_STREAMS} streams, {pace}"
        row = against(work, rate.tokens_per_s, "bare uvicorn", bare_rate, "tokens/s")
        rows.append(row | {"tokens_per_event": rate.tokens_per_event})
    return rows


def _measure_rate(port: int) -> Rate:
    """The median of three runs."""
    _, median, _ = sorted(rate_of(client.streams(port, [8] * NUM_STREAMS, NUM_TOKENS)) for _ in range(3))
    return median


def rate_of(send_all: Coroutine[None, None, list[client.Stream]]) -> Rate:
    results = uvloop.run(send_all)
    num_tokens = NUM_STREAMS * NUM_TOKENS
    events = [event for result in results for event in result.events()]
    started_at = min(result.sent_at for result in results)
    ended_at = max(arrived_at for arrived_at, _ in events)
    return Rate(num_tokens / (ended_at - started_at), num_tokens / len(events))


@contextmanager
def run_in_process(target: Callable[[int], None], port: int) -> Iterator[multiprocessing.process.BaseProcess]:
    process = multiprocessing.get_context("spawn").Process(target=target, args=(port,), daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def mock_worker(step_s: float, tokens: Sequence[int], control_port: int) -> None:
    """A colocated worker without a model. Each step sends one report, with a token for every request."""
    info = WorkerInfo(
        id="mock",
        role="colocated",
        pid=os.getpid(),
        device="none",
        metrics_address="none",
        identity={},
        vocab_size=models.TINY["vocab_size"],
        max_model_len=4096,
        max_num_seqs=NUM_STREAMS,
        block_size=16,
        blocks_total=1 << 20,
        kv_address="127.0.0.1:1",
    )
    inbox = queue.SimpleQueue[ControlEvent]()
    membership = Membership(info.id, info.role, [f"127.0.0.1:{control_port}"], drain_timeout_s=1)
    control = Control(membership, lambda: Heartbeat(info, WorkerStats(), []), lambda: True, inbox.put)
    control.start()
    next_step_at = 0.0
    while True:
        # The first step waits for all the requests of a run, so that all the streams are open at once.
        request_ids: list[str] = []
        while len(request_ids) < NUM_STREAMS:
            event = inbox.get()
            if isinstance(event, Submit):
                request_ids.append(event.request.id)
        for position in range(NUM_TOKENS):
            time.sleep(max(0, next_step_at - time.monotonic()))
            next_step_at = time.monotonic() + step_s
            is_last = position == NUM_TOKENS - 1
            outputs = [
                Output(
                    request_id,
                    position,
                    [tokens[position]],
                    finish_reason="length" if is_last else None,
                    last=is_last,
                )
                for request_id in request_ids
            ]
            control.report(Results(outputs))


def _bare_server(port: int) -> None:
    app = FastAPI()

    async def events() -> AsyncIterator[str]:
        common_fields = {
            "id": "cmpl-" + "0" * 32,
            "object": "text_completion",
            "created": int(time.time()),
            "model": "bare",
        }
        for token in range(NUM_TOKENS):
            choice = {
                "index": 0,
                "logprobs": None,
                "finish_reason": None,
                "text": " w1",
                "token_ids": [token],
            }
            yield f"data: {json.dumps({**common_fields, 'choices': [choice]})}\n\n"
            await asyncio.sleep(0)  # the streams take turns, as they do behind a worker

    @app.post("/v1/completions")
    async def completions() -> StreamingResponse:
        return StreamingResponse(events(), media_type="text/event-stream")

    @app.get("/ready")
    async def ready() -> None:
        pass

    uvicorn.run(app, port=port, loop="uvloop", http="httptools", log_level="error", backlog=4096)
