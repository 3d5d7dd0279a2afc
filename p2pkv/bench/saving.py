"""Writes a benchmark's files, and says which one could not be written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2pkv.protocol.errors import SetupError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot save to {path}: {error.strerror}") from error


def save(path: Path, content: bytes, append: bool = False) -> None:
    """With `append`, the content becomes a new line of the file. A failure leaves no part of it behind."""
    with writing(path):
        kept_bytes = path.stat().st_size if append and path.exists() else 0
        if kept_bytes:  # vLLM ends its files without a newline, and may have written this one
            content = b"\n" + content
        file = path.open("ab" if append else "wb")
        try:
            with file:
                file.write(content)
        except OSError:
            with suppress(OSError):  # it may be a device
                os.truncate(path, kept_bytes)
            raise
