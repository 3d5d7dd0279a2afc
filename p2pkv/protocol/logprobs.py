"""The packed form of one position's log-probs, which is called a record.

A record is a series of (token id, log-prob) pairs: first the chosen token, then the most likely ones.
The device writes this layout, and only the proxy unpacks it.
"""

import struct
from typing import Annotated

from msgspec import Meta

MAX_TOP_LOGPROBS = 20
PAIR = struct.Struct("<if")

Record = Annotated[bytes, Meta(min_length=PAIR.size, max_length=PAIR.size * (1 + MAX_TOP_LOGPROBS))]


def unpack(record: bytes) -> list[tuple[int, float]]:
    return list(PAIR.iter_unpack(record))


def with_chosen_token(record: bytes, token: int, logprob: float) -> bytes:
    """Return a copy of the record with another chosen token. The most likely tokens stay the same."""
    return PAIR.pack(token, logprob) + record[PAIR.size :]
