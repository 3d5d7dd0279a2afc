"""From a request's body to routed requests. Whatever can be refused is refused before a stream starts."""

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
from p2pkv_proxy.api.bodies import ChatBody, CompletionBody, parse, read_fields
from p2pkv_proxy.api.formats import Constraint, constraint
from p2pkv_proxy.api.options import Body, Options, read_options
from p2pkv_proxy.api.replies import Reply
from p2pkv_proxy.app.answer import Answer
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.app.prompts import ModelLimits, Prompt, check_ids, read_prompts, tokenize_one
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.routing import Route, routes
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from p2pkv_proxy.text.tokenizer import Tokenizer

COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the end of the context
MAX_LOGPROBS_AT_ONCE = 1 << 20  # those of a prompt, or of a beam, travel in one message
MAX_REPEATED_BYTES = 4 << 20  # of options, which travel with each prompt of a list
MAX_ECHOED = 1 << 22  # tokens and their alternatives, which come back with each choice
SLICE_S = 0.005  # a list of prompts is routed for this long before the streams get a turn

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Prepared:
    """All that is kept of a body once it is parsed and tokenized."""

    options: Options
    constraint: Constraint | None
    prompts: list[Prompt]
    writers: list[ChoiceWriter]
    reply: Reply


class Generator:
    """Serves the routes that take a prompt. Only the event loop calls it."""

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

    def limits(self) -> ModelLimits:
        """Only workers know these, so this raises a 503 while there are none."""
        paths = routes(self._dispatcher.fleet)
        return ModelLimits(max(route.decode.context for route in paths), paths[0].prefill.info.vocab_size)

    async def tokenize(self, raw: bytes) -> bytes:
        def count(body: Body, limits: ModelLimits) -> bytes:
            tokens = tokenize_one(body, self._tokenizer, limits)
            return to_json({"count": len(tokens), "max_model_len": limits.context, "tokens": tokens})

        return await self._parse_and(count, None, raw)

    async def answer(self, kind: type[Body], raw: bytes, arrived_at: float) -> Answer:
        dispatcher = self._dispatcher
        dispatcher.require_room(1)  # overload is refused before it costs any more
        prepared = await self._parse_and(self._prepare, kind, raw)
        options = prepared.options
        grammar = await self._grammar(prepared.constraint)
        _check_repeats(options.template, len(prepared.prompts), grammar)
        dispatcher.require_room(len(prepared.prompts))
        collector = Collector(len(prepared.prompts), options.template.n)
        submitted: list[str] = []
        release = partial(self._release, submitted)
        try:
            # One at a time, so that each sees the load that the others add.
            slice_ends_at = time.monotonic() + SLICE_S
            for index, prompt in enumerate(prepared.prompts):
                if index and time.monotonic() > slice_ends_at:
                    await asyncio.sleep(0)
                    dispatcher.require_room(len(prepared.prompts) - index)
                    slice_ends_at = time.monotonic() + SLICE_S
                draft = structs.replace(
                    options.template,
                    id=f"{prepared.reply.request}-{index}" if index else prepared.reply.request,
                    prompt=prompt.tokens,
                    grammar=grammar,
                )
                route = dispatcher.router.choose(draft, time.monotonic())
                request = _request(kind, options, draft, route)
                dispatcher.submit(request, route, options.max_tokens is None, collector, index, arrived_at)
                submitted.append(request.id)
        except BaseException:  # a refusal, or a hang-up
            release()
            raise
        return Answer(
            collector,
            prepared.writers,
            prepared.reply,
            release,
            self._reply_threads,
            self._keep_alive_s,
            options.template.prompt_only,
        )

    def _release(self, requests: list[str]) -> None:
        """Cancelling a long list takes a while too, so the streams get their turns meanwhile."""
        slice_ends_at = time.monotonic() + SLICE_S
        while requests:
            self._dispatcher.release(requests.pop())
            if requests and time.monotonic() > slice_ends_at:
                asyncio.get_running_loop().call_soon(self._release, requests)
                return

    async def _parse_and(
        self, then: Callable[[Body, ModelLimits], T], kind: type[Body] | None, raw: bytes
    ) -> T:
        """Parse a body and use it in one piece of work, so that a body that waits is only its bytes."""
        try:
            limits = self.limits()
        except ApiError:
            # A retry would not help a bad body, so its own error comes before the 503.
            await self._intake.run(lambda: read_options(self._parse(kind, raw, None), {}), len(raw))
            raise
        return await self._intake.run(lambda: then(self._parse(kind, raw, limits.context), limits), len(raw))

    def _parse(self, kind: type[Body] | None, raw: bytes, context: int | None) -> Body:
        fields = read_fields(raw, context)
        body: Body = parse(kind or (ChatBody if "messages" in fields else CompletionBody), fields)
        if body.model is not None and body.model not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            message = f"the model {body.model[:256]!r} does not exist; this server has {served}"
            raise ApiError(404, message, "model", "model_not_found")
        return body

    def _prepare(self, body: Body, limits: ModelLimits) -> _Prepared:
        tokenizer = self._tokenizer
        options = read_options(body, tokenizer.special_texts)
        template = options.template
        check_ids(template.stop_tokens or [], limits.vocab_size, "stop_token_ids")
        check_ids(template.biased_tokens, limits.vocab_size, "logit_bias")
        asked = constraint(body.response_format, body.structured_outputs)
        prompts = read_prompts(body, tokenizer, limits)
        _check_echo(template, prompts)
        writers = [
            ChoiceWriter(detokenizer, template, prompt.echo)
            for prompt in prompts
            for detokenizer in tokenizer.detokenizers(prompt.tokens, body.n, echoed=bool(prompt.echo))
        ]
        prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        model = body.model or self.model_names[0]
        reply = Reply(body, uuid.uuid4().hex, model, prompt_tokens, tokenizer.describe)
        return _Prepared(options, asked, prompts, writers, reply)

    async def _grammar(self, asked: Constraint | None) -> str | None:
        if asked is None:
            return None
        grammar, fault = await self._tokenizer.grammars.verdict(asked.kind, asked.text)
        if fault is not None:
            message = f"{asked.field} does not compile: {fault[:500]}"
            raise ApiError(400, message, asked.field.partition(".")[0], "invalid_grammar")
        return grammar


