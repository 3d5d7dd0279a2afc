"""`POST /reset_prefix_cache` on the proxy's real app and control socket, with a hand-made worker."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest
import zmq

from p2pkv.net import keys, sockets
from p2pkv.net.addresses import free_ports
from p2pkv.protocol.control import UPLINK_SUFFIX, PeerList, Report, ResetPrefixCache, decode_to_worker
from p2pkv_proxy.app.access import Access
from p2pkv_proxy.app.routes import create_app
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from tests.support.scripted_fleet import ScriptedFleet

ROUTE = "/reset_prefix_cache"
CLUSTER_KEY = "the key of this fleet"
LOCAL = "127.0.0.1"
REMOTE = "192.0.2.1"  # only a label on a call in this process


@pytest.fixture(autouse=True)
def no_key_on_the_control_socket(monkeypatch):
    monkeypatch.delenv(keys.VARIABLE, raising=False)


@asynccontextmanager
async def proxy(access, client_host=LOCAL):
    """Gives a client that calls the app without a socket, and the control port."""
    (port,) = free_ports(1)
    dispatcher = Dispatcher(LOCAL, port, {}, Policy(heartbeat_timeout_s=1), max_requests=1)
    dispatcher.start()
    transport = httpx.ASGITransport(create_app(None, dispatcher, None, access), client=(client_host, 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://proxy") as client:
        yield client, port


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def refusal(access, client_host=LOCAL, **options):
    """There are no workers, so a call that is let through gets a 503."""

    async def call():
        async with proxy(access, client_host) as (client, _):
            return await client.post(ROUTE, **options)

    return asyncio.run(call())


@pytest.mark.parametrize(
    ("access", "client_host", "headers", "code"),
    [
        (Access(["api"], CLUSTER_KEY, False), REMOTE, bearer(CLUSTER_KEY), "no_workers"),
        (Access(["api"], CLUSTER_KEY, False), LOCAL, bearer("api"), "invalid_cluster_key"),
        (Access([], CLUSTER_KEY, True), LOCAL, {}, "invalid_cluster_key"),
        (Access(["api"], None, False), LOCAL, bearer("api"), "no_workers"),
        (Access(["api"], None, True), LOCAL, {}, "invalid_api_key"),
        (Access(["api"], None, False), REMOTE, bearer("api"), "operators_only"),
        (Access([], None, False), "::1", {}, "no_workers"),
        (Access([], None, False), LOCAL, {"Origin": "null"}, "operators_only"),
        (Access([], None, False), LOCAL, {"Forwarded": f"for={LOCAL}"}, "operators_only"),
        (Access([], None, False), LOCAL, {"X-Forwarded-For": LOCAL}, "operators_only"),
        (Access([], None, True), REMOTE, {"X-Forwarded-For": REMOTE}, "no_workers"),
    ],
)
def test_only_an_operator_may_reset(access, client_host, headers, code):
    response = refusal(access, client_host, headers=headers)
    assert response.json()["error"]["code"] == code
    assert response.status_code == {"no_workers": 503, "operators_only": 403}.get(code, 401)


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("reset_running_requests=False&reset_external=1", None),
        ("reset_running_requests=true", "reset_running_requests"),
        ("reset_external=false", "reset_external"),
        ("device=gpu", "device"),
    ],
)
def test_a_parameter_that_would_be_ignored_is_refused(query, param):
    response = refusal(Access([], None, False), params=query)
    assert response.status_code == (400 if param else 503)
    assert response.json()["error"]["param"] == param


@pytest.mark.parametrize("confirms", [True, False])
def test_the_reply_waits_for_the_worker_and_names_one_that_falls_silent(confirms):
    async def next_message(reader, message_type):
        while True:
            for _, message in reader.drain():
                if isinstance(message, message_type):
                    return message
            await asyncio.sleep(0.01)

    async def call():
        async with proxy(Access([], None, False)) as (client, port):
            address = f"{LOCAL}:{port}"
            with (
                sockets.connect(zmq.DEALER, address, None, identity=b"c") as downlink,
                sockets.connect(zmq.DEALER, address, None, identity=b"c" + UPLINK_SUFFIX) as uplink,
            ):
                reader = sockets.Reader(downlink, decode_to_worker)
                registered = asyncio.create_task(next_message(reader, PeerList))
                while not registered.done():
                    sockets.send(uplink, ScriptedFleet(c=[]).worker("c").heartbeat)
                    await asyncio.sleep(0.05)
                reply = asyncio.create_task(client.post(ROUTE))
                order = await next_message(reader, ResetPrefixCache)
                assert not reply.done()
                if confirms:
                    sockets.send(uplink, Report("c", 0, [], [], [], finished_resets=[order.id]))
                return await reply

    response = asyncio.run(asyncio.wait_for(call(), 30))
    if confirms:
        assert response.json() == {"success": True}
    else:
        assert response.status_code == 503
        assert response.json()["error"]["message"].startswith("c stopped answering")
