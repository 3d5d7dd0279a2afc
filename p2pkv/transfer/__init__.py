"""Transfers paged memory and named tensors between processes, over CUDA IPC, NCCL or TCP.

The package knows nothing of models or requests. The names below are p2pkv's public Python API.

`TransferEngine` keeps a `Peer` for each other engine. A peer drives three things, none of which knows it
or the others: the state machines in `state` decide what to send, the `channel` carries control messages,
and a `link` in each direction carries the data over one of the `transports`.
"""

from p2pkv.protocol.errors import SetupError
from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.handles import Incoming, Outgoing
from p2pkv.transfer.pool import PagedPool, Span
from p2pkv.transfer.records import TransferError
from p2pkv.transfer.tensors import TensorExchange

__all__ = [
    "Incoming",
    "Outgoing",
    "PagedPool",
    "SetupError",
    "Span",
    "TensorExchange",
    "TransferEngine",
    "TransferError",
]
