"""A worker's flags. The commands are built from these fields and their help texts."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import psutil

from p2pkv.net.addresses import Hosts
from p2pkv.protocol.control import MAX_RANKS
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import TransportChoice


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    revision: Annotated[str | None, "Branch, tag or commit of a model on the hub."] = None
    download_dir: Annotated[str | None, "Folder for downloads from the hub. Default: the hub's cache."] = None
    tokenizer: Annotated[str | None, "Hub name or folder of the tokenizer, if not the model's."] = None
    hf_overrides: Annotated[str | None, "A JSON object whose keys replace those in config.json."] = None
    device: Annotated[str, "auto (a GPU if there is one), cpu, cuda or cuda:N."] = "auto"
    tensor_parallel_size: Annotated[
        int, "Ranks that split the model, on the GPUs from --device on. Also -tp."
    ] = 1
    enable_expert_parallel: Annotated[bool, "Give each rank some whole experts, and not a part of each."] = (
        False
    )
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        "auto is the checkpoint's on a GPU, float32 on a CPU. half is float16, and float is float32.",
    ] = "auto"
    quantization: Annotated[
        Literal["fp8", "compressed-tensors", "modelopt", "mxfp4", "None"] | None,
        "fp8 quantizes the weights while they load. The others only check the checkpoint's scheme. Also -q.",
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"],
        "auto is --dtype. Both others are e4m3. Workers of a fleet may differ.",
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        "auto is safetensors. dummy makes up weights and needs only config.json.",
    ] = "auto"
    max_model_len: Annotated[int | None, "Longest prompt plus output. Default: the model's, or 32768."] = None
    max_num_seqs: Annotated[int, "Maximum number of sequences in a step."] = 256
    max_num_batched_tokens: Annotated[
        int | None, "Maximum number of tokens in a step. Default: 8192 on a GPU, else 512."
    ] = None
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"], "With priority, a request's `priority` decides its turn, lowest first."
    ] = "fcfs"
    block_size: Annotated[int, "Tokens in a KV block: a power of two from 8."] = 16
    num_blocks: Annotated[
        int | None, "Blocks in the KV pool. Default: what fits the GPU, or 1 GiB on a CPU."
    ] = None
    num_window_blocks: Annotated[
        int | None, "Blocks in the sliding-window layers' pool. Default: a share of the KV's memory."
    ] = None
    num_state_slots: Annotated[
        int | None, "Recurrent states for running sequences. Default: --max-num-seqs, or what fits."
    ] = None
    num_state_snapshots: Annotated[
        int | None, "Recurrent states kept for prefix hits. Default: 256, or what fits."
    ] = None
    enforce_eager: Annotated[bool, "Capture no CUDA graphs. A worker starts sooner, and runs slower."] = False
    gpu_memory_utilization: Annotated[float, "Share of the GPU's memory to use."] = 0.9
    enable_prefix_caching: Annotated[bool, "Reuse the KV of a prefix that an earlier prompt had."] = True
    kv_offloading_size: Annotated[
        float | None,
        "GiB of host memory, over all ranks, that keep KV after the GPU evicts it. Default: none.",
    ] = None
    transport: Annotated[TransportChoice, "How KV is sent. auto chooses for each pair of workers."] = "auto"
    kv_streaming: Annotated[bool, "Send layers and chunks while later ones compute."] = True
    verify_kv: Annotated[bool, "Checksum KV at both ends, and resend it on a mismatch."] = False
    transfer_timeout: Annotated[float, "Seconds that a peer may be silent or a link stuck."] = 10
    queue_timeout: Annotated[float, "Seconds that a request may take to reach decode, queueing included."] = (
        600
    )
    step_timeout: Annotated[float, "Seconds after which a step counts as stuck, and the worker exits."] = 120
    drain_timeout: Annotated[float, "Seconds that a drain may take. What is left then fails over."] = 60
    host: Annotated[str | None, "Address to listen on. Default: --advertise-host, or 127.0.0.1."] = None
    advertise_host: Annotated[str | None, "Address that peers reach this worker at. Default: --host."] = None
    insecure: Annotated[bool, "Listen beyond loopback without P2PKV_CLUSTER_KEY."] = False
    kv_port: Annotated[int, "Port for transfer metadata; each rank takes the next. 0 takes a free one."] = 0
    kv_data_port: Annotated[int, "Port for the tcp transport's data; otherwise as --kv-port."] = 0
    metrics_port: Annotated[int, "Port for /metrics, /health and /ready. 0 takes a free one."] = 0

    @property
    def has_fp8_kv(self) -> bool:
        return self.kv_cache_dtype != "auto"

    @property
    def hosts(self) -> Hosts:
        return Hosts.given(self.host, self.advertise_host)

    def __post_init__(self) -> None:
        counts = (
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "num_blocks",
            "num_window_blocks",
            "num_state_slots",
        )
        for name in (*counts, "transfer_timeout", "queue_timeout", "step_timeout", "drain_timeout"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise SetupError(f"--{name.replace('_', '-')} must be positive, not {value}")
        if (self.num_state_snapshots or 0) < 0:
            raise SetupError(f"--num-state-snapshots must not be negative, not {self.num_state_snapshots}")
        if self.num_state_snapshots and not self.enable_prefix_caching:
            raise SetupError("--num-state-snapshots is for prefix caching, which is switched off")
        if not 0 <= (self.kv_offloading_size or 0) < math.inf:
            raise SetupError(
                f"--kv-offloading-size must be 0 or more GiB, and finite, not {self.kv_offloading_size}"
            )
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise SetupError("--kv-offloading-size is for prefix caching, which is switched off")
        if not 1 <= self.tensor_parallel_size <= MAX_RANKS:
            raise SetupError(
                f"--tensor-parallel-size must be from 1 to {MAX_RANKS}, not {self.tensor_parallel_size}"
            )
        ports_overlap = abs(self.kv_port - self.kv_data_port) < self.tensor_parallel_size
        if self.kv_port and self.kv_data_port and ports_overlap:
            raise SetupError(
                f"--kv-port and --kv-data-port must be at least {self.tensor_parallel_size} apart, "
                "since each rank takes the next of both"
            )
        if max(self.kv_port, self.kv_data_port) + self.tensor_parallel_size > 1 << 16:
            raise SetupError("each rank takes the next --kv-port and --kv-data-port, and ports end at 65535")
        if self.block_size < 8 or self.block_size.bit_count() != 1:
            raise SetupError(f"--block-size must be a power of two from 8, not {self.block_size}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise SetupError(f"--gpu-memory-utilization must be in (0, 1], not {self.gpu_memory_utilization}")


def check_host_memory(size_gib: float, num_workers: int = 1) -> None:
    """Pinned memory cannot be swapped out, so asking for too much would have the kernel kill some process."""
    available_gib = psutil.virtual_memory().available / 2**30
    if size_gib * num_workers > available_gib:
        for_each = f" for each of {num_workers} workers" if num_workers > 1 else ""
        raise SetupError(
            f"--kv-offloading-size asks for {size_gib:g} GiB{for_each}, but this machine has "
            f"{available_gib:.1f} GiB of memory available"
        )
