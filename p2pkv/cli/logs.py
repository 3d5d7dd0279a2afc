"""A daemon's log, as text or as JSON lines. A record's `fields` become keys in both."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, TextIO

from p2pkv.cli import streams


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    log_format: Annotated[Literal["text", "json"], "json writes one JSON object per line."] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], "At info, each request gets a line in the log."
    ] = "info"


class _TextFormatter(logging.Formatter):
    def __init__(self, daemon: str) -> None:
        super().__init__(f"%(asctime)s {daemon:<11} %(levelname)-7s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + "".join(fields)


class _JsonFormatter(logging.Formatter):
    def __init__(self, daemon: str) -> None:
        super().__init__()
        self._daemon = daemon

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "daemon": self._daemon,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _FlushingHandler(logging.StreamHandler[TextIO]):
    def close(self) -> None:
        """Code that is about to call `os._exit` calls `logging.shutdown`, which flushes the queues here."""
        streams.flush_queues()
        super().close()


def _formatter(daemon: str, config: LogConfig) -> logging.Formatter:
    return _JsonFormatter(daemon) if config.log_format == "json" else _TextFormatter(daemon)


def describe_dropped(daemon: str, config: LogConfig, num_lines: int) -> str:
    """The log line that says how many lines were dropped. It is written at any --log-level."""
    message = "dropped lines that could not be written"
    record = logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)
    record.fields = {"lines": num_lines}
    return _formatter(daemon, config).format(record) + "\n"


def start(daemon: str, config: LogConfig) -> None:
    handler = _FlushingHandler()
    handler.setFormatter(_formatter(daemon, config))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in "p2pkv", "p2pkv_proxy":
        logging.getLogger(package).setLevel(config.log_level.upper())


def is_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.root.handlers)
