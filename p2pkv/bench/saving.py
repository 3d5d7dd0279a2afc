"""Writes a benchmark's files, and says which one could not be written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2pkv.protocol.errors import SetupError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the `with` block into an error message that names the file."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot save to {path}: {error.strerror}") from error


def save(path: Path, content: bytes, append: bool = False) -> None:
    """Write the file, or with `append` add a line to it. A failed write leaves no partial content."""
    with writing(path):
        kept_bytes = path.stat().st_size if append and path.exists() else 0
        if kept_bytes:  # vLLM ends its files without a newline, and may have written this one
            content = b"\n" + content
        file = path.open("ab" if append else "wb")
        try:
            with file:
                file.write(content)
        except OSError:
            with suppress(OSError):  # a device such as /dev/full cannot be truncated
                os.truncate(path, kept_bytes)
            raise
