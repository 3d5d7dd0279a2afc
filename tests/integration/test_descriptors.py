"""An engine that is out of file descriptors waits for them. It does not spin, and it recovers."""

import resource
import socket
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from p2pkv.net import unix_sockets
from p2pkv.transfer import TransferError
from tests.support.nodes import Node, transfer_and_check

pytestmark = pytest.mark.skipif(not unix_sockets.AVAILABLE, reason="needs Linux")


def listeners(local):
    info = local.engine._runtime.info
    return {
        "control": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", local.engine.port)),
        "data": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", info.data_port)),
        "unix": (socket.AF_UNIX, socket.SOCK_SEQPACKET, f"\0{info.unix_socket}"),
    }


def use_up_descriptors(local):
    """The limit is so low that a connection which closes meanwhile frees no usable number."""
    local.limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (16, local.limits[1]))
    local.spare_sockets = []
    with suppress(OSError):
        while True:
            local.spare_sockets.append(socket.socket())


def free_descriptors(local):
    resource.setrlimit(resource.RLIMIT_NOFILE, local.limits)
    for each in local.spare_sockets:
        each.close()


def cores_used(node, seconds=0.6):
    process = psutil.Process(node.process.pid)
    before = process.cpu_times()
    time.sleep(seconds)
    after = process.cpu_times()
    return (after.user - before.user + after.system - before.system) / seconds


@pytest.fixture(scope="module")
def pair():
    with Node("a") as sender, Node("b") as receiver:
        assert sender.link_to(receiver).transport == "tcp"
        transfer_and_check(sender, receiver, "first", 100)
        yield sender, receiver


@pytest.mark.parametrize("listener", ["control", "data", "unix"])
def test_a_connection_that_cannot_be_accepted_costs_no_core_and_open_links_go_on(pair, listener):
    sender, receiver = pair
    family, kind, address = receiver.run(listeners)[listener]
    with ExitStack() as stack:
        receiver.run(use_up_descriptors)
        stack.callback(receiver.run, free_descriptors)
        for _ in range(2):  # an accept that was already waiting has a descriptor for the first
            stack.enter_context(socket.socket(family, kind)).connect(address)
        assert cores_used(receiver) < 0.15
        transfer_and_check(sender, receiver, f"without descriptors, {listener}", 100)
    with Node(f"after {listener}") as newcomer:
        assert newcomer.link_to(receiver).transport == "tcp"
        transfer_and_check(newcomer, receiver, "recovered", 100)


def break_the_mailbox(local):
    def fail(**_):
        raise OSError("too many open files")

    local.engine._runtime._mailbox.read = fail


def test_a_fault_that_lasts_neither_spins_the_engine_nor_stops_its_deadlines():
    with Node("a", queue_timeout=1) as node:
        node.on_engine("add_peer", "absent", node.address())
        node.run(break_the_mailbox)
        node.begin("send", "absent", "key", [0], 0, 16)
        assert cores_used(node) < 0.15
        with pytest.raises(TransferError):
            node.wait("key", timeout=10)
