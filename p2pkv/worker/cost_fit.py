"""Fits a worker's cost model to the steps that it runs."""

import numpy as np
from numpy.typing import NDArray

from p2pkv.protocol.costs import CostModel, StepShape

Array = NDArray[np.float64]

MAX_STEPS_IN_MEAN = 32  # beyond these, a kind of step slowly forgets its older ones
FULL_WEIGHT_STEPS = 8  # a mean of this many steps counts fully
START_UP_WEIGHT = 0.1  # the steps from start-up decide only what no real step has shown
MAX_SURPRISE = 4  # a step counts as at most this many times its prediction, since a process can be paused


class CostFit:
    """Owns the mean shape and time of each kind of step. Steps are of a kind if their sizes are alike.

    So an hour of steady decoding does not outweigh one long prompt. Only the step loop calls `add_step`.
    Any thread may call `refit`, which works on a copy, and read `model`.
    """

    def __init__(self, start_up_steps: list[tuple[StepShape, float]], max_step_tokens: int) -> None:
        self._num_segments = max(1, (max_step_tokens - 1).bit_length())
        shapes = np.array([shape for shape, _ in start_up_steps], np.float64)
        self._start_up_features = self._features(shapes)
        self._start_up_s = np.array([seconds for _, seconds in start_up_steps])
        self._start_up_costs = _fit(self._start_up_features, self._start_up_s, np.ones(len(shapes)))
        self._means: dict[tuple[int, ...], tuple[float, ...]] = {}  # the shape, the time and the count
        self._has_new_steps = False
        self.model = self._as_model(self._start_up_costs)

    def add_step(self, shape: StepShape, seconds: float) -> None:
        if seconds <= 0 or not shape.num_tokens:
            return
        kind = (
            int(shape.num_tokens).bit_length(),
            int(shape.num_chunks).bit_length() // 2,
            int(shape.num_context_tokens / 1024).bit_length(),
            int(shape.num_attention_pairs / 1024).bit_length() // 2,
        )
        values = *shape, min(seconds, MAX_SURPRISE * self.model.step_s(shape))
        *means, count = self._means.get(kind) or (*values, 0)
        count = min(count + 1, MAX_STEPS_IN_MEAN)
        means = [mean + (value - mean) / count for mean, value in zip(means, values, strict=True)]
        self._means[kind] = *means, count
        self._has_new_steps = True

    def refit(self) -> CostModel:
        if not self._has_new_steps:
            return self.model
        self._has_new_steps = False
        means = np.array(list(self._means.values()))
        features = self._features(means[:, :-2])
        seconds = means[:, -2]
        weights = np.sqrt(np.minimum(1, means[:, -1] / FULL_WEIGHT_STEPS))
        # The device may be shared now, or may have been at start-up.
        slowdown = np.median(seconds / (features @ self._start_up_costs))
        costs = _fit(
            np.concatenate((features, self._start_up_features)),
            np.concatenate((seconds, slowdown * self._start_up_s)),
            np.concatenate((weights, np.full(len(self._start_up_s), START_UP_WEIGHT))),
        )
        self.model = self._as_model(costs)
        return self.model

    def _features(self, shapes: Array) -> Array:
        """A constant, the tokens in each segment of the products' curve, and the shape's other counts."""
        starts = 2.0 ** np.arange(self._num_segments)
        segments = np.clip(shapes[:, :1] / starts - 1, 0, 1)
        return np.hstack((np.ones((len(shapes), 1)), segments, shapes[:, 1:]))

    def _as_model(self, costs: Array) -> CostModel:
        *rises_s, per_chunk_s, per_context_token_s, per_attention_pair_s = costs.tolist()
        products_s = tuple(np.cumsum(rises_s).tolist())
        return CostModel(products_s, per_chunk_s, per_context_token_s, per_attention_pair_s)


def _fit(features: Array, seconds: Array, weights: Array) -> Array:
    """The costs with the least squares of the relative errors. None is negative, so more work never pays."""
    rows = features * (weights / seconds)[:, None]
    norms = np.maximum(np.linalg.norm(rows, axis=0), 1e-12)
    rows /= norms
    gram = rows.T @ rows + 1e-9 * np.eye(len(norms))
    moments = rows.T @ weights
    is_free = np.ones(len(norms), bool)
    while True:
        costs = np.zeros(len(norms))
        costs[is_free] = np.linalg.solve(gram[is_free][:, is_free], moments[is_free])
        if costs.min() >= 0:
            result: Array = costs / norms
            return result
        is_free[costs.argmin()] = False
