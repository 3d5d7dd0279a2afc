"""NCCL links that fail to open, against the real library: what they say, and what they leave behind."""

import os
import threading
import time
from typing import NamedTuple

import psutil
import pytest
import torch

from p2pkv.transfer import link_selector
from p2pkv.transfer.transports import nccl
from p2pkv.transfer.transports.endpoint import LinkError
from tests.support.cluster import wait_for
from tests.support.nodes import Node, transfer_and_check

pytestmark = pytest.mark.gpu


@pytest.fixture
def pair():
    with Node("a", device="cuda", transport="nccl") as sender, Node("b", device="cuda") as receiver:
        yield sender, receiver


class Resources(NamedTuple):
    threads: int
    descriptors: int


def resources(node):
    process = psutil.Process(node.process.pid)
    return Resources(process.num_threads(), process.num_fds())


def retry_after(_, seconds):
    link_selector.RETRY_S = seconds


def retry_now(local):
    local.engine._peers["b"]._sending._link_selector.retry_at = 0


def claim_another_version(local):
    local.attempts = 0

    def version():
        local.attempts += 1
        return "2.1.0"

    nccl.version = version


def attempts(local):
    return local.attempts


def nccl_version(_):
    return ".".join(map(str, torch.cuda.nccl.version()))


def test_a_refused_link_names_both_versions_and_its_retries_leak_nothing(pair):
    sender, receiver = pair
    sender.run(claim_another_version)
    sender.run(retry_after, 0)
    link = sender.link_to(receiver)
    assert f"sender has NCCL 2.1.0 and the receiver has NCCL {receiver.run(nccl_version)}" in link.reason
    wait_for(lambda: sender.run(attempts) >= 3, "the first retries")
    before = [resources(node) for node in pair]
    wait_for(lambda: sender.run(attempts) >= 15, "more retries")
    sender.run(retry_after, 3600)
    for node, (threads, descriptors) in zip(pair, before, strict=True):
        wait_for(lambda: resources(node).threads <= threads, "the link's threads to end")  # noqa: B023
        assert resources(node).descriptors <= descriptors


def give_up_instead_of(local, endpoint_class, method):
    """The other end is left waiting inside NCCL for a second."""

    def give_up(*_):
        time.sleep(1)
        raise LinkError("this end gave up")

    original = getattr(endpoint_class, method)
    local.undo_patch = lambda: setattr(endpoint_class, method, original)
    setattr(endpoint_class, method, give_up)


def repair(local):
    local.undo_patch()


def has_no_link_threads(_):
    return all(thread.name != "p2pkv-nccl" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("endpoint_class", "method"),
    [
        (nccl.NcclSendEndpoint, "connect"),
        (nccl.NcclReceiveEndpoint, "connect"),
        (nccl.NcclReceiveEndpoint, "receive"),
    ],
    ids=["the sender never joins", "the receiver never joins", "the first send is never received"],
)
def test_an_end_that_waits_inside_nccl_is_aborted_and_keeps_no_thread(pair, endpoint_class, method):
    sender, receiver = pair
    quitter = sender if endpoint_class is nccl.NcclSendEndpoint else receiver

    def threads_after_the_abort():
        time.sleep(2)
        for node in pair:
            wait_for(lambda: node.run(has_no_link_threads), "the abort")  # noqa: B023
        time.sleep(0.2)  # NCCL's thread for the id ends a moment later
        return [resources(node).threads for node in pair]

    quitter.run(give_up_instead_of, endpoint_class, method)
    sender.run(retry_after, 3600)
    assert "this end gave up" in sender.link_to(receiver).reason
    before = threads_after_the_abort()
    for _ in range(2):
        sender.run(retry_now)
        after = threads_after_the_abort()
    assert after == before

    quitter.run(repair)
    sender.run(retry_now)
    wait_for(lambda: sender.link(receiver).state == "open", "the link")
    transfer_and_check(sender, receiver, "after the aborts", 100)


def use_conf_file(_, path):
    os.environ["NCCL_CONF_FILE"] = str(path)


def test_nccl_takes_a_conf_files_values_over_our_defaults_and_has_nvls_off(pair, tmp_path):
    sender, receiver = pair
    conf = tmp_path / "conf"
    conf.write_text(
        f"NCCL_SOCKET_NTHREADS=3\nNCCL_DEBUG=INFO\nNCCL_DEBUG_SUBSYS=ENV\nNCCL_DEBUG_FILE={tmp_path}/log.%p\n"
    )
    receiver.run(use_conf_file, conf)
    sender.run(use_conf_file, conf)
    assert sender.link_to(receiver).transport == "nccl"
    nccl_log = (tmp_path / f"log.{receiver.process.pid}").read_text()
    assert "NCCL_SOCKET_NTHREADS set by environment to 3" in nccl_log
    assert "NCCL_NSOCKS_PERTHREAD set by environment to 2" in nccl_log
    assert "Blocking set to 0" in nccl_log
    assert "NCCL_NVLS_ENABLE set by environment to 0" in nccl_log or "nvlsHostMode set to" in nccl_log
