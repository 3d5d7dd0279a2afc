"""Views vLLM's KV cache as one pool, without copying it. Blocks move whole, so their inside is opaque."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from p2pkv.transfer import SetupError, Span, TransferEngine
from p2pkv.transfer.pool import MAX_ROW_BYTES


class Pages:
    def __init__(self, engine: TransferEngine, layers: Iterable[Tensor], num_blocks: int) -> None:
        self.pool = engine.register(_as_pool(layers, num_blocks))

    def span(self, blocks: Sequence[int], skipped_blocks: int = 0) -> Span:
        rows = self.pool.block_size
        return Span(self.pool, blocks, skipped_blocks * rows, len(blocks) * rows)


def _as_pool(layers: Iterable[Tensor], num_blocks: int) -> Tensor:
    """Each layer is a view [blocks, ...] of one allocation, whose axes may lie in any order.

    If they leave no gap, the memory is [all that lies outside the block axis, blocks, all inside it].
    """
    views = sorted({view.data_ptr(): view for view in layers}.items())  # layers may share their KV
    first, last = views[0][1], views[-1][1]
    kinds = {(view.untyped_storage().data_ptr(), view.shape, view.stride(), view.dtype) for _, view in views}
    if len(kinds) > 1:
        raise SetupError("p2pkv's connector needs KV layers of one shape and dtype, in one allocation")
    # A kernel may see each of the scheduler's blocks as several smaller ones.
    split, odd_blocks = divmod(first.shape[0], num_blocks)
    block_bytes, size = split * first.stride(0) * first.element_size(), len(views) * first.nbytes
    last_element = sum((count - 1) * stride for count, stride in zip(last.shape, last.stride(), strict=True))
    covered = last.data_ptr() + (last_element + 1) * last.element_size() - first.data_ptr()
    if odd_blocks or covered != size or size % (num_blocks * block_bytes):
        raise SetupError(
            f"p2pkv's connector needs a KV cache without padding, not {num_blocks} blocks "
            f"in layers of shape {tuple(first.shape)} and strides {first.stride()}"
        )
    rows = 1
    while block_bytes > rows * MAX_ROW_BYTES:
        rows *= 2
    start = first.storage_offset() * first.element_size()
    memory = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
    return memory[start : start + size].view(-1, num_blocks, rows, block_bytes // rows)
