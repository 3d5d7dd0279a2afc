"""Moves paged memory and named tensors between processes, over CUDA IPC, NCCL or TCP.

It knows nothing of models or requests. The names below are p2pkv's public Python API.
"""

from p2pkv.protocol.errors import SetupError
from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.handles import Incoming, Outgoing, TransferError
from p2pkv.transfer.pool import PagedPool, Span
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
