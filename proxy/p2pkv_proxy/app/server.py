"""Puts the proxy together and serves it."""

import gc
import logging
import math
import resource
import signal
import sys
import time
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn

from p2pkv.net.addresses import join_address, listen, raise_descriptor_limit
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.app.config import ProxyConfig
from p2pkv_proxy.app.connections import Connection, Connections
from p2pkv_proxy.app.generate import Generator
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.app.routes import create_app
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from p2pkv_proxy.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 8192  # beyond --max-requests, for clients' idle connections and for probes


class _Server(uvicorn.Server):
    """uvicorn would stop listening at SIGTERM. We stay, so that /ready can fail while the streams finish."""

    def __init__(self, settings: uvicorn.Config, dispatcher: Dispatcher, config: ProxyConfig) -> None:
        super().__init__(settings)
        self._dispatcher = dispatcher
        self._delay_s, self._timeout_s = config.shutdown_delay, config.drain_timeout
        self._told_at = math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._told_at = min(self._told_at, time.monotonic()) if sig == signal.SIGTERM else -math.inf

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        dispatcher, waited_s = self._dispatcher, time.monotonic() - self._told_at
        if waited_s >= 0 and not dispatcher.leaving:
            log.info("finishing the open requests, and then exiting")
            dispatcher.leaving = True
        dispatcher.closed = waited_s >= min(self._delay_s, self._timeout_s)
        if waited_s >= self._timeout_s:
            dispatcher.fail_all(ApiError(503, "the proxy shut down", code="shutting_down"))
            return True
        return dispatcher.closed and not self._is_answering()

    def _is_answering(self) -> bool:
        """A slow reader may be far behind its workers."""
        state = self.server_state
        return bool(state.tasks) or any(each.transport.get_write_buffer_size() for each in state.connections)


def _connection_limit(config: ProxyConfig) -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = descriptors - descriptors // 4  # the rest are for workers and for the trials of grammars
    if config.max_connections is None:
        if most < config.max_requests:
            log.warning("`ulimit -n` is %d, which allows only %d HTTP connections", descriptors, most)
        return min(config.max_requests + SPARE_CONNECTIONS, most)
    if config.max_connections > most:
        raise SetupError(f"--max-connections can be at most {most} while `ulimit -n` is {descriptors}")
    return config.max_connections


def run_proxy(model: str, shape: str, tokenizer_folder: Path, config: ProxyConfig) -> None:
    tokenizer = Tokenizer(tokenizer_folder)
    identity, host = {"model": shape, "tokenizer": tokenizer.fingerprint}, config.control_host or config.host
    dispatcher = Dispatcher(host, config.control_port, identity, config.policy(), config.max_requests)
    intake = Intake()
    generator = Generator(config.model_names(model), tokenizer, dispatcher, intake, config.keep_alive)
    listener = listen(config.host, config.port, "HTTP (--port)")
    raise_descriptor_limit()
    connections = Connections(
        _connection_limit(config), config.read_timeout, dispatcher.metrics.count_refusal
    )
    sys.setswitchinterval(0.001)  # the event loop should not wait 5 ms for a thread after each system call
    gc.freeze()  # a full collection over transformers would stall every stream
    gc.set_threshold(50_000)  # one report makes thousands of objects that die soon, and hardly a cycle
    settings = uvicorn.Config(
        create_app(generator, dispatcher, intake, config.api_key or []),
        loop="uvloop",
        http=partial(Connection, connections),  # type: ignore[arg-type]
        ws="none",
        backlog=4096,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=120,  # longer than clients keep theirs, so that we never close one as it is reused
        timeout_graceful_shutdown=5,
    )
    log.info("listening on http://%s", join_address(config.host, config.port))
    _Server(settings, dispatcher, config).run([listener])
