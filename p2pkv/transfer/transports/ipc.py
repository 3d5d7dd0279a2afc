"""CUDA IPC: the receiver maps the sender's pool, and one kernel copies from blocks to blocks.

A sender that gives up on a frozen receiver reuses its blocks, and the receiver may wake and read
them. So the sender keeps a lease, a word of device memory that it clears before it lets go of any
block. The receiver reads that word after each copy, and commits only if it is still set. This is the
sender's confirmation without a round trip.
"""

import math
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from p2pkv.ops.driver import Mirror, allocation
from p2pkv.protocol.peers import Export, Open, Opened, Piece
from p2pkv.transfer.copier import Place
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.transports.ends import Arrival, End, LinkError, Pair, ReceiveEnd, SendEnd


def _key(export: Export) -> tuple[object, ...]:
    return export.handle, export.offset, *export.shape


def _lease_value(link: str) -> int:
    return zlib.crc32(link.encode()) >> 1 | 1


class _IpcEnd(End):
    # Nothing is staged. On a shared GPU each piece interrupts the sender's kernels, so there are few.
    piece_bytes = stream_bytes = 1 << 30
    window = 64
    worth_polling = True

    def __init__(self, pair: Pair) -> None:
        self._device = pair.device


class IpcSend(_IpcEnd, SendEnd):
    def __init__(self, pair: Pair) -> None:
        super().__init__(pair)
        self._granted = False
        # Holding each tensor keeps its address from being given to another while the peer has it mapped.
        self._exports: dict[int, tuple[Tensor, Export]] = {}

    def invite(self, pools: list[PagedPool]) -> dict[str, Any]:
        self._stream = torch.cuda.current_stream()
        self._lease = torch.zeros(1, dtype=torch.int32, device=self._device)
        shared = [self._export(pool.words) for pool in pools if pool.words.is_cuda]
        return {"lease": self._export(self._lease), "pools": shared}

    def connect(self, invitation: Open, answer: Opened) -> None:
        self._lease.fill_(_lease_value(invitation.link))
        self._stream.synchronize()
        self._granted = True

    def staging(self) -> None:
        return None

    def is_shared(self, pool: PagedPool) -> bool:
        return id(pool.words) in self._exports

    def describe(self, place: Place) -> dict[str, Any]:
        return {"pool": self._export(place.words), "blocks": place.blocks}

    def revoke(self) -> None:
        if self._granted:
            with torch.cuda.stream(self._stream):
                self._lease.fill_(0)
            self._stream.synchronize()

    def close(self) -> None:
        self._exports.clear()

    def _export(self, words: Tensor) -> Export:
        if id(words) not in self._exports:
            from cupy.cuda import runtime

            base, _ = allocation(words.data_ptr())  # a handle stands for all of it
            handle = runtime.ipcGetMemHandle(base)
            export = Export(handle=handle, offset=words.data_ptr() - base, shape=list(words.shape))
            self._exports[id(words)] = words, export
        return self._exports[id(words)][1]


class IpcReceive(_IpcEnd, ReceiveEnd):
    def __init__(self, pair: Pair) -> None:
        super().__init__(pair)
        self._bases: dict[bytes, int] = {}
        self._pools: dict[tuple[object, ...], Tensor] = {}

    def connect(self, invitation: Open) -> None:
        if invitation.lease is None or invitation.lease.shape != [1]:
            raise LinkError("the sender named no lease")
        seen, self._leased = torch.zeros(1, dtype=torch.int32, pin_memory=True), _lease_value(invitation.link)
        self._read_lease, self._lease_word = Mirror(seen, self._map(invitation.lease)), seen.numpy().data
        for pool in invitation.pools or []:
            self._pool(pool)  # this takes milliseconds, which no transfer should pay

    def receive(self, piece: Piece, last: bool) -> Arrival:
        if piece.pool is None or piece.blocks is None:
            raise LinkError("the sender did not say where to read")
        return Arrival(Place(self._pool(piece.pool), piece.blocks))

    def at_hand(self, piece: Piece) -> Arrival | None:
        words = self._pools.get(_key(piece.pool)) if piece.pool else None
        return None if words is None or piece.blocks is None else Arrival(Place(words, piece.blocks))

    def after_copy(self, stream: int) -> None:
        self._read_lease.launch(stream)

    def confirm(self) -> None:
        if self._lease_word[0] != self._leased:
            raise LinkError("the sender gave up its blocks before they were read")

    def close(self) -> None:
        """An open handle keeps even a dead sender's pool allocated."""
        self._pools.clear()
        while self._bases:
            from cupy.cuda import runtime

            runtime.ipcCloseMemHandle(self._bases.popitem()[1])

    def _pool(self, export: Export) -> Tensor:
        if len(export.shape) != 4 or export.shape[2].bit_count() != 1:
            raise LinkError(f"the sender's pool has the impossible shape {export.shape}")
        if _key(export) not in self._pools:
            self._pools[_key(export)] = self._map(export)
        return self._pools[_key(export)]

    def _map(self, export: Export) -> Tensor:
        import cupy

        index, nbytes = self._device.index, 4 * math.prod(export.shape)
        with cupy.cuda.Device(index):
            if export.handle not in self._bases:
                self._bases[export.handle] = cupy.cuda.runtime.ipcOpenMemHandle(export.handle)
            base = self._bases[export.handle]
            if export.offset % 16 or export.offset + nbytes > allocation(base)[1]:
                raise LinkError("the sender's pool does not lie within the memory it shared")
            memory = cupy.cuda.UnownedMemory(base + export.offset, nbytes, None, index)
            return from_dlpack(cupy.ndarray(export.shape, cupy.int32, cupy.cuda.MemoryPointer(memory, 0)))
