"""Bounds what a body can become before it is parsed.

Parsing holds the GIL from start to end, and turns the three bytes `{},` into 72. So the time and the
memory that a body costs follow from how many values it has, and not from its length.
"""

from p2pkv_proxy.core.errors import ApiError, context_exceeded

MAX_BODY_BYTES = 16 << 20
MAX_VALUES = 2_200_000  # of any type; this leaves room for 2,048 prompts of 1,024 token ids
MAX_LARGE_VALUES = 250_000  # strings, arrays and objects; a field's name is a string

_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[]{},')


def check_value_counts(body: bytes, context: int | None) -> None:
    """`context` is None while no worker has said what it is."""
    if len(body) <= MAX_LARGE_VALUES:
        return
    # Without the escapes, every quote opens or closes a string.
    punctuation = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    strings = punctuation.count(b'"') // 2
    _check_count(strings, MAX_LARGE_VALUES, "strings, arrays and objects")
    structure = b"".join(punctuation.split(b'"')[::2])
    containers = structure.count(b"[") + structure.count(b"{")
    _check_count(strings + containers, MAX_LARGE_VALUES, "strings, arrays and objects")
    # Only a prompt of token ids has a reason to be such a long array.
    if context and b"," * (longest := max(context, MAX_LARGE_VALUES)) in structure:
        raise context_exceeded(context, f"the body has an array of more than {longest} values")
    _check_count(structure.count(b",") + 1, MAX_VALUES, "values")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"the body has more than {limit} JSON {what}", code="too_many_values")
