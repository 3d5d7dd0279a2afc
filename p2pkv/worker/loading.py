"""From flags to a warm runner, and to the identity that the fleet compares."""

import logging
from dataclasses import asdict, replace
from typing import Any

import torch
from transformers import AutoTokenizer

from p2pkv.grammar.grammars import Grammars
from p2pkv.models.checkpoint import has_tokenizer, locate, locate_tokenizer
from p2pkv.models.config import ModelConfig, read_config
from p2pkv.models.families import describe_shape
from p2pkv.models.shards import check_split
from p2pkv.models.weights import load_model
from p2pkv.ops.group import ALONE, Group
from p2pkv.protocol.control import fingerprint
from p2pkv.protocol.errors import SetupError
from p2pkv.runner.runner import Runner
from p2pkv.runner.sizing import GIB, Sizes, size_pools
from p2pkv.runner.startup import warm_up
from p2pkv.scheduling.limits import Limits
from p2pkv.worker.config import WorkerConfig

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32768  # of a model that states none
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load_runner(model_name: str, config: WorkerConfig, device: torch.device, group: Group = ALONE) -> Runner:
    shape = read_config(locate(model_name, config.revision, weights=False))
    check_split(shape, group.size)
    max_len = config.max_model_len or shape.max_positions or DEFAULT_CONTEXT
    if max_len > (shape.max_positions or max_len):
        raise SetupError(f"--max-model-len {max_len} exceeds the model's {shape.max_positions} positions")
    sizes = Sizes(config.num_blocks, config.num_state_slots, config.num_state_snapshots)
    if (sizes.slots or sizes.snapshots) and not shape.mamba:
        raise SetupError("--num-state-slots and --num-state-snapshots are for models with Mamba2 layers")
    limits = Limits(
        num_blocks=0,
        block_size=config.block_size,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or (8192 if device.type == "cuda" else 512),
        max_model_len=max_len,
        vocab_size=shape.vocab_size,
        eos_ids=_eos_ids(model_name, config, shape),
        prefix_caching=config.enable_prefix_caching,
    )
    folder = None if config.load_format == "dummy" else locate(model_name, config.revision, weights=True)
    try:
        model = load_model(shape, folder, max_len, _dtype(config, shape, device), device, group)
        runner = Runner(model, size_pools(model, limits, sizes, config.gpu_memory_utilization))
        _log_pools(runner)
        warm_up(runner)
    except RuntimeError as error:
        if "allocate" not in str(error):  # on a CPU, torch has no error type for this
            raise
        flags = "--num-blocks, " + "--num-state-slots, --num-state-snapshots, " * bool(shape.mamba)
        raise SetupError(
            f"{device} is out of memory; see {flags}--max-model-len and --gpu-memory-utilization. {error}"
        ) from error
    return runner


def _eos_ids(model_name: str, config: WorkerConfig, shape: ModelConfig) -> frozenset[int]:
    """A chat model's configs often keep its base model's EOS, and only its tokenizer names a turn's end."""
    eos_ids = frozenset(shape.eos_ids)
    if config.load_format == "dummy" and config.tokenizer:
        return eos_ids  # a borrowed tokenizer says nothing about this model, and other workers may lack it
    tokenizer = load_tokenizer(model_name, config)
    if tokenizer is None or tokenizer.eos_token_id is None or tokenizer.eos_token_id >= shape.vocab_size:
        return eos_ids
    return eos_ids | {tokenizer.eos_token_id}


def _log_pools(runner: Runner) -> None:
    limits = runner.limits
    tokens = limits.num_blocks * limits.block_size
    if len(runner.cache):
        log.info("KV pool: %d tokens in %.2f GiB", tokens, runner.cache.nbytes / GIB)
    if len(runner.states):
        counts = limits.num_state_slots, limits.num_state_snapshots
        log.info("state pool: %d slots and %d snapshots in %.2f GiB", *counts, runner.states.nbytes / GIB)
    if tokens < limits.max_model_len:
        log.warning(
            "the pool holds less than the context of %d tokens, and longer requests get a 400; "
            "--num-blocks or --gpu-memory-utilization sets its size",
            limits.max_model_len,
        )


def load_tokenizer(model_name: str, config: WorkerConfig) -> Any | None:
    """A worker can do without one, so a folder with nothing but a config gives None."""
    folder = locate_tokenizer(model_name, config.revision, config.tokenizer)
    if not config.tokenizer and not has_tokenizer(folder):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # transformers raises many types
        raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from error


def load_grammars(tokenizer: Any, limits: Limits) -> Grammars | None:
    try:
        return Grammars(tokenizer, limits.vocab_size, limits.eos_ids)
    except ValueError as error:
        log.warning(
            "structured output will be refused, since llguidance cannot read the tokenizer: %s", error
        )
        return None


def identity(model_name: str, config: WorkerConfig, runner: Runner, tokenizer: Any | None) -> dict[str, str]:
    model = runner.model
    fields = {
        "model": describe_shape(locate(model_name, config.revision, weights=False)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "config": fingerprint(asdict(replace(model.config, dtype=""))),
        "weights": model.fingerprint,
    }
    if tokenizer is not None:
        fields["tokenizer"] = fingerprint(tokenizer.get_vocab())
    # Both sides of a handoff must agree on which tokens end a choice.
    fields["eos_token_id"] = str(sorted(runner.limits.eos_ids))
    return fields


def _dtype(config: WorkerConfig, shape: ModelConfig, device: torch.device) -> torch.dtype:
    name = config.dtype if config.dtype != "auto" else shape.dtype if device.type == "cuda" else "float32"
    if name not in DTYPES:
        raise SetupError(f"the checkpoint's dtype {name} is not supported; choose one with --dtype")
    return DTYPES[name]
