"""A worker's metrics port, which needs no key and so must withstand malformed and slow requests."""

import os
import resource
import socket
import time
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from p2pkv.net.addresses import split_address
from p2pkv.worker.monitoring.server import MAX_CONNECTIONS, MonitoringServer
from tests.support.cluster import Cluster, wait_for


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny) as cluster:
        yield cluster.start(0, 0, colocated=1)


@pytest.fixture
def address(cluster):
    return split_address(cluster.status()[0]["metrics_address"])


@pytest.fixture
def worker(cluster):
    return psutil.Process(cluster.workers[0].pid)


def is_ready(address):
    host, port = address
    return httpx.get(f"http://{host}:{port}/ready").status_code == 200


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /ready?probe HTTP/1.1\r\nCookie: " + b"a" * 30_000 + b"\r\n\r\n", 200),
        (b"GET /health HTTP/1.0\n\n", 200),
        (b"GET /ready HTTP/1.1\r\nCookie: " + b"a" * (1 << 20), 431),
        (b"GET /ready HTTP/1.1\r\n" + b"a: b\r\n" * (1 << 17), 431),
        (b"\xff\x00\r\n\r\n", 400),
        (b"POST /ready HTTP/1.1\r\n\r\n", 501),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 404),
    ],
    ids=["large header", "bare newlines", "huge header", "many headers", "no HTTP", "method", "route"],
)
def test_any_request_gets_a_status(address, request_bytes, status):
    with socket.create_connection(address, timeout=30) as connection:
        with suppress(ConnectionError):  # the server may answer and close before it has read everything
            connection.sendall(request_bytes)
        assert int(connection.recv(100).split()[1]) == status


def test_half_sent_requests_use_no_threads_and_few_descriptors_and_do_not_block_a_probe(address, worker):
    threads = worker.num_threads()
    descriptors = worker.num_fds()
    with ExitStack() as connections:
        for _ in range(3 * MAX_CONNECTIONS):
            connections.enter_context(socket.create_connection(address)).sendall(b"GET /rea")
        assert is_ready(address)
        assert worker.num_threads() <= threads
        assert worker.num_fds() <= descriptors + MAX_CONNECTIONS + 1
    wait_for(lambda: worker.num_fds() <= descriptors, "the connections to be closed")


def test_a_request_that_trickles_in_does_not_extend_its_deadline(monkeypatch):
    monkeypatch.setattr("p2pkv.worker.monitoring.server.TIMEOUT_S", 0.2)
    port = MonitoringServer("127.0.0.1", 0, lambda: True).port
    with socket.create_connection(("127.0.0.1", port)) as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"a")
            time.sleep(0.02)


def test_with_no_descriptor_left_it_waits_without_spinning_and_then_answers(address, worker):
    soft_limit, hard_limit = worker.rlimit(resource.RLIMIT_NOFILE)
    used = set(map(int, os.listdir(f"/proc/{worker.pid}/fd")))
    first_free = min(set(range(len(used) + 1)) - used)
    worker.rlimit(resource.RLIMIT_NOFILE, (first_free, hard_limit))
    with socket.create_connection(address, timeout=30) as connection:
        try:
            connection.sendall(b"GET /ready HTTP/1.1\r\n\r\n")
            before = cpu_seconds(worker)
            time.sleep(1)
            assert cpu_seconds(worker) - before < 0.25
        finally:
            worker.rlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
        assert connection.recv(100).startswith(b"HTTP/1.0 200")
