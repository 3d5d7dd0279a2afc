"""From a parsed body to a routed request. Whatever can be refused is refused here, before a stream starts."""

import asyncio
import secrets
import uuid
from concurrent.futures import ThreadPoolExecutor

from p2pkv.protocol.requests import Request, Sampling
from p2pkv_proxy.api.bodies import ChatBody, CompletionBody
from p2pkv_proxy.api.replies import Reply
from p2pkv_proxy.app.answer import Answer
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.routing import choose, routes
from p2pkv_proxy.dispatch.dispatcher import Dispatcher
from p2pkv_proxy.text.tokenizer import Tokenizer

Body = ChatBody | CompletionBody

COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the end of the context
INLINE_BYTES = 2048  # a longer body is tokenized off the event loop, where it would stall every stream


class Generator:
    def __init__(self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher) -> None:
        self.model, self._tokenizer, self._dispatcher = model, tokenizer, dispatcher
        self._threads = ThreadPoolExecutor(max_workers=4, thread_name_prefix="tokenizer")

    def context(self) -> int:
        return max(route.decode.context for route in routes(self._dispatcher.fleet))

    async def tokenize(self, body: Body, body_bytes: int) -> list[int]:
        if body.model not in (None, self.model):
            message = f"the model {body.model[:256]!r} does not exist; this server has {self.model!r}"
            raise ApiError(404, message, "model", "model_not_found")
        context = self.context()
        if isinstance(body, CompletionBody) and isinstance(prompt := _only_prompt(body), list):
            return prompt
        if body_bytes <= INLINE_BYTES:
            return self._encode(body, context)
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._encode, body, context)

    def answer(self, body: Body, prompt: list[int], arrived_at: float) -> Answer:
        max_tokens = body.max_completion_tokens or body.max_tokens
        route = choose(routes(self._dispatcher.fleet), len(prompt), max_tokens or 1)
        if max_tokens is None:  # after the choice, or only the largest pool would ever fit
            room = route.room(len(prompt))
            max_tokens = room if isinstance(body, ChatBody) else min(room, COMPLETION_TOKENS)
        _check_prompt(prompt, route.prefill.info.vocab_size)
        request = Request(
            id=uuid.uuid4().hex,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(
                temperature=body.temperature if body.top_p else 0.0,  # a nucleus of nothing is the best token
                top_p=body.top_p or 1.0,
                top_k=max(body.top_k, 0),
                seed=secrets.randbits(64) if body.seed is None else body.seed % (1 << 64),
            ),
            ignore_eos=body.ignore_eos,
            cache_salt=body.cache_salt,
        )
        # A completion continues the prompt's text. A chat reply is a text of its own.
        detokenizer = self._tokenizer.detokenizer(after=[] if isinstance(body, ChatBody) else prompt)
        collector = self._dispatcher.submit(request, route, arrived_at)
        reply = Reply(body, request.id, self.model, len(prompt))
        return Answer(collector, detokenizer, reply, lambda: self._dispatcher.release(request.id))

    def _encode(self, body: Body, context: int) -> list[int]:
        if isinstance(body, CompletionBody):
            return self._tokenizer.encode(str(_only_prompt(body)), body.add_special_tokens, context)
        options = {
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        messages = [message.for_template() for message in body.messages]
        text = self._tokenizer.render(messages, options, body.chat_template_kwargs)
        return self._tokenizer.encode(text, body.add_special_tokens, context)


def _only_prompt(body: CompletionBody) -> str | list[int]:
    match body.prompt:
        case [str() | list() as prompt]:
            return prompt
        case [str() | list(), *_]:
            raise ApiError(
                400, "a list of several prompts is not supported", "prompt", "unsupported_parameter"
            )
    return body.prompt  # type: ignore[return-value]


def _check_prompt(prompt: list[int], vocab_size: int) -> None:
    if not prompt:
        raise ApiError(400, "the prompt is empty", "prompt")
    for token in min(prompt), max(prompt):
        if not 0 <= token < vocab_size:
            raise ApiError(400, f"the token id {token} is outside the vocabulary of {vocab_size}", "prompt")
