"""Which workers a request goes to."""

from collections.abc import Collection
from dataclasses import dataclass

from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.errors import ApiError, context_exceeded
from p2pkv_proxy.core.fleet import Fleet, Worker
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.prefixes import chunks_of

# A path's cost is in prompt tokens to wait for. A decode worker that is full counts as this many.
FULL_WORKER_TOKENS = 8192
QUIET_S = 1  # a worker that has missed this much of its heartbeat may be frozen, and is the last choice


@dataclass(frozen=True)
class Route:
    """A colocated worker is both."""

    prefill: Worker
    decode: Worker

    @property
    def seats(self) -> int:
        return min(self.prefill.info.max_num_seqs, self.decode.info.max_num_seqs)

    @property
    def spells(self) -> bool:
        return "tokenizer" in self.prefill.info.identity and "tokenizer" in self.decode.info.identity

    def room(self, prompt_tokens: int, width: int) -> int:
        """How many tokens can follow a prompt of this length, in each of `width` sequences."""
        if prompt_tokens > self.prefill.context:
            return 0
        info = self.decode.info
        shared = prompt_tokens // info.block_size  # the blocks that the prompt fills are held once
        blocks = shared + (info.blocks_total - shared) // width
        return max(0, min(info.max_model_len, blocks * info.block_size) - prompt_tokens)

    def fits(self, request: Request) -> bool:
        if request.prompt_only:
            return len(request.prompt) <= min(self.prefill.context, self.decode.context)
        return self.room(len(request.prompt), request.num_seqs) >= request.max_tokens


def routes(fleet: Fleet) -> list[Route]:
    """Every working path. Raises a 503 that says what is missing if there is none."""
    ready = {name: worker for name, worker in fleet.workers.items() if not worker.draining}
    found = [Route(worker, worker) for worker in ready.values() if worker.info.role == "colocated"]
    for worker in ready.values():
        peers = [] if worker.generates else [ready[name] for name in worker.reaches if name in ready]
        found += [Route(worker, peer) for peer in peers if peer.info.role == "decode"]
    if found:
        return found
    roles = {worker.info.role for worker in ready.values()}
    if missing := [role for role in ("prefill", "decode") if role not in roles]:
        raise ApiError(503, f"no {' or '.join(missing)} worker is available", code="no_workers")
    reasons = sorted({link.reason for worker in ready.values() for link in worker.beat.links})
    raise ApiError(503, "; ".join(["no link from prefill to decode is open", *reasons]), code="no_workers")


class Router:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self._fleet, self._policy = fleet, policy
        self._chosen = 0

    def choose(self, request: Request, now: float, suspects: Collection[Worker] = ()) -> Route:
        """The cheapest path on which the request fits. Among equals, the one that waited longest."""
        candidates, prompt = _fitting(routes(self._fleet), request), len(request.prompt)
        if prompt <= self._policy.local_prefill_tokens:
            candidates = [Route(route.decode, route.decode) for route in candidates]
        by_load = self._policy.routing == "load" and len(candidates) > 1
        chunks = chunks_of(request) if by_load else []
        workers = {worker for route in candidates for worker in (route.prefill, route.decode)}
        missing = {worker: prompt - worker.prefixes.cached_tokens(chunks) for worker in workers}

        def rank(route: Route) -> tuple[float, ...]:
            prefill, decode = route.prefill, route.decode
            doubts = sum(each in suspects or now - each.heard_at > QUIET_S for each in (prefill, decode))
            cost = prefill.queued_prompt_tokens + missing[prefill]
            fullness = decode.fullness(missing[decode], request.num_seqs)
            return (
                doubts,
                by_load * (cost + FULL_WORKER_TOKENS * fullness),
                decode.last_chosen,
                prefill.last_chosen,
            )

        route = min(candidates, key=rank)
        self._chosen += 1
        for worker in route.prefill, route.decode:
            worker.last_chosen = self._chosen
            worker.prefixes.add(chunks)
        return route

    def refuge(self, source: Worker, request: Request, tokens: int) -> Worker | None:
        """The emptiest peer of a draining worker that has room now for a request with this many tokens."""
        peers = [self._fleet.workers[name] for name in source.reaches if name in self._fleet.workers]
        candidates = [Route(peer, peer) for peer in peers if peer.generates and not peer.draining]
        try:
            fitting = _fitting(candidates, request)
        except ApiError:
            return None
        peer = min(
            (route.decode for route in fitting), key=lambda peer: peer.fullness(tokens, request.num_seqs)
        )
        return peer if peer.fullness(tokens, request.num_seqs) <= 1 else None


def _fitting(candidates: list[Route], request: Request) -> list[Route]:
    """The paths that can see a request through. Raises a 400 that says why if there is none."""
    prompt, width = len(request.prompt), request.num_seqs
    if (seats := max((route.seats for route in candidates), default=0)) < width:
        lowered = any(route.decode.info.state_slots_total for route in candidates)
        limit = f"--max-num-seqs, {seats}" + ", which is at most their --num-state-slots" * lowered
        raise ApiError(400, f"{width} samples or beams exceed the workers' {limit}", "n")
    spells = bool(request.stop_strings or request.grammar)
    able = [route for route in candidates if route.seats >= width and (route.spells or not spells)]
    if not able:
        raise ApiError(400, "stop and structured output need workers that have a tokenizer; see --tokenizer")
    if fitting := [route for route in able if route.fits(request)]:
        return fitting
    context = max(route.decode.context for route in able)
    why = f"your prompt has {prompt} tokens and you asked for {request.max_tokens} more"
    if width > 1:
        room = max(route.room(prompt, width) for route in able)
        why += f" in each of {width} sequences, and there is room for {room} in each"
    raise context_exceeded(context, why, longest_prompt=max(route.prefill.context for route in able))
