"""A colocated worker's step loop in the test's own process, for one prompt."""

import struct

import pytest
import torch

from p2pkv.protocol.requests import Request
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop
from tests.support import checkpoints
from tests.support.generation import logits_of

PROMPT = checkpoints.random_prompt(150, seed=0)
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
SMALL_POOLS = {"num_blocks": 16, "max_num_seqs": 2, "max_num_batched_tokens": 100}


def load(folder, device="cpu", arithmetic=None, **flags):
    config = WorkerConfig(**{"dtype": "float32"} | flags)
    return load_runner(str(folder), config, torch.device(device), arithmetic=arithmetic)


def generate_with_logprobs(runner, num_tokens, prompt=PROMPT):
    """The greedy tokens, and the log-prob of each."""
    scheduler = Scheduler(runner.config)
    outputs = []
    loop = StepLoop(scheduler, runner, Inbox(), lambda results: outputs.extend(results.outputs))
    scheduler.submit(Request("r", prompt, num_tokens, ignore_eos=True, logprobs=0))
    while loop.step():
        pass
    assert len(outputs) == num_tokens
    return [each.tokens[0] for each in outputs], [
        struct.unpack("<if", each.logprobs[0])[1] for each in outputs
    ]


def generate(runner, num_tokens):
    tokens, _ = generate_with_logprobs(runner, num_tokens)
    return tokens


def assert_equals_transformers(folder, reference_folder=None, **flags):
    """Compare the tokens and their log-probs. Returns the runner."""
    runner = load(folder, **SMALL_POOLS, **flags)
    tokens, logprobs = generate_with_logprobs(runner, 12)
    expected = logits_of(reference_folder or folder, PROMPT + tokens[:-1])[-12:].log_softmax(1).max(1)
    assert tokens == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=2e-4)
    return runner
