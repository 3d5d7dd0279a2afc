"""The installed command, as a user runs it."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from p2pkv.bench.report import publish
from p2pkv.cli.children import Child, stop
from p2pkv.net.addresses import free_ports, listen
from p2pkv.protocol.errors import SetupError
from tests.support.cluster import Daemon, ended, wait_for

P2PKV = [sys.executable, "-m", "p2pkv"]


def pids(port):
    status = httpx.get(f"http://127.0.0.2:{port}/status", headers={"Authorization": "Bearer key"})
    assert all(worker["kv_address"].startswith("127.0.0.1:") for worker in status.json()["workers"])
    return [worker["pid"] for worker in status.json()["workers"]]


def test_serve_prints_a_curl_line_that_works_restarts_a_worker_and_leaves_no_process(tiny):
    (port,) = free_ports(1)
    environment = os.environ | {"P2PKV_PORT": str(port), "P2PKV_API_KEY": "key", "P2PKV_DEVICE": "cpu"}
    environment["P2PKV_HOST"] = "127.0.0.2"
    command = [*P2PKV, "serve", tiny, "--num-blocks", "64", "--no-enable-prefix-caching"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as serve:
        try:
            curl = next(line for line in serve.stdout if "curl" in line)
            reply = json.loads(subprocess.check_output(curl, shell=True, env=environment))
            assert reply["usage"]["completion_tokens"] > 0
            killed = psutil.Process(serve.pid).children()[-1]
            killed.kill()
            wait_for(lambda: killed.pid not in pids(port) and len(pids(port)) == 2, "a new worker")
            children = psutil.Process(serve.pid).children(recursive=True)
            assert len(children) == 3
        finally:
            serve.send_signal(signal.SIGINT)
    assert serve.returncode == 0
    wait_for(lambda: all(map(ended, children)), "the children to end", timeout=20)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve {model} --decode 0", "both prefill and decode"),
        ("serve {model} --port {busy}", "(--port): Address already in use"),
        ("serve {model}/config.json", "is no folder"),
        ("proxy {model} --control-port {busy}", "(--control-port): Address already in use"),
        ("prefill {model} --device cpu --transport nccl", "nccl cannot work: a pool is on the CPU"),
        ("prefill {model} --block-size 12", "power of two"),
        ("decode {model} --device cuda:99", "not available"),
        ("decode {model} --kv-data-port 65535 --tensor-parallel-size 2", "ports end at 65535"),
        ("decode {model} --proxy localhost", "HOST:PORT"),
        ("decode {model} --host 0.0.0.0", "--advertise-host"),
        ("decode {model} --host ::0", "--advertise-host"),
        ("decode {model} --advertise-host 192.0.2.1", "P2PKV_CLUSTER_KEY"),
        ("proxy {model} --host 192.0.2.1 --api-key key", "P2PKV_CLUSTER_KEY"),
        ("serve {model} --host 192.0.2.1", "--insecure"),
        ("proxy {model} --max-attempts 0", "must be positive"),
        ("decode {model} --proxy 127.0.0.1:{busy} --proxy 127.0.0.1:{busy}", "twice"),
        ("decode {model} --advertise-host http://127.0.0.1", "no host name"),
        ("colocated {model} --device cpu --num-blocks 99999999999", "out of memory"),
        ("colocated {model} --max-model-len 9999", "exceeds the model's 2048"),
    ],
)
def test_a_wrong_flag_is_named_without_a_traceback(tiny, arguments, cause):
    with listen("127.0.0.1", 0, "a test") as busy:
        daemon = Daemon(*arguments.format(model=tiny, busy=busy.getsockname()[1]).split())
        assert daemon.wait() == 1
    assert cause in daemon.log
    assert "Traceback" not in daemon.log


def test_a_worker_that_cannot_be_restarted_now_is_restarted_later(monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def is_restarted():
        child.revive()
        return child.process is not first

    child = Child("decode-0", ["--help"], {})
    first = child.process
    first.kill()
    first.wait()
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", refuse)
        assert not is_restarted()
    assert "cannot start decode-0" in caplog.text
    wait_for(is_restarted, "the next try")
    stop([child])


def test_the_transfer_benchmark_writes_json(tmp_path):
    path = tmp_path / "figures.json"
    flags = ["--device", "cpu", "--tokens", "20", "--repeats", "1", "--json", path]
    assert b"plain socket" in subprocess.check_output([*P2PKV, "bench", "transfer", *flags])
    (row,) = json.loads(path.read_bytes())["rows"]
    assert (row["transport"], row["tokens"]) == ("tcp", 20)
    assert row["share_of_limit"] == pytest.approx(row["limit_ms"] / row["ms"])


def test_a_benchmark_shows_its_figures_though_they_cannot_be_saved(capsys):
    with pytest.raises(SetupError, match="cannot save to /dev/full: No space left on device"):
        publish([{"work": "a step", "measured": 1.5}], torch.device("cpu"), Path("/dev/full"))
    assert "1.500" in capsys.readouterr().out


def test_a_disk_with_no_room_for_any_temporary_file_gives_no_traceback():
    command = ["bash", "-c", 'ulimit -f 0; exec "$@"', "bash", *P2PKV, "bench", "failover", "--device", "cpu"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1
    assert "TMPDIR" in run.stderr and "Traceback" not in run.stderr


def test_a_temporary_file_that_meets_a_full_disk_gives_no_traceback():
    daemon = Daemon(
        "bench", "failover", "--device", "cpu", fault="limit_files", environment={"MAX_FILE_BYTES": "4000"}
    )
    assert daemon.wait() == 1
    assert daemon.log == "error: cannot write a file: File too large\n"
