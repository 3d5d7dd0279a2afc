"""A daemon exits when any of its threads dies. SIGALRM triggers the faults that are planted here."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.cluster import Cluster, Daemon, as_flags, ended, wait_for


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny) as cluster:
        yield cluster.start(0, 0)


def test_a_worker_exits_when_its_control_thread_dies(cluster):
    worker = cluster.start_worker("colocated", fault="break_control_thread")
    cluster.ready()
    worker.send_signal(signal.SIGALRM)
    assert worker.wait(30) == 1
    assert "in the thread p2pkv-control" in worker.log
    assert "a planted fault" in worker.log
    cluster.end(worker)


@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_exit_when_a_thread_of_any_rank_dies(cluster, rank):
    worker = cluster.start_worker("colocated", fault="dying_thread", tensor_parallel_size=2)
    cluster.ready()
    leader = psutil.Process(worker.pid)
    ranks = [leader, *leader.children()]
    ranks[rank].send_signal(signal.SIGALRM)
    assert worker.wait(30) == 1
    wait_for(lambda: all(map(ended, ranks)), "every rank to end")
    assert worker.log.count("in the thread doomed") == 1
    assert ("rank 1 has failed" in worker.log) == (rank == 1)
    cluster.end(worker)


def test_a_proxy_exits_when_its_control_plane_or_any_thread_dies(tiny):
    for fault in "break_proxy_tick", "break_proxy_read", "dying_thread":
        with Cluster(tiny) as cluster:
            flags = as_flags({"port": cluster.port, "control_port": cluster.control_port})
            cluster.proxy = Daemon("proxy", tiny, *flags, fault=fault)
            cluster.daemons.append(cluster.proxy)
            if fault == "break_proxy_read":
                cluster.start_worker("colocated")
            cluster.ready().proxy.send_signal(signal.SIGALRM)
            assert cluster.proxy.wait(30) == 1
            assert "a planted fault" in cluster.proxy.log


def test_the_transfer_library_does_not_end_the_host_process_when_a_thread_dies():
    script = """
import sys, threading
from p2pkv.transfer import TransferEngine

with TransferEngine("a"):
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
assert (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "ZeroDivisionError" in run.stderr
