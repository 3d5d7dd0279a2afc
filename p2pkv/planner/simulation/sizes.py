"""What a simulated worker can hold, as its scheduler and as the proxy need to know it."""

from p2pkv.planner.profile import Profile
from p2pkv.protocol.cache_specs import (
    CacheGroup,
    FullAttentionSpec,
    RecurrentStateSpec,
    SlidingWindowSpec,
    StateSection,
)
from p2pkv.protocol.control import Role, WorkerInfo
from p2pkv.protocol.errors import SetupError
from p2pkv.runner.sizing import size_host_tier
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.worker.info import describe_worker
from p2pkv_proxy.core.worker import Capacity

VOCAB_SIZE = 1 << 30  # every tokenizer's ids are below this


def count_workers(profile: Profile, num_gpus: int) -> int:
    num_workers, num_left_over = divmod(num_gpus, profile.tensor_parallel_size)
    if num_left_over:
        raise SetupError(
            f"--gpus {num_gpus} is no multiple of the profile's --tensor-parallel-size, "
            f"{profile.tensor_parallel_size}"
        )
    return num_workers


def context_len(profile: Profile) -> int:
    config = scheduler_config(profile, profile.max_num_batched_tokens)
    return Capacity.of(worker_info("any", "colocated", profile, config)).context_len


def scheduler_config(profile: Profile, max_num_batched_tokens: int) -> SchedulerConfig:
    """No memory is allocated, so the specs' element types and heads stand for nothing."""
    full_attention = FullAttentionSpec(dtype="bfloat16", num_heads=1, head_dim=1)
    groups = [CacheGroup(full_attention, num_layers=int(profile.kv_bytes_per_token > 0))]
    num_blocks = {"window": 0, "state": 0}
    for cache in profile.other_caches:
        num_blocks[cache.kind] = cache.num_blocks
        window = SlidingWindowSpec(
            dtype="bfloat16", num_heads=1, head_dim=1, window=cache.num_tokens_to_resume + 1
        )
        state = RecurrentStateSpec(dtype="float32", sections=(StateSection(1, 1),))
        groups.append(CacheGroup(window if cache.kind == "window" else state, num_layers=1))
    has_states = any(cache.kind == "state" for cache in profile.other_caches)
    config = SchedulerConfig(
        cache_groups=tuple(groups),
        block_size=profile.block_size,
        num_blocks=profile.num_blocks,
        num_window_blocks=num_blocks["window"],
        num_state_slots=profile.max_num_seqs if has_states else 0,
        num_state_snapshots=num_blocks["state"],
        num_host_blocks=(profile.num_host_blocks,) if profile.num_host_blocks else (),
        enable_prefix_caching=profile.prefix_caching,
        max_num_seqs=profile.max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        max_model_len=profile.max_model_len,
        vocab_size=VOCAB_SIZE,
        eos_ids=frozenset(),
    )
    return _divide_host_tier(profile, config) if profile.num_host_blocks and profile.other_caches else config


def _divide_host_tier(profile: Profile, config: SchedulerConfig) -> SchedulerConfig:
    """A profile has only the first group's host blocks, so the tier is divided as the worker divided it."""
    try:
        size_gib = float(profile.flag_value("--kv-offloading-size") or "")
    except ValueError:
        raise SetupError("the profile has a host tier, but its flags give no --kv-offloading-size") from None
    block_bytes = [profile.kv_bytes_per_token * profile.block_size]
    for cache in profile.other_caches:
        block_bytes.append(cache.bytes_per_token * (profile.block_size if cache.kind == "window" else 1))
    return size_host_tier(config, block_bytes, size_gib)


def worker_info(worker_id: str, role: Role, profile: Profile, config: SchedulerConfig) -> WorkerInfo:
    bytes_per_token = [profile.kv_bytes_per_token, *(cache.bytes_per_token for cache in profile.other_caches)]
    return describe_worker(
        worker_id, role, config, bytes_per_token=bytes_per_token, kv_addresses=[worker_id], identity={}
    )
