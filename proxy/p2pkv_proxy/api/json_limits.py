"""Counts the values of a JSON body, and refuses one with too many before it is parsed.

Parsing holds the GIL from start to end, and turns the three bytes `{},` into 72. So the time and the
memory that a body costs follow from how many values it has, and not from its length.
"""

from p2pkv_proxy.core.errors import ApiError, context_exceeded

MAX_BODY_BYTES = 16 << 20
MAX_VALUES = 2_200_000  # of any type; this leaves room for 2,048 prompts of 1,024 token ids
MAX_LARGE_VALUES = 250_000  # strings, arrays and objects; a field's name is a string

_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[]{},')


def check_value_counts(body: bytes, context_len: int | None) -> None:
    """`context_len` is None while no worker has joined."""
    if len(body) <= MAX_LARGE_VALUES:
        return
    punctuation = _without_escaped_quotes(body).translate(None, _NOT_PUNCTUATION)
    num_strings = punctuation.count(b'"') // 2
    _check_count(num_strings, MAX_LARGE_VALUES, "strings, arrays and objects")
    outside_strings = b"".join(punctuation.split(b'"')[::2])
    num_containers = outside_strings.count(b"[") + outside_strings.count(b"{")
    _check_count(num_strings + num_containers, MAX_LARGE_VALUES, "strings, arrays and objects")
    if context_len:
        # Only a prompt of token ids has a reason to be such a long array, so the error is an overflow.
        max_array_len = max(context_len, MAX_LARGE_VALUES)
        if b"," * max_array_len in outside_strings:
            raise context_exceeded(context_len, f"the body has an array of more than {max_array_len} values")
    _check_count(outside_strings.count(b",") + 1, MAX_VALUES, "values")


def num_string_bytes(body: bytes) -> int:
    """How much of a body lies in its strings."""
    return len(body) - sum(map(len, _without_escaped_quotes(body).split(b'"')[::2]))


def _without_escaped_quotes(body: bytes) -> bytes:
    """Once the escaped backslashes and quotes are gone, every quote opens or closes a string."""
    return body.replace(b"\\\\", b"").replace(b'\\"', b"")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"the body has more than {limit} JSON {what}", code="too_many_values")
