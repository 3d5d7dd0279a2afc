"""How a mixture of experts chooses its experts. Model families describe it, so this file imports no torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A token goes to the `top_k` experts with the best scores, and those scores weight their outputs.

    A selection bias, if the model has one, is added to the scores for the choice but not for the weights.
    """

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # what turns the router's logits into scores
    renormalize: bool = True  # whether the chosen scores are divided by their sum
    scale: float = 1  # of the final weights
    # Only experts of the `top_groups` best groups are chosen. A group's score is the sum of its best two.
    num_groups: int = 1
    top_groups: int = 1
