"""Turns an HTTP body into requests for workers. Whatever can be refused is refused before a stream starts."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from msgspec import structs
from pydantic_core import to_json

from p2pkv.protocol.codec import encode
from p2pkv.protocol.requests import Request
from p2pkv_proxy.api.adapter import Adapter
from p2pkv_proxy.api.completions.reply import CHAT_COMPLETIONS, COMPLETIONS
from p2pkv_proxy.api.messages.reply import MESSAGES
from p2pkv_proxy.api.validation import read_fields
from p2pkv_proxy.app.answer import Answer
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.app.preparation import Preparer
from p2pkv_proxy.app.prompts import ModelLimits
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.placement import Placement
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.dispatch.dispatcher import Dispatcher, Origin
from p2pkv_proxy.generation.request import Constraint, GenerationRequest, Json

MAX_LOGPROBS_PER_MESSAGE = 1 << 20  # all the log-probs of a prompt, or of a beam, travel in one message
MAX_REPEATED_BYTES = 4 << 20  # the options are sent again with each prompt of a list
TIME_SLICE_S = 0.005  # after this much work on a list of prompts, the other clients' streams get to run

T = TypeVar("T")


class PromptHandler:
    """Serves the routes that take a prompt. It owns only the threads that write large replies.

    Only the event loop calls it. The preparer may run on the intake's threads.
    """

    def __init__(
        self, preparer: Preparer, dispatcher: Dispatcher, intake: Intake, keep_alive_s: float
    ) -> None:
        self.preparer = preparer
        self._dispatcher = dispatcher
        self._intake = intake
        self._keep_alive_s = keep_alive_s
        self._reply_threads = ThreadPoolExecutor(2, thread_name_prefix="reply")

    def model_limits(self) -> ModelLimits:
        """Only workers know these, so this raises a 503 while there are none."""
        topology = self._dispatcher.fleet.require_topology()
        any_worker = next(iter(self._dispatcher.fleet.workers.values()))
        return ModelLimits(topology.context_len, topology.vocab_size, bool(any_worker.info.other_groups))

    async def tokenize(self, raw_body: bytes) -> bytes:
        def write_reply(fields: Json, limits: ModelLimits) -> bytes:
            tokens = self.preparer.tokenize(_adapter_for(fields), fields, limits)
            return to_json({"count": len(tokens), "max_model_len": limits.context_len, "tokens": tokens})

        def validate(fields: Json) -> None:
            self.preparer.read_request(_adapter_for(fields), fields)

        return await self._process_body(raw_body, write_reply, validate)

    async def count_tokens(self, raw_body: bytes) -> bytes:
        def write_reply(fields: Json, limits: ModelLimits) -> bytes:
            return to_json({"input_tokens": len(self.preparer.tokenize(MESSAGES, fields, limits))})

        return await self._process_body(raw_body, write_reply, partial(self.preparer.read_request, MESSAGES))

    async def detokenize(self, raw_body: bytes) -> bytes:
        def write_reply(fields: Json, limits: ModelLimits) -> bytes:
            return to_json({"prompt": self.preparer.detokenize(fields, limits)})

        return await self._process_body(raw_body, write_reply)

    async def generate(self, adapter: Adapter[Any], origin: Origin, raw_body: bytes) -> Answer:
        """Submit a request for each of the body's prompts, and return the response that will carry them."""
        dispatcher = self._dispatcher
        preparer = self.preparer
        dispatcher.require_room(1)  # an overloaded proxy should not spend time on parsing
        prepared = await self._process_body(
            raw_body, partial(preparer.prepare, adapter), partial(preparer.read_request, adapter)
        )
        dispatcher.metrics.ignored_fields.inc(prepared.num_ignored_fields)
        origin = origin._replace(client_request_id=origin.client_request_id or prepared.client_request_id)
        generation = prepared.request
        num_prompts = len(prepared.prompts)
        grammar = await self._compile_grammar(generation.constraint)
        _check_repeated_bytes(generation.template, num_prompts, grammar)
        dispatcher.require_room(num_prompts)

        collector = Collector(num_prompts, generation.template.n)
        may_shorten = generation.may_end_at_context
        # A length that may be shortened must not rule out any worker.
        least_tokens = 1 if may_shorten else generation.max_tokens or 1
        template = structs.replace(generation.template, max_tokens=least_tokens, grammar=grammar)
        submitted_ids: list[str] = []
        try:
            # The prompts are placed one at a time, so that each sees the load that those before it added.
            slice_ends_at = time.monotonic() + TIME_SLICE_S
            for index, prompt in enumerate(prepared.prompts):
                if index > 0 and time.monotonic() > slice_ends_at:
                    await asyncio.sleep(0)
                    dispatcher.require_room(num_prompts - index)
                    slice_ends_at = time.monotonic() + TIME_SLICE_S
                request_id = f"{prepared.id}-{index}" if index > 0 else prepared.id
                draft = structs.replace(template, id=request_id, prompt=prompt)
                placement = dispatcher.router.choose(draft, time.monotonic())
                request = _fill_in_length_and_seed(draft, generation, placement)
                dispatcher.submit(request, placement, may_shorten, collector, index, origin)
                submitted_ids.append(request_id)
        except BaseException:  # a refusal, or the cancellation that follows a hang-up
            self._release(submitted_ids)
            raise
        release = partial(self._release, submitted_ids)
        return Answer(collector, prepared, release, self._reply_threads, self._keep_alive_s)

    def _release(self, request_ids: list[str]) -> None:
        """Cancelling a long list takes a while too, so it is also done in time slices."""
        slice_ends_at = time.monotonic() + TIME_SLICE_S
        while request_ids:
            self._dispatcher.release(request_ids.pop())
            if request_ids and time.monotonic() > slice_ends_at:
                asyncio.get_running_loop().call_soon(self._release, request_ids)
                return

    async def _process_body(
        self,
        raw_body: bytes,
        process: Callable[[Json, ModelLimits], T],
        validate: Callable[[Json], object] = lambda fields: None,
    ) -> T:
        """Parse and process a body in one job, so that one that waits for a thread holds only its bytes."""
        try:
            limits = self.model_limits()
        except ApiError:
            # A retry would not help a bad body, so its own error comes before the 503.
            await self._intake.run(lambda: validate(read_fields(raw_body, context_len=None)), raw_body)
            raise
        return await self._intake.run(
            lambda: process(read_fields(raw_body, limits.context_len), limits), raw_body
        )

    async def _compile_grammar(self, constraint: Constraint | None) -> str | None:
        if constraint is None:
            return None
        verdict = await self.preparer.tokenizer.grammars.verdict(constraint.kind, constraint.text)
        if verdict.error is not None:
            message = f"{constraint.field} does not compile: {verdict.error[:500]}"
            raise ApiError(400, message, constraint.top_level_field, "invalid_grammar")
        return verdict.grammar


