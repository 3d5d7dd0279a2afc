"""Log-probs in the shapes of the two routes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from p2pkv.protocol.logprobs import unpack

Describe = Callable[[int], tuple[str, bytes]]  # a token's name, and the bytes that it adds to a text


class Scored(NamedTuple):
    """Consecutive tokens. The first of a prompt has no record."""

    tokens: list[int]
    records: list[bytes | None]
    offsets: list[int]  # where each starts in the choice's text


def for_completion(scored: Scored, describe: Describe) -> dict[str, Any]:
    pairs = [unpack(record) if record else None for record in scored.records]
    return {
        "tokens": [describe(token)[0] for token in scored.tokens],
        "token_logprobs": [each[0][1] if each else None for each in pairs],
        # The token itself is always listed, and last if it is not among the likeliest.
        "top_logprobs": [
            {describe(token)[0]: logprob for token, logprob in (*each[1:], each[0])} if each else None
            for each in pairs
        ],
        "text_offset": scored.offsets,
    }


def for_chat(scored: Scored, describe: Describe) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, spelling = describe(token)
        return {"token": name, "logprob": logprob, "bytes": list(spelling)}

    pairs = [unpack(record) for record in scored.records if record]
    return {
        "content": [entry(*own) | {"top_logprobs": [entry(*each) for each in top]} for own, *top in pairs]
    }
