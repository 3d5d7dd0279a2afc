"""From a parsed body to routed requests. Whatever can be refused is refused here, before a stream starts."""

import asyncio
import secrets
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from msgspec import structs

from p2pkv.protocol.codec import encode
from p2pkv.protocol.requests import Request
from p2pkv_proxy.api.bodies import ChatBody, CompletionBody
from p2pkv_proxy.api.formats import constraint
from p2pkv_proxy.api.options import Body, Options, read_options
from p2pkv_proxy.api.replies import Reply
from p2pkv_proxy.app.answer import Answer
from p2pkv_proxy.app.choices import ChoiceWriter, Echo
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.routing import Route, routes
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from p2pkv_proxy.text.tokenizer import Tokenizer

COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the end of the context
INLINE_BYTES = 2048  # a longer body is tokenized off the event loop, where it would stall every stream
MAX_CHOICES = 2048  # prompts times n
MAX_LOGPROBS_AT_ONCE = 1 << 20  # those of a prompt, or of a beam, travel in one message
MAX_REPEATED_BYTES = 4 << 20  # of options, which travel with each prompt of a list
MAX_ECHOED = 1 << 22  # tokens and their alternatives, which come back with each choice


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    echo: Echo | None = None


class Generator:
    def __init__(
        self, model_names: list[str], tokenizer: Tokenizer, dispatcher: Dispatcher, keep_alive_s: float
    ) -> None:
        self.model_names = model_names
        self._tokenizer = tokenizer
        self._dispatcher = dispatcher
        self._keep_alive_s = keep_alive_s
        self._threads = ThreadPoolExecutor(max_workers=4, thread_name_prefix="tokenizer")

    def context(self) -> int:
        return max(route.decode.context for route in routes(self._dispatcher.fleet))

    def _vocab_size(self) -> int:
        return routes(self._dispatcher.fleet)[0].prefill.info.vocab_size

    async def tokenize(self, body: Body, body_bytes: int) -> list[Prompt]:
        if body.model is not None and body.model not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            message = f"the model {body.model[:256]!r} does not exist; this server has {served}"
            raise ApiError(404, message, "model", "model_not_found")
        limits = self.context(), self._vocab_size()
        only_ids = isinstance(body, CompletionBody) and not body.echo and _is_ids(body.prompt)
        if only_ids or body_bytes <= INLINE_BYTES:
            return self._prompts(body, *limits)
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._prompts, body, *limits)

    async def answer(self, body: Body, body_bytes: int, arrived_at: float) -> Answer:
        self._dispatcher.require_room(1)  # overload is refused before it costs any more
        options = read_options(body)
        prompts, grammar = await self.tokenize(body, body_bytes), await self._grammar(body)
        template, dispatcher = options.template, self._dispatcher
        _check_tokens(template, self._vocab_size())
        _check_repeats(body, options, prompts, grammar)
        dispatcher.require_room(len(prompts))
        name, collector, submitted = uuid.uuid4().hex, Collector(len(prompts), body.n), list[str]()

        def release() -> None:
            for request in submitted:
                dispatcher.release(request)

        try:
            # One at a time, so that each sees the load that the others add.
            for index, prompt in enumerate(prompts):
                draft = structs.replace(
                    template,
                    id=f"{name}-{index}" if index else name,
                    prompt=prompt.tokens,
                    max_tokens=options.max_tokens or 1,
                    grammar=grammar,
                )
                route = dispatcher.router.choose(draft, time.monotonic())
                request = _request(body, draft, options.max_tokens, route)
                dispatcher.submit(request, route, options.max_tokens is None, collector, index, arrived_at)
                submitted.append(request.id)
        except ApiError:
            release()
            raise
        writers = [
            ChoiceWriter(
                # A completion continues the prompt's text. A chat reply is a text of its own.
                self._tokenizer.detokenizer(after=[] if isinstance(body, ChatBody) else prompt.tokens),
                template.stop_strings,
                template.logprobs is not None,
                prompt.echo,
            )
            for prompt in prompts
            for _ in range(body.n)
        ]
        prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        reply = Reply(body, name, body.model or self.model_names[0], prompt_tokens, self._tokenizer.describe)
        return Answer(
            collector, writers, reply, release, self._keep_alive_s, prompt_only=options.max_tokens == 0
        )

    async def _grammar(self, body: Body) -> str | None:
        asked = constraint(body.response_format, body.structured_outputs)
        if asked is None:
            return None
        verdict = self._tokenizer.grammars.check(asked.kind, asked.text)
        grammar, fault = await asyncio.shield(asyncio.wrap_future(verdict))  # other requests share it
        if fault is not None:
            message = f"{asked.field} does not compile: {fault[:500]}"
            raise ApiError(400, message, asked.field.partition(".")[0], "invalid_grammar")
        return grammar

    def _prompts(self, body: Body, context: int, vocab_size: int) -> list[Prompt]:
        tokenizer, special = self._tokenizer, body.add_special_tokens
        given: list[str | list[int]]
        if isinstance(body, ChatBody):
            options = {
                "add_generation_prompt": body.add_generation_prompt,
                "continue_final_message": body.continue_final_message,
            }
            messages = [message.for_template() for message in body.messages]
            given = [tokenizer.render(messages, options, body.chat_template_kwargs)]
        else:
            given = [body.prompt] if isinstance(body.prompt, str) or _is_ids(body.prompt) else body.prompt  # type: ignore[assignment, list-item]
        if len(given) * body.n > MAX_CHOICES:
            message = f"{len(given)} prompts with n = {body.n} exceed the limit of {MAX_CHOICES} choices"
            raise ApiError(400, message, "prompt")
        prompts = []
        for each in given:
            tokens, echo = tokenizer.encode(each, special, context) if isinstance(each, str) else each, None
            if not tokens:
                raise ApiError(400, "the prompt is empty", "prompt")
            _check_ids(tokens, vocab_size, "prompt")
            if isinstance(body, CompletionBody) and body.echo and len(tokens) <= context:  # or it is refused
                text, offsets = tokenizer.echo(each, special)
                echo = Echo(text, tokens, offsets)
            prompts.append(Prompt(tokens, echo))
        return prompts


