"""Turns an HTTP body into requests for workers. Whatever can be refused is refused before a stream starts."""

import asyncio
import secrets
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec import structs
from pydantic_core import to_json

from p2pkv.protocol.codec import encode
from p2pkv.protocol.requests import Request
from p2pkv_proxy.api.bodies import Body, ChatBody, CompletionBody, read_fields, validate_body
from p2pkv_proxy.api.formats import Constraint, read_constraint
from p2pkv_proxy.api.options import Options, read_options
from p2pkv_proxy.api.replies import ReplyBuilder
from p2pkv_proxy.app.answer import Answer
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.app.prompts import ModelLimits, Prompt, check_token_ids, read_prompts, tokenize_one
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.placement import Placement
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from p2pkv_proxy.text.tokenizer import Tokenizer

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default. A chat runs to the end of the context.
MAX_LOGPROBS_PER_MESSAGE = 1 << 20  # all the log-probs of a prompt, or of a beam, travel in one message
MAX_REPEATED_BYTES = 4 << 20  # the options are sent again with each prompt of a list
MAX_ECHOED_ENTRIES = 1 << 22  # the prompt's tokens and their alternatives come back with each choice
TIME_SLICE_S = 0.005  # after this much work on a list of prompts, the other clients' streams get to run

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _PreparedBody:
    """All that is kept of a body once it is parsed and tokenized."""

    options: Options
    constraint: Constraint | None
    prompts: list[Prompt]
    writers: list[ChoiceWriter]
    reply: ReplyBuilder


