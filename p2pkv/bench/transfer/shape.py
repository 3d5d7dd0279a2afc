"""The shape of Llama-3.1-8B's KV in bf16, and block tables that scatter it over a pool."""

import math
import random

NUM_LAYERS = 32
HEAD_DIM = 128
ROW_BYTES = 8 * 2 * HEAD_DIM * 2  # one token in one layer: KV heads, K and V, head_dim, bf16
BYTES_PER_TOKEN = NUM_LAYERS * ROW_BYTES
BLOCK_SIZE = 16


def num_pool_blocks(lengths: list[int]) -> int:
    """Twice what the longest request needs, so that its blocks are scattered."""
    return 2 * math.ceil(max(lengths) / BLOCK_SIZE)


def random_block_table(num_blocks: int, num_tokens: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(num_blocks), math.ceil(num_tokens / BLOCK_SIZE))
