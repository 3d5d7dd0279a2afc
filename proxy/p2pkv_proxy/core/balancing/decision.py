"""From a snapshot of the fleet to its best layout. This changes nothing, and remembers nothing."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

from p2pkv_proxy.core.balancing.headroom import LoadModel
from p2pkv_proxy.core.balancing.roles import (
    MAX_LAYOUTS,
    Member,
    describe_layout,
    num_prefill,
    possible_layouts,
)

MIN_GAIN = 1.08  # in headroom, for which roles are changed
AMPLE_HEADROOM = 3  # a layout with this much stays, however much better another is
TARGET_UTILIZATION = 0.8  # of the workers that the load needs
MAX_WORKERS_NEEDED = 1024

Cause = Literal["more_prefill", "less_prefill", "mixed_roles"]


class Decision(NamedTuple):
    layout: int
    cause: Cause
    reason: str
    num_workers_needed: int


def decide(members: Sequence[Member], load: LoadModel) -> Decision | None:
    """None if operators have left no layout in which every worker has a use."""
    num_workers = len(members)
    layouts = possible_layouts(members)
    if not layouts:
        return None
    headrooms = {layout: load.headroom(layout, num_workers - layout) for layout in layouts}
    best = max(layouts, key=headrooms.__getitem__)
    # Where no number of workers could meet the targets, more of them would not help.
    num_needed = _num_workers_needed(load) or num_workers

    present = min(layouts, key=lambda layout: abs(layout - num_prefill(members)))
    if headrooms[present] >= AMPLE_HEADROOM or headrooms[best] <= MIN_GAIN * headrooms[present]:
        reason = (
            f"a fleet is either split or colocated, and {describe_layout(present, num_workers)} is nearest"
        )
        return Decision(present, "mixed_roles", reason, num_needed)
    demand = load.demand
    reason = (
        f"{describe_layout(best, num_workers)} can take {headrooms[best]:.2f} times the load, and "
        f"{describe_layout(present, num_workers)} {headrooms[present]:.2f} times; the load is "
        f"{demand.prompt_tokens:.0f} prompt and {demand.output_tokens:.0f} output tokens/s"
    )
    return Decision(best, "more_prefill" if best > present else "less_prefill", reason, num_needed)


def _num_workers_needed(load: LoadModel) -> int | None:
    """The fewest that have some layout for the load. It does not depend on how many there are now."""

    def is_enough(num_workers: int) -> bool:
        layouts = range(0, num_workers, max(1, num_workers // MAX_LAYOUTS))
        return any(load.can_take(1 / TARGET_UTILIZATION, layout, num_workers - layout) for layout in layouts)

    counts = range(1, MAX_WORKERS_NEEDED + 1)
    index = bisect_left(counts, True, key=is_enough)
    return counts[index] if index < len(counts) else None
