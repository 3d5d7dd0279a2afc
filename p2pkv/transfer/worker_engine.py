"""What a worker needs from its transfer engine beyond the library. It is no part of the public API."""

from collections.abc import Callable, Set

from torch import Tensor

from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.handles import Incoming, IncomingToIdleMemory, check_size, check_spans
from p2pkv.transfer.pool import BlockMajorPool, Span


class WorkerEngine(TransferEngine):
    """An engine for a fleet in which any worker may send to any other, but few pairs do so at one time.

    A send link opens when a transfer is offered, and closes after a few seconds without one, unless
    `keep_links` names its peer. Any thread may call the engine.
    """

    _idle_link_s = 5

    def keep_links(self, peers: Set[str]) -> None:
        """Keep a send link open to these peers, in place of the last call's. They may be added later."""
        self._context.kept_links = frozenset(peers)
        for name, peer in self._peers.items():
            if name in peers:
                peer.request_send_link()

    def add_peer(self, name: str, address: str) -> None:
        super().add_peer(name, address)
        if name in self._context.kept_links:
            self.open_link(name)

    def expect_into_idle_memory(self, peer: str, key: str) -> Incoming:
        """`expect`, for memory that no work on the caller's stream will be using when it is accepted."""
        sender = self._peer(peer)
        return IncomingToIdleMemory(sender, sender.expect(key), self.device)

    def notify(self, peer: str, payload: bytes) -> None:
        """Send a message that needs no link. It is in order with the transfers, but it may be lost."""
        check_size("notice", payload)
        self._peer(peer).notify(payload)

    def on_notice(self, callback: Callable[[str, bytes], None]) -> None:
        """Call `callback(peer, payload)` for each later notice. It may use the engine, but must not block."""
        if self._context.on_notice:
            raise ValueError("this engine already has a notice callback")
        self._context.on_notice = callback

    def register_block_major(self, tensor: Tensor) -> BlockMajorPool:
        """Make a pool of [blocks, layers, block_size, ...] host memory. For a GPU, it must be pinned."""
        if tensor.device.type != "cpu":
            raise ValueError(f"a block-major pool must be in host memory, not on {tensor.device}")
        pool = BlockMajorPool(tensor)
        check_spans([Span(pool, [], 0, 0)], self.device)
        return pool
