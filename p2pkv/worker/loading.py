"""Loads what a worker's flags name: the model with its runner, the tokenizer and the grammar backend."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from p2pkv.grammar.grammars import Grammars
from p2pkv.models.checkpoint import has_tokenizer, locate, locate_tokenizer
from p2pkv.models.config import ModelConfig, read_config
from p2pkv.models.families import describe_shape
from p2pkv.models.loading.arithmetic import Arithmetic
from p2pkv.models.loading.load import load_model
from p2pkv.models.model import Model
from p2pkv.models.shards import check_split
from p2pkv.ops.group import SINGLE_RANK, TensorParallelGroup
from p2pkv.ops.rows import FP8_HEAD_SIZE_MULTIPLE
from p2pkv.protocol.cache_specs import SlidingWindowSpec
from p2pkv.protocol.control import fingerprint
from p2pkv.protocol.errors import SetupError
from p2pkv.runner.runner import ModelRunner
from p2pkv.runner.sizing import GIB, PoolSizes, size_host_tier, size_pools
from p2pkv.runner.warm_up import warm_up
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.worker.config import WorkerConfig

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32768  # of a model that states none
DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def load_runner(
    model_name: str,
    config: WorkerConfig,
    device: torch.device,
    tp_group: TensorParallelGroup = SINGLE_RANK,
    arithmetic: Arithmetic | None = None,
) -> ModelRunner:
    """`arithmetic` replaces the device's own, so that a CPU can round as a GPU does."""
    model_config = read_config(
        _locate(model_name, config, weights=False), config.hf_overrides, config.quantization
    )
    check_split(model_config, tp_group.size, config.enable_expert_parallel)
    max_model_len = _max_model_len(config, model_config)
    if (config.num_state_slots or config.num_state_snapshots) and not model_config.has_recurrent_layers:
        raise SetupError(
            "--num-state-slots and --num-state-snapshots are for models with Mamba2 layers or delta nets"
        )
    if config.num_window_blocks and not model_config.has_windows:
        raise SetupError("--num-window-blocks is for models with sliding-window layers")
    if config.has_fp8_kv:
        check_fp8_kv(model_config)
    if config.enable_expert_parallel and tp_group.size == 1:
        log.warning(
            "--enable-expert-parallel has only one rank to give experts to; see --tensor-parallel-size"
        )
    eos_ids = _eos_ids(model_name, config, model_config)
    folder = None if config.load_format == "dummy" else _locate(model_name, config, weights=True)
    dtype = _dtype(config, model_config, device)
    try:
        model = load_model(
            model_config,
            folder,
            max_model_len,
            dtype,
            device,
            tp_group,
            config.enable_expert_parallel,
            config.has_fp8_kv,
            arithmetic,
        )
        unsized_config = SchedulerConfig(
            cache_groups=model.cache_groups,
            block_size=config.block_size,
            num_blocks=0,
            enable_prefix_caching=config.enable_prefix_caching,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens or (8192 if device.type == "cuda" else 512),
            max_model_len=max_model_len,
            vocab_size=model_config.vocab_size,
            eos_ids=eos_ids,
        )
        if config.kv_offloading_size:
            block_bytes = [
                model.group_bytes_per_block(group, config.block_size) * tp_group.size
                for group in model.cache_groups
            ]
            unsized_config = size_host_tier(unsized_config, block_bytes, config.kv_offloading_size)
        sizes = PoolSizes(
            config.num_blocks, config.num_state_slots, config.num_state_snapshots, config.num_window_blocks
        )
        runner = ModelRunner(model, size_pools(model, unsized_config, sizes, config.gpu_memory_utilization))
        _log_pools(model, runner.config)
        warm_up(runner, captures_graphs=not config.enforce_eager)
    except RuntimeError as error:
        if "allocate" not in str(error):  # on a CPU, torch has no error type for this
            raise
        state_flags = (
            "--num-state-slots, --num-state-snapshots, " if model_config.has_recurrent_layers else ""
        )
        raise SetupError(
            f"{device} is out of memory; see --num-blocks, {state_flags}--max-model-len and "
            f"--gpu-memory-utilization. {error}"
        ) from error
    return runner


def check_fp8_kv(model_config: ModelConfig) -> None:
    head_sizes = {each.cached_head_size for each in model_config.sublayers if each.cached_head_size}
    if not head_sizes:
        raise SetupError(
            "--kv-cache-dtype fp8 is for models with attention; recurrent states stay in float32"
        )
    if any(size % FP8_HEAD_SIZE_MULTIPLE for size in head_sizes):
        raise SetupError(
            f"--kv-cache-dtype fp8 needs a head_dim that is a multiple of {FP8_HEAD_SIZE_MULTIPLE // 2}, "
            f"or a latent of a multiple of {FP8_HEAD_SIZE_MULTIPLE} dimensions"
        )


def _locate(model_name: str, config: WorkerConfig, weights: bool) -> Path:
    return locate(model_name, config.revision, weights, config.download_dir)


def _max_model_len(config: WorkerConfig, model_config: ModelConfig) -> int:
    max_positions = model_config.decoder.max_positions
    max_model_len = config.max_model_len or max_positions or DEFAULT_CONTEXT
    if max_positions and max_model_len > max_positions:
        raise SetupError(f"--max-model-len {max_model_len} exceeds the model's {max_positions} positions")
    return max_model_len


