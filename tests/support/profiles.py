"""A made-up profile of a slow worker, so that a simulated load needs few tokens."""

from p2pkv.planner.profile import VERSION, Profile, StepCosts

# For 1, 2, 4, ... 512 tokens. A large step does three times as much in a second as one that streams can bear.
PRODUCTS_MS = 20, 20, 20, 20, 22, 26, 32, 44, 70, 120


def slow_profile(**changes):
    fields = {
        "version": VERSION,
        "model": "org/model",
        "flags": ["--max-num-seqs", "32"],
        "hardware": "Made-up GPU, 2 CPU cores",
        "is_gpu": True,
        "tensor_parallel_size": 1,
        "max_model_len": 4096,
        "max_num_seqs": 32,
        "max_num_batched_tokens": 512,
        "block_size": 64,
        "num_blocks": 512,
        "num_host_blocks": 0,
        "prefix_caching": True,
        "kv_bytes_per_token": 1 << 17,
        "other_caches": [],
        "costs": StepCosts(tuple(ms / 1000 for ms in PRODUCTS_MS), 0, 1e-7, 1e-9),
        "request_overhead_s": 0.003,
    }
    return Profile(**fields | changes)
