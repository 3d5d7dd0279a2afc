"""TLS for the HTTP API: the context that the `--ssl-*` flags describe, and a listener that uses it."""

import asyncio
import logging
import resource
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.app.config import ProxyConfig

log = logging.getLogger(__name__)

ACCEPT_RETRY_S = 1

ConnectionFactory = Callable[[], asyncio.Protocol]


def load_tls_context(config: ProxyConfig) -> ssl.SSLContext | None:
    """The server's context, or None if it speaks plain HTTP."""
    if config.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"--ssl-certfile {config.ssl_certfile}"
    if config.ssl_keyfile:
        files += f" with --ssl-keyfile {config.ssl_keyfile}"
    with _explained(f"cannot load {files} as a certificate and its private key in PEM"):
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password=_refuse_passphrase)
    if config.ssl_ca_certs:
        with _explained(f"cannot load --ssl-ca-certs {config.ssl_ca_certs}"):
            context.load_verify_locations(config.ssl_ca_certs)
        if not config.ssl_cert_reqs:
            log.warning("--ssl-ca-certs checks no client until --ssl-cert-reqs is 1 or 2")
    if config.ssl_ciphers:
        with _explained(f"cannot use --ssl-ciphers {config.ssl_ciphers}"):
            context.set_ciphers(config.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    return context


@contextmanager
def _explained(message: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{message}: {error.strerror or error.args[0]}") from error


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would otherwise ask for it on the terminal, which a daemon may not have."""
    raise SetupError("the TLS key has a passphrase; give --ssl-keyfile a key without one")


class TlsListener:
    """Owns the listening socket, and each connection until its handshake ends. Only the event loop calls it.

    The event loop's own TLS server would hide a connection until then, so clients that never finish a
    handshake could take every descriptor. Here a new handshake replaces the oldest one at a limit.
    """

    def __init__(
        self, listener: socket.socket, context: ssl.SSLContext, backlog: int, timeout_s: float
    ) -> None:
        listener.setblocking(False)
        listener.listen(backlog)
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_handshakes = min(backlog, descriptors // 8)  # half of what HTTP connections leave free
        self._listener = listener
        self._context = context
        self._timeout_s = timeout_s
        self._handshakes = OrderedDict[socket.socket, None]()  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, make_connection: ConnectionFactory) -> None:
        self._tasks.add(asyncio.create_task(self._accept(make_connection)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._listener.close()

    async def _accept(self, make_connection: ConnectionFactory) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
            except ConnectionError:  # this client has left already
                continue
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(ACCEPT_RETRY_S)
                continue
            if len(self._handshakes) >= self._max_handshakes:
                oldest, _ = self._handshakes.popitem(last=False)
                with suppress(OSError):  # it may just have ended by itself
                    oldest.shutdown(socket.SHUT_RDWR)  # its handshake then fails, which closes it
            self._handshakes[client] = None
            task = asyncio.create_task(self._shake_hands(client, make_connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _shake_hands(self, client: socket.socket, make_connection: ConnectionFactory) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                make_connection, client, ssl=self._context, ssl_handshake_timeout=self._timeout_s
            )
        except OSError as error:
            log.debug("a TLS handshake failed: %r", error)
        finally:
            self._handshakes.pop(client, None)
