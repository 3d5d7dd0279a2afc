"""Who may talk to the daemons, and what a client can make them do."""

import signal
import socket
import threading
import time
from contextlib import suppress

import pytest
import zmq

from p2pkv.net import sockets
from p2pkv.net.addresses import listen
from p2pkv.protocol.codec import MAX_FRAME_BYTES, encode
from p2pkv.protocol.control import Command
from tests.support.checkpoints import greedy
from tests.support.cluster import Cluster, Daemon, as_flags, wait_for

KEY = {"P2PKV_CLUSTER_KEY": "the key of this fleet\n"}  # a key that is read from a file may end in a newline
OTHER_KEY = {"P2PKV_CLUSTER_KEY": "the key of another fleet"}
NO_KEY = {"P2PKV_CLUSTER_KEY": ""}


class RecordingRelay:
    """Relays connections to a port, and keeps every byte."""

    def __init__(self, port):
        self.seen = bytearray()
        self._target_port = port
        self._listener = listen("127.0.0.1", 0, "a test")
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(("127.0.0.1", self._target_port))
            threading.Thread(target=self._relay, args=(client, server), daemon=True).start()
            threading.Thread(target=self._relay, args=(server, client), daemon=True).start()

    def _relay(self, source, target):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                target.sendall(data)


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny, KEY) as cluster:
        yield cluster.start()


def test_only_holders_of_the_key_join_or_command(cluster):
    address = f"127.0.0.1:{cluster.control_port}"
    name = cluster.status("decode")[0]["id"]
    strangers = [cluster.start_worker("decode", environment=key) for key in (OTHER_KEY, NO_KEY)]
    commands = [Daemon("drain", name, "--proxy", address, environment=key) for key in (OTHER_KEY, NO_KEY)]
    for command in commands:
        assert command.wait() == 1
        assert "P2PKV_CLUSTER_KEY" in command.log
    for stranger in strangers:
        wait_for(lambda stranger=stranger: "same P2PKV_CLUSTER_KEY" in stranger.log, "the complaint")
    assert [worker["state"] for worker in cluster.status()] == ["ready"] * 2
    for stranger in strangers:
        cluster.end(stranger)
    exit_status, _ = cluster.operate("status")
    assert exit_status == 0
    cluster.assert_parity([[5, 6, 7]], 8)


def test_without_the_key_no_frame_reaches_a_transfer_engine(cluster):
    address = cluster.status("decode")[0]["kv_address"]
    with sockets.connect(zmq.PUSH, address, None, watched=True) as stranger:
        time.sleep(0.2)  # a handshake that failed before we began to watch must be reported too
        handshakes = sockets.HandshakeMonitor(stranger)
        sockets.send(stranger, Command())
        wait_for(handshakes.failed, "the handshake to fail")
        handshakes.close()
    assert cluster.total("decode", "bad_frames") == 0


@pytest.mark.parametrize("key", [KEY, NO_KEY], ids=["with the key", "without"])
def test_the_key_hides_requests_on_the_wire(tiny, key):
    with Cluster(tiny, key) as cluster:
        cluster.start_proxy()
        cluster.ready()
        relay = RecordingRelay(cluster.control_port)
        cluster.start_worker("colocated", proxy=relay.address)
        cluster.ready().complete("hello", cache_salt="a tenant's name")
        assert (b"a tenant's name" in relay.seen) == (key is NO_KEY)

        if key is NO_KEY:
            with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
                stranger.connect(f"tcp://127.0.0.1:{cluster.control_port}")
                stranger.send(encode(Command()) + bytes(MAX_FRAME_BYTES))
            assert cluster.tokens([7, 8], max_tokens=4) == greedy(tiny, [7, 8], 4)


def test_no_header_makes_a_daemon_connect_or_names_a_request(cluster):
    with listen("127.0.0.1", 0, "a test") as bait:
        address = f"127.0.0.1:{bait.getsockname()[1]}"
        for name in "", "x" * 5000, f"___prefill_addr_{address}___decode_addr_{address}_1":
            headers = {"X-Request-Id": name, "X-Prefiller-Host-Port": address, "X-Forwarded-Host": address}
            reply = cluster.http.post(
                "/v1/completions", json=cluster.body([7, 8], max_tokens=4), headers=headers
            ).json()
            assert reply["choices"][0]["token_ids"] == greedy(cluster.model, [7, 8], 4)
            assert address not in reply["id"]
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize("wrong", [OTHER_KEY, NO_KEY], ids=["another key", "none"])
def test_workers_join_a_proxy_once_its_key_is_put_right(tiny, wrong):
    with Cluster(tiny, wrong) as cluster:
        misconfigured_proxy = cluster.start_proxy()
        worker = cluster.start_worker("colocated", environment=KEY)
        wait_for(lambda: "same P2PKV_CLUSTER_KEY" in worker.log, "the complaint")
        misconfigured_proxy.kill()
        misconfigured_proxy.wait()
        cluster.environment = KEY
        cluster.start_proxy()
        assert cluster.ready().tokens([7, 8], max_tokens=4) == greedy(tiny, [7, 8], 4)


def test_a_short_key_is_refused():
    command = Daemon("status", environment={"P2PKV_CLUSTER_KEY": "short"})
    assert command.wait() == 1
    assert "at least 16 characters" in command.log


def served_names(cluster, key):
    """The model names that `/v1/models` lists, or None if it refuses the key."""
    response = cluster.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"})
    if response.status_code == 401:
        return None
    return [model["id"] for model in response.json()["data"]]


def test_serve_accepts_each_repeated_key_and_name(tiny):
    cluster = Cluster(tiny)
    flags = {"api_key": ["old key", "new key"], "served_model_name": ["my model", "alias"], "colocated": 1}
    flags |= {"port": cluster.port, "control_port": cluster.control_port, "device": "cpu", "num_blocks": 64}
    serve = Daemon("serve", tiny, *as_flags(flags))
    try:
        wait_for(lambda: "p2pkv is ready" in serve.log or serve.poll() is not None, "the banner", 200)
        for key in "old key", "new key":
            assert served_names(cluster, key) == ["my model", "alias"]
        assert served_names(cluster, "old") is None
        cluster.http.headers["Authorization"] = "Bearer old key"
        names = [cluster.complete("a", model=name)["model"] for name in (None, "alias", "my model")]
        assert names == ["my model", "alias", "my model"]
    finally:
        serve.send_signal(signal.SIGINT)
        serve.wait()


def test_a_variable_is_one_key_or_name_with_its_spaces(tiny):
    with Cluster(tiny, {"P2PKV_API_KEY": "two  words", "P2PKV_SERVED_MODEL_NAME": "my model"}) as cluster:
        cluster.http.headers["Authorization"] = "Bearer two  words"
        cluster.start_proxy()
        cluster.ready()
        assert served_names(cluster, "two  words") == ["my model"]
        assert served_names(cluster, "two") is None
