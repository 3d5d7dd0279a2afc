"""Reads the entries of a JSON, JSON Lines or CSV file, each with its place for error messages."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from p2pkv.protocol.errors import SetupError

_NON_SPACE = re.compile(r"\S")
_CSV_DELIMITERS = ",;\t"


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    location: str  # such as "line 3"
    fields: dict[str, Any]

    def reject(self, problem: str) -> NoReturn:
        raise SetupError(f"{self.path}: {self.location} {problem}")

    def whole_number(self, name: str, minimum: int) -> int:
        """A file exported from a table may write 12 as "12" or 12.0."""
        value = self.fields[name]
        number = re.fullmatch(r"\s*(?P<digits>\d{1,9})(\.0{0,2})?\s*", str(value))
        if not number or int(number["digits"]) < minimum:
            kind = "positive whole number" if minimum else "whole number"
            self.reject(f'has "{name}": {value!r:.40}, which is no {kind} in plain digits')
        return int(number["digits"])


def read_json(path: Path) -> Iterator[Entry]:
    """Yield each object of a JSON array, or of JSON Lines."""
    return _json_entries(path, _read_text(path))


def read_json_or_csv(path: Path) -> Iterator[Entry]:
    text = _read_text(path)
    is_json = re.match(r"\s*[{\[]", text)
    return _json_entries(path, text) if is_json else _csv_entries(path, text)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error


def _json_entries(path: Path, text: str) -> Iterator[Entry]:
    decoder = json.JSONDecoder()
    start = 0
    end = 0
    line = 1  # the line on which `start` lies
    while next_value := _NON_SPACE.search(text, end):
        line += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is neither JSON nor JSON Lines: {error}") from error
        is_array = isinstance(value, list)
        for number, fields in enumerate(value if is_array else [value], 1):
            entry = Entry(path, f"entry {number}" if is_array else f"line {line}", fields)
            if not isinstance(fields, dict):
                entry.reject("is no JSON object")
            yield entry


def _csv_entries(path: Path, text: str) -> Iterator[Entry]:
    """The first row that is not empty names the columns."""
    first_line, _, _ = text.lstrip().partition("\n")
    delimiter = max(_CSV_DELIMITERS, key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    header_line = 0
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if not header:
                header = cells
                header_line = reader.line_num
                continue
            entry = Entry(path, f"line {reader.line_num}", dict(zip(header, cells, strict=False)))
            if any(cells[len(header) :]):
                entry.reject(
                    f"has {len(cells)} cells, but the header on line {header_line} has {len(header)}: "
                    f"{delimiter.join(header)!r:.80}"
                )
            yield entry
    except csv.Error as error:
        raise SetupError(f"{path}: line {reader.line_num} is not CSV: {error}") from error
