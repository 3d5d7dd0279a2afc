"""A real model on the CPU through 1P1D, against transformers' batched `generate`."""

import statistics
import time

import torch
import uvloop
from transformers import AutoModelForCausalLM

from p2pkv.bench import client, daemons
from p2pkv.bench.models import fresh_prompt
from p2pkv.bench.report import Row, against

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS, PROMPT, OUTPUT = 16, 128, 64


def measure() -> list[Row]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ours, theirs = [], []
    with daemons.running("serve", MODEL, "--device", "cpu") as port:
        for _ in range(4):  # in turns, so that a busy machine slows both alike
            prompts = [fresh_prompt(PROMPT) for _ in range(REQUESTS)]
            start = time.monotonic()
            for result in uvloop.run(client.streams(port, prompts, OUTPUT)):
                result.events()
            ours.append(time.monotonic() - start)

            ids, start = torch.tensor(prompts), time.monotonic()
            lengths = {"min_new_tokens": OUTPUT, "max_new_tokens": OUTPUT}
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
            theirs.append(time.monotonic() - start)
    rate, their_rate = (REQUESTS * OUTPUT / statistics.median(times[1:]) for times in (ours, theirs))
    work = f"CPU, {REQUESTS} requests, {PROMPT} in, {OUTPUT} out"
    return [against(work, rate, "transformers", their_rate, "tokens/s")]
