"""Grammar bitmasks and dead ends, through the whole sampler. The bitmask's last word has unused bits."""

import numpy as np
import pytest
import torch

from p2pkv.ops import logits_processors
from p2pkv.ops.backend import ops_for
from p2pkv.protocol.requests import BAN, Bias, Penalties, Request, Sampling
from p2pkv.runner.host import InputBuffer
from p2pkv.runner.sampler import Sampler
from p2pkv.scheduling.choice import Choice, ChoiceOptions
from p2pkv.scheduling.runner_io import DEAD_END, NOT_FINITE, PenaltyArrays, SampleParams, SampleRow

VOCAB = 128_001
EOS = 7
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def bitmask_allowing(*rows):
    """Each row lists its allowed tokens. The unused bits are set too, since they may hold anything."""
    bits = np.zeros((len(rows), -(-VOCAB // 32) * 32), bool)
    bits[:, VOCAB:] = True
    for row, allowed in enumerate(rows):
        bits[row, list(allowed)] = True
    return np.packbits(bits, axis=1, bitorder="little").view(np.int32)


def sample(logits, bitmask, temperature, **options):
    """Returns the tokens and the log-probs."""
    num_rows = len(logits)
    request = Request(id="r", prompt=[1], max_tokens=9, logprobs=2, **options)
    penalties = Choice.empty(ChoiceOptions(request, frozenset([EOS]))).penalties
    row = SampleRow(num_logprobs=2)
    if penalties:
        row.penalties = PenaltyArrays(penalties.token_ids, penalties.values)
    tokens = torch.zeros(num_rows, dtype=torch.int32, device=DEVICE)
    buffer = InputBuffer()
    sampler = Sampler(ops_for(DEVICE), buffer, num_rows, DEVICE)
    buffer.allocate(0, DEVICE)
    sampler.load([SampleParams(Sampling(temperature, top_p=0.9), choice_index=0, position=1)] * num_rows)
    buffer.upload()
    results = sampler.sample(logits.to(DEVICE), [row] * num_rows, bitmask, tokens)
    return tokens.tolist(), results["logprobs"][..., 1].view(torch.float32)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_is_a_dead_end_only_if_no_token_of_the_vocabulary_is_allowed(temperature):
    allowed = [[], [0], [31], [VOCAB - 2], [VOCAB - 1], []]
    tokens, logprobs = sample(torch.randn(6, VOCAB), bitmask_allowing(*allowed), temperature)
    assert tokens == [DEAD_END, 0, 31, VOCAB - 2, VOCAB - 1, DEAD_END]
    assert logprobs.isfinite().all()


def test_a_bias_min_tokens_and_a_mask_can_together_leave_nothing():
    options = {"min_tokens": 2, "penalties": Penalties(biases=[Bias(token=5, value=BAN)])}
    tokens, _ = sample(torch.randn(2, VOCAB), bitmask_allowing([5, EOS], [5, 6, EOS]), 1.0, **options)
    assert tokens == [DEAD_END, 6]


def test_damaged_logits_are_not_taken_for_a_dead_end():
    tokens, _ = sample(torch.full((1, VOCAB), torch.nan), bitmask_allowing([3]), 0.0)
    assert tokens == [NOT_FINITE]


def test_a_dead_ends_scores_stay_finite():
    scores = torch.randn(2, VOCAB, device=DEVICE)
    logits_processors.apply_bitmask(scores, torch.from_numpy(bitmask_allowing([], [4])).to(DEVICE))
    assert logits_processors.reset_dead_ends(scores).tolist() == [True, False]
    assert scores.isfinite().sum(1).tolist() == [VOCAB, 1]
