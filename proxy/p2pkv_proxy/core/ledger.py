"""The life of each request at the proxy. Events go in, and what to send or deliver collects in `actions`."""

from dataclasses import dataclass, field

from msgspec import structs

from p2pkv.protocol.control import Cancel, Report, Reserve, Submit
from p2pkv.protocol.requests import Output, Request
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.fleet import Worker
from p2pkv_proxy.core.routing import Route


@dataclass(frozen=True, slots=True)
class Send:
    worker: Worker
    message: Submit | Reserve | Cancel


@dataclass(frozen=True, slots=True)
class Fail:
    request: str
    error: ApiError


@dataclass(slots=True)
class _Entry:
    prefill: Worker
    decode: Worker
    prompt_tokens: int
    holders: list[Worker]  # the workers that may still have a part in it
    width: int
    started: bool = False  # the prompt is computed
    delivered: dict[int, int] = field(default_factory=dict)  # tokens, by choice


class Ledger:
    def __init__(self) -> None:
        self.actions: list[Send | Output | Fail] = []
        self._entries: dict[str, _Entry] = {}
        self._opened = 0

    def open(self, request: Request, route: Route) -> None:
        prefill = route.prefill
        decode = route.decode if request.max_tokens > 1 else prefill  # one token needs no KV moved
        if decode is prefill:
            holders = [prefill]
            self.actions.append(Send(prefill, Submit(request=request)))
        else:
            holders = [prefill, decode]
            self.actions.append(Send(prefill, Submit(request=request, decode=decode.info.id)))
            self.actions.append(Send(decode, Reserve(request=request, prefill=prefill.info.id)))
        self._entries[request.id] = _Entry(prefill, decode, len(request.prompt), holders, request.width)
        self._opened += 1
        prefill.last_chosen = decode.last_chosen = self._opened
        prefill.queued_prompt_tokens += len(request.prompt)
        decode.generating += request.width

    def report(self, report: Report) -> None:
        for output in report.outputs:
            if entry := self._entries.get(output.request):
                self._output(entry, report.worker, output)
        for failure in report.failures:
            entry = self._entries.get(failure.request)
            if entry and any(holder.info.id == report.worker for holder in entry.holders):
                fault = ApiError(500, f"{report.worker}: {failure.reason}")
                self._fail(failure.request, ApiError(400, failure.reason) if failure.refused else fault)

    def lose(self, worker: Worker, why: str) -> None:
        for request, entry in list(self._entries.items()):
            if worker in entry.holders:
                entry.holders.remove(worker)
                self._fail(request, ApiError(503, f"the worker {worker.info.id} {why}", code="worker_lost"))

    def close(self, request: str) -> None:
        """The one way out. Whoever may still hold the request is told to let go."""
        if entry := self._entries.pop(request, None):
            entry.decode.generating -= entry.width
            if not entry.started:
                entry.prefill.queued_prompt_tokens -= entry.prompt_tokens
            self.actions += [Send(worker, Cancel(request=request)) for worker in entry.holders]

    def _output(self, entry: _Entry, worker: str, output: Output) -> None:
        delivered = entry.delivered.get(output.choice, 0)
        repeated = delivered - output.position
        if repeated < 0:
            self._fail(output.request, ApiError(500, f"tokens from {worker} were lost on the way"))
            return
        if worker == entry.decode.info.id:
            # Decode has the request, so prefill's fate no longer matters to it.
            entry.holders = [] if output.last else [entry.decode]
        if repeated < len(output.tokens) or not entry.started:
            if not entry.started:
                entry.started = True
                entry.prefill.queued_prompt_tokens -= entry.prompt_tokens
            if repeated:
                rest = {"tokens": output.tokens[repeated:], "logprobs": (output.logprobs or [])[repeated:]}
                output = structs.replace(output, position=delivered, **rest)
            entry.delivered[output.choice] = delivered + len(output.tokens)
            self.actions.append(output)
        if output.last:
            self.close(output.request)

    def _fail(self, request: str, error: ApiError) -> None:
        self.actions.append(Fail(request, error))
        self.close(request)
