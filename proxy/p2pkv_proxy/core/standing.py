"""The standing pairs: the prefill and decode workers whose links stay open without any traffic.

They depend only on the workers, so proxies agree on them without talking to each other. Each id is hashed
to a point, and the nearest workers pair up first. So a worker that joins or leaves changes few pairs.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from itertools import product

from p2pkv_proxy.core.worker import Capacity

IdPair = tuple[str, str]  # a prefill worker's id, and a decode worker's

# A request that only the largest workers can hold needs a link between two of them.
_MEASURES: list[Callable[[Capacity], tuple[int, ...]]] = [
    lambda capacity: (capacity.context_len, capacity.num_blocks * capacity.block_size),
    lambda capacity: (capacity.max_num_seqs,),
    lambda capacity: (capacity.has_tokenizer,),
]


def pair_up(prefill: dict[str, Capacity], decode: dict[str, Capacity]) -> list[IdPair]:
    """Give each worker a partner, and share the more numerous role evenly among the other.

    That takes max(P, D) pairs. It can take more if the largest workers differ from one measure to the next.
    """
    if not prefill or not decode:
        return []
    nearest_first = sorted(product(prefill, decode), key=_distance)
    pairs: list[IdPair] = []
    unlinked = [_largest(prefill, measure) | _largest(decode, measure) for measure in _MEASURES]
    while unlinked:
        best = max(nearest_first, key=lambda pair: sum(largest.issuperset(pair) for largest in unlinked))
        pairs.append(best)
        unlinked = [largest for largest in unlinked if not largest.issuperset(best)]

    unpaired = (prefill.keys() | decode.keys()).difference(*pairs)
    while unpaired:
        # Once a role has run out of unpaired workers, each of its workers may take one more partner a round.
        free = set(unpaired)
        for role in prefill, decode:
            if unpaired.isdisjoint(role):
                free.update(role)
        for pair in nearest_first:
            if free.issuperset(pair):
                pairs.append(pair)
                free.difference_update(pair)
                unpaired.difference_update(pair)
    return pairs


def replace_pairs(pairs: list[IdPair], is_down: Callable[[IdPair], bool]) -> list[IdPair]:
    """More pairs for each worker whose pairs are all down: its nearest partners, up to one that is not down.

    The pairs that are down stay, so that their links are tried again, and their state stays known.
    """
    prefill_ids = sorted({prefill_id for prefill_id, _ in pairs})
    decode_ids = sorted({decode_id for _, decode_id in pairs})
    served = {worker_id for pair in pairs if not is_down(pair) for worker_id in pair}
    added = []
    for worker_id in prefill_ids + decode_ids:
        if worker_id in served:
            continue
        is_prefill = worker_id in prefill_ids
        options = product([worker_id], decode_ids) if is_prefill else product(prefill_ids, [worker_id])
        for pair in sorted(options, key=_distance):
            added.append(pair)
            if not is_down(pair):
                served.update(pair)
                break
    return list(dict.fromkeys(pairs + added))


def _largest(capacities: dict[str, Capacity], measure: Callable[[Capacity], tuple[int, ...]]) -> set[str]:
    most = max(map(measure, capacities.values()))
    return {worker_id for worker_id, capacity in capacities.items() if measure(capacity) == most}


def _distance(pair: IdPair) -> tuple[int, IdPair]:
    prefill_id, decode_id = pair
    return _point(prefill_id) ^ _point(decode_id), pair


@lru_cache(4096)
def _point(worker_id: str) -> int:
    return int.from_bytes(hashlib.blake2s(worker_id.encode(), digest_size=7).digest())
