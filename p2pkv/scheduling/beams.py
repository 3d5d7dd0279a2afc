"""Beam search as transformers defines it, on choices alone. The scheduler makes their KV follow."""

import math
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2pkv.protocol.logprobs import for_token
from p2pkv.protocol.requests import Beams
from p2pkv.scheduling.choice import Choice


class Continuations(NamedTuple):
    """The best next tokens of one beam. A dead beam has none."""

    candidates: list[tuple[int, float, float]]  # token, score, raw log-prob
    logprobs: bytes | None


class BeamSearch:
    def __init__(self, options: Beams, first: Choice) -> None:
        self.options, self._rules = options, first.rules
        self.live = [first]
        self.pool: list[Choice] = []  # the best finished beams, best first

    def advance(self, continuations: list[Continuations]) -> list[int]:
        """Extend the live beams by one token, and say which of the old ones each new one comes from."""
        widths, rate = self.options.widths, self.options.diversity_rate
        width = widths[min(len(self.live[0].tokens), len(widths) - 1)]
        ranked = sorted(
            (-(beam.score + score + rate * source), source, token, score, logprob)
            for source, beam in enumerate(self.live)
            for token, score, logprob in continuations[source].candidates
            if score > -math.inf
        )
        # Enough that `width` of them go on, even if each beam's best are all the tokens that end it.
        considered = ranked[: width * max(2, 1 + len(self._rules.end_ids))]
        live: list[Choice] = []
        sources: list[int] = []
        for rank, (_, source, token, score, logprob) in enumerate(considered):
            if rank >= width and token in self._rules.end_ids:
                continue  # it can enter neither the pool nor a slot, so it is not worth a fork
            beam, record = self.live[source].fork(), continuations[source].logprobs
            beam.commit(token, record and for_token(record, token, logprob))
            beam.score += score
            beam.cumulative_logprob += logprob
            if not beam.finish_reason:
                live.append(beam)
                sources.append(source)
            elif rank < width:
                self.pool.append(beam)
            if len(live) == width:
                break
        self.live = live
        self.pool = sorted(self.pool, key=self.beam_score, reverse=True)[: widths[-1]]
        return sources

    def beam_score(self, beam: Choice) -> float:
        return beam.score / math.pow(len(beam.tokens), self.options.length_penalty)

    def bar(self) -> float:
        """The score at which a place in the pool is final. An empty place scores minus infinity."""
        if not self.live:
            return -math.inf
        if self.options.early_stopping is True:
            return -sys.float_info.max
        best = max(beam.score for beam in self.live)
        hopeful = self.options.early_stopping == "never"
        length = self._rules.request.max_tokens if hopeful else len(self.live[0].tokens)
        return best / math.pow(length, self.options.length_penalty)


def ended(searches: list[BeamSearch]) -> list[bool]:
    """Which searches of a batch are over: those whose every place in the pool is final."""
    widths = np.array([search.options.widths[-1] for search in searches])
    scores = np.full((len(searches), widths.max()), -np.inf)
    for row, search in enumerate(searches):
        if search.pool:
            scores[row, : len(search.pool)] = [search.beam_score(beam) for beam in search.pool]
    bars = np.array([search.bar() for search in searches])
    over: list[bool] = all_finished(scores >= bars[:, None], widths).tolist()
    return over


def all_finished(finished: NDArray[np.bool_], widths: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Counts each row's leading finished beams, so whatever lies past a row's width does not matter."""
    over: NDArray[np.bool_] = np.logical_and.accumulate(finished, axis=1).sum(axis=1) >= widths
    return over
