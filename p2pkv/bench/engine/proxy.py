"""The proxy's token rate from a mock worker, against a bare uvicorn endpoint with one event a token.

A proxy that falls behind merges tokens into fewer events. So it is measured twice: flat out, and with
the mock held to the bare endpoint's rate.
"""

import asyncio
import json
import multiprocessing
import os
import queue
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.responses import StreamingResponse

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row, against
from p2pkv.net.addresses import free_ports, raise_descriptor_limit
from p2pkv.protocol.control import Heartbeat, Submit, WorkerInfo, WorkerStats
from p2pkv.protocol.membership import ControlEvent, Membership
from p2pkv.protocol.requests import Output
from p2pkv.worker.control import Control

STREAMS = 1000
TOKENS = 200


def measure() -> list[Row]:
    raise_descriptor_limit()
    (port,) = free_ports(1)
    with _process(_bare_server, port) as server:
        while server.is_alive() and not daemons.answers(port, "/ready"):
            time.sleep(0.1)
        bare_rate, _ = _rate(port)
    rows = []
    for pace, step_s in ("flat out", 0.0), ("at the bare rate", STREAMS / bare_rate):
        (control_port,) = free_ports(1)
        with (
            models.made_up(**models.TINY) as model,
            _process(partial(_mock_worker, step_s), control_port),
            daemons.running("proxy", model, control_port=control_port) as port,
        ):
            rate, per_event = _rate(port)
        row = against(f"proxy, {STREAMS} streams, {pace}", rate, "bare uvicorn", bare_rate, "tokens/s")
        rows.append(row | {"tokens_per_event": per_event})
    return rows


def _rate(port: int) -> tuple[float, float]:
    """The median run's tokens a second, and its tokens per event."""
    runs = []
    for _ in range(3):
        results = uvloop.run(client.streams(port, [8] * STREAMS, TOKENS))
        events = [event for result in results for event in result.events()]
        elapsed = max(moment for moment, _ in events) - min(result.sent_at for result in results)
        runs.append((STREAMS * TOKENS / elapsed, STREAMS * TOKENS / len(events)))
    return sorted(runs)[1]


@contextmanager
def _process(target: Callable[[int], None], port: int) -> Iterator[multiprocessing.process.BaseProcess]:
    process = multiprocessing.get_context("spawn").Process(target=target, args=(port,), daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _mock_worker(step_s: float, control_port: int) -> None:
    """A colocated worker whose step only sleeps: one token for each request, in one report."""
    info = WorkerInfo(
        id="mock", role="colocated", pid=os.getpid(), device="none", metrics_address="none", identity={},
        kv_address="127.0.0.1:1",
        vocab_size=models.TINY["vocab_size"], max_model_len=4096, max_num_seqs=STREAMS,
        block_size=16, blocks_total=1 << 20,
    )  # fmt: skip
    inbox, positions, next_step = queue.SimpleQueue[ControlEvent](), dict[str, int](), 0.0
    membership = Membership(info.id, info.role, [f"127.0.0.1:{control_port}"], drain_timeout_s=1)
    control = Control(membership, lambda: Heartbeat(info, WorkerStats(), []), lambda: True, inbox.put)
    control.start()
    while True:
        if len(positions) < STREAMS and isinstance(event := inbox.get(), Submit):
            positions[event.request.id] = 0
        if len(positions) == STREAMS:  # so that all are open at once
            time.sleep(max(0, next_step - time.monotonic()))
            next_step = time.monotonic() + step_s
            outputs = [
                Output(
                    request=request,
                    position=at,
                    tokens=[at],
                    finish_reason="length" if at == TOKENS - 1 else None,
                    last=at == TOKENS - 1,
                )
                for request, at in positions.items()
            ]
            control.report(outputs, [], [])
            positions = {request: at + 1 for request, at in positions.items() if at + 1 < TOKENS}


def _bare_server(port: int) -> None:
    app = FastAPI()

    async def events() -> AsyncIterator[str]:
        head = {
            "id": "cmpl-" + "0" * 32,
            "object": "text_completion",
            "created": int(time.time()),
            "model": "bare",
        }
        for token in range(TOKENS):
            choice = {
                "index": 0,
                "logprobs": None,
                "finish_reason": None,
                "text": " w1",
                "token_ids": [token],
            }
            yield f"data: {json.dumps({**head, 'choices': [choice]})}\n\n"
            await asyncio.sleep(0)  # the streams take turns, as they do behind a worker

    @app.post("/v1/completions")
    async def completions() -> StreamingResponse:
        return StreamingResponse(events(), media_type="text/event-stream")

    @app.get("/ready")
    async def ready() -> None:
        pass

    uvicorn.run(app, port=port, loop="uvloop", http="httptools", log_level="error", backlog=4096)
