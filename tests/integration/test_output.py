"""Commands whose standard output or error is a full disk, a closed pipe, or a pipe that nobody reads."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil
import pytest

from p2pkv.net.addresses import free_ports
from tests.support.checkpoints import greedy
from tests.support.cluster import Cluster, Daemon, as_flags, ended, wait_for

P2PKV = [sys.executable, "-m", "p2pkv"]
FULL_DISK = "/dev/full"


class UnreadPipe:
    """A named pipe that is full from the start, and stays full until the test calls `read`."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path = str(path)
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        size = fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, 4096)
        os.write(self._descriptor, b"\n" * size)
        self._read = b""

    def read(self):
        """All that has been written so far."""
        with suppress(BlockingIOError):
            while True:
                self._read += os.read(self._descriptor, 1 << 16)
        return self._read.decode().lstrip()

    def close(self):
        os.close(self._descriptor)


@pytest.fixture
def pipe(tmp_path):
    pipe = UnreadPipe(tmp_path / "log")
    yield pipe
    pipe.close()


def start_proxy(cluster, environment):
    flags = as_flags({"port": cluster.port, "control_port": cluster.control_port, "shutdown_delay": 0})
    cluster.proxy = Daemon("proxy", cluster.model, *flags, fault="redirect", environment=environment)
    cluster.daemons.append(cluster.proxy)


def test_daemons_serve_and_exit_though_nobody_reads_their_log(tiny, pipe):
    unread = {"STDOUT_PATH": pipe.path, "STDERR_PATH": pipe.path}
    with Cluster(tiny) as cluster:
        start_proxy(cluster, unread)
        faults = "redirect native_chatter poison"
        prefill = cluster.start_worker("prefill", fault=faults, environment=unread, tensor_parallel_size=2)
        decode = cluster.start_worker("decode", fault=faults, environment=unread)
        stuck = cluster.start_worker("colocated", fault=faults, environment=unread, step_timeout=1)
        cluster.ready()
        for _ in range(3):
            assert cluster.tokens([5, 6], max_tokens=4) == greedy(tiny, [5, 6], 4)

        (follower,) = psutil.Process(prefill.pid).children()
        follower.kill()
        decode.send_signal(signal.SIGTERM)
        wait_for(lambda: [each["role"] for each in cluster.status()] == ["colocated"], "two workers to leave")
        with pytest.raises(httpx.ReadTimeout):
            cluster.http.post("/v1/completions", json=cluster.body([5], cache_salt="hang"), timeout=0.5)
        cluster.proxy.send_signal(signal.SIGTERM)
        assert [daemon.wait(30) for daemon in (prefill, decode, stuck, cluster.proxy)] == [1, 0, 1, 0]
        assert pipe.read() == ""


FLOOD = """
import logging, os, resource, sys
from p2pkv.cli import logs, process, streams

streams.install_direct_outputs()
process.set_up_daemon("flood", logs.LogConfig(log_format="json", log_level="error"))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for number in range(3000):
    logging.error("%d %s", number, "x" * 10_000)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
sys.stdin.read()
if os.fork() == 0:
    logging.error("the child's last words")
    logging.shutdown()
    os._exit(0)
os.wait()
logging.error("the parent's last words")
process.exit_now(3)
"""


def test_a_log_that_recovers_gets_the_newest_lines_a_count_of_the_dropped_and_each_final_line(pipe):
    with (
        open(pipe.path, "w") as log,
        subprocess.Popen(
            [sys.executable, "-c", FLOOD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as flood,
    ):
        grown_kib = int(flood.stdout.readline())
        while '"message": "2999 ' not in pipe.read() or not pipe.read().endswith("\n"):
            assert flood.poll() is None
            time.sleep(0.001)
        flood.stdin.close()
        wait_for(lambda: pipe.read() and flood.poll() == 3, "its exit")
    assert grown_kib < 8 << 10  # of 30 MB that were logged
    *lines, child, parent = map(json.loads, pipe.read().splitlines())
    assert [child["message"], parent["message"]] == ["the child's last words", "the parent's last words"]
    expected = 0
    for line in lines:
        if "lines" in line:
            expected += line["lines"]
        else:
            assert int(line["message"].split()[0]) == expected
            expected += 1
    assert expected == 3000
    assert len(lines) < 200


def test_serve_outlives_a_full_disk_and_a_closed_pipe_and_no_child_outlives_it(tiny):
    port, control_port = free_ports(2)
    flags = as_flags({"port": port, "control_port": control_port, "colocated": 1, "num_blocks": 64})
    reader, writer = os.pipe()
    os.close(reader)
    with open(FULL_DISK, "w") as full:
        serve = subprocess.Popen(
            [*P2PKV, "serve", tiny, "--device", "cpu", *flags], stdout=full, stderr=writer
        )
    os.close(writer)

    def completes():
        assert serve.poll() is None
        with suppress(httpx.TransportError):
            return httpx.post(f"http://127.0.0.1:{port}/v1/completions", json={"prompt": "hi"}).is_success

    try:
        wait_for(completes, "a completion", timeout=200)
        time.sleep(1)  # by then `serve` has tried to print its banner
        assert completes()
        children = psutil.Process(serve.pid).children()
    finally:
        serve.kill()
    assert serve.wait() == -signal.SIGKILL
    assert len(children) == 2
    wait_for(lambda: all(map(ended, children)), "the children to end", timeout=20)


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny) as cluster:
        yield cluster.start(0, 0, colocated=1)


@pytest.mark.parametrize("command", ["status", "status --json", "status --watch", "role {worker} colocated"])
def test_a_command_reports_that_its_output_is_a_full_disk(cluster, command):
    arguments = command.format(worker=cluster.status()[0]["id"]).split()
    address = f"127.0.0.1:{cluster.control_port}"
    run = Daemon(*arguments, "--proxy", address, fault="redirect", environment={"STDOUT_PATH": FULL_DISK})
    assert run.wait(30) == 1
    assert run.log == "error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize(
    ("shell", "message"),
    [
        ("{p2pkv} --help >&-", "error: cannot write to standard output: Bad file descriptor\n"),
        ("{p2pkv} status --watch --json --proxy {proxy} | head -c 1 >/dev/null", ""),
    ],
    ids=["closed", "closed pipe"],
)
def test_a_command_ends_when_its_output_is_closed(cluster, shell, message):
    line = shell.format(p2pkv=" ".join(P2PKV), proxy=f"127.0.0.1:{cluster.control_port}")
    run = subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert run.stderr == message
