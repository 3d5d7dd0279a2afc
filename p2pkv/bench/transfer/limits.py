"""The limit of each transport: the time to send as many bytes, contiguous and with no protocol."""

import socket

import torch
import zmq
from torch import Tensor

from p2pkv.bench.timing import device_copy_ms
from p2pkv.bench.transfer.process_pair import ProcessPair


def contiguous_copy_ms(pair: ProcessPair, data: Tensor) -> float:
    """Only the sender copies, so that it has the GPU to itself. Both processes return its time."""
    own_ms = device_copy_ms(data) if pair.is_sender else 0.0
    peer_ms = pair.exchange(own_ms)
    return own_ms if pair.is_sender else peer_ms


def one_message_ms(pair: ProcessPair) -> float:
    """The time for one byte over ZMQ, which is the least that any control message can take."""
    with zmq.Context() as context, context.socket(zmq.PUSH if pair.is_sender else zmq.PULL) as endpoint:
        own_port = 0 if pair.is_sender else endpoint.bind_to_random_port("tcp://127.0.0.1")
        peer_port = pair.exchange(own_port)
        if pair.is_sender:
            endpoint.connect(f"tcp://127.0.0.1:{peer_port}")
        return pair.median_ms(lambda: endpoint.send(b"."), endpoint.recv)


def plain_socket_ms(pair: ProcessPair, data: Tensor) -> float:
    view = data.cpu().numpy().data.cast("B")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer_address = pair.exchange(listener.getsockname())
        if pair.is_sender:
            connection = socket.create_connection(peer_address)
        else:
            connection, _ = listener.accept()

    def receive() -> None:
        rest = view
        while rest:
            rest = rest[connection.recv_into(rest, 0, socket.MSG_WAITALL) :]

    with connection:
        return pair.median_ms(lambda: connection.sendall(view), receive)


class RawNccl:
    """Owns an NCCL communicator between the pair, apart from the engine's. It is for one thread.

    Create it after the engine's link has opened, so that it gets the NCCL settings that the link chose.
    """

    def __init__(self, pair: ProcessPair) -> None:
        from cupy.cuda import nccl

        own_id = nccl.get_unique_id() if pair.is_sender else None
        peer_id = pair.exchange(own_id)
        self._communicator = nccl.NcclCommunicator(2, own_id or peer_id, pair.rank)
        self._pair = pair
        self._uint8 = nccl.NCCL_UINT8
        self._stream = torch.cuda.Stream()

    def one_send_ms(self, data: Tensor) -> float:
        return self._pair.median_ms(lambda: self._send_or_receive(data), lambda: self._send_or_receive(data))

    def per_layer_ms(self, data: Tensor, num_layers: int) -> float:
        """Send one layer at a time, and wait for the receiver's acknowledgement before the next."""
        pipe = self._pair.pipe

        def stop_and_wait() -> None:
            for layer in data.chunk(num_layers):
                self._send_or_receive(layer)
                if self._pair.is_sender:
                    pipe.recv()
                else:
                    pipe.send(None)

        return self._pair.median_ms(stop_and_wait, stop_and_wait)

    def _send_or_receive(self, data: Tensor) -> None:
        operation = self._communicator.send if self._pair.is_sender else self._communicator.recv
        operation(data.data_ptr(), data.nbytes, self._uint8, self._pair.peer_rank, self._stream.cuda_stream)
        self._stream.synchronize()
