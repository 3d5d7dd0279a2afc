"""Which workers a request goes to."""

from dataclasses import dataclass

from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.fleet import Fleet, Worker


@dataclass(frozen=True)
class Route:
    """A colocated worker is both."""

    prefill: Worker
    decode: Worker

    def room(self, prompt_tokens: int) -> int:
        """How many tokens can follow a prompt of this length."""
        if prompt_tokens > self.prefill.context:
            return 0
        return max(0, self.decode.context - prompt_tokens)


def routes(fleet: Fleet) -> list[Route]:
    """Every working path. Raises a 503 that says what is missing if there is none."""
    workers = fleet.workers
    found = [Route(worker, worker) for worker in workers.values() if worker.info.role == "colocated"]
    for worker in workers.values():
        found += [Route(worker, workers[peer]) for peer in sorted(worker.reaches) if peer in workers]
    if found:
        return found
    roles = {worker.info.role for worker in workers.values()}
    if missing := [role for role in ("prefill", "decode") if role not in roles]:
        raise ApiError(503, f"no {' or '.join(missing)} worker is available", code="no_workers")
    reasons = sorted({link.reason for worker in workers.values() for link in worker.links})
    raise ApiError(503, "; ".join(["no link from prefill to decode is open", *reasons]), code="no_workers")


def choose(candidates: list[Route], prompt_tokens: int, max_tokens: int) -> Route:
    """The least busy path on which the request fits. Among equals, the one that waited longest."""
    fitting = [route for route in candidates if route.room(prompt_tokens) >= max_tokens]
    if not fitting:
        context = max(route.decode.context for route in candidates)
        prompt = min(context - 1, max(route.prefill.context for route in candidates))
        raise ApiError(
            400,
            f"the maximum context length is {context} tokens, with at most {prompt} in the prompt; "
            f"this request has {prompt_tokens} in the prompt and asks for {max_tokens} more",
            code="context_length_exceeded",
        )
    return min(
        fitting,
        key=lambda route: (
            route.decode.generating,
            route.prefill.queued_prompt_tokens,
            route.decode.last_chosen,
            route.prefill.last_chosen,
        ),
    )
