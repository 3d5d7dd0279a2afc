"""Bounds what a body can become before it is parsed.

Parsing holds the GIL from start to end, and turns the three bytes `{},` into 72. So the time and the
memory that a body costs follow from how many values it has, and not from its length.
"""

from p2pkv_proxy.core.errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_VALUES = 2_500_000  # of any type; only token ids come near it
MAX_LARGE_VALUES = 500_000  # strings, arrays and objects; a field's name is a string


def check_value_counts(body: bytes) -> None:
    if len(body) <= MAX_LARGE_VALUES:
        return
    # Without the escapes, every quote opens or closes a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    large_values = unescaped.count(b'"') // 2
    if large_values <= MAX_LARGE_VALUES:
        between_strings = b"".join(unescaped.split(b'"')[::2])
        large_values += between_strings.count(b"[") + between_strings.count(b"{")
        if between_strings.count(b",") >= MAX_VALUES:
            raise ApiError(400, f"the body has more than {MAX_VALUES} JSON values", code="too_many_values")
    if large_values > MAX_LARGE_VALUES:
        message = f"the body has more than {MAX_LARGE_VALUES} JSON strings, arrays and objects"
        raise ApiError(400, message, code="too_many_values")
