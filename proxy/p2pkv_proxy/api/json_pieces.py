"""Encodes a large reply a piece at a time, so that it never holds the GIL for long or exists whole."""

from collections.abc import Iterator
from itertools import islice

from pydantic_core import to_json

ITEMS_AT_ONCE = 64


def json_pieces(value: object) -> Iterator[bytes]:
    """Pieces that add up to `to_json(value)`. Iterators are arrays, and are read only as far as needed."""
    if isinstance(value, dict) and value:
        for index, (name, member) in enumerate(value.items()):
            yield (b"," if index else b"{") + to_json(name) + b":"
            yield from json_pieces(member)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, Iterator):
        yield b"["
        separator = b""
        while items := list(islice(value, ITEMS_AT_ONCE)):
            yield separator + to_json(items)[1:-1]
            separator = b","
        yield b"]"
    else:
        yield to_json(value)
