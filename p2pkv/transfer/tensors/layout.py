"""Lays tensors end to end as one run of bytes, and copies any range of it without a temporary."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from p2pkv.transfer.tensors.label import Label, NamedTensors, identity, is_plain

ALIGNMENT = 16  # of each tensor's first byte; it suits every dtype, and a pool

# Tensors are copied as these types, by the size of an element, so that five kernels serve every dtype.
_COPY_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def load_kernels(device: torch.device) -> None:
    """A kernel's first launch blocks while an NCCL receive is pending, so load them all in advance.

    A strided copy launches one, and so may the zeroing of padding. A contiguous copy is a memcpy.
    """
    for dtype in _COPY_DTYPES.values():
        target, source = torch.empty(2, 2, 2, dtype=dtype, device=device)
        target.copy_(source.T)
    padding = torch.empty(64, dtype=torch.uint8, device=device)
    for offset in 0, 1, 2, 4, 8:  # the kernel depends on the alignment
        padding[offset:].zero_()


class Layout:
    """One side's tensors, in the order of a label's entries. Both sides compute the same offsets.

    A buffer is a contiguous tensor of bytes on any device. Its offset and its size are multiples of
    `ALIGNMENT`. Copies run on the current CUDA stream.
    """

    def __init__(self, label: Label, tensors: NamedTensors) -> None:
        self.nbytes = 0
        self._tensors: list[Tensor] = []
        self._offsets: list[int] = []
        self._ties: list[tuple[Tensor, Tensor]] = []
        for entry in label.entries:
            if entry.tied_to is not None:
                self._ties.append((tensors[entry.name], tensors[entry.tied_to]))
            elif entry.nbytes:
                self._tensors.append(tensors[entry.name])
                self._offsets.append(self.nbytes)
                self.nbytes += entry.nbytes + -entry.nbytes % ALIGNMENT
        self._num_uses = Counter(map(identity, self._tensors))

    def pack(self, offset: int, buffer: Tensor) -> None:
        """Fill a buffer with the bytes from this offset on. Padding is zeroed, since it is sent too."""
        num_filled = 0
        for position, view in self._views(offset, len(buffer)):
            if position > num_filled:
                buffer[num_filled:position].zero_()
            _copy(_view_like(view, buffer, position), view)
            num_filled = position + view.nbytes
        if num_filled < len(buffer):
            buffer[num_filled:].zero_()

    def unpack(self, offset: int, buffer: Tensor) -> None:
        """Write a buffer to the tensors, as their bytes from this offset on."""
        for position, view in self._views(offset, len(buffer)):
            _copy(view, _view_like(view, buffer, position))

    def fill_tied_tensors(self) -> None:
        """Write the tensors that the sender has tied and this side has not."""
        for target, source in self._ties:
            if identity(target) != identity(source):
                _copy(target, source)

    def host_bytes(self, offset: int, nbytes: int) -> Tensor | None:
        """A range's own memory, if it is one aligned run of host memory that a link may use in place."""
        index = bisect_right(self._offsets, offset) - 1
        tensor = self._tensors[index]
        start = offset - self._offsets[index]
        if start + nbytes > tensor.nbytes or not (tensor.is_cpu and tensor.is_contiguous()):
            return None
        # A link's thread may not write an inference tensor. And two entries that go into one tensor must be
        # written in order, which a link's write and ours would not be.
        if not is_plain(tensor) or tensor.is_inference() or self._num_uses[identity(tensor)] > 1:
            return None
        if tensor.data_ptr() % ALIGNMENT:
            return None
        return tensor.view(-1).view(torch.uint8)[start : start + nbytes]

    def _views(self, offset: int, nbytes: int) -> Iterator[tuple[int, Tensor]]:
        """The parts of tensors that lie in a range, each with its position in the range."""
        first = bisect_right(self._offsets, offset) - 1
        for index in range(first, bisect_right(self._offsets, offset + nbytes - 1)):
            tensor = self._tensors[index]
            tensor_position = self._offsets[index] - offset
            start = max(0, -tensor_position)
            stop = min(tensor.nbytes, nbytes - tensor_position)
            position = tensor_position + start
            for view in _slices(tensor, start // tensor.itemsize, stop // tensor.itemsize):
                yield position, view
                position += view.nbytes


def _slices(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that together hold `tensor.flatten()[start:stop]`. Flattening would copy a strided tensor."""
    if stop - start == tensor.numel():
        yield tensor
        return
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row_size = tensor.numel() // len(tensor)
    while start < stop:
        row, column = divmod(start, row_size)
        num_whole_rows = 0 if column else (stop - start) // row_size
        if num_whole_rows:
            yield tensor[row : row + num_whole_rows]
            start += num_whole_rows * row_size
        else:
            count = min(row_size - column, stop - start)
            yield from _slices(tensor[row], column, column + count)
            start += count


def _view_like(tensor: Tensor, buffer: Tensor, position: int) -> Tensor:
    return buffer[position : position + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _copy(target: Tensor, source: Tensor) -> None:
    if is_plain(target) and is_plain(source):
        dtype = _COPY_DTYPES[source.itemsize]
        target = target.view(dtype)
        source = source.view(dtype)
    with torch.inference_mode(target.is_inference()):
        target.copy_(source)
