"""The kernels on GPUs with less shared memory than an H100. Triton compiles for them without having one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The name, the compute capability, and the KiB of shared memory that one program may have.
T4 = "Tesla T4", 75, 64
A100 = "NVIDIA A100", 80, 163
L4 = "NVIDIA L4", 89, 99
H100 = "NVIDIA H100", 90, 227


def compile_for(gpu, *cases):
    command = [sys.executable, "-m", "tests.support.other_gpus", json.dumps([gpu, cases])]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def launches(gpu, *cases):
    done = compile_for(gpu, *cases)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def programs_per_tile(launched):
    return [each["grid"][2] for each in launched if each["kernel"] == "_chunks"]


@pytest.mark.parametrize(
    ("gpu", "dtype", "head_dim"),
    [(L4, "bfloat16", 256), (T4, "float16", 128)],
    ids=["L4", "T4"],
)
def test_attention_takes_smaller_tiles_where_the_usual_do_not_fit(gpu, dtype, head_dim):
    (programs,) = programs_per_tile(launches(gpu, ("attention", dtype, head_dim)))
    assert programs > 1


def test_a_gpu_that_no_tiles_fit_is_refused_by_name():
    done = compile_for(("NVIDIA Tiny", 89, 1), ("attention", "float32", 32))
    assert "the NVIDIA Tiny cannot run this model's decode attention" in done.stderr
    assert "of shared memory, and it has 1024" in done.stderr


@pytest.mark.load
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("gpu", [T4, A100, L4, H100], ids=lambda gpu: gpu[0].split()[1])
def test_every_kernel_fits_at_the_largest_sizes_of_real_models(gpu, dtype):
    sizes = [("attention", 64), ("attention", 128), ("attention", 256), ("long_attention", 128)]
    sizes += [("mamba", 128), ("mamba", 256), ("layers", 16384), ("sample", 262144), ("copies", 1024)]
    launched = launches(gpu, *[(operation, dtype, size) for operation, size in sizes])
    assert len({each["kernel"] for each in launched}) == 14
    if gpu == H100:
        assert set(programs_per_tile(launched)) == {1}
