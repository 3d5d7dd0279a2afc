"""Puts the proxy together and serves it."""

import asyncio
import gc
import logging
import math
import resource
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from p2pkv.net import keys
from p2pkv.net.addresses import join_address, listen, raise_descriptor_limit
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.app.access import Access
from p2pkv_proxy.app.config import ProxyConfig
from p2pkv_proxy.app.connections import Connection, Connections
from p2pkv_proxy.app.generate import PromptHandler
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.app.preparation import Preparer
from p2pkv_proxy.app.routes import create_app
from p2pkv_proxy.app.sampling_defaults import read_sampling_defaults
from p2pkv_proxy.app.tls import TlsListener, load_tls_context
from p2pkv_proxy.chat.template import ChatTemplate
from p2pkv_proxy.chat.template_file import replace_chat_template
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from p2pkv_proxy.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 8192  # beyond --max-requests, for clients' idle connections and for probes
BACKLOG = 4096


class _Server(uvicorn.Server):
    """Runs the stages of a shutdown, on the event loop.

    uvicorn would stop listening at SIGTERM. This server listens on, so that `/ready` can fail while the open
    streams finish. The signal handler only writes `_shutdown_began_at`, and `on_tick` acts on it.
    """

    def __init__(
        self,
        settings: uvicorn.Config,
        dispatcher: Dispatcher,
        config: ProxyConfig,
        tls_listener: TlsListener | None,
    ) -> None:
        super().__init__(settings)
        self._tls_listener = tls_listener
        self._dispatcher = dispatcher
        self._shutdown_delay_s = config.shutdown_delay
        self._drain_timeout_s = config.drain_timeout
        self._shutdown_began_at = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._tls_listener:
            self._tls_listener.start(self._make_connection)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._tls_listener:
            await self._tls_listener.close()
        await super().shutdown(sockets)

    def _make_connection(self) -> asyncio.Protocol:
        return self.config.http_protocol_class(  # type: ignore[call-arg]
            config=self.config, server_state=self.server_state, app_state=self.lifespan.state
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM:
            self._shutdown_began_at = min(self._shutdown_began_at, time.monotonic())
        else:  # SIGINT skips the drain, as if its time had run out
            self._shutdown_began_at = -math.inf

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to exit."""
        await super().on_tick(counter)
        dispatcher = self._dispatcher
        elapsed_s = time.monotonic() - self._shutdown_began_at
        if elapsed_s >= 0 and not dispatcher.is_shutting_down:
            log.info("finishing the open requests, and then exiting")
            dispatcher.begin_shutdown()
        if elapsed_s >= min(self._shutdown_delay_s, self._drain_timeout_s):
            dispatcher.stop_accepting_requests()
        if elapsed_s >= self._drain_timeout_s:
            dispatcher.fail_all(ApiError(503, "the proxy shut down", code="shutting_down"))
            return True
        return not dispatcher.accepts_requests and not self._is_answering()

    def _is_answering(self) -> bool:
        """Unsent bytes count too, because a slow client may be far behind its workers."""
        state = self.server_state
        return bool(state.tasks) or any(each.transport.get_write_buffer_size() for each in state.connections)


def _connection_limit(config: ProxyConfig) -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = descriptors - descriptors // 4  # the rest are for workers, TLS handshakes and grammars' trials
    if config.max_connections is None:
        if allowed < config.max_requests:
            log.warning("`ulimit -n` is %d, which allows only %d HTTP connections", descriptors, allowed)
        return min(config.max_requests + SPARE_CONNECTIONS, allowed)
    if config.max_connections > allowed:
        raise SetupError(f"--max-connections can be at most {allowed} while `ulimit -n` is {descriptors}")
    return config.max_connections


def with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    """Preflights are answered here, before the routes' guards, because browsers send them without a key."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-Id"],
    )


def _make_preparer(model: str, model_folder: Path, tokenizer_folder: Path, config: ProxyConfig) -> Preparer:
    defaults = read_sampling_defaults(
        model_folder, config.generation_config, config.override_generation_config
    )
    tokenizer = Tokenizer(tokenizer_folder)
    if config.chat_template is not None:
        replace_chat_template(tokenizer.pretrained, config.chat_template)
    chat = ChatTemplate(
        tokenizer.pretrained, config.tool_call_parser, config.reasoning_parser, config.enable_auto_tool_choice
    )
    log.info("%s", chat.describe())
    return Preparer(config.model_names(model), tokenizer, chat, defaults)


def run_proxy(
    model: str, shape: str, model_folder: Path, tokenizer_folder: Path, config: ProxyConfig
) -> None:
    tls_context = load_tls_context(config)
    preparer = _make_preparer(model, model_folder, tokenizer_folder, config)
    identity = {"model": shape, "tokenizer": preparer.tokenizer.fingerprint}
    control_host = config.control_host or config.host
    dispatcher = Dispatcher(control_host, config.control_port, identity, config.policy(), config.max_requests)
    intake = Intake()
    handler = PromptHandler(preparer, dispatcher, intake, config.keep_alive)
    listener = listen(config.host, config.port, "HTTP (--port)")
    raise_descriptor_limit()
    connections = Connections(
        _connection_limit(config), config.read_timeout, dispatcher.metrics.count_refusal
    )
    # By default, a busy thread would make the event loop wait 5 ms for the GIL after each system call.
    sys.setswitchinterval(0.001)
    # A full collection over the objects of transformers would stall every stream.
    gc.freeze()
    # One report makes thousands of objects that die soon and hardly ever form a cycle.
    gc.set_threshold(50_000)
    access = Access(config.api_key or [], keys.cluster_key(), config.insecure)
    settings = uvicorn.Config(
        with_cors(create_app(handler, dispatcher, intake, access), config.origins()),
        loop="uvloop",
        http=partial(Connection, connections),  # type: ignore[arg-type]
        ws="none",
        backlog=BACKLOG,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=120,  # above clients' idle timeouts, so that we never close one as it is reused
        timeout_graceful_shutdown=5,
    )
    log.info("listening on %s://%s", config.scheme, join_address(config.host, config.port))
    if tls_context:
        tls_listener = TlsListener(listener, tls_context, BACKLOG, config.read_timeout)
        _Server(settings, dispatcher, config, tls_listener).run([])
    else:
        _Server(settings, dispatcher, config, None).run([listener])
