"""What a worker tells the proxies about itself. It stays the same for as long as the worker runs."""

from p2pkv.protocol.control import GroupInfo, Role, WorkerInfo
from p2pkv.scheduling.config import SchedulerConfig


def describe_worker(
    worker_id: str,
    role: Role,
    config: SchedulerConfig,
    *,
    bytes_per_token: list[int],
    kv_addresses: list[str],
    identity: dict[str, str],
    takes_priorities: bool = False,
    pid: int = 0,
    device: str = "simulated",
    metrics_address: str = "none",
) -> WorkerInfo:
    """`bytes_per_token` has the sum over the ranks for each cache group. Each rank has a KV address."""
    host_blocks = config.num_host_blocks or [0] * len(config.cache_groups)
    first_group, *other_groups = (
        GroupInfo(
            kind=group.spec.kind,
            num_tokens_to_resume=group.spec.num_tokens_to_resume or config.max_model_len,
            blocks_total=config.num_cache_blocks(group),
            bytes_per_token=num_bytes,
            host_blocks_total=num_host_blocks,
        )
        for group, num_bytes, num_host_blocks in zip(
            config.cache_groups, bytes_per_token, host_blocks, strict=True
        )
    )
    return WorkerInfo(
        id=worker_id,
        role=role,
        pid=pid,
        device=device,
        kv_address=kv_addresses[0],
        follower_addresses=tuple(kv_addresses[1:]),
        metrics_address=metrics_address,
        identity=identity,
        takes_priorities=takes_priorities,
        vocab_size=config.vocab_size,
        max_model_len=config.max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        prefix_caching=config.enable_prefix_caching,
        has_fp8_kv=config.has_fp8_kv,
        block_size=config.block_size,
        blocks_total=first_group.blocks_total,
        host_blocks_total=first_group.host_blocks_total,
        kv_bytes_per_token=first_group.bytes_per_token,
        other_groups=tuple(other_groups),
        state_slots_total=config.num_state_slots + config.num_state_snapshots,
        window_blocks_total=config.num_window_blocks,
        max_windowed_seqs=config.max_windowed_seqs,
    )