def _request(kind: type[Body], options: Options, draft: Request, route: Route) -> Request:
    """Fill in the length and the seed."""
    prompt = draft.prompt
    max_tokens = options.max_tokens
    if max_tokens is None:  # after the choice of a route, or only the largest pool would ever fit
        room = route.room(len(prompt), draft.num_seqs)
        max_tokens = room if kind is ChatBody else min(room, COMPLETION_TOKENS)
    if draft.min_tokens > max_tokens:
        raise ApiError(
            400, f"min_tokens ({draft.min_tokens}) exceeds max_tokens ({max_tokens})", "min_tokens"
        )
    if draft.logprobs is not None:
        positions = len(prompt) * draft.score_prompt + max_tokens * bool(draft.beams)
        if (count := positions * (1 + draft.logprobs)) > MAX_LOGPROBS_AT_ONCE:
            message = (
                f"one prompt or beam may have {MAX_LOGPROBS_AT_ONCE} log-probs, and this asks for {count}"
            )
            raise ApiError(400, message, "logprobs")
    seed = secrets.randbits(64) if options.seed is None else options.seed % (1 << 64)
    sampling = structs.replace(draft.sampling, seed=seed)
    return structs.replace(draft, max_tokens=max(max_tokens, 1), sampling=sampling)


def _check_repeats(template: Request, prompts: int, grammar: str | None) -> None:
    """A small body must not multiply into more work than the proxy can do at once."""
    if prompts == 1:
        return
    size = len(encode(template)) + len(grammar or "")
    if size * prompts > MAX_REPEATED_BYTES:
        message = (
            f"each of {prompts} prompts carries {size} bytes of biases, stops and grammar, "
            f"and the limit for all is {MAX_REPEATED_BYTES}; send fewer prompts at once"
        )
        raise ApiError(400, message, "prompt")


def _check_echo(template: Request, prompts: list[Prompt]) -> None:
    echoed = sum(len(prompt.tokens) for prompt in prompts if prompt.echo)
    if (count := echoed * template.n * (1 + (template.logprobs or 0))) > MAX_ECHOED:
        message = f"echo may give {MAX_ECHOED} tokens and alternatives, and this asks for {count}"
        raise ApiError(400, message, "echo")
