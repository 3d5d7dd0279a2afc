"""The KV of Llama-3.1-8B in bf16, in scattered blocks."""

import random

LAYERS = 32
ROW_BYTES = 8 * 2 * 128 * 2  # KV heads, K and V, head_dim, bf16
TOKEN_BYTES = LAYERS * ROW_BYTES
BLOCK_SIZE = 16


def pool_blocks(sizes: list[int]) -> int:
    return 2 * -(-max(sizes) // BLOCK_SIZE)


def scattered(blocks: int, tokens: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(blocks), -(-tokens // BLOCK_SIZE))
