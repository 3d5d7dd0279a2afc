"""A request whose masks are late sits out steps, with the same answer. One over budget fails alone."""

import queue
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from p2pkv.grammar.events import MasksReady
from p2pkv.grammar.grammars import Grammars
from p2pkv.grammar.masks import Masks
from p2pkv.protocol.requests import Beams, Request, Sampling
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop
from p2pkv_proxy.core.worker import QUIET_S
from tests.support import checkpoints
from tests.support.checkpoints import EOS, VOCAB, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once, wait_for
from tests.support.generation import logprobs_of, model_search, sample
from tests.support.slow_grammars import very_ambiguous, wide

PROMPT = random_prompt(19, seed=3)
PATTERN = "([a-z]{2}[0-9]){9}"


class OftenLate(Grammars):
    """Builds every mask in time, but pretends at random that a request's masks are late for a few steps."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, VOCAB, frozenset(EOS))
        self.times_late = 0
        self._late_ids = []
        self._rng = random.Random(0)

    def compile(self, request_id, grammar, emit):
        events = queue.SimpleQueue()
        super().compile(request_id, grammar, events.put)
        emit(events.get())

    def masks(self, samples, emit):
        while (masks := super().masks(samples, lambda event: None)).late:
            pass
        request_ids = sorted({request_id for request_id, matcher in samples if matcher})
        late = [request_id for request_id in request_ids if self._rng.random() < 0.4]
        for row, (request_id, _) in enumerate(samples):
            if request_id in late:
                masks.bits[row] = -1
        self.times_late += len(late)
        self._late_ids += late
        return Masks(masks.bits, set(late))

    def maybe_report_ready(self, inbox):
        if self._late_ids and self._rng.random() < 0.6:
            inbox.put(MasksReady(self._late_ids.pop(0)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_samples_beams_and_log_probs_do_not_depend_on_late_masks(
    tmp_path, tokenizer, allowed, family, device
):
    model = checkpoints.make(family, tmp_path)
    config = WorkerConfig(
        dtype="float32", block_size=8, num_blocks=16, max_num_seqs=12, max_num_batched_tokens=7
    )
    runner = load_runner(str(model), config, torch.device(device))
    runner.output_is_ready = lambda: False  # as on a GPU, the next step is launched before this one is read
    scheduler = Scheduler(runner.config)
    grammars = OftenLate(tokenizer)
    inbox = Inbox()
    outputs = []

    def report(results):
        assert not results.failures
        outputs.extend(results.outputs)

    loop = StepLoop(scheduler, runner, inbox, report, grammars=grammars)
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: /{PATTERN}/'
    sampling = Sampling(temperature=1.0, seed=9)
    scheduler.submit(Request("samples", PROMPT, 16, n=3, sampling=sampling, grammar=grammar, logprobs=0))
    scheduler.submit(Request("beams", PROMPT, 16, n=3, beams=Beams([3]), grammar=grammar))
    scheduler.submit(Request("greedy", PROMPT, 30, grammar=grammar))
    scheduler.submit(Request("plain", PROMPT, 30))
    while sum(output.last for output in outputs) < 4:
        loop.step()
        grammars.maybe_report_ready(inbox)
    while loop.step():
        pass

    def outputs_of(request_id, choice):
        return [output for output in outputs if output.request_id == request_id and output.choice == choice]

    def tokens(request_id, choice=0):
        return [token for output in outputs_of(request_id, choice) for token in output.tokens]

    mask = allowed({"regex": PATTERN})
    for choice in range(3):
        fields = {"temperature": 1.0, "seed": 9, "max_tokens": 16}
        assert tokens("samples", choice) == sample(model, PROMPT, fields, choice, allowed=mask)
    records = [output.logprobs[0] for output in outputs_of("samples", 2)]
    logprobs = [np.frombuffer(record, np.float32)[1] for record in records]
    _, expected_logprobs = logprobs_of(model, PROMPT, tokens("samples", 2))
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    beams = model_search(model, PROMPT, {"n": 3, "max_tokens": 16}, allowed=mask)
    assert [tokens("beams", choice) for choice in range(3)] == [beam.tokens for beam in beams]
    assert tokens("greedy") == sample(model, PROMPT, {"max_tokens": 30}, allowed=mask)
    assert tokens("plain") == greedy(model, PROMPT, 30)
    assert grammars.times_late > 15
    assert scheduler.counters.preemptions > 0
    assert scheduler.stats().blocks_in_use == 0
    assert scheduler.stats().state_slots_in_use == 0


@pytest.fixture(scope="module", params=PATHS[:2])
def cluster(request, tiny):
    """A prefill worker and two decode workers. On the CPU, the first of those has two ranks."""
    device, transport = request.param
    with Cluster(tiny, device=device, transport=transport) as cluster:
        cluster.start_proxy(heartbeat_timeout=30)
        cluster.start_worker("prefill")
        cluster.start_worker("decode", tensor_parallel_size=2 if device == "cpu" else 1)
        cluster.start_worker("decode")
        yield cluster.ready()
        assert cluster.metric("p2pkv_failovers_total") == 0
        assert cluster.metric("p2pkv_workers_lost_total") == 0


def test_a_request_whose_masks_are_slow_sits_out_steps_and_can_be_drained(cluster, allowed):
    _, first, second = cluster.workers
    fields = {"n": 12, "max_tokens": 80, "min_tokens": 80, "temperature": 1.0, "seed": 4}
    second.send_signal(signal.SIGSTOP)  # a quiet worker is the last choice, so the request goes to the first
    time.sleep(QUIET_S + 0.1)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(cluster.complete, PROMPT, structured_outputs={"grammar": wide(80)}, **fields)
        wait_for(lambda: cluster.status_of(first)["running"], "the request to arrive")
        second.send_signal(signal.SIGCONT)
        wait_for(lambda: cluster.status_of(first)["tokens_generated"] >= 12 * 6, "some tokens")
        status = cluster.status_of(first)
        first.send_signal(signal.SIGTERM)
        choices = reply.result()["choices"]
    assert status["steps"] > status["tokens_generated"] / 12 + 2  # late samples take a step of their own
    assert first.wait() == 0
    assert cluster.metric("p2pkv_moves_total") == 1
    letters = allowed({"regex": "[a-z]+"})
    assert choices[11]["token_ids"] == sample(cluster.model, PROMPT, fields, 11, allowed=letters)


def test_a_request_over_its_budget_is_refused_alone(cluster, tokenizer, allowed):
    (long_token,) = tokenizer.encode(" continues")
    too_slow = {"structured_outputs": {"grammar": very_ambiguous(60)}, "logit_bias": {str(long_token): 100}}
    ordinary = {"structured_outputs": {"regex": PATTERN}}
    bodies = [cluster.body(PROMPT, max_tokens=40, **fields) for fields in (too_slow, ordinary, {})]
    refused, *served = at_once(lambda body: cluster.http.post("/v1/completions", json=body), bodies)
    assert refused.status_code == 400
    assert "the grammar is too slow to follow" in refused.json()["error"]["message"]
    assert [response.json()["choices"][0]["token_ids"] for response in served] == [
        sample(cluster.model, PROMPT, {"max_tokens": 40}, allowed=allowed({"regex": PATTERN})),
        greedy(cluster.model, PROMPT, 40),
    ]
