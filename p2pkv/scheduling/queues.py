"""A worker's requests, in one queue for each status."""

from bisect import insort_left, insort_right
from collections.abc import Callable, Iterable
from operator import attrgetter

from p2pkv.protocol.stages import WorkerStage
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.status import Status, is_legal

# Takes a request's id and its new stage. The stage is None once the request has finished.
StageListener = Callable[[str, WorkerStage | None], None]

_PRIORITY = attrgetter("priority")


class RequestQueues:
    """Owns each request's `status`, and allows only the transitions that the table lists.

    A queue is sorted by priority. Within one priority, it is in the order in which its requests joined it.
    Only the step loop may change it. Any thread may call `all`.
    """

    def __init__(self, on_stage: StageListener) -> None:
        self._by_id: dict[str, WorkerRequest] = {}
        self._queues: dict[Status, list[WorkerRequest]] = {status: [] for status in Status}
        self._on_stage = on_stage
        self._reported_stages: dict[WorkerRequest, WorkerStage] = {}

    def add(self, request: WorkerRequest) -> None:
        self._by_id[request.id] = request
        insort_right(self._queues[request.status], request, key=_PRIORITY)

    def remove(self, request: WorkerRequest) -> None:
        del self._by_id[request.id]
        self._queues[Status.FINISHED].remove(request)

    def get(self, request_id: str) -> WorkerRequest | None:
        return self._by_id.get(request_id)

    def all(self) -> list[WorkerRequest]:
        return list(self._by_id.values())

    def with_status(self, status: Status) -> Iterable[WorkerRequest]:
        return self._queues[status]

    def first(self, status: Status) -> WorkerRequest | None:
        return next(iter(self._queues[status]), None)

    def last_to_first(self, status: Status) -> Iterable[WorkerRequest]:
        return reversed(self._queues[status])

    def set_status(self, request: WorkerRequest, status: Status, *, at_front: bool = False) -> None:
        assert is_legal(request.status, status), f"{request.id}: {request.status.name} to {status.name}"
        self._queues[request.status].remove(request)
        request.status = status
        insert = insort_left if at_front else insort_right
        insert(self._queues[status], request, key=_PRIORITY)
        self.report_stage(request)

    def report_stage(self, request: WorkerRequest) -> None:
        """Tell the listener if the request's stage has changed. The scheduler has no clock of its own."""
        stage = request.stage
        if stage is None:
            self._reported_stages.pop(request, None)
            self._on_stage(request.id, None)
        elif stage != self._reported_stages.get(request):
            self._reported_stages[request] = stage
            self._on_stage(request.id, stage)
