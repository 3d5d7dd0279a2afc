"""`--only cpu`: a real model on the CPU through 1P1D, against transformers' batched `generate`."""

import statistics
import time

import torch
import uvloop
from transformers import AutoModelForCausalLM

from p2pkv.bench import client, daemons
from p2pkv.bench.models import fresh_prompt
from p2pkv.bench.report import Row, against

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_REQUESTS = 16
PROMPT_LEN = 128
OUTPUT_LEN = 64


def measure() -> list[Row]:
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    p2pkv_times = []
    transformers_times = []
    with daemons.running("serve", MODEL, "--device", "cpu") as port:
        for _ in range(4):  # the two alternate, so that a busy machine slows both alike
            prompts = [fresh_prompt(PROMPT_LEN) for _ in range(NUM_REQUESTS)]
            start = time.monotonic()
            for response in uvloop.run(client.streams(port, prompts, OUTPUT_LEN)):
                response.events()  # raises if the request failed
            p2pkv_times.append(time.monotonic() - start)

            input_ids = torch.tensor(prompts)
            start = time.monotonic()
            reference.generate(
                input_ids,
                attention_mask=torch.ones_like(input_ids),
                do_sample=False,
                min_new_tokens=OUTPUT_LEN,
                max_new_tokens=OUTPUT_LEN,
            )
            transformers_times.append(time.monotonic() - start)
    work = f"CPU, {NUM_REQUESTS} requests, {PROMPT_LEN} in, {OUTPUT_LEN} out"
    return [
        against(
            work, _tokens_per_s(p2pkv_times), "transformers", _tokens_per_s(transformers_times), "tokens/s"
        )
    ]


def _tokens_per_s(times: list[float]) -> float:
    return NUM_REQUESTS * OUTPUT_LEN / statistics.median(times[1:])  # the first run warms up
