"""Two hosts as network namespaces. The test runs itself again inside one, so it touches no real network."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from p2pkv.transfer.transports.nccl import interface_setting
from tests.support.cluster import ROOT, Cluster, wait_for
from tests.support.traffic import Clients

HERE = "10.77.0.1"
THERE = "10.77.0.2"


def shell(commands):
    subprocess.run(["sh", "-ec", commands], check=True)


def require_namespaces():
    probe = ["unshare", "-rnm", "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs user namespaces, veth and iproute2")


SILENT_NAME_SERVER = """
import os, socket, zmq
from p2pkv.net import sockets
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
stuck = sockets.connect(zmq.PUSH, "gone.test:1", None)
server.recv(512)
listener, port = sockets.bind(zmq.PULL, "localhost", 0, "a test", None)
for host in "127.0.0.1", "localhost":
    other = sockets.connect(zmq.PUSH, f"{host}:{port}", None)
    other.send(b"")
    print(bool(listener.poll(20_000) and listener.recv() == b""), flush=True)
os._exit(0)
"""


def test_a_name_that_gets_no_answer_holds_up_no_other_socket(tmp_path):
    require_namespaces()
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    script = f'ip link set lo up; mount --bind {tmp_path}/resolv.conf /etc/resolv.conf; exec "$0" -c "$1"'
    command = ["unshare", "-rnm", "sh", "-ec", script, sys.executable, SILENT_NAME_SERVER]
    assert subprocess.check_output(command, text=True, timeout=90).split() == ["True", "True"]


def test_two_hosts_through_a_partition_and_a_heal(request):
    if "IN_NAMESPACE" in os.environ:
        # This process holds the second host's namespace, until its input closes.
        command = ["unshare", "-n", "sh", "-c", "echo; exec cat"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other_host:
            other_host.stdout.readline()
            run_two_hosts(other_host.pid, request.getfixturevalue("tiny"), request.getfixturevalue("cases"))
        return
    require_namespaces()
    command = ["unshare", "-rn", sys.executable, "-m", "pytest", "-q", request.node.nodeid]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"IN_NAMESPACE": "1"}, check=True)


def run_two_hosts(other_pid, tiny, cases):
    shell(f"""
        ip link set lo up; ip link add near type veth peer name far netns {other_pid}
        ip address add {HERE}/24 dev near; ip link set near up
        nsenter -n -t {other_pid} sh -ec '
            ip link set lo up; ip addr add {THERE}/24 dev far; ip link set far up'
    """)
    assert [interface_setting(host) for host in (HERE, THERE)] == [{"NCCL_SOCKET_IFNAME": "=near"}, {}]
    environment = {"P2PKV_CLUSTER_KEY": "a key for two hosts", "OTHER_HOST": str(other_pid)}
    with Cluster(tiny, environment, transfer_timeout=3) as cluster:
        cluster.worker_flags["proxy"] = f"{HERE}:{cluster.control_port}"
        cluster.start_proxy(control_host=HERE, heartbeat_timeout=2)
        stray = cluster.start_worker("decode", fault="other_host")
        cluster.workers.remove(stray)
        near_prefill = cluster.start_worker("prefill", advertise_host=HERE, fault="slow_steps")
        near_decode = cluster.start_worker("decode", advertise_host=HERE, fault="slow_steps")
        cluster.start_worker("prefill", advertise_host=THERE, fault="slow_steps other_host")
        far_decode = cluster.start_worker("decode", advertise_host=THERE, fault="slow_steps other_host")
        assert stray.wait() == 1
        assert f"connects from {THERE} but advertises 127.0.0.1" in stray.log
        cluster.ready()
        for worker in near_prefill, near_decode:
            assert {each.laddr.ip for each in psutil.Process(worker.pid).net_connections()} == {HERE}

        with Clients(lambda: cluster, cases, count=8):
            wait_for(lambda: cluster.status_of(far_decode)["tokens_generated"], "work on the other host")
            shell("ip link set near down")
            wait_for(lambda: len(cluster.status()) == 2, "the other host to be given up")
            assert cluster.metric("p2pkv_failovers_total") > 0
            shell("ip link set near up")
            before = cluster.ready().status_of(far_decode)["tokens_generated"]
            wait_for(
                lambda: cluster.status_of(far_decode)["tokens_generated"] > before + 100, "work there again"
            )
        assert cluster.total("decode", "prompt_tokens_computed") == 0
