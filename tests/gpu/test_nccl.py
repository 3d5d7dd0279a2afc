"""NCCL links that fail to open, against the real library: what they say, and what they leave behind."""

import os
import threading
import time

import psutil
import pytest
import torch

from p2pkv.transfer import outbound
from p2pkv.transfer.transports import nccl
from p2pkv.transfer.transports.ends import LinkError
from tests.support.cluster import wait_for
from tests.support.nodes import Node, move

pytestmark = pytest.mark.gpu


@pytest.fixture
def pair():
    with Node("a", device="cuda", transport="nccl") as sender, Node("b", device="cuda") as receiver:
        yield sender, receiver


def resources(node):
    process = psutil.Process(node.process.pid)
    return process.num_threads(), process.num_fds()


def retry_after(_, seconds):
    outbound.RETRY_S = seconds


def retry_now(local):
    local.engine._peers["b"].outbound._retry_at = 0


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
        wait_for(lambda: resources(node)[0] <= threads, "the link's threads to end")  # noqa: B023
        assert resources(node)[1] <= descriptors


def give_up_instead_of(local, end, method):
    """The other end is left waiting inside NCCL for a second."""

    def give_up(*_):
        time.sleep(1)
        raise LinkError("this end gave up")

    local.patched = end, method, getattr(end, method)
    setattr(end, method, give_up)


def repair(local):
    setattr(*local.patched)


def has_no_link_threads(_):
    return all(thread.name != "p2pkv-nccl" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("quitter", "end", "method"),
    [(0, nccl.NcclSend, "connect"), (1, nccl.NcclReceive, "connect"), (1, nccl.NcclReceive, "receive")],
    ids=["the sender never joins", "the receiver never joins", "the first send is never received"],
)
def test_an_end_that_waits_inside_nccl_is_aborted_and_keeps_no_thread(pair, quitter, end, method):
    sender, receiver = pair

    def settle():
        time.sleep(2)
        for node in pair:
            wait_for(lambda: node.run(has_no_link_threads), "the abort")  # noqa: B023
        time.sleep(0.2)  # NCCL's thread for the id ends a moment later
        return [resources(node) for node in pair]

    pair[quitter].run(give_up_instead_of, end, method)
    sender.run(retry_after, 3600)
    assert "this end gave up" in sender.link_to(receiver).reason
    before = settle()
    for _ in range(2):
        sender.run(retry_now)
        after = settle()
    assert [threads for threads, _ in after] == [threads for threads, _ in before]

    pair[quitter].run(repair)
    sender.run(retry_now)
    wait_for(lambda: sender.link(receiver).state == "open", "the link")
    move(sender, receiver, "after the aborts", 100)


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
    said = (tmp_path / f"log.{receiver.process.pid}").read_text()
    assert "NCCL_SOCKET_NTHREADS set by environment to 3" in said
    assert "NCCL_NSOCKS_PERTHREAD set by environment to 2" in said
    assert "Blocking set to 0" in said
    assert "NCCL_NVLS_ENABLE set by environment to 0" in said or "nvlsHostMode set to" in said