def _is_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and (not prompt or isinstance(prompt[0], int))


def _request(body: Body, template: Request, max_tokens: int | None, route: Route) -> Request:
    prompt = template.prompt
    if max_tokens is None:  # after the choice of a route, or only the largest pool would ever fit
        room = route.room(len(prompt), template.width)
        max_tokens = room if isinstance(body, ChatBody) else min(room, COMPLETION_TOKENS)
    if body.min_tokens > max_tokens:
        raise ApiError(400, f"min_tokens ({body.min_tokens}) exceeds max_tokens ({max_tokens})", "min_tokens")
    if template.logprobs is not None:
        positions = len(prompt) * template.score_prompt + max_tokens * bool(template.beams)
        if (count := positions * (1 + template.logprobs)) > MAX_LOGPROBS_AT_ONCE:
            message = (
                f"one prompt or beam may have {MAX_LOGPROBS_AT_ONCE} log-probs, and this asks for {count}"
            )
            raise ApiError(400, message, "logprobs")
    seed = secrets.randbits(64) if body.seed is None else body.seed % (1 << 64)
    sampling = structs.replace(template.sampling, seed=seed)
    return structs.replace(template, max_tokens=max(max_tokens, 1), sampling=sampling)


def _check_repeats(body: Body, options: Options, prompts: list[Prompt], grammar: str | None) -> None:
    """A small body must not multiply into more work than the proxy can do at once."""
    if len(prompts) > 1:
        size = len(encode(options.template)) + len(grammar or "")
        if size * len(prompts) > MAX_REPEATED_BYTES:
            message = (
                f"each of {len(prompts)} prompts carries {size} bytes of biases, stops and grammar, "
                f"and the limit for all is {MAX_REPEATED_BYTES}; send fewer prompts at once"
            )
            raise ApiError(400, message, "prompt")
    echoed = sum(len(prompt.tokens) for prompt in prompts if prompt.echo)
    if (count := echoed * body.n * (1 + (options.template.logprobs or 0))) > MAX_ECHOED:
        message = f"echo may give {MAX_ECHOED} tokens and alternatives, and this asks for {count}"
        raise ApiError(400, message, "echo")


def _check_tokens(request: Request, vocab_size: int) -> None:
    _check_ids(request.stop_tokens or [], vocab_size, "stop_token_ids")
    _check_ids(request.biased_tokens, vocab_size, "logit_bias")


def _check_ids(tokens: list[int], vocab_size: int, field: str) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            message = f"{field}: the token id {token} is outside the vocabulary of {vocab_size}"
            raise ApiError(400, message, field)
