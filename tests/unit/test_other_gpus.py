"""The kernels on GPUs with less shared memory than an H100. Triton compiles for them without having one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

pytest.importorskip("triton")


class Gpu(NamedTuple):
    name: str
    compute_capability: int
    shared_kib: int  # the shared memory that one program may use


T4 = Gpu("Tesla T4", 75, 64)
A100 = Gpu("NVIDIA A100", 80, 163)
L4 = Gpu("NVIDIA L4", 89, 99)
H100 = Gpu("NVIDIA H100", 90, 227)


def compile_for(gpu, *cases):
    command = [sys.executable, "-m", "tests.support.other_gpus", json.dumps([gpu, cases])]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def launches_on(gpu, *cases):
    result = compile_for(gpu, *cases)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def programs_per_task(launches):
    """For each launch of attention, how many programs share a task's rows. The wide tasks come second."""
    return [each["grid"][1] for each in launches if each["kernel"] == "run_tasks"]


@pytest.mark.parametrize(
    ("gpu", "dtype", "head_dim"),
    [(L4, "bfloat16", 256), pytest.param(T4, "float16", 128, marks=pytest.mark.load)],
    ids=["L4", "T4"],
)
def test_attention_takes_smaller_tiles_where_the_usual_do_not_fit(gpu, dtype, head_dim):
    _, programs = programs_per_task(launches_on(gpu, ("attention", dtype, head_dim)))
    assert programs > 1


def test_a_choice_from_one_list_of_tilings_does_not_apply_to_another():
    from triton.runtime.errors import OutOfResources

    from p2pkv.ops.kernels.tiling import launch_first_fitting

    launched = []

    def launch(kib):
        if kib > 99:
            raise OutOfResources(kib, 99, "shared memory")
        launched.append(kib)

    for tilings in [200, 150, 120, 90], [200, 60]:
        launch_first_fitting("test", "an L4", "the same variant", tilings, launch)
    assert launched == [90, 60]


def test_a_gpu_that_no_tiles_fit_is_refused_by_name():
    result = compile_for(Gpu("NVIDIA Tiny", 89, 1), ("attention", "float32", 32))
    assert "the NVIDIA Tiny cannot run this model's decode attention" in result.stderr
    assert "of shared memory, and it has 1024" in result.stderr


@pytest.mark.load
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("gpu", [T4, A100, L4, H100], ids=lambda gpu: gpu.name.split()[-1])
def test_every_kernel_fits_at_the_largest_sizes_of_real_models(gpu, dtype):
    sizes = [
        ("attention", 64),
        ("attention", 128),
        ("attention", 256),
        ("windowed_attention", 256),
        ("short_attention", 128),
        ("short_attention", 256),
        ("fp8_attention", 128),
        ("fp8_attention", 256),
        *(("experts", num_tokens) for num_tokens in (1, 32, 128, 256, 1024)),
        *(("quantized_products", num_tokens) for num_tokens in (1, 128, 2048)),
        ("mamba", 128),
        ("mamba", 256),
        ("delta_net", 128),
        ("layers", 16384),
        ("sample", 262144),
        ("copies", 1024),
    ]
    has_room_for_latents = gpu != T4
    if has_room_for_latents:
        sizes += ("latent", 16), ("latent", 128), ("fp8_latent", 16)
    launches = launches_on(gpu, *[(operation, dtype, size) for operation, size in sizes])
    assert (
        len({each["kernel"] for each in launches} - {"_dense_product", "_quantize"})
        == 22 + has_room_for_latents
    )
    if gpu == H100 and dtype != "float32":
        # It takes the fastest tilings, in which only heads of 256 share a wide task between two programs.
        assert programs_per_task(launches)[:8] == [1, 1, 1, 1, 1, 2, 1, 2]
