"""Compiles the kernels for a GPU that this machine lacks, and applies that GPU's limit on shared memory.

It replaces Triton's driver, so it must run as a process of its own. Its argument is JSON: a GPU, and a list
of cases, each of which names a function below, a dtype and a size. It prints the launches that it compiled.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from p2pkv.models.loading.arithmetic import Arithmetic
from p2pkv.ops import kernels
from p2pkv.ops.activation import GELU_TANH, SQUARED_RELU, Activation
from p2pkv.ops.kernels.attention import SOME_TOKENS
from p2pkv.ops.metadata import DecayParameters, Experts, LatentParameters, SamplingMetadata, ScanParameters
from p2pkv.ops.quantized import FP8
from p2pkv.ops.routing import Routing
from p2pkv.ops.rows import FAULT_WORDS, Fp8View, Rows
from p2pkv.protocol.errors import SetupError
from tests.support.batches import attention_metadata, recurrent_metadata
from tests.support.quantized_weights import random_weight

GPU = torch.device("cuda")
launches = []


def pretend_gpu(name, capability, shared_kib):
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
        # Triton makes this check itself, but only with the real driver.
        shared_bytes = shared_kib * 1024
        if kernel.metadata.shared > shared_bytes:
            raise OutOfResources(kernel.metadata.shared, shared_bytes, "shared memory")
        launches.append({"kernel": kernel.name, "grid": list(grid)})

    triton.JITFunction.run = compile_only


def attention(dtype, head_dim, window=None, num_tokens=SOME_TOKENS + 1, is_fp8=False):
    planner = kernels.attention_planner(8, 2, 16, window, torch.device("cpu"))
    metadata = attention_metadata(
        [(500, 1), (0, num_tokens)], 16, num_blocks=256, device="cpu", planner=planner
    )
    q = torch.zeros(len(metadata.positions), 8, head_dim, dtype=dtype)
    kv_cache = torch.zeros(64, 2, 2, head_dim, dtype=FP8 if is_fp8 else dtype)
    sinks = q[0, 0, :8] if window else None
    kv_scales = torch.ones(2) if is_fp8 else None
    fp8_queries = is_fp8 and Arithmetic.of(GPU, dtype) is Arithmetic.FP8
    kernels.attention(q, kv_cache, metadata, 0.1, sinks, kv_scales, fp8_queries)


def fp8_attention(dtype, head_dim):
    attention(dtype, head_dim, is_fp8=True)


def short_attention(dtype, head_dim):
    attention(dtype, head_dim, num_tokens=128)


def windowed_attention(dtype, head_dim):
    attention(dtype, head_dim, window=128)


def experts(dtype, num_tokens):
    routing = Routing(num_experts=24, top_k=4, scoring="sigmoid", num_groups=4, top_groups=2)
    gate_up = torch.zeros(24, 576, 320, dtype=dtype)
    down = torch.zeros(24, 320, 288, dtype=dtype)
    weights = Experts(
        first_id=0,
        gate_up=gate_up,
        gate_up_bias=gate_up[0],
        down=down,
        down_bias=None,
        activation=Activation(slope=1.702, limit=7.0, up_offset=1),
    )
    x = torch.zeros(num_tokens, 320, dtype=dtype)
    logits = kernels.small_linear(x, torch.zeros(25, 320, dtype=dtype), None)
    kernels.mixture_of_experts(x, logits, routing, torch.zeros(24), weights, shared_output=x)


def quantized_products(dtype, num_tokens):
    arithmetic = Arithmetic.of(GPU, dtype)
    if arithmetic is Arithmetic.UNPACKED:
        return
    routing = Routing(num_experts=24, top_k=4)
    fp8_names = ["block", "channel"] if arithmetic is Arithmetic.FP8 else ["block weights only"]
    for name in *fp8_names, "mxfp4":
        gate_up, _ = random_weight(name, (24, 576, 320), dtype, "cpu")
        down, _ = random_weight(name, (24, 320, 288), dtype, "cpu")
        weights = Experts(
            first_id=0, gate_up=gate_up, gate_up_bias=None, down=down, down_bias=None, activation=GELU_TANH
        )
        x = torch.zeros(num_tokens, 320, dtype=dtype)
        x = kernels.quantize(x) if down.takes_fp8 else x
        kernels.mixture_of_experts(x, torch.zeros(num_tokens, 24), routing, None, weights)
        dense, _ = random_weight(name, (576, 320), dtype, "cpu")
        kernels.quantized_linear(x, dense, None)


def mamba(dtype, state_size):
    num_heads = 8
    head_dim = 64
    num_channels = num_heads * head_dim + 2 * state_size
    metadata = recurrent_metadata([(5, 1), (0, 127)], num_slots=2, device="cpu")
    xbc = torch.zeros(128, num_channels, dtype=dtype)
    conv_weight = torch.zeros(num_channels, 1, 4, dtype=dtype)
    conv_states = torch.zeros(2, 3, num_channels)
    kernels.causal_conv1d(xbc, conv_weight, None, conv_states, metadata)

    dt_bias, a_log, d = torch.zeros(3, num_heads, dtype=dtype)
    parameters = ScanParameters(dt_bias=dt_bias, a_log=a_log, d=d, dt_limits=(0.0, 1.0))
    dt = torch.zeros(128, num_heads, dtype=dtype)
    ssm_states = torch.zeros(2, num_heads, head_dim, state_size)
    y = kernels.selective_scan(xbc, dt, parameters, ssm_states, metadata)
    kernels.gated_rms_norm(y, y, y[0], 1, 1e-5, metadata.positions)


def delta_net(dtype, key_dim):
    num_heads = 4
    metadata = recurrent_metadata([(5, 1), (0, 127)], num_slots=2, device="cpu")
    qkv = torch.zeros(128, 2 * 2 * key_dim + num_heads * 128, dtype=dtype)
    ba = torch.zeros(128, 2 * num_heads, dtype=dtype)
    parameters = DecayParameters(dt_bias=torch.zeros(num_heads), a_log=torch.zeros(num_heads))
    y = kernels.gated_delta_rule(qkv, ba, parameters, torch.zeros(2, num_heads, 128, key_dim), metadata)
    kernels.rms_norm_then_gate(y, y, y[0, :128], 1e-6, metadata.positions)


def latent(dtype, num_heads, is_fp8=False):
    planner = kernels.latent_attention_planner(num_heads, 16, torch.device("cpu"))
    metadata = attention_metadata([(500, 1), (0, 40)], 16, num_blocks=256, device="cpu", planner=planner)
    q = torch.zeros(41, num_heads, 576, dtype=dtype)
    cache = torch.zeros(64, 1, 576, dtype=FP8 if is_fp8 else dtype)
    kv_scales = torch.ones(2) if is_fp8 else None
    parameters = LatentParameters(
        norm_weight=q[0, 0, :512], norm_eps=1e-6, cos_sin=torch.zeros(2, 64), is_interleaved=True
    )
    kernels.latent_rope_and_store(q[..., 512:], q[..., 512:], q[:, 0], parameters, cache, metadata, kv_scales)
    kernels.latent_attention(q, cache, metadata, 0.1, 512, kv_scales)


def fp8_latent(dtype, num_heads):
    latent(dtype, num_heads, is_fp8=True)


def layers(dtype, hidden_size):
    x = torch.zeros(2, hidden_size, dtype=dtype)
    kernels.add_rms_norm(x, x, x[0], 1e-5)
    kernels.add_rms_norm(x, None, x[0].float(), 1e-5)
    kernels.activate(x, GELU_TANH)
    kernels.activate(x, SQUARED_RELU)
    kernels.sigmoid_gate(x, x)
    metadata = attention_metadata([(0, 2)], block_size=16, num_blocks=4, device="cpu")
    qkv = torch.zeros(2, 20, 256, dtype=dtype)
    kv_cache = torch.zeros(64, 2, 2, 256, dtype=dtype)
    kernels.rope_and_store(qkv, torch.zeros(2, 128), qkv[0, :2], 1e-5, kv_cache, metadata)


def sample(dtype, vocab_size):
    floats = torch.zeros(2)
    integers = torch.zeros(2, dtype=torch.int32)
    metadata = SamplingMetadata(
        temperature=floats, top_p=floats, top_k=integers, log_min_p=floats, noise_keys=integers
    )
    kernels.sample(torch.zeros(2, vocab_size, dtype=dtype), metadata, integers)


def copies(dtype, num_seqs):
    table = torch.zeros(num_seqs, 4, dtype=torch.int32)
    faults = torch.zeros(FAULT_WORDS + num_seqs, dtype=torch.int64)
    pool = torch.zeros(2, 4, 16, 1024, dtype=torch.int32)
    rows = Rows(pool, row=0, first_layer=0, layers=2, start=0, tokens=16)
    kernels.copy_rows(rows, rows, table, faults)
    kernels.checksum_rows(rows, table, faults, faults[:1])
    wide_pool = torch.zeros(2, 4, 16, 1024 * dtype.itemsize, dtype=torch.int32)
    converted = Rows(wide_pool, 0, 0, 2, 0, 16, Fp8View(dtype, head_dim=128, scales=torch.ones(2, 2)))
    kernels.copy_rows(converted, rows, table, faults)
    kernels.copy_rows(rows, converted, table, faults)
    kernels.copy_states(torch.zeros(2, 4, 1024, dtype=torch.int32), table, table[:, :3], 0, faults)


if __name__ == "__main__":
    gpu, cases = json.loads(sys.argv[1])
    pretend_gpu(*gpu)
    try:
        for operation, dtype, size in cases:
            globals()[operation](getattr(torch, dtype), size)
    except SetupError as error:
        sys.exit(str(error))
    print(json.dumps(launches))
