"""One position's log-probs, packed: (token id, log-prob) for its own token, then for the likeliest ones.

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


def for_token(record: bytes, token: int, logprob: float) -> bytes:
    """The same position's record, had another token been taken."""
    return PAIR.pack(token, logprob) + record[PAIR.size :]
