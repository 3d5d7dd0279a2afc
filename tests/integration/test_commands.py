"""The installed command, as a user runs it."""

import errno
import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from p2pkv.bench import models
from p2pkv.bench.engine import served
from p2pkv.bench.engine.steps import Steps
from p2pkv.bench.report import publish
from p2pkv.cli.children import Child, stop_children
from p2pkv.net.addresses import free_ports, listen
from p2pkv.protocol.errors import SetupError
from tests.support.cluster import ROOT, Daemon, ended, wait_for

P2PKV = [sys.executable, "-P", "-m", "p2pkv"]


def worker_pids(port):
    """Also checks that the workers stay on 127.0.0.1, although the API listens on another address."""
    status = httpx.get(f"http://127.0.0.2:{port}/status", headers={"Authorization": "Bearer key"})
    workers = status.json()["workers"]
    assert all(worker["kv_address"].startswith("127.0.0.1:") for worker in workers)
    return [worker["pid"] for worker in workers]


def test_version_prints_the_project_s_version_without_importing_a_heavy_library():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    command = [sys.executable, "-X", "importtime", "-m", "p2pkv", "--version"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout == f"p2pkv {version}\n"
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "transformers", "fastapi"})


def test_serve_prints_a_curl_line_that_works_restarts_a_worker_and_leaves_no_process(tiny, tmp_path):
    (tmp_path / "p2pkv.py").write_text("raise SystemExit('the working directory was imported from')")
    (port,) = free_ports(1)
    environment = os.environ | {"P2PKV_PORT": str(port), "P2PKV_API_KEY": "key", "P2PKV_DEVICE": "cpu"}
    environment["P2PKV_HOST"] = "127.0.0.2"
    command = [*P2PKV, "serve", tiny, "--num-blocks", "64", "--no-enable-prefix-caching"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=tmp_path) as serve:
        try:
            curl = next(line for line in serve.stdout if "curl" in line)
            reply = json.loads(subprocess.check_output(curl, shell=True, env=environment))
            assert reply["usage"]["completion_tokens"] > 0
            killed = psutil.Process(serve.pid).children()[-1]
            killed.kill()
            wait_for(
                lambda: killed.pid not in worker_pids(port) and len(worker_pids(port)) == 2, "a new worker"
            )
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
        child.restart_if_failed()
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
    stop_children([child])


def test_the_transfer_benchmark_writes_json(tmp_path):
    path = tmp_path / "figures.json"
    flags = ["--device", "cpu", "--tokens", "20", "--repeats", "1", "--json", path]
    assert b"plain socket" in subprocess.check_output([*P2PKV, "bench", "transfer", *flags])
    row, fp8_row = json.loads(path.read_bytes())["rows"]
    assert row["transport"] == "tcp"
    assert fp8_row["share_of_bf16"] == pytest.approx(fp8_row["ms"] / row["ms"])
    assert row["tokens"] == 20
    assert row["share_of_limit"] == pytest.approx(row["limit_ms"] / row["ms"])


@pytest.mark.load
def test_the_http_benchmark_compares_1p1d_with_the_tuned_and_the_fastest_colocated_worker():
    sizes = served.Sizes(
        model_changes=models.TINY,
        first_token_prompt_len=32,
        full_batch=served.Load(2, 16, 400),
        background=served.Load(2, 16, 400),
        long_prompt_len=256,
        throughput_loads=(served.Load(4, 64, 8), served.Load(2, 256, 8)),
        default_token_budget=512,
        low_latency_token_budget=32,
        other_token_budgets=(128,),
    )
    steps = Steps(rows=[], prefill_1024_ms=1, batch_64_ms=1)
    rows = {row["work"]: row for row in served.measure(torch.device("cpu"), steps, sizes)}

    default = rows["p99 token gap beside 256-token prompts"]
    tuned = rows["p99 token gap beside 256-token prompts, tuned baseline"]
    assert default["against"] == "colocated"
    assert tuned["against"] == "colocated, 32 tokens a step"
    assert tuned["measured"] == default["measured"]
    assert tuned["reference"] != default["reference"]
    other = rows["p99 token gap beside 256-token prompts, colocated, 128 tokens a step"]
    assert other["measured"] not in (default["measured"], default["reference"], tuned["reference"])
    for work in "throughput, 4 requests, 64 in, 8 out", "throughput, 2 requests, 256 in, 8 out":
        rates = [rows[f"{work}, colocated, {budget} tokens a step"]["measured"] for budget in (32, 128, 512)]
        assert rows[work]["reference"] == max(rates)
        assert 0 < rows[work]["measured"] < 10_000


def test_a_benchmark_shows_its_figures_though_they_cannot_be_saved(capsys):
    with pytest.raises(SetupError, match="cannot save to /dev/full: No space left on device"):
        publish([{"work": "a step", "measured": 1.5}], torch.device("cpu"), Path("/dev/full"))
    assert "1.500" in capsys.readouterr().out


def test_a_disk_with_no_room_for_any_temporary_file_gives_no_traceback():
    command = ["bash", "-c", 'ulimit -f 0; exec "$@"', "bash", *P2PKV, "bench", "failover", "--device", "cpu"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1
    assert "TMPDIR" in run.stderr
    assert "Traceback" not in run.stderr


def test_a_disk_that_fills_while_a_temporary_file_is_written_gives_no_traceback():
    daemon = Daemon(
        "bench", "failover", "--device", "cpu", fault="limit_files", environment={"MAX_FILE_BYTES": "4000"}
    )
    assert daemon.wait() == 1
    assert daemon.log == "error: cannot write a file: File too large\n"
