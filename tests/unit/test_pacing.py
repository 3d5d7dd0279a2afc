"""How much of a prompt gets into a step beside a stream, with the fake model and a clock of our own."""

import math

import pytest

from p2pkv.protocol.costs import CostModel
from p2pkv.protocol.requests import Beams, Request
from p2pkv.scheduling.pacing import Pacing
from tests.support.scheduler_pair import FakeWorker

COSTS = CostModel((0.001, 0.002), 0, 0, 0)  # a millisecond for each token
TPOT_S = 0.1


class PacedWorker(FakeWorker):
    def __init__(self):
        super().__init__(blocks=2000, seqs=8, budget=1000, max_model_len=2000)
        self._now = 1.0

    def run_steps(self, num_steps, step_s):
        """Returns the longest chunk."""
        lengths = []
        for _ in range(num_steps):
            step = self.scheduler.schedule(Pacing(COSTS, TPOT_S, math.inf, self._now, self._now))
            forward_input = step.forward_input()
            self.runner.forward(forward_input, step.sample_params())
            self.runner.sample(self.scheduler.sampling_input(step, set()))
            self.scheduler.update_from_output(step, self.runner.read_output())
            self._now += step_s
            lengths += [len(chunk.token_ids) for chunk in forward_input.chunks]
        return max(lengths)

    def chunk_beside_a_stream(self, step_s, **fields):
        self.scheduler.submit(Request(id="stream", prompt=[1, 2], max_tokens=100, ignore_eos=True, **fields))
        self.run_steps(5, step_s)
        self.scheduler.submit(Request(id="prompt", prompt=[3] * 1000, max_tokens=1))
        return self.run_steps(1, step_s)


@pytest.mark.parametrize("fields", [{}, {"beams": Beams([2])}], ids=["a sample", "beams"])
def test_a_stream_that_is_far_behind_its_target_gets_steps_that_are_shorter_than_it(fields):
    assert PacedWorker().chunk_beside_a_stream(TPOT_S, **fields) > 500
    assert PacedWorker().chunk_beside_a_stream(100 * TPOT_S, **fields) < 50


@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"beams": Beams([2])}], ids=["a sample", "two", "beams"])
def test_after_short_answers_a_step_borrows_no_time_from_later_tokens(fields):
    worker = PacedWorker()
    worker.scheduler.submit(Request(id="short", prompt=[4, 5], max_tokens=4, ignore_eos=True, **fields))
    worker.run_steps(4, TPOT_S)
    assert worker.scheduler.stats().is_idle
    assert worker.chunk_beside_a_stream(TPOT_S) <= 100
