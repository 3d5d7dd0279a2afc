"""Formats log-probs for the two routes. The long lists are iterators, which are built as they are written."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from p2pkv.protocol.logprobs import PAIR, unpack

DescribeToken = Callable[[int], tuple[str, bytes]]  # gives a token's name and its token bytes


class ScoredTokens(NamedTuple):
    """Consecutive tokens with their log-prob records. A prompt's first token has no record."""

    tokens: list[int]
    records: Sequence[bytes | None]
    offsets: list[int]  # where each starts in the choice's text


def completion_logprobs(scored: ScoredTokens, describe: DescribeToken) -> dict[str, Any]:
    return {
        "tokens": (name for name, _ in map(describe, scored.tokens)),
        "token_logprobs": (_own_logprob(record) if record else None for record in scored.records),
        "top_logprobs": (_top_logprobs(record, describe) if record else None for record in scored.records),
        "text_offset": scored.offsets,
    }


def _own_logprob(record: bytes) -> float:
    _, logprob = PAIR.unpack_from(record)
    return float(logprob)


def _top_logprobs(record: bytes, describe: DescribeToken) -> dict[str, float]:
    """One position's likeliest tokens by name. Its own token is added at the end if it is not among them.

    Two tokens may have the same text. The position's own token keeps that name, or else the likelier one
    does. The other is named by its id.
    """
    (own_token, own_logprob), *likeliest = unpack(record)
    own_name, _ = describe(own_token)
    named: dict[str, float] = {}
    for token, logprob in likeliest:
        name, _ = describe(token)
        if token != own_token and (name == own_name or name in named):
            name = f"token_id:{token}"
        named[name] = logprob
    named[own_name] = own_logprob
    return named


def chat_logprobs(scored: ScoredTokens, describe: DescribeToken) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, token_bytes = describe(token)
        return {"token": name, "logprob": logprob, "bytes": list(token_bytes)}

    def entries() -> Iterator[dict[str, Any]]:
        for record in scored.records:
            if record:
                own, *likeliest = unpack(record)
                yield entry(*own) | {"top_logprobs": [entry(*each) for each in likeliest]}

    return {"content": entries()}
