"""From logits to tokens and log-probs. Each operation covers the batch, and runs only if a row needs it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.models.model import Model
from p2pkv.ops import logits_processors
from p2pkv.ops.backend import Ops
from p2pkv.ops.metadata import SamplingMetadata
from p2pkv.ops.noise import sample_key
from p2pkv.runner.host import InputBuffer, upload
from p2pkv.scheduling.runner_io import DEAD_END, ForwardInput, SampleParams, SampleRow

MIN_TEMPERATURE = 1e-5  # dividing by less can overflow, and the sample would be the greedy token anyway
PROMPT_LOGITS_ROWS = 256  # for prompt log-probs, this many tokens' logits exist at a time


class Sampler:
    def __init__(self, ops: Ops, buffer: InputBuffer, max_rows: int, device: torch.device) -> None:
        self._ops = ops
        self._device = device
        self._temperature = buffer.add_array(max_rows)
        self._top_p = buffer.add_array(max_rows)
        self._top_k = buffer.add_array(max_rows)
        self._log_min_p = buffer.add_array(max_rows)
        self._noise_keys = buffer.add_array(max_rows, 2)

    def load(self, samples: list[SampleParams]) -> None:
        """Write the rows' parameters, which are uploaded with the inputs of the forward pass."""
        temperature = self._temperature.on_host.view(np.float32)
        top_p = self._top_p.on_host.view(np.float32)
        log_min_p = self._log_min_p.on_host.view(np.float32)
        temperature[: len(samples)] = 0  # greedy rows need nothing else
        for index, sample in enumerate(samples):
            sampling = sample.sampling
            if sampling.temperature >= MIN_TEMPERATURE:
                temperature[index] = sampling.temperature
                top_p[index] = sampling.top_p
                self._top_k.on_host[index] = sampling.top_k
                log_min_p[index] = math.log(sampling.min_p) if sampling.min_p else -math.inf
                self._noise_keys.on_host[index] = sample_key(
                    sampling.seed, sample.choice_index, sample.position
                )

    def sample(
        self, logits: Tensor, rows: list[SampleRow], grammar_bitmask: NDArray[np.int32] | None, out: Tensor
    ) -> dict[str, Tensor]:
        """Write each row's token to `out`, and return the log-probs and beam candidates that were asked for.

        This may overwrite `logits`.
        """
        metadata = self._metadata(len(rows))
        max_logprobs = max((row.num_logprobs for row in rows if row.num_logprobs is not None), default=None)
        max_candidates = max(row.num_beam_candidates for row in rows)
        needs_logprobs = max_logprobs is not None or max_candidates > 0
        has_penalties = any(row.penalties for row in rows)
        bitmask = _with_allowed_tokens(grammar_bitmask, rows, vocab_size=logits.shape[1])
        may_ban_all = has_penalties or bitmask is not None
        if not needs_logprobs and not may_ban_all:
            self._ops.sample(logits, metadata, out)
            return {}

        scores = logits.float()
        logprobs = scores.log_softmax(1) if needs_logprobs else scores
        if max_candidates:
            # As in transformers, a beam's biases and penalties apply to its log-probs and not to its logits.
            is_beam = upload(np.array([row.num_beam_candidates > 0 for row in rows]), self._device)
            scores = torch.where(is_beam[:, None], logprobs, scores)
        if has_penalties:
            self._apply_penalties(scores, rows)
        if bitmask is not None:
            logits_processors.apply_bitmask(scores, upload(bitmask, self._device))
        dead_ends = logits_processors.reset_dead_ends(scores) if may_ban_all else None
        self._ops.sample(scores, metadata, out)
        if dead_ends is not None:
            out.masked_fill_(dead_ends, DEAD_END)

        results = {}
        if max_logprobs is not None:
            results["logprobs"] = logits_processors.gather_logprobs(logprobs, out, max_logprobs)
        if max_candidates:
            results["beam_candidates"] = logits_processors.beam_candidates(scores, logprobs, max_candidates)
        return results

    def _metadata(self, count: int) -> SamplingMetadata:
        return SamplingMetadata(
            temperature=self._temperature.on_device[:count].view(torch.float32),
            top_p=self._top_p.on_device[:count].view(torch.float32),
            top_k=self._top_k.on_device[:count],
            log_min_p=self._log_min_p.on_device[:count].view(torch.float32),
            noise_keys=self._noise_keys.on_device[:count],
        )

    def _apply_penalties(self, scores: Tensor, rows: list[SampleRow]) -> None:
        vocab_size = scores.shape[1]
        flat_indexes = []
        values = []
        for index, row in enumerate(rows):
            if row.penalties:
                flat_indexes.append(np.array(row.penalties.token_ids, np.int64) + index * vocab_size)
                values.append(row.penalties.values)
        logits_processors.apply_penalties(
            scores,
            upload(np.concatenate(flat_indexes), self._device),
            upload(np.concatenate(values).reshape(-1, 3), self._device),
        )


def _with_allowed_tokens(
    grammar_bitmask: NDArray[np.int32] | None, rows: list[SampleRow], vocab_size: int
) -> NDArray[np.int32] | None:
    masks = {index: row.allowed_mask for index, row in enumerate(rows) if row.allowed_mask is not None}
    if not masks:
        return grammar_bitmask
    if grammar_bitmask is None:
        bitmask = np.full((len(rows), -(-vocab_size // 32)), -1, np.int32)
    else:
        bitmask = grammar_bitmask.copy()
    for index, mask in masks.items():
        bitmask[index, : len(mask)] &= mask
        bitmask[index, len(mask) :] = 0
    return bitmask


def prompt_logprobs(model: Model, hidden: Tensor, forward_input: ForwardInput) -> Tensor:
    """The log-prob records of the chunks' targets, in order."""
    token_indexes: list[int] = []
    targets: list[int] = []
    first_token = 0
    for chunk in forward_input.chunks:
        if chunk.logprob_targets:
            token_indexes += range(first_token, first_token + len(chunk.logprob_targets))
            targets += chunk.logprob_targets
        first_token += len(chunk.token_ids)

    records = []
    table = upload(np.array([token_indexes, targets]), model.device)
    for some_indexes, some_targets in table.split(PROMPT_LOGITS_ROWS, dim=1):
        logits = hidden.new_empty(len(some_indexes), model.config.vocab_size)
        model.vocabulary.logits(hidden[some_indexes], out=logits)
        logprobs = logits.float().log_softmax(1)
        records.append(
            logits_processors.gather_logprobs(logprobs, some_targets, forward_input.num_prompt_logprobs)
        )
    return torch.cat(records)
