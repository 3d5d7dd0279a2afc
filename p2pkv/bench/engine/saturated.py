"""`--only saturated`: the most tokens that one colocated worker gives over HTTP, with fp8 weights and KV."""

import asyncio

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row, figure

PROMPT_LEN = 1000
OUTPUT_LEN = 1000
NUM_STREAMS = 480  # an H100 has room for the KV of these at their full length
REQUESTS_PER_STREAM = 2


def measure(device: torch.device) -> list[Row]:
    """Timed from the first request to the last token, so the prompts and the last steps count too."""
    flags = ["--device", device, "--load-format", "dummy", "--quantization", "fp8", "--kv-cache-dtype", "fp8"]
    flags += ["--colocated", 1, "--max-num-seqs", NUM_STREAMS, "--gpu-memory-utilization", 0.95]
    with models.dummy_model() as model, daemons.running("serve", model, *flags) as port:
        responses = uvloop.run(_send(port))
    started_at = min(response.sent_at for response in responses)
    ended_at = max(response.token_times()[-1] for response in responses)
    name = f"fp8, colocated, {NUM_STREAMS} streams, {PROMPT_LEN} in and {OUTPUT_LEN} out"
    return [figure(name, len(responses) * OUTPUT_LEN / (ended_at - started_at), "output tokens/s")]


async def _send(port: int) -> list[client.Stream]:
    async def one_after_another() -> list[client.Stream]:
        return [await client.stream(port, PROMPT_LEN, OUTPUT_LEN) for _ in range(REQUESTS_PER_STREAM)]

    by_stream = await asyncio.gather(*(one_after_another() for _ in range(NUM_STREAMS)))
    return [response for responses in by_stream for response in responses]
