"""What each transport is measured against: the same bytes, contiguous, with no protocol."""

import socket

import torch
import zmq
from torch import Tensor

from p2pkv.bench.timing import device_copy_ms
from p2pkv.bench.transfer.duet import Duet


def contiguous_copy_ms(duet: Duet, data: Tensor) -> float:
    ms = device_copy_ms(data) if duet.sends else 0.0
    return ms + duet.swap(ms)


def one_message_ms(duet: Duet) -> float:
    """One byte over ZMQ between the two processes: the least that any control message can take."""
    with zmq.Context() as context, context.socket(zmq.PUSH if duet.sends else zmq.PULL) as end:
        port = duet.swap(0 if duet.sends else end.bind_to_random_port("tcp://127.0.0.1"))
        if duet.sends:
            end.connect(f"tcp://127.0.0.1:{port}")
        return duet.median_ms(lambda: end.send(b"."), end.recv)


def plain_socket_ms(duet: Duet, data: Tensor) -> float:
    view = data.cpu().numpy().data.cast("B")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        theirs = duet.swap(listener.getsockname())
        connection = socket.create_connection(theirs) if duet.sends else listener.accept()[0]

    def receive() -> None:
        rest = view
        while rest:
            rest = rest[connection.recv_into(rest, 0, socket.MSG_WAITALL) :]

    with connection:
        return duet.median_ms(lambda: connection.sendall(view), receive)


class RawNccl:
    """A communicator of its own, under the settings that the engine's link chose."""

    def __init__(self, duet: Duet) -> None:
        from cupy.cuda import nccl

        ours = nccl.get_unique_id() if duet.sends else None
        theirs = duet.swap(ours)
        self._communicator = nccl.NcclCommunicator(2, ours or theirs, int(not duet.sends))
        self._duet, self._uint8, self._stream = duet, nccl.NCCL_UINT8, torch.cuda.Stream()

    def one_send_ms(self, data: Tensor) -> float:
        return self._duet.median_ms(lambda: self._move(data), lambda: self._move(data))

    def per_layer_ms(self, data: Tensor, layers: int) -> float:
        """A send for each layer, and the receiver's acknowledgement before the next."""
        pipe = self._duet.pipe

        def stop_and_wait() -> None:
            for layer in data.chunk(layers):
                self._move(layer)
                if self._duet.sends:
                    pipe.recv()
                else:
                    pipe.send(None)

        return self._duet.median_ms(stop_and_wait, stop_and_wait)

    def _move(self, data: Tensor) -> None:
        call = self._communicator.send if self._duet.sends else self._communicator.recv
        call(data.data_ptr(), data.nbytes, self._uint8, int(self._duet.sends), self._stream.cuda_stream)
        self._stream.synchronize()
