"""The layouts that a fleet could take, and the changes of role that lead to one.

A layout is a number of prefill workers. The rest decode, and if that number is 0 they are colocated.
"""

from collections.abc import Sequence
from typing import NamedTuple

from p2pkv.protocol.control import Role

MAX_LAYOUTS = 16  # in a large fleet, only about this many are compared, at even distances


class Member(NamedTuple):
    id: str
    role: Role
    is_free: bool  # whether this balancer may change its role
    load: float  # those with the least change first


def num_prefill(members: Sequence[Member]) -> int:
    return sum(member.role == "prefill" for member in members)


def possible_layouts(members: Sequence[Member]) -> list[int]:
    """Those in which every worker has a use. There may be none."""
    fixed_roles = [member.role for member in members if not member.is_free]
    num_free = len(members) - len(fixed_roles)
    fewest = max(fixed_roles.count("prefill"), "decode" in fixed_roles)
    most = fixed_roles.count("prefill") + num_free - ("decode" not in fixed_roles)
    if fewest == 0:
        most = max(most, 0)
    present = num_prefill(members)
    layouts = {
        *range(fewest, most, max(1, len(members) // MAX_LAYOUTS)),
        most,
        present - 1,
        present,
        present + 1,
    }
    return sorted(layout for layout in layouts if fewest <= layout <= most)


def changes_for(layout: int, members: Sequence[Member]) -> dict[str, Role]:
    """The new role of each worker that needs one. As few as possible enter or leave prefill."""
    free = [member for member in members if member.is_free]
    num_wanted = layout - num_prefill(members) + num_prefill(free)
    # Busy prefill workers are the first to stay, and idle others the first to join them.
    free.sort(key=lambda each: (0, -each.load) if each.role == "prefill" else (1, each.load))
    other_role: Role = "decode" if layout else "colocated"
    changes: dict[str, Role] = {}
    for index, member in enumerate(free):
        role: Role = "prefill" if index < num_wanted else other_role
        if role != member.role:
            changes[member.id] = role
    return changes


def describe_layout(layout: int, num_workers: int) -> str:
    return f"{layout}P{num_workers - layout}D" if layout else f"{num_workers} colocated"
