"""How a command's process starts and exits."""

import logging
import os
import signal
import sys
import threading
import time
from functools import partial
from typing import NoReturn

from p2pkv.cli import logs, streams

# `serve` sets this to a child's name in the log. A child's standard input is a pipe from `serve`.
CHILD_NAME_VARIABLE = "P2PKV_CHILD_NAME"
GRACE_S = 10  # how long a daemon may take to exit after SIGINT

# Libraries read these when they load, so they are set before the imports. A user's own value wins.
ENVIRONMENT = {
    # OpenMP's threads otherwise spin for milliseconds after each operation, on cores that a peer needs.
    "GOMP_SPINCOUNT": "10000",
    # By default, oneDNN and torch's wrapper around it each cache 1,024 compiled matrix products, one for
    # each batch size seen. That makes a CPU worker grow by 100 MiB over its first 20,000 requests.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    "TOKENIZERS_PARALLELISM": "false",
    "PROMETHEUS_DISABLE_CREATED_SERIES": "true",
}


def set_up_command(name: str) -> None:
    """Set up a command that is not a daemon."""
    _set_environment()
    logs.start(name, logs.LogConfig())


def set_up_daemon(name: str, log_config: logs.LogConfig) -> None:
    """Set up a daemon, which survives any failure of its log but exits if any of its threads dies."""
    _set_environment()
    if log_config.log_format == "json":  # progress bars would break the one-object-per-line format
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    name = os.environ.get(CHILD_NAME_VARIABLE, name)
    streams.install_queued_outputs(partial(logs.describe_dropped, name, log_config))
    logs.start(name, log_config)
    sys.excepthook = lambda _type, error, _traceback: crash(error)
    threading.excepthook = lambda hook_args: crash(hook_args.exc_value)
    if CHILD_NAME_VARIABLE in os.environ:
        # Until the daemon installs its own handler, SIGINT ends it without a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        threading.Thread(target=_exit_with_parent, name="p2pkv-parent", daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """Exit without the interpreter's teardown, where a communicator with a frozen peer could hang."""
    try:
        streams.flush_queues()
    finally:
        os._exit(status)


def crash(error: BaseException | None) -> NoReturn:
    """Log an unhandled exception and exit. A daemon that lost a thread would still pass its probes."""
    try:
        thread = threading.current_thread().name
        logging.critical("stopping after an unexpected error in the thread %s", thread, exc_info=error)
    finally:
        exit_now(1)


def _set_environment() -> None:
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)


def _exit_with_parent() -> None:
    """Wait for standard input to close, which happens however `serve` ends, even by SIGKILL."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(GRACE_S)
    exit_now(1)
