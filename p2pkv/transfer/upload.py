"""Gathers a region from pinned host memory into a staging buffer, with the GPU's copy engine.

The gather kernel can read pinned memory too. But it would occupy every SM while it waits for PCIe, and so
stall the model's steps. The copy engine uses no SM. It takes one strided copy for each block.
"""

from array import array
from typing import NamedTuple

from torch import Tensor

from p2pkv.protocol.peers import Region
from p2pkv.transfer.cuda import import_cupy

MIN_COPY_BYTES = 256 << 10  # a smaller copy takes longer to launch than to cross PCIe
MAX_PITCH_BYTES = (1 << 31) - 1  # CUDA's limit


class StridedCopy(NamedTuple):
    """The arguments of `cudaMemcpy2D`: `height` runs of `width` bytes, a pitch apart on each side."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int


def plan_upload(region: Region, pool: Tensor, blocks: bytes, staging: Tensor) -> list[StridedCopy] | None:
    """The copies that pack a region by layer and then by token. `blocks` are those that hold the region.

    None leaves the region to the kernel: if its blocks are small, or if the kernel must report a bad id.
    """
    _, num_blocks, block_size, row_words = pool.shape
    row_bytes = 4 * row_words
    layer_bytes = 4 * pool.stride(0)
    if region.layers * block_size * row_bytes < MIN_COPY_BYTES or layer_bytes > MAX_PITCH_BYTES:
        return None
    block_ids = array("i", blocks)
    if min(block_ids) < 0 or max(block_ids) >= num_blocks:
        return None
    assert region.layers * region.tokens * row_bytes <= staging.nbytes

    source_base = pool.data_ptr() + region.first_layer * layer_bytes
    target_base = staging.data_ptr()
    copies = []
    num_copied = 0  # tokens
    for block in block_ids:
        first_row = (region.start + num_copied) % block_size
        num_rows = min(block_size - first_row, region.tokens - num_copied)
        copy = StridedCopy(
            target=target_base + num_copied * row_bytes,
            target_pitch=region.tokens * row_bytes,
            source=source_base + (block * block_size + first_row) * row_bytes,
            source_pitch=layer_bytes,
            width=num_rows * row_bytes,
            height=region.layers,
        )
        copies.append(copy)
        num_copied += num_rows
    return copies


def launch_upload(copies: list[StridedCopy], stream: int) -> None:
    """Only NCCL and CUDA IPC stage on the device, and both need CuPy."""
    runtime = import_cupy().cuda.runtime
    for copy in copies:
        runtime.memcpy2DAsync(*copy, runtime.memcpyHostToDevice, stream)