class PromptHandler:
    """Serves the routes that take a prompt. It owns only the threads that write large replies.

    Only the event loop calls it. `_parse` and `_prepare` may run on the intake's threads, so they read
    nothing that changes.
    """

    def __init__(
        self,
        model_names: list[str],
        tokenizer: Tokenizer,
        dispatcher: Dispatcher,
        intake: Intake,
        keep_alive_s: float,
    ) -> None:
        self.model_names = model_names
        self._tokenizer = tokenizer
        self._dispatcher = dispatcher
        self._intake = intake
        self._keep_alive_s = keep_alive_s
        self._reply_threads = ThreadPoolExecutor(2, thread_name_prefix="reply")

    def model_limits(self) -> ModelLimits:
        """Only workers know these, so this raises a 503 while there are none."""
        topology = self._dispatcher.fleet.require_topology()
        return ModelLimits(topology.context_len, topology.vocab_size)

    async def tokenize(self, raw_body: bytes) -> bytes:
        def write_reply(body: Body, limits: ModelLimits) -> bytes:
            tokens = tokenize_one(body, self._tokenizer, limits)
            return to_json({"count": len(tokens), "max_model_len": limits.context_len, "tokens": tokens})

        return await self._process_body(None, raw_body, write_reply)

    async def generate(self, body_type: type[Body], raw_body: bytes, arrived_at: float) -> Answer:
        """Submit a request for each of the body's prompts, and return the response that will carry them."""
        dispatcher = self._dispatcher
        dispatcher.require_room(1)  # an overloaded proxy should not spend time on parsing
        prepared = await self._process_body(body_type, raw_body, self._prepare)
        options = prepared.options
        num_prompts = len(prepared.prompts)
        grammar = await self._compile_grammar(prepared.constraint)
        _check_repeated_bytes(options.template, num_prompts, grammar)
        dispatcher.require_room(num_prompts)

        collector = Collector(num_prompts, options.template.n)
        may_shorten = options.max_tokens is None
        reply_id = prepared.reply.request_id
        submitted_ids: list[str] = []
        try:
            # The prompts are placed one at a time, so that each sees the load that those before it added.
            slice_ends_at = time.monotonic() + TIME_SLICE_S
            for index, prompt in enumerate(prepared.prompts):
                if index > 0 and time.monotonic() > slice_ends_at:
                    await asyncio.sleep(0)
                    dispatcher.require_room(num_prompts - index)
                    slice_ends_at = time.monotonic() + TIME_SLICE_S
                request_id = f"{reply_id}-{index}" if index > 0 else reply_id
                draft = structs.replace(
                    options.template, id=request_id, prompt=prompt.tokens, grammar=grammar
                )
                placement = dispatcher.router.choose(draft, time.monotonic())
                request = _fill_in_length_and_seed(draft, body_type, options, placement)
                dispatcher.submit(request, placement, may_shorten, collector, index, arrived_at)
                submitted_ids.append(request_id)
        except BaseException:  # a refusal, or the cancellation that follows a hang-up
            self._release(submitted_ids)
            raise
        return Answer(
            collector,
            prepared.writers,
            prepared.reply,
            partial(self._release, submitted_ids),
            self._reply_threads,
            self._keep_alive_s,
            options.template.prompt_only,
        )

    def _release(self, request_ids: list[str]) -> None:
        """Cancelling a long list takes a while too, so it is also done in time slices."""
        slice_ends_at = time.monotonic() + TIME_SLICE_S
        while request_ids:
            self._dispatcher.release(request_ids.pop())
            if request_ids and time.monotonic() > slice_ends_at:
                asyncio.get_running_loop().call_soon(self._release, request_ids)
                return

    async def _process_body(
        self, body_type: type[Body] | None, raw_body: bytes, process: Callable[[Body, ModelLimits], T]
    ) -> T:
        """Parse and process a body in one job, so that one that waits for a thread holds only its bytes."""

        def validate_only() -> None:
            read_options(self._parse(body_type, raw_body, context_len=None), special_texts={})

        def parse_and_process() -> T:
            return process(self._parse(body_type, raw_body, limits.context_len), limits)

        try:
            limits = self.model_limits()
        except ApiError:
            # A retry would not help a bad body, so its own error comes before the 503.
            await self._intake.run(validate_only, len(raw_body))
            raise
        return await self._intake.run(parse_and_process, len(raw_body))

    def _parse(self, body_type: type[Body] | None, raw_body: bytes, context_len: int | None) -> Body:
        """Without a `body_type`, as for `/tokenize`, the body's fields decide it."""
        fields = read_fields(raw_body, context_len)
        if body_type is None:
            body_type = ChatBody if "messages" in fields else CompletionBody
        body: Body = validate_body(body_type, fields)
        if body.model is not None and body.model not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            message = f"the model {body.model[:256]!r} does not exist; this server has {served}"
            raise ApiError(404, message, "model", "model_not_found")
        return body

    def _prepare(self, body: Body, limits: ModelLimits) -> _PreparedBody:
        tokenizer = self._tokenizer
        options = read_options(body, tokenizer.special_texts)
        template = options.template
        check_token_ids(template.stop_tokens or [], limits.vocab_size, "stop_token_ids")
        check_token_ids(template.biased_tokens, limits.vocab_size, "logit_bias")
        constraint = read_constraint(body.response_format, body.structured_outputs)
        prompts = read_prompts(body, tokenizer, limits)
        _check_echo_size(template, prompts)
        writers = [
            ChoiceWriter(detokenizer, template, prompt.echo)
            for prompt in prompts
            for detokenizer in tokenizer.detokenizers(prompt.tokens, body.n, echoed=bool(prompt.echo))
        ]
        num_prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        model = body.model or self.model_names[0]
        reply = ReplyBuilder(body, uuid.uuid4().hex, model, num_prompt_tokens, tokenizer.describe)
        return _PreparedBody(options, constraint, prompts, writers, reply)

    async def _compile_grammar(self, constraint: Constraint | None) -> str | None:
        if constraint is None:
            return None
        verdict = await self._tokenizer.grammars.verdict(constraint.kind, constraint.text)
        if verdict.error is not None:
            message = f"{constraint.field} does not compile: {verdict.error[:500]}"
            raise ApiError(400, message, constraint.top_level_field, "invalid_grammar")
        return verdict.grammar


def _fill_in_length_and_seed(
    draft: Request, body_type: type[Body], options: Options, placement: Placement
) -> Request:
    max_tokens = options.max_tokens
    if max_tokens is None:
        # Default to what this placement can hold, since the whole context may not fit in its pool.
        max_tokens = placement.max_output_tokens(draft)
        if body_type is not ChatBody:
            max_tokens = min(max_tokens, DEFAULT_COMPLETION_TOKENS)
    if draft.min_tokens > max_tokens:
        message = f"min_tokens ({draft.min_tokens}) exceeds max_tokens ({max_tokens})"
        raise ApiError(400, message, "min_tokens")
    _check_logprobs_per_message(draft, max_tokens)
    seed = secrets.randbits(64) if options.seed is None else options.seed % (1 << 64)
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


def _check_echo_size(template: Request, prompts: list[Prompt]) -> None:
    num_echoed_tokens = sum(len(prompt.tokens) for prompt in prompts if prompt.echo)
    count = num_echoed_tokens * template.n * (1 + (template.logprobs or 0))
    if count > MAX_ECHOED_ENTRIES:
        message = f"echo may give {MAX_ECHOED_ENTRIES} tokens and alternatives, and this asks for {count}"
        raise ApiError(400, message, "echo")
