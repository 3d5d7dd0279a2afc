"""What a put tells its receiver, and the checks of the tensors that each side names."""

import math
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from p2pkv.protocol.codec import Count, Decoder, Message

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

Tensors = Tensor | Mapping[str, Tensor]
# A lone tensor is handled as a mapping whose only name is None.
NamedTensors = dict[str | None, Tensor]


class Entry(Message):
    name: str | None
    dtype: str
    shape: list[Count]
    tied_to: str | None = None  # an earlier entry that is the same tensor; its bytes are sent only once

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Label(Message):
    entries: list[Entry]
    error: str | None = None  # why the put could not begin; it then has no entries

    @property
    def is_mapping(self) -> bool:
        return [entry.name for entry in self.entries] != [None]


decode_label = Decoder[Label](Label)


def named_tensors(value: Tensors, what: str) -> NamedTensors:
    """Check a caller's argument, and return its tensors detached. `what` names it in errors."""
    if isinstance(value, Tensor):
        _check_tensor(value, what)
        return {None: value.detach()}
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} is of type {type(value).__name__}, not a tensor or a mapping of tensors")
    for name, tensor in value.items():
        if not isinstance(name, str):
            raise ValueError(f"the key {name!r} of {what} is not a string")
        _check_tensor(tensor, f"the entry {name!r} of {what}")
    return {name: tensor.detach() for name, tensor in value.items()}


def named_targets(out: Tensors) -> NamedTensors:
    """As `named_tensors`, for tensors that will be written."""
    targets = named_tensors(out, "out")
    for name, tensor in targets.items():
        dimensions = zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.numel() and any(size > 1 and stride == 0 for size, stride in dimensions):
            raise ValueError(f"{_mention(name)} in out is expanded, so its elements share memory")
    return targets


def _check_tensor(tensor: object, what: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{what} is of type {type(tensor).__name__}, not a tensor")
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no memory")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"{what} is sparse, nested or quantized, and only dense tensors can be transferred")


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are the bytes in its memory."""
    return type(tensor) is Tensor and not tensor.is_conj() and not tensor.is_neg()


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that view the same memory in the same way, as tied weights do."""
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def describe(tensors: NamedTensors) -> Label:
    entries = []
    first_names: dict[Hashable, str | None] = {}
    for name, tensor in tensors.items():
        first_name = first_names.setdefault(identity(tensor), name)
        tied_to = None if first_name == name else first_name
        entries.append(Entry(name=name, dtype=str(tensor.dtype), shape=list(tensor.shape), tied_to=tied_to))
    return Label(entries=entries)


def allocate(label: Label, device: torch.device) -> NamedTensors:
    """New tensors for a label's entries, tied as the sender's are."""
    tensors: NamedTensors = {}
    for entry in label.entries:
        if entry.tied_to is None:
            tensors[entry.name] = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device=device)
        else:
            tensors[entry.name] = tensors[entry.tied_to]
    return tensors


def mismatch(label: Label, targets: NamedTensors) -> str | None:
    """How the receiver's tensors differ from the sender's. Their order, strides and devices may differ."""
    if label.is_mapping and None in targets:
        return "the sender has a mapping, and the receiver a single tensor"
    if not label.is_mapping and None not in targets:
        return "the sender has a single tensor, and the receiver a mapping"

    differences = []
    for entry in label.entries:
        target = targets.get(entry.name)
        if target is None:
            differences.append(f"the receiver lacks {_mention(entry.name)}")
        elif str(target.dtype) != entry.dtype or list(target.shape) != entry.shape:
            differences.append(
                f"{_mention(entry.name)} is {entry.dtype} {entry.shape} at the sender "
                f"and {target.dtype} {list(target.shape)} at the receiver"
            )
    sent_names = {entry.name for entry in label.entries}
    differences += [f"the sender lacks {_mention(name)}" for name in targets if name not in sent_names]
    if len(differences) > 3:
        differences[3:] = [f"and {len(differences) - 3} more"]
    return "; ".join(differences) or None


def _mention(name: str | None) -> str:
    return "the tensor" if name is None else f"the entry {name!r}"
