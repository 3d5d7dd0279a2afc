"""Which workers a request goes to."""

from dataclasses import dataclass

from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.fleet import Fleet, Worker


@dataclass(frozen=True)
class Route:
    """A colocated worker is both."""

    prefill: Worker
    decode: Worker

    def room(self, prompt_tokens: int, width: int) -> int:
        """How many tokens can follow a prompt of this length, in each of `width` sequences."""
        if prompt_tokens > self.prefill.context:
            return 0
        info = self.decode.info
        shared = prompt_tokens // info.block_size  # the blocks that the prompt fills are held once
        blocks = shared + (info.blocks_total - shared) // width
        return max(0, min(info.max_model_len, blocks * info.block_size) - prompt_tokens)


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


def able(candidates: list[Route], width: int, needs_tokenizer: bool) -> list[Route]:
    """The paths that can run this kind of request at all."""
    seats = {
        route: min(route.prefill.info.max_num_seqs, route.decode.info.max_num_seqs) for route in candidates
    }
    found = [route for route in candidates if seats[route] >= width]
    if not found:
        message = f"{width} samples or beams exceed the workers' --max-num-seqs, {max(seats.values())}"
        raise ApiError(400, message, "n")
    if needs_tokenizer:
        found = [
            each
            for each in found
            if "tokenizer" in each.prefill.info.identity.keys() & each.decode.info.identity
        ]
    if not found:
        raise ApiError(400, "stop and structured output need workers that have a tokenizer; see --tokenizer")
    return found


def choose(candidates: list[Route], prompt_tokens: int, max_tokens: int, width: int = 1) -> Route:
    """The least busy path on which the request fits. Among equals, the one that waited longest."""
    fitting = [route for route in candidates if route.room(prompt_tokens, width) >= max_tokens]
    if not fitting:
        context = max(route.decode.context for route in candidates)
        prompt = min(context - 1, max(route.prefill.context for route in candidates))
        room = max(route.room(prompt_tokens, width) for route in candidates)
        raise ApiError(
            400,
            f"the maximum context length is {context} tokens, with at most {prompt} in the prompt; "
            f"this request has {prompt_tokens} in the prompt and asks for {max_tokens} more"
            + f" in each of {width} sequences, and there is room for {room} in each"
            * (width > 1),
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
