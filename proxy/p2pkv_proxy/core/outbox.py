"""What the core asks its caller to do, since it does no I/O itself."""

from msgspec import Struct

from p2pkv.protocol.control import Order, PeerList, ToWorker
from p2pkv.protocol.requests import Output
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.worker import Worker


class Send(Struct, frozen=True):
    """Send a message to a worker."""

    worker: Worker
    message: ToWorker


class Deliver(Struct, frozen=True):
    """Give new output to a request's client."""

    request_id: str
    output: Output


class Fail(Struct, frozen=True):
    """End a request with an error for its client."""

    request_id: str
    error: ApiError


class EndReset(Struct, frozen=True):
    """Answer the operator who asked for a reset of the prefix caches."""

    reset_id: str
    error: ApiError | None


Action = Send | Deliver | Fail | EndReset


class Outbox:
    """Owns the actions that are still to be carried out, in order. Only the event loop calls it."""

    def __init__(self) -> None:
        self._actions: list[Action] = []

    def take(self) -> list[Action]:
        actions = self._actions
        self._actions = []
        return actions

    def send_order(self, worker: Worker, order: Order) -> None:
        """Orders are counted. The next peer list has the count, so the worker notices a lost one."""
        worker.count_order()
        self._actions.append(Send(worker, order))

    def send_peer_list(self, worker: Worker, peer_list: PeerList) -> None:
        self._actions.append(Send(worker, peer_list))

    def deliver(self, request_id: str, output: Output) -> None:
        self._actions.append(Deliver(request_id, output))

    def fail(self, request_id: str, error: ApiError) -> None:
        self._actions.append(Fail(request_id, error))

    def end_reset(self, reset_id: str, error: ApiError | None) -> None:
        self._actions.append(EndReset(reset_id, error))
