"""Encodes a large reply in pieces, so that no call holds the GIL for long, and memory never holds it all."""

from collections.abc import Iterator
from itertools import islice

from pydantic_core import to_json

ITEMS_AT_ONCE = 64


def json_pieces(value: object) -> Iterator[bytes]:
    """Pieces that add up to `to_json(value)`. An iterator becomes an array, and is read as it is written."""
    if isinstance(value, dict) and value:
        for index, (name, member) in enumerate(value.items()):
            separator = b"," if index else b"{"
            yield separator + to_json(name) + b":"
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
            yield separator + to_json(items)[1:-1]  # without its brackets
            separator = b","
        yield b"]"
    else:
        yield to_json(value)
