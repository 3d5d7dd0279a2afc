"""How each daemon's process starts and ends."""

import os
import signal
import sys
import threading
import time
from typing import NoReturn

from p2pkv.cli import logs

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


def set_up(name: str, log_config: logs.LogConfig | None = None) -> None:
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    if log_config and log_config.log_format == "json":  # the bars would go between the lines
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logs.start(os.environ.get(CHILD_NAME, name), log_config or logs.LogConfig())
    if CHILD_NAME in os.environ:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it is up, a child that is stopped just ends
        threading.Thread(target=_follow_parent, daemon=True).start()


def leave(status: int) -> NoReturn:
    """Exit without the interpreter's teardown, where a communicator with a frozen peer could hang."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _follow_parent() -> None:
    """The pipe closes however the parent ends, by SIGKILL too."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(GRACE_S)
    os._exit(1)
