"""Beam search as transformers defines it. It ranks choices, and the scheduler makes their KV follow."""

import math
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2pkv.protocol.logprobs import with_chosen_token
from p2pkv.protocol.requests import Beams
from p2pkv.scheduling.choice import Choice


class BeamCandidates(NamedTuple):
    """The best next tokens of one beam. A beam at a dead end has none."""

    tokens: list[tuple[int, float, float]]  # each token's id, its score, and its log-prob before penalties
    logprobs: bytes | None


class BeamSearch:
    """Owns one request's running and finished beams."""

    def __init__(self, params: Beams, first: Choice) -> None:
        self.params = params
        self.running = [first]
        self.finished: list[Choice] = []  # the best ones so far, best first
        self._options = first.options

    def advance(self, candidates: list[BeamCandidates]) -> list[int]:
        """Extend the running beams by one token. Returns the index of each new beam's parent."""
        widths = self.params.widths
        width = widths[min(len(self.running[0].tokens), len(widths) - 1)]
        end_token_ids = self._options.end_token_ids
        diversity_rate = self.params.diversity_rate
        # Plain tuples, because this sorts thousands of them while the GPU waits.
        ranked = sorted(
            (-(beam.score + score + diversity_rate * parent), parent, token, score, logprob)
            for parent, beam in enumerate(self.running)
            for token, score, logprob in candidates[parent].tokens
            if score > -math.inf
        )
        # This many leave `width` beams running, even if each beam's best tokens all finish it.
        num_considered = width * max(2, 1 + len(end_token_ids))

        running: list[Choice] = []
        parents: list[int] = []
        for rank, (_, parent, token, score, logprob) in enumerate(ranked[:num_considered]):
            if rank >= width and token in end_token_ids:
                continue  # only the best `width` may finish, so this one is not worth a fork
            beam = self.running[parent].fork()
            logprobs = candidates[parent].logprobs
            beam.append(token, with_chosen_token(logprobs, token, logprob) if logprobs else None)
            beam.score += score
            beam.cumulative_logprob += logprob
            if not beam.finish_reason:
                running.append(beam)
                parents.append(parent)
            elif rank < width:
                self.finished.append(beam)
            if len(running) == width:
                break
        self.running = running
        self.finished = sorted(self.finished, key=self.beam_score, reverse=True)[: widths[-1]]
        return parents

    def beam_score(self, beam: Choice) -> float:
        return beam.score / math.pow(len(beam.tokens), self.params.length_penalty)

    def unbeatable_score(self) -> float:
        """A finished beam that scores at least this much will not be displaced by a running one."""
        if not self.running:
            return -math.inf  # even a missing beam, which scores minus infinity, is final
        if self.params.early_stopping is True:
            return -sys.float_info.max  # any finished beam is final
        best_score = max(beam.score for beam in self.running)
        if self.params.early_stopping == "never":
            length = self._options.params.max_tokens
        else:
            length = len(self.running[0].tokens)
        return best_score / math.pow(length, self.params.length_penalty)


def which_are_done(searches: list[BeamSearch]) -> list[bool]:
    """For each search of a batch, whether all the beams that it will return are final."""
    widths = np.array([search.params.widths[-1] for search in searches])
    scores = np.full((len(searches), widths.max()), -np.inf)
    for row, search in enumerate(searches):
        if search.finished:
            scores[row, : len(search.finished)] = [search.beam_score(beam) for beam in search.finished]
    unbeatable = np.array([search.unbeatable_score() for search in searches])
    done: list[bool] = all_final(scores >= unbeatable[:, None], widths).tolist()
    return done


def all_final(is_final: NDArray[np.bool_], widths: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each row, whether its first `width` entries are all true. The padding after them is ignored."""
    num_leading = np.logical_and.accumulate(is_final, axis=1).sum(axis=1)
    done: NDArray[np.bool_] = num_leading >= widths
    return done
