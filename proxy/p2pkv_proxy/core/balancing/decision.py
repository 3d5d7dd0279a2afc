"""From a snapshot of the fleet to its best layout. This changes nothing, and remembers nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from p2pkv_proxy.core.balancing.headroom import LoadModel
from p2pkv_proxy.core.balancing.roles import Member, describe_layout, num_prefill, possible_layouts

MIN_GAIN = 1.08  # in headroom, for which roles are changed
AMPLE_HEADROOM = 3  # a layout with this much stays, however much better another is
TARGET_UTILIZATION = 0.8  # of the workers that the load needs

Cause = Literal["more_prefill", "less_prefill", "missing_role"]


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
    headrooms = _headrooms(load, layouts, num_workers)
    best = max(layouts, key=headrooms.__getitem__)
    # Where no number of workers could meet the targets, more of them would not help.
    num_needed = (
        math.ceil(num_workers / headrooms[best] / TARGET_UTILIZATION) if headrooms[best] else num_workers
    )

    present = min(layouts, key=lambda layout: abs(layout - num_prefill(members)))
    if headrooms[present] >= AMPLE_HEADROOM or headrooms[best] <= MIN_GAIN * headrooms[present]:
        reason = f"{describe_layout(present, num_workers)} is the nearest layout that uses every worker"
        return Decision(present, "missing_role", reason, num_needed)
    demand = load.demand
    reason = (
        f"{describe_layout(best, num_workers)} can take {headrooms[best]:.2f} times the load, and "
        f"{describe_layout(present, num_workers)} {headrooms[present]:.2f} times; the load is "
        f"{demand.prompt_tokens:.0f} prompt and {demand.output_tokens:.0f} output tokens/s"
    )
    return Decision(best, "more_prefill" if best > present else "less_prefill", reason, num_needed)


def _headrooms(load: LoadModel, layouts: list[int], num_workers: int) -> dict[int, float]:
    """If the prompts are too long for the target in any layout, throughput decides."""
    headrooms = {layout: load.headroom(layout, num_workers - layout) for layout in layouts}
    if any(headrooms.values()) or math.isinf(load.targets.ttft_s):
        return headrooms
    return _headrooms(replace(load, targets=load.targets._replace(ttft_s=math.inf)), layouts, num_workers)
