"""`--only windows`: the bytes of a handoff, for a model with gpt-oss-20b's KV and little else."""

import asyncio
import json

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row, against

PROMPT_LEN = 8192
_KV_SHAPE = {"num_hidden_layers": 24, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
_FULL_BYTES_PER_TOKEN = 24 * 8 * 2 * 64 * 2  # layers, heads, K and V, head_dim, bf16
_STATUS_LAG_S = 1  # /status has the counters of each worker's last heartbeat


def measure(device: torch.device) -> list[Row]:
    flags = ["--device", device, "--load-format", "dummy", "--dtype", "bfloat16", "--num-blocks", 1024]
    config = models.TINY | _KV_SHAPE | {"model_type": "gpt_oss", "num_local_experts": 4}
    with models.dummy_model(**models.TINY) as model:
        (model / "config.json").write_text(json.dumps(config))
        with daemons.running("serve", model, *flags) as port:
            uvloop.run(_send(port))
            num_bytes = sum(worker["kv_bytes_sent"] for worker in daemons.workers(port))
    full_bytes = PROMPT_LEN * _FULL_BYTES_PER_TOKEN
    work = f"handoff of {PROMPT_LEN} tokens with sliding windows"
    return [against(work, num_bytes / 2**20, "full KV", full_bytes / 2**20, "MiB")]


async def _send(port: int) -> None:
    response = await client.stream(port, PROMPT_LEN, max_tokens=2)
    response.events()  # raises if the request failed
    await asyncio.sleep(_STATUS_LAG_S)
