"""Real daemons that speak HTTPS, and that let web pages call them."""

import asyncio
import json
import os
import signal
import socket
import ssl
import subprocess

import httpx
import pytest
import uvloop

from p2pkv.net.addresses import free_ports, listen
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.app.config import ProxyConfig
from p2pkv_proxy.app.tls import TlsListener, load_tls_context
from tests.support.cluster import Daemon, as_flags, wait_for

PAGE = "https://page.example"  # only the value of a header
READ_TIMEOUT_S = 2


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate and its key, which serve as the server's, the client's and the authority."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.fixture(scope="module")
def trust(pem):
    return ssl.create_default_context(cafile=pem[0])


@pytest.fixture(scope="module")
def port(tiny, pem, trust):
    """The port of a proxy with no workers."""
    port, control_port = free_ports(2)
    flags = {"port": port, "control_port": control_port, "ssl_certfile": pem[0], "ssl_keyfile": pem[1]}
    flags |= {"api_key": "key", "allowed_origins": json.dumps([PAGE])}
    flags |= {"read_timeout": READ_TIMEOUT_S, "max_connections": 2, "shutdown_delay": 0}
    proxy = Daemon("proxy", tiny, *as_flags(flags))
    try:
        wait_for(lambda: "listening on https://" in proxy.log or proxy.poll() is not None, "the proxy")
        yield port
        with connect(port, trust):  # an idle client must not hold up the exit
            proxy.send_signal(signal.SIGTERM)
            assert proxy.wait() == 0
        assert "ERROR" not in proxy.log
    finally:
        proxy.kill()
        print(proxy.log)


def connect(port, trust):
    return trust.wrap_socket(socket.create_connection(("127.0.0.1", port), 20), server_hostname="127.0.0.1")


def test_an_allowed_page_may_call_the_api_but_not_the_operator_s_route(port, trust):
    with httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, headers={"Origin": PAGE}) as client:
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = client.options("/v1/completions", headers=asks)
        assert preflight.status_code == 200
        assert preflight.headers["access-control-allow-headers"] == "authorization"
        assert client.options("/v1/completions", headers=asks | {"Origin": f"{PAGE}.org"}).status_code == 400
        refused = client.get("/v1/models")
        assert refused.status_code == 401
        assert refused.headers["access-control-allow-origin"] == PAGE
        client.headers["Authorization"] = "Bearer key"
        assert client.get("/v1/models").status_code == 200
        assert client.post("/reset_prefix_cache").status_code == 403


def test_refusals_and_deadlines_hold_under_tls(port, trust):
    for request, status in (b"GET / HTTP/1.1\r\na: " + b"a" * 200_000, b"431"), (b"nonsense\r\n\r\n", b"400"):
        with connect(port, trust) as client:
            client.sendall(request)
            assert client.recv(4096).split()[1] == status
    with socket.create_connection(("127.0.0.1", port), 20) as silent, connect(port, trust) as slow:
        slow.sendall(b"GET /health HTTP/1.1\r\n")
        assert slow.recv(4096).split()[1] == b"408"
        assert silent.recv(1) == b""


def test_idle_connections_lock_nobody_out_under_tls(port, trust):
    with connect(port, trust), connect(port, trust):
        assert httpx.get(f"https://127.0.0.1:{port}/health", verify=trust).status_code == 200


def test_a_new_handshake_replaces_the_oldest_unfinished_one(pem, trust):
    async def scenario():
        listener = listen("127.0.0.1", 0, "a test")
        context = load_tls_context(ProxyConfig(ssl_certfile=pem[0], ssl_keyfile=pem[1]))
        server = TlsListener(listener, context, backlog=2, timeout_s=60)
        server.start(asyncio.Protocol)
        address = listener.getsockname()
        oldest, oldest_writer = await asyncio.open_connection(*address)
        _, second_writer = await asyncio.open_connection(*address)
        _, secure_writer = await asyncio.open_connection(*address, ssl=trust)
        assert await oldest.read() == b""
        for writer in oldest_writer, second_writer, secure_writer:
            writer.transport.abort()
        await server.close()

    uvloop.run(asyncio.wait_for(scenario(), 20))


def test_a_file_that_tls_cannot_use_is_named(pem, tmp_path):
    cert, key = pem
    locked = str(tmp_path / "locked.pem")
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked], check=True
    )
    for flags, cause in [
        ({"ssl_keyfile": None}, "its private key in PEM"),
        ({"ssl_keyfile": "missing.pem"}, "missing.pem .* No such file"),
        ({"ssl_keyfile": locked}, "has a passphrase"),
        ({"ssl_ca_certs": key}, "cannot load --ssl-ca-certs"),
        ({"ssl_ciphers": "nonsense"}, "--ssl-ciphers nonsense: No cipher"),
    ]:
        with pytest.raises(SetupError, match=cause):
            load_tls_context(ProxyConfig(**{"ssl_certfile": cert, "ssl_keyfile": key} | flags))


def test_serve_prints_a_curl_line_that_works_when_clients_need_certificates(tiny, pem, trust, tmp_path):
    cert, key = pem
    port, control_port = free_ports(2)
    flags = {"model": str(tiny), "port": port, "control-port": control_port, "colocated": 1, "device": "cpu"}
    flags |= {"ssl-certfile": cert, "ssl-keyfile": key, "ssl-ca-certs": cert, "ssl-cert-reqs": 2}
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(flags))
    serve = Daemon(
        "serve", "--config", config, "--dtype", "float", "--num-blocks", 64, "--max-model-len", "1K"
    )
    try:
        wait_for(lambda: "curl" in serve.log or serve.poll() is not None, "the banner", timeout=200)
        (curl,) = [line for line in serve.log.splitlines() if "curl" in line]
        environment = os.environ | {"CLIENT_CERT": cert, "CLIENT_KEY": key}
        reply = json.loads(subprocess.check_output(curl, shell=True, env=environment))
        assert reply["usage"]["completion_tokens"] > 0
        with pytest.raises(httpx.TransportError):
            httpx.get(f"https://127.0.0.1:{port}/health", verify=trust)
        serve.send_signal(signal.SIGINT)
        assert serve.wait() == 0
    finally:
        serve.kill()
        print(serve.log)
