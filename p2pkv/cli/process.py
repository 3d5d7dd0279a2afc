"""How each daemon's process starts and ends."""

import logging
import os
import signal
import sys
import threading
import time
from functools import partial
from typing import NoReturn

from p2pkv.cli import logs, streams

# Set by `serve` for its children: their name in the log. Their standard input is then a pipe from it.
CHILD_NAME = "P2PKV_CHILD_NAME"
GRACE_S = 10

# Libraries read these when they load, so they are set first. The user's own values stay.
ENVIRONMENT = {
    # OpenMP's threads otherwise spin for milliseconds after each operation, on cores that a peer needs.
    "GOMP_SPINCOUNT": "10000",
    # oneDNN, and torch's layer over it, each keep 1,024 compiled matrix products: one for each batch size
    # that has been met. A CPU worker then grows by 100 MiB over its first 20,000 requests.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    "TOKENIZERS_PARALLELISM": "false",
    "PROMETHEUS_DISABLE_CREATED_SERIES": "true",
}


def set_up(name: str) -> None:
    """For a command that runs once."""
    _set_environment()
    logs.start(name, logs.LogConfig())


def set_up_daemon(name: str, log_config: logs.LogConfig) -> None:
    """No trouble with its log stops a daemon, and the death of any of its threads does."""
    _set_environment()
    if log_config.log_format == "json":  # the bars would go between the lines
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    name = os.environ.get(CHILD_NAME, name)
    streams.never_block(partial(logs.describe_loss, name, log_config))
    logs.start(name, log_config)
    sys.excepthook = lambda _, error, __: crash(error)
    threading.excepthook = lambda death: crash(death.exc_value)
    if CHILD_NAME in os.environ:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it is up, a child that is stopped just ends
        threading.Thread(target=_follow_parent, name="p2pkv-parent", daemon=True).start()


def leave(status: int) -> NoReturn:
    """Exit without the interpreter's teardown, where a communicator with a frozen peer could hang."""
    try:
        streams.drain()
    finally:
        os._exit(status)


def crash(error: BaseException | None) -> NoReturn:
    """After an exception that nothing handled. Probes would go on passing in a daemon that lacks a thread."""
    try:
        thread = threading.current_thread().name
        logging.critical("stopping after an unexpected error in the thread %s", thread, exc_info=error)
    finally:
        leave(1)


def _set_environment() -> None:
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)


def _follow_parent() -> None:
    """The pipe closes however the parent ends, by SIGKILL too."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(GRACE_S)
    leave(1)
