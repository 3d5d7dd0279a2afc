"""One position's log-probs, packed: (token id, log-prob) for its own token, then for the likeliest ones.

The device writes this layout, and only the proxy unpacks it.
"""

import struct
from typing import Annotated

from pydantic import AfterValidator

MAX_TOP_LOGPROBS = 20
PAIR = struct.Struct("<if")


def _whole_pairs(record: bytes) -> bytes:
    if not record or len(record) % PAIR.size:
        raise ValueError("a record holds whole pairs")
    return record


Record = Annotated[bytes, AfterValidator(_whole_pairs)]


def unpack(record: bytes) -> list[tuple[int, float]]:
    return list(PAIR.iter_unpack(record))


def for_token(record: bytes, token: int, logprob: float) -> bytes:
    """The same position's record, had another token been taken."""
    return PAIR.pack(token, logprob) + record[PAIR.size :]
