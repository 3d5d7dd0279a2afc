"""Finds the decodes of a step that begin with the same blocks, so that attention can read those once."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

MIN_SHARED_KEYS = 256  # a multiple of `KEY_ALIGNMENT`
# Shared prefixes cost each layer one more kernel, which takes about as long as reading this many keys.
MIN_KEYS_SAVED = 8192
# Such as a system prompt, then a document, and then a prompt that beams share. A level ends wherever one of
# its decodes parts from the others.
MAX_LEVELS = 4
KEY_ALIGNMENT = 64  # a context is cut only at multiples of this


class SharedKeys(NamedTuple):
    """A range of positions at which all of these decodes have the same KV."""

    decodes: list[int]
    start: int
    stop: int


def find_shared_keys(
    block_tables: Sequence[Sequence[int]], positions: Sequence[int], block_size: int
) -> list[SharedKeys]:
    """Takes each decode's table and position. A decode's ranges follow each other from position 0 on."""
    found: list[SharedKeys] = []
    level = [SharedKeys(list(range(len(positions))), 0, 0)]
    for _ in range(MAX_LEVELS):
        level = [each for parent in level for each in _continue(parent, block_tables, positions, block_size)]
        found += level
    num_saved = sum((len(each.decodes) - 1) * (each.stop - each.start) for each in found)
    return found if num_saved >= MIN_KEYS_SAVED else []


def _continue(
    parent: SharedKeys, block_tables: Sequence[Sequence[int]], positions: Sequence[int], block_size: int
) -> list[SharedKeys]:
    """The groups among the parent's decodes that share more.

    KV depends on every token before it. So sequences that share a block also have the same KV before that
    block, and only a range's last block need be compared.
    """
    min_stop = parent.stop + MIN_SHARED_KEYS
    last_block = (min_stop - 1) // block_size
    decodes_by_block = defaultdict[int, list[int]](list)
    for decode in parent.decodes:
        if positions[decode] >= min_stop:
            decodes_by_block[block_tables[decode][last_block]].append(decode)

    groups = []
    for decodes in decodes_by_block.values():
        if len(decodes) > 1:
            stops = range(min_stop, min(positions[decode] for decode in decodes) + 1, KEY_ALIGNMENT)
            stop = _last_shared_stop([block_tables[decode] for decode in decodes], stops, block_size)
            groups.append(SharedKeys(decodes, parent.stop, stop))
    return groups


def _last_shared_stop(block_tables: list[Sequence[int]], stops: range, block_size: int) -> int:
    """The tables are known to agree at the first of the stops."""

    def differ_at(stop: int) -> bool:
        index = (stop - 1) // block_size
        return len({table[index] for table in block_tables}) > 1

    return stops[bisect_left(stops, True, lo=1, key=differ_at) - 1]
