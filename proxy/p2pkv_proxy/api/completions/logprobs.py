"""Formats log-probs for the two routes. The long lists are iterators, which are built as they are written."""

from collections.abc import Iterator
from typing import Any

from p2pkv.protocol.logprobs import PAIR, unpack
from p2pkv_proxy.api.adapter import DescribeToken
from p2pkv_proxy.generation.events import ScoredTokens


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


def prompt_logprobs(records: list[bytes], describe: DescribeToken) -> Iterator[dict[str, Any] | None]:
    """vLLM's form. Workers do not rank a token that is not among the likeliest, so its rank is null."""

    def entry(token: int, logprob: float, rank: int | None) -> dict[str, Any]:
        name, _ = describe(token)
        return {str(token): {"logprob": logprob, "rank": rank, "decoded_token": name}}

    yield None
    for record in records:
        own, *likeliest = unpack(record)
        entries = entry(*own, rank=None)
        for rank, (token, logprob) in enumerate(likeliest, 1):
            entries |= entry(token, logprob, rank)
        yield entries
