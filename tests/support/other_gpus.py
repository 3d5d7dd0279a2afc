"""Compiles the kernels for a GPU that this machine lacks, and applies that GPU's limit on shared memory.

This replaces Triton's driver, so it runs as a process of its own. It prints the kernels that would have run.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from p2pkv.ops import kernels
from p2pkv.ops.batch import Dynamics, SampleRows
from p2pkv.ops.kernels.attention import FEW_TILES
from p2pkv.ops.rows import Rows
from p2pkv.protocol.errors import SetupError
from tests.support.batches import make_batch

launched = []


def pretend(name, capability, shared_kib):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.get_device_name = lambda _: name
    torch.cuda.get_device_capability = lambda _: divmod(capability, 10)
    run = triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.metadata.shared > shared_kib << 10:  # Triton's own check, which needs the real driver
            raise OutOfResources(kernel.metadata.shared, shared_kib << 10, "shared memory")
        launched.append({"kernel": kernel.name, "grid": list(grid)})

    triton.JITFunction.run = compile_only


def attention(dtype, head_dim, tiles=1):
    batch = make_batch([(5, 1), (0, 128 * tiles)], 16, 256, "cpu")
    q = torch.zeros(len(batch.positions), 8, head_dim, dtype=dtype)
    kernels.attention(q, torch.zeros(64, 2, 2, head_dim, dtype=dtype), batch, 0.1)


def long_attention(dtype, head_dim):
    attention(dtype, head_dim, FEW_TILES + 1)


def mamba(dtype, state_size):
    heads, head_dim = 8, 64
    batch = make_batch([(5, 1), (0, 127)], 16, 256, "cpu", slots=2)
    channels = heads * head_dim + 2 * state_size
    xbc = torch.zeros(128, channels, dtype=dtype)
    kernels.convolve(xbc, torch.zeros(channels, 1, 4, dtype=dtype), None, torch.zeros(2, 3, channels), batch)
    dynamics = Dynamics(*torch.zeros(3, heads, dtype=dtype), (0.0, 1.0))
    matrices = torch.zeros(2, heads, head_dim, state_size)
    y = kernels.scan(xbc, torch.zeros(128, heads, dtype=dtype), dynamics, matrices, batch)
    kernels.gated_rms_norm(y, y, y[0], 1, 1e-5)


def layers(dtype, width):
    x = torch.zeros(2, width, dtype=dtype)
    kernels.add_rms_norm(x, x, x[0], 1e-5)
    kernels.silu_mul(x)
    batch = make_batch([(0, 2)], 16, 4, "cpu")
    qkv = torch.zeros(2, 20, 256, dtype=dtype)
    cache = torch.zeros(64, 2, 2, 256, dtype=dtype)
    kernels.rope_and_store(qkv, torch.zeros(2, 256), qkv[0, :2], 1e-5, cache, batch)


def sample(dtype, vocab):
    floats = torch.zeros(2)
    integers = torch.zeros(2, dtype=torch.int32)
    rows = SampleRows(floats, floats, integers, floats, integers)
    kernels.sample(torch.zeros(2, vocab, dtype=dtype), rows, integers)


def copies(_, sequences):
    table = torch.zeros(sequences, 4, dtype=torch.int32)
    faults = torch.zeros(4 + sequences, dtype=torch.int64)
    rows = Rows(torch.zeros(2, 4, 16, 1024, dtype=torch.int32), 0, 0, 2, 0, 16)
    kernels.copy_rows(rows, rows, table, faults)
    kernels.checksum_rows(rows, table, faults, faults[:1])
    kernels.copy_states(torch.zeros(2, 4, 1024, dtype=torch.int32), table, table[:, :3], 0, faults)


if __name__ == "__main__":
    gpu, cases = json.loads(sys.argv[1])
    pretend(*gpu)
    try:
        for operation, dtype, size in cases:
            globals()[operation](getattr(torch, dtype), size)
    except SetupError as error:
        sys.exit(str(error))
    print(json.dumps(launched))