def _adapter_for(fields: Json) -> Adapter[Any]:
    """`/tokenize` takes the body of either route."""
    return CHAT_COMPLETIONS if "messages" in fields else COMPLETIONS


def _fill_in_length_and_seed(draft: Request, generation: GenerationRequest, placement: Placement) -> Request:
    max_tokens = generation.max_tokens
    if max_tokens is None or generation.may_end_at_context:
        # This is what the placement can hold, since the whole context may not fit in its pool.
        room = placement.max_output_tokens(draft)
        max_tokens = room if max_tokens is None else min(max_tokens, room)
    if draft.min_tokens > max_tokens:
        message = f"min_tokens ({draft.min_tokens}) exceeds max_tokens ({max_tokens})"
        raise ApiError(400, message, "min_tokens")
    _check_logprobs_per_message(draft, max_tokens)
    seed = secrets.randbits(64) if generation.seed is None else generation.seed % (1 << 64)
    sampling = structs.replace(draft.sampling, seed=seed)
    return structs.replace(draft, max_tokens=max(max_tokens, 1), sampling=sampling)


# These checks keep a small body from multiplying into more work than the proxy can do at once.


def _check_logprobs_per_message(draft: Request, max_tokens: int) -> None:
    if draft.logprobs is None:
        return
    num_positions = 0
    if draft.score_prompt:
        num_positions += len(draft.prompt)
    if draft.beams:
        num_positions += max_tokens
    count = num_positions * (1 + draft.logprobs)
    if count > MAX_LOGPROBS_PER_MESSAGE:
        message = (
            f"one prompt or beam may have {MAX_LOGPROBS_PER_MESSAGE} log-probs, and this asks for {count}"
        )
        raise ApiError(400, message, "logprobs")


def _check_repeated_bytes(template: Request, num_prompts: int, grammar: str | None) -> None:
    if num_prompts == 1:
        return
    size = len(encode(template)) + len(grammar or "")
    if size * num_prompts > MAX_REPEATED_BYTES:
        message = (
            f"each of {num_prompts} prompts carries {size} bytes of biases, stops and grammar, "
            f"and the limit for all is {MAX_REPEATED_BYTES}; send fewer prompts at once"
        )
        raise ApiError(400, message, "prompt")
