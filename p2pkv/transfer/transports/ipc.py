"""CUDA IPC: the receiver maps the sender's pool, and one kernel copies from blocks to blocks.

A sender that gives up on a frozen receiver reuses its blocks, and the receiver may then wake and read them.
So the sender keeps a lease: a word of device memory that it clears before it frees any block that may be
unread. The receiver reads that word after each copy, and keeps the copy only if the word is still set. This
confirms the copy without a round trip.

Host memory cannot be mapped, and KV that leaves in fp8 must be converted first. The sender gathers such a
piece into a staging buffer on the device, which the receiver maps and reads in place of the pool. The lease
covers those buffers too.
"""

import math
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from p2pkv.ops.driver import RepeatableCopy, allocation
from p2pkv.protocol.peers import IpcTensor, Open, Opened, Piece
from p2pkv.transfer.copier import Location
from p2pkv.transfer.cuda import import_cupy
from p2pkv.transfer.pool import PagedPool, fp8_view_of
from p2pkv.transfer.transports.endpoint import (
    Arrival,
    Endpoint,
    LinkConfig,
    LinkError,
    ReceiveEndpoint,
    SendEndpoint,
)


class _Export(NamedTuple):
    words: Tensor  # holding it keeps its address from being reused while the peer has it mapped
    description: IpcTensor


def _cache_key(tensor: IpcTensor) -> tuple[object, ...]:
    return tensor.handle, tensor.offset, *tensor.shape


def _lease_value(link_id: str) -> int:
    """A positive 32-bit number, which differs between links. It is never 0, which means revoked."""
    return (zlib.crc32(link_id.encode()) >> 1) | 1


class _IpcEndpoint(Endpoint):
    # A piece that is not staged can be large. On a shared GPU, each one interrupts the sender's kernels.
    piece_bytes = 1 << 30
    stream_bytes = 1 << 30
    window = 64
    is_worth_polling = True

    def __init__(self, config: LinkConfig) -> None:
        self._device = config.device


class IpcSendEndpoint(_IpcEndpoint, SendEndpoint):
    """Owns the lease, and keeps each exported tensor alive until the link has closed."""

    def __init__(self, config: LinkConfig) -> None:
        super().__init__(config)
        self._is_lease_granted = False
        self._exports: dict[int, _Export] = {}  # by the tensor's id

    def invite(self, pools: list[PagedPool]) -> dict[str, Any]:
        self._stream = torch.cuda.current_stream()
        self._lease = torch.zeros(1, dtype=torch.int32, device=self._device)
        exported_pools = [self._export(pool.words) for pool in pools if pool.words.is_cuda]
        return {"lease": self._export(self._lease), "pools": exported_pools}

    def connect(self, invitation: Open, answer: Opened) -> None:
        self._lease.fill_(_lease_value(invitation.link))
        self._stream.synchronize()
        self._is_lease_granted = True

    def needs_staging(self, pool: PagedPool) -> bool:
        return not pool.words.is_cuda or fp8_view_of(pool) is not None

    def is_mapped_by_peer(self, pool: PagedPool) -> bool:
        return id(pool.words) in self._exports and not self.needs_staging(pool)

    def describe(self, source: Location) -> dict[str, Any]:
        return {"pool": self._export(source.words), "blocks": source.blocks}

    def revoke(self) -> None:
        if self._is_lease_granted:
            with torch.cuda.stream(self._stream):
                self._lease.fill_(0)
            self._stream.synchronize()

    def close(self) -> None:
        self._exports.clear()

    def _export(self, words: Tensor) -> IpcTensor:
        if id(words) not in self._exports:
            base, _ = allocation(words.data_ptr())  # a handle stands for the whole allocation
            handle = import_cupy().cuda.runtime.ipcGetMemHandle(base)
            description = IpcTensor(handle=handle, offset=words.data_ptr() - base, shape=list(words.shape))
            self._exports[id(words)] = _Export(words, description)
        return self._exports[id(words)].description


class IpcReceiveEndpoint(_IpcEndpoint, ReceiveEndpoint):
    """Owns the mappings of the sender's memory. Only the link's thread adds or removes one."""

    def __init__(self, config: LinkConfig) -> None:
        super().__init__(config)
        self._base_by_handle: dict[bytes, int] = {}
        self._mapped_tensors: dict[tuple[object, ...], Tensor] = {}

    def connect(self, invitation: Open) -> None:
        if invitation.lease is None or invitation.lease.shape != [1]:
            raise LinkError("the sender named no lease")
        host_lease = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        self._expected_lease = _lease_value(invitation.link)
        self._lease_download = RepeatableCopy(host_lease, self._map(invitation.lease))
        self._host_lease = host_lease.numpy().data
        for pool in invitation.pools or []:
            self._mapped(pool)  # mapping takes milliseconds, which no transfer should have to wait

    def receive(self, piece: Piece, is_last: bool, staging: Tensor | None) -> Arrival:
        if piece.pool is None:
            raise LinkError("the sender did not say where to read")
        return Arrival(Location(self._mapped(piece.pool), piece.blocks))

    def try_receive(self, piece: Piece) -> Arrival | None:
        if piece.pool is None:
            return None
        words = self._mapped_tensors.get(_cache_key(piece.pool))
        if words is None:
            return None
        return Arrival(Location(words, piece.blocks))

    def after_copy(self, stream: int) -> None:
        self._lease_download.launch(stream)

    def check_copy(self) -> None:
        if self._host_lease[0] != self._expected_lease:
            raise LinkError("the sender gave up its blocks before they were read")

    def close(self) -> None:
        """An open handle would keep even a dead sender's pool allocated."""
        self._mapped_tensors.clear()
        while self._base_by_handle:
            _, base = self._base_by_handle.popitem()
            import_cupy().cuda.runtime.ipcCloseMemHandle(base)

    def _mapped(self, tensor: IpcTensor) -> Tensor:
        is_staging = len(tensor.shape) == 1
        is_pool = len(tensor.shape) == 4 and tensor.shape[2].bit_count() == 1  # a block size is a power of 2
        if not (is_staging or is_pool):
            raise LinkError(f"the sender's pool has the impossible shape {tensor.shape}")
        key = _cache_key(tensor)
        if key not in self._mapped_tensors:
            self._mapped_tensors[key] = self._map(tensor)
        return self._mapped_tensors[key]

    def _map(self, tensor: IpcTensor) -> Tensor:
        cupy = import_cupy()
        device_index = self._device.index
        nbytes = 4 * math.prod(tensor.shape)
        with cupy.cuda.Device(device_index):
            if tensor.handle not in self._base_by_handle:
                self._base_by_handle[tensor.handle] = cupy.cuda.runtime.ipcOpenMemHandle(tensor.handle)
            base = self._base_by_handle[tensor.handle]
            _, allocation_bytes = allocation(base)
            if tensor.offset % 16 or tensor.offset + nbytes > allocation_bytes:
                raise LinkError("the sender's pool does not lie within the memory it shared")
            memory = cupy.cuda.UnownedMemory(base + tensor.offset, nbytes, None, device_index)
            return from_dlpack(cupy.ndarray(tensor.shape, cupy.int32, cupy.cuda.MemoryPointer(memory, 0)))