def _eos_ids(model_name: str, config: WorkerConfig, model_config: ModelConfig) -> frozenset[int]:
    """A chat model's configs often keep its base model's EOS, and only its tokenizer names a turn's end."""
    eos_ids = frozenset(model_config.eos_ids)
    if config.load_format == "dummy" and config.tokenizer:
        return eos_ids  # a borrowed tokenizer says nothing about this model, and other workers may lack it
    tokenizer = load_tokenizer(model_name, config)
    if (
        tokenizer is None
        or tokenizer.eos_token_id is None
        or tokenizer.eos_token_id >= model_config.vocab_size
    ):
        return eos_ids
    return eos_ids | {tokenizer.eos_token_id}


def _log_pools(model: Model, config: SchedulerConfig) -> None:
    num_tokens = config.num_blocks * config.block_size
    if block_bytes := model.bytes_per_block("full", config.block_size):
        log.info("KV pool: %d tokens in %.2f GiB", num_tokens, config.num_blocks * block_bytes / GIB)
    if window_bytes := model.bytes_per_block("window", config.block_size):
        num_window_tokens = config.num_window_blocks * config.block_size
        window_gib = config.num_window_blocks * window_bytes / GIB
        log.info("sliding-window pool: %d tokens in %.2f GiB", num_window_tokens, window_gib)
        if not config.max_windowed_seqs and num_window_tokens < min(num_tokens, config.max_model_len):
            log.warning(
                "the sliding-window pool limits the context to %d tokens; --num-window-blocks %d lifts that",
                num_window_tokens,
                config.window_blocks_for_one_request,
            )
    if state_bytes := model.bytes_per_block("state", config.block_size):
        log.info(
            "state pool: %d slots and %d snapshots in %.2f GiB",
            config.num_state_slots,
            config.num_state_snapshots,
            (config.num_state_slots + config.num_state_snapshots) * state_bytes / GIB,
        )
    if config.num_host_blocks:
        _log_host_tier(config)
    if num_tokens < config.max_model_len:
        log.warning(
            "the pool holds less than the context of %d tokens, and longer requests get a 400; "
            "--num-blocks or --gpu-memory-utilization sets its size",
            config.max_model_len,
        )


def _log_host_tier(config: SchedulerConfig) -> None:
    num_blocks, *other_counts = config.num_host_blocks
    has_attention = config.cache_groups[0].num_layers > 0
    contents = [f"{num_blocks * config.block_size} tokens"] if has_attention else []
    for group, count in zip(config.cache_groups[1:], other_counts, strict=True):
        is_window = isinstance(group.spec, SlidingWindowSpec)
        contents.append(
            f"{count * config.block_size} tokens of windows" if is_window else f"{count} snapshots"
        )
    log.info("host tier: %s", " and ".join(contents))
    is_small = num_blocks <= config.num_blocks
    if not has_attention:
        is_small = bool(config.num_window_blocks) and other_counts[0] <= config.num_window_blocks
    if is_small:
        log.warning(
            "the host tier is no larger than the KV pool, whose blocks it copies. It helps only if other "
            "workers' tiers keep some of the prompts; see --kv-offloading-size"
        )


def load_tokenizer(model_name: str, config: WorkerConfig) -> Any | None:
    """A worker can do without one, so a folder with nothing but a config gives None."""
    folder = locate_tokenizer(model_name, config.revision, config.tokenizer, config.download_dir)
    if not config.tokenizer and not has_tokenizer(folder):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many types
        raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from error


def load_grammars(tokenizer: Any, config: SchedulerConfig) -> Grammars | None:
    try:
        return Grammars(tokenizer, config.vocab_size, config.eos_ids)
    except ValueError as error:
        log.warning(
            "structured output will be refused, since llguidance cannot read the tokenizer: %s", error
        )
        return None


def identity(
    model_name: str, config: WorkerConfig, runner: ModelRunner, tokenizer: Any | None
) -> dict[str, str]:
    """What all workers of a fleet must have in common. The proxy refuses one that differs."""
    model = runner.model
    fields = {
        "model": describe_shape(_locate(model_name, config, weights=False), config.hf_overrides),
        "dtype": str(model.dtype).removeprefix("torch."),
        "--quantization": "fp8" if model.config.quantizes_while_loading else "none",
        "config": fingerprint(asdict(replace(model.config, dtype=""))),
        "weights": model.fingerprint,
    }
    if tokenizer is not None:
        fields["tokenizer"] = fingerprint(tokenizer.get_vocab())
    # Both sides of a handoff must agree on which tokens end a choice.
    fields["eos_token_id"] = str(sorted(runner.config.eos_ids))
    return fields


def _dtype(config: WorkerConfig, model_config: ModelConfig, device: torch.device) -> torch.dtype:
    name: str = config.dtype
    if name == "auto":
        name = model_config.dtype if device.type == "cuda" else "float32"
    if name not in DTYPES:
        raise SetupError(f"the checkpoint's dtype {name} is not supported; choose one with --dtype")
    return DTYPES[name]
