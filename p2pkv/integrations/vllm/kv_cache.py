"""Presents vLLM's KV cache to the transfer engine as one pool, without copying it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from p2pkv.transfer import SetupError, Span, TransferEngine
from p2pkv.transfer.pool import MAX_ROW_BYTES


class KVCacheView:
    """Blocks are always transferred whole, so it treats the inside of a block as opaque rows of bytes."""

    def __init__(self, engine: TransferEngine, layers: Iterable[Tensor], num_blocks: int) -> None:
        self._pool = engine.register(_as_pool(layers, num_blocks))

    def span(self, block_ids: Sequence[int], num_skipped_blocks: int = 0) -> Span:
        rows_per_block = self._pool.block_size
        return Span(
            self._pool, block_ids, num_skipped_blocks * rows_per_block, len(block_ids) * rows_per_block
        )


def _as_pool(layers: Iterable[Tensor], num_blocks: int) -> Tensor:
    """View the cache's bytes as [outer, blocks, rows, bytes of a row].

    Each layer is a view [blocks, ...] of one allocation, in which the axes may lie in any order. If they
    leave no gap, then `outer` can stand for all axes that lie outside the block axis, and the rows for all
    that lie inside it.
    """
    layers_by_address = {layer.data_ptr(): layer for layer in layers}  # several layers may share their KV
    views = [layers_by_address[address] for address in sorted(layers_by_address)]
    first = views[0]
    last = views[-1]
    layouts = {(view.untyped_storage().data_ptr(), view.shape, view.stride(), view.dtype) for view in views}
    if len(layouts) > 1:
        raise SetupError("p2pkv's connector needs KV layers of one shape and dtype, in one allocation")

    # An attention kernel may see each of the scheduler's blocks as several smaller ones.
    kernel_blocks_per_block, num_leftover_blocks = divmod(first.shape[0], num_blocks)
    block_bytes = kernel_blocks_per_block * first.stride(0) * first.element_size()
    total_bytes = len(views) * first.nbytes
    has_gaps = _end_address(last) - first.data_ptr() != total_bytes
    if num_leftover_blocks or has_gaps or total_bytes % (num_blocks * block_bytes):
        raise SetupError(
            f"p2pkv's connector needs a KV cache without padding, not {num_blocks} blocks "
            f"in layers of shape {tuple(first.shape)} and strides {first.stride()}"
        )

    rows_per_block = 1
    while block_bytes > rows_per_block * MAX_ROW_BYTES:
        rows_per_block *= 2
    start = first.storage_offset() * first.element_size()
    allocation = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
    cache_bytes = allocation[start : start + total_bytes]
    return cache_bytes.view(-1, num_blocks, rows_per_block, block_bytes // rows_per_block)


def _end_address(view: Tensor) -> int:
    """The address just after the view's last element."""
    last_offset = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.data_ptr() + (last_offset + 1) * view.element_size()
