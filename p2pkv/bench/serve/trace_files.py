"""Reads a timed trace: Mooncake's JSON Lines, Azure's CSV, or either with other names for its fields."""

import logging
import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from p2pkv.bench.serve.config import TraceConfig
from p2pkv.bench.serve.files import Entry, read_json_or_csv
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

MAX_INPUT_TOKENS = 1 << 24
MOONCAKE_FLAGS = "--timed-trace-chunk-hash-size 512 --timed-trace-sec-multiplier 0.001"
# Azure's name for each of the default labels. Its "TIMESTAMP" differs only in case, which is ignored.
_AZURE_LABELS = {"input_length": "ContextTokens", "output_length": "GeneratedTokens"}

HashId = int | float | str


class TraceRow(NamedTuple):
    time_s: float  # after the trace's first request
    input_len: int
    output_len: int
    hash_ids: list[HashId]  # they name the prompt's chunks from its start, and may not reach its end


def read_trace(path: Path, config: TraceConfig) -> list[TraceRow]:
    """The rows in the order of their times."""
    rows = []
    times_are_dates = None
    with_spare_ids = []
    for entry in read_json_or_csv(path):
        time, is_date = _parse_time(entry, _find(entry, config, "timestamp"))
        if times_are_dates not in (None, is_date):
            entry.reject("has a time of another kind than the rows before it; dates and numbers do not mix")
        times_are_dates = is_date
        input_len = entry.whole_number(_find(entry, config, "input_length"), minimum=0)
        output_len = entry.whole_number(_find(entry, config, "output_length"), minimum=0)
        if input_len > MAX_INPUT_TOKENS:
            entry.reject(f"has a prompt of {input_len} tokens, and the limit is {MAX_INPUT_TOKENS}")
        hash_ids = _parse_hash_ids(entry, config, input_len)
        num_chunks = math.ceil(input_len / config.timed_trace_chunk_hash_size)
        if len(hash_ids) > num_chunks:
            with_spare_ids.append(entry.location)
        rows.append(TraceRow(time, input_len, output_len, hash_ids[:num_chunks]))

    requests = [row for row in rows if row.input_len and row.output_len]
    if not requests:
        raise SetupError(f"{path} holds no request with a prompt and an output")
    if len(requests) < len(rows):
        log.warning("left out %d rows whose prompt or output has no tokens", len(rows) - len(requests))
    if with_spare_ids:
        log.warning(
            "%d rows, such as %s, have more hash ids than their prompts need; "
            "is --timed-trace-chunk-hash-size too large?",
            len(with_spare_ids),
            with_spare_ids[0],
        )
    requests.sort(key=lambda row: row.time_s)
    start = requests[0].time_s
    return [row._replace(time_s=(row.time_s - start) * config.timed_trace_sec_multiplier) for row in requests]


def _find(entry: Entry, config: TraceConfig, field: str) -> str:
    """The entry's name for a field that every row must have."""
    label = getattr(config, f"timed_trace_label_{field}")
    name = _name_in(entry, label) or _name_in(entry, _AZURE_LABELS.get(label, label))
    if name is None:
        flag = f"--timed-trace-label-{field.replace('_', '-')}"
        entry.reject(
            f'has no "{label}"; its fields are {list(entry.fields)[:8]!s:.200}, and {flag} names one'
        )
    return name


def _name_in(entry: Entry, label: str) -> str | None:
    if label in entry.fields:
        return label
    return next((name for name in entry.fields if name.strip().lower() == label.lower()), None)


def _parse_time(entry: Entry, name: str) -> tuple[float, bool]:
    """The time, and whether it was a date. A date gives seconds, and is in UTC unless it has a zone."""
    text = str(entry.fields[name]).strip()
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text), False
    with suppress(ValueError):
        date = datetime.fromisoformat(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp(), True
    entry.reject(
        f'has "{name}": {text!r:.40}, which is neither a number nor a date like 2023-11-16 18:17:03.9'
    )


def _parse_hash_ids(entry: Entry, config: TraceConfig, input_len: int) -> list[HashId]:
    label = config.timed_trace_label_hash_ids
    is_optional = label == TraceConfig.timed_trace_label_hash_ids
    name = _name_in(entry, label) if is_optional else _find(entry, config, "hash_ids")
    hash_ids = entry.fields[name] if name else None
    if isinstance(hash_ids, str):  # a table holds the list in one cell, as in "[1, 2]"
        if "..." in hash_ids:
            entry.reject(f'has a "{name}" that was shortened with "..." when it was saved')
        hash_ids = re.findall(r"[\w.-]+", hash_ids)
    if hash_ids is None or hash_ids == []:
        return []
    if not isinstance(hash_ids, list) or not all(isinstance(each, HashId) for each in hash_ids):
        entry.reject(f'has "{name}": {hash_ids!r:.40}, which is no list of numbers or strings')
    chunk_size = config.timed_trace_chunk_hash_size
    if len(hash_ids) < input_len // chunk_size:
        entry.reject(
            f"has {len(hash_ids)} hash ids for {input_len} tokens, too few for chunks of {chunk_size}. "
            f"Mooncake's traces need {MOONCAKE_FLAGS}"
        )
    return hash_ids
