"""`p2pkv doctor` on this machine, and with simulated drivers."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from p2pkv.doctor.driver import driver_release
from p2pkv.doctor.gpu import explain_missing_gpu
from p2pkv.net.addresses import free_ports, listen
from tests.support.cluster import wait_for

ROOT = Path(__file__).parents[2]


def doctor(*flags, **environment):
    """The exit status, each verdict by the first word of its subject, and the whole output."""
    command = [sys.executable, "-m", "p2pkv", "doctor", *map(str, flags)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    verdicts = {}
    for line in done.stdout.splitlines():
        match line.split(maxsplit=2):
            case [verdict, subject, _]:
                verdicts[subject] = verdict
    return done.returncode, verdicts, done.stdout


def test_it_names_what_is_wrong_and_still_runs_a_transfer():
    with listen("127.0.0.1", 0, "a test") as busy:
        [free] = free_ports(1)
        flags = "--device", "cpu", "--port", busy.getsockname()[1], "--control-port", free, "--kv-port", free
        status, verdicts, output = doctor(*flags, P2PKV_CLUSTER_KEY="short")
    assert verdicts["--kv-port"] == "fail"
    assert f"--control-port is {free} too" in output
    assert verdicts["--port"] == "fail"
    assert verdicts["--control-port"] == "ok"
    assert verdicts["Cluster"] == "fail"
    assert verdicts["tcp"] == "ok"
    assert status == 1
    assert f"process {os.getpid()}" in output
    assert "choose another --port" in output


def test_ctrl_c_during_the_transfer_ends_it_quietly():
    command = [sys.executable, "-m", "p2pkv", "doctor", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        parent = psutil.Process(process.pid)
        wait_for(lambda: len(parent.children()) == 3, "the process pair and multiprocessing's tracker")
        children = parent.children()

        def count_torch_imports():
            return sum("libtorch" in str(child.memory_maps()) for child in children)

        wait_for(lambda: count_torch_imports() == 2, "the pair's imports")
        for child in children:
            child.send_signal(signal.SIGINT)
        time.sleep(0.5)  # on a busy machine, the parent may handle a Ctrl-C well after its children
        parent.send_signal(signal.SIGINT)
        _, stderr = process.communicate()
        assert "Traceback" not in stderr
    assert process.returncode == 130


@pytest.mark.gpu
def test_it_runs_a_transfer_over_each_transport():
    status, verdicts, output = doctor("--port", 0, "--control-port", 0)
    assert status == 0, output
    assert {verdicts[each] for each in ("CuPy", "NCCL", "cuda-ipc", "nccl", "tcp")} == {"ok"}, output


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "required", "verdict", "advice"),
    [
        (None, "13.0", False, "warn", "--gpus all"),
        (None, "13.0", True, "fail", "--gpus all"),
        (13, None, False, "fail", "[cuda13]"),
        (12, "13.0", False, "fail", "[cuda12]"),
        (11, "12.8", False, "fail", "Update"),
        (13, "13.0", False, "fail", "Unset it"),
    ],
)
def test_it_says_why_torch_sees_no_gpu(monkeypatch, driver, torch_cuda, required, verdict, advice):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finding = explain_missing_gpu(driver, torch_cuda, required)
    assert finding.verdict == verdict
    assert advice in finding.fix


NVML = """
int nvmlInit_v2(void) { return STATUS; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = VERSION; return 0; }
"""


def with_driver(folder, version, gpus=1, status=0):
    """Build a fake NVML that describes this driver, and return the environment that loads it."""
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("needs gcc on Linux")
    values = f"-DVERSION={version}", f"-DGPUS={gpus}", f"-DSTATUS={status}"
    command = ["gcc", "-shared", "-fPIC", *values, "-x", "c", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, input=NVML, text=True, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("driver", "release"),
    [
        ({"version": 13030}, "13"),
        ({"version": 12080}, "12"),
        ({"version": 13030, "gpus": 0}, ""),
        ({"version": 13030, "status": 9}, ""),  # the kernel module is not loaded
    ],
)
def test_the_cuda_release_comes_from_nvml_with_nothing_installed(tmp_path, driver, release):
    command = [sys.executable, "-S", ROOT / "p2pkv/doctor/driver.py"]
    assert subprocess.check_output(command, env=with_driver(tmp_path, **driver), text=True).strip() == release


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(("version", "extra"), [(13030, "cuda13"), (12080, "cuda12")])
def test_make_installs_the_extra_for_the_driver(tmp_path, version, extra):
    environment = with_driver(tmp_path, version)
    for name in "CUDA", "MAKEFLAGS":  # as under `make test CUDA=12`
        environment.pop(name, None)
    command = ["make", "--dry-run", "--always-make", "serve", f"PYTHON={sys.executable}"]
    assert f'-e ".[{extra}]"' in subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


@pytest.mark.gpu
def test_the_real_driver_runs_torchs_cuda():
    assert driver_release() >= int(torch.version.cuda.partition(".")[0])
