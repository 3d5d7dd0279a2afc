"""The cost model, and its fit to a worker's steps."""

import random

import numpy as np
import pytest

from p2pkv.planner.bench_loads import varied_lengths, workload_of
from p2pkv.planner.replay import replay_simulated
from p2pkv.planner.simulation.fleet import Layout
from p2pkv.planner.simulation.worker import _Device
from p2pkv.protocol.costs import MIN_PROMPT_TOKENS, CostModel, StepShape
from p2pkv.worker.cost_fit import CostFit
from tests.support.profiles import slow_profile


def true_s(chunks):
    """A device whose small steps only read the weights."""
    num_tokens = sum(stop - start for start, stop in chunks)
    num_keys_seen = sum(sum(range(start, stop)) for start, stop in chunks if stop - start > 1)
    return max(6e-3, 24e-6 * num_tokens) + 4e-8 * sum(start for start, _ in chunks) + 1e-9 * num_keys_seen


def start_up_steps(slowdown=1):
    steps = [[(0, 1 << power)] for power in range(13)]
    for start in 64, 512, 4096:
        steps += [(start, start + 1)] * 16, [(start, start + 128)]
    return [(StepShape.of_chunks(chunks), slowdown * true_s(chunks)) for chunks in steps]


def random_step(rng):
    context_len = rng.choice([100, 1000, 8000])
    decodes = [(context_len, context_len + 1)] * rng.randint(1, 100)
    start = rng.choice([0, 0, 20000])
    return decodes + [(start, start + rng.randint(2, 3000))] * rng.randint(0, 1)


def worst_error(model, slowdown=1):
    steps = [random_step(random.Random(seed)) for seed in range(1000, 1200)]
    return max(abs(model.step_s(StepShape.of_chunks(each)) / (slowdown * true_s(each)) - 1) for each in steps)


def test_the_products_time_follows_its_curve_between_and_beyond_the_points():
    model = CostModel((5, 6, 10, 11), 0, 0, 0)
    counts = np.arange(1, 8.25, 0.25)
    expected = np.interp(counts, [1, 2, 4, 8], [5, 6, 10, 11])
    assert [model.step_s(StepShape(count)) for count in counts] == pytest.approx(expected)
    assert model.step_s(StepShape(16)) == 13


def test_a_worker_knows_its_costs_from_start_up_alone():
    assert worst_error(CostFit(start_up_steps(), 4096).model) < 0.05


def test_real_steps_correct_a_start_up_on_a_busy_machine_in_spite_of_noise_and_a_pause():
    rng = random.Random(0)
    fit = CostFit([(shape, seconds * rng.uniform(1, 3)) for shape, seconds in start_up_steps()], 4096)
    for number in range(3000):
        chunks = random_step(rng)
        fit.add_step(
            StepShape.of_chunks(chunks), 60 if number == 2000 else true_s(chunks) * rng.uniform(0.8, 1.2)
        )
        if number % 100 == 0:
            fit.refit()
    assert worst_error(fit.refit()) < 0.1


def test_a_worker_that_only_decodes_applies_its_slowdown_to_prompts_too():
    fit = CostFit(start_up_steps(), 4096)
    chunks = [(1000, 1001)] * 40
    for _ in range(5000):
        fit.add_step(StepShape.of_chunks(chunks), 2 * true_s(chunks))
    assert worst_error(fit.refit(), slowdown=2) < 0.05


def test_the_time_that_a_large_step_takes_to_launch_is_not_charged_to_the_step_before_it(monkeypatch):
    def forward(device, forward_input, samples, on_written):
        """The device begins a large step at once, but the host needs longer than a small step takes."""
        device.model = true_model
        unpatched_forward(device, forward_input, samples, on_written)
        device.model = profile.costs.model()  # what the loop believes
        if sum(len(chunk.token_ids) for chunk in forward_input.chunks) > 256:
            device.thread_time += 0.05

    steps = []
    unpatched_forward = _Device.forward
    monkeypatch.setattr(_Device, "forward", forward)
    monkeypatch.setattr(_Device, "add_step", lambda device, shape, seconds: steps.append((shape, seconds)))
    profile = slow_profile()
    true_model = CostModel(tuple(1.1 * seconds for seconds in profile.costs.products_s), 0, 1e-7, 1e-9)
    workload = workload_of(profile, 10, varied_lengths(600, 40))
    replay_simulated(profile, Layout(colocated=1, max_num_batched_tokens=512), workload, rate=2)
    assert sum(shape.num_tokens > 256 and shape.num_chunks > 1 for shape, _ in steps) > 5
    for shape, seconds in steps:  # only the model's error on a small step may move to its neighbour
        assert seconds == pytest.approx(true_model.step_s(shape), abs=0.003)


def test_a_chunk_is_shorter_the_deeper_it_is_but_a_prompt_never_starves():
    model = CostFit(start_up_steps(), 4096).model
    decodes = [(1000, 1001)] * 40
    streams = StepShape.of_chunks(decodes)
    lengths = [model.max_chunk_tokens(streams, start, 0.027, at_most=4096) for start in (0, 50000)]
    assert lengths[0] > 2 * lengths[1]
    for start, length in zip((0, 50000), lengths, strict=True):
        assert 0.025 < true_s([*decodes, (start, start + length)]) < 0.03
    assert model.max_chunk_tokens(streams, 1_000_000, 0.001, at_most=4096) == MIN_PROMPT_TOKENS
