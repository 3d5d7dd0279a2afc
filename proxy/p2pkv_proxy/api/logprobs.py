"""Log-probs in the shapes of the two routes. A long list is an iterator, and is built as it is written."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from p2pkv.protocol.logprobs import PAIR, unpack

Describe = Callable[[int], tuple[str, bytes]]  # a token's name, and the bytes that it adds to a text


class Scored(NamedTuple):
    """Consecutive tokens. The first of a prompt has no record."""

    tokens: list[int]
    records: Sequence[bytes | None]
    offsets: list[int]  # where each starts in the choice's text


def for_completion(scored: Scored, describe: Describe) -> dict[str, Any]:
    return {
        "tokens": (describe(token)[0] for token in scored.tokens),
        "token_logprobs": (PAIR.unpack_from(record)[1] if record else None for record in scored.records),
        "top_logprobs": (_by_name(record, describe) if record else None for record in scored.records),
        "text_offset": scored.offsets,
    }


def _by_name(record: bytes, describe: Describe) -> dict[str, float]:
    """One position's likeliest tokens. Its own token is always listed, and last if it is not among them.

    Two tokens may have the same text. The position's own token keeps the name, or else the likelier one.
    """
    (own_token, own_logprob), *likeliest = unpack(record)
    own_name = describe(own_token)[0]
    named: dict[str, float] = {}
    for token, logprob in likeliest:
        name = describe(token)[0]
        if token != own_token and (name == own_name or name in named):
            name = f"token_id:{token}"
        named[name] = logprob
    named[own_name] = own_logprob
    return named


def for_chat(scored: Scored, describe: Describe) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, token_bytes = describe(token)
        return {"token": name, "logprob": logprob, "bytes": list(token_bytes)}

    pairs = (unpack(record) for record in scored.records if record)
    return {
        "content": (entry(*own) | {"top_logprobs": [entry(*each) for each in top]} for own, *top in pairs)
    }
