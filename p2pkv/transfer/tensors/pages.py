"""The buffers in which whole tensors wait, at the sender and at the receiver."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.pool import Span

PAGE_BYTES = 16 << 10


def pages_for(nbytes: int) -> int:
    return (nbytes + PAGE_BYTES - 1) // PAGE_BYTES


class PageBuffer:
    """Owns a fixed number of pages and their free list. Allocating and freeing need the exchange's lock.

    To the engine it is a pool of one layer, in which a page is a block of one row.
    """

    def __init__(self, engine: TransferEngine, nbytes: int, on_host: bool = False) -> None:
        self.num_pages = pages_for(nbytes)
        self._pages = torch.empty(
            max(1, self.num_pages),
            PAGE_BYTES,
            dtype=torch.uint8,
            device="cpu" if on_host else engine.device,
            pin_memory=on_host and engine.device.type == "cuda",
        )
        self._free_pages = list(range(self.num_pages))
        self._pool = engine.register(self._pages[None, :, None])

    @property
    def num_free(self) -> int:
        return len(self._free_pages)

    @property
    def used_bytes(self) -> int:
        return (self.num_pages - self.num_free) * PAGE_BYTES

    def allocate(self, num_pages: int) -> Span:
        pages = sorted(self._free_pages.pop() for _ in range(num_pages))  # in order, they form long runs
        return Span(self._pool, pages, 0, num_pages)

    def free(self, span: Span) -> None:
        self._free_pages += span.blocks

    def runs(self, span: Span) -> Iterator[tuple[int, Tensor]]:
        """The bytes of each run of neighbouring pages, with the run's offset in the span."""
        offset = 0
        for _, run in groupby(enumerate(span.blocks), lambda pair: pair[1] - pair[0]):
            pages = [page for _, page in run]
            yield offset, self._pages[pages[0] : pages[-1] + 1].view(-1)
            offset += len(pages) * PAGE_BYTES
