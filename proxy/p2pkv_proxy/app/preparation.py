"""Takes a body from its bytes to token ids, and to the objects that will write its reply."""

import uuid
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from msgspec import structs

from p2pkv.protocol.requests import Request
from p2pkv_proxy.api.adapter import Adapter, Reply, ReplyContext
from p2pkv_proxy.api.completions.bodies import DetokenizeBody
from p2pkv_proxy.api.validation import Body, validate_body
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.app.prompts import ModelLimits, check_token_ids, read_prompts, tokenize_prompt
from p2pkv_proxy.app.sampling_defaults import SamplingDefaults
from p2pkv_proxy.chat.branches import find_branches
from p2pkv_proxy.chat.parser import ReplyParser
from p2pkv_proxy.chat.template import ChatTemplate, ReplyPlan
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import Conversation, GenerationRequest, Json, Prompt
from p2pkv_proxy.text.tokenizer import Tokenizer

MAX_ECHOED_ENTRIES = 1 << 22  # the prompt's tokens and their alternatives come back with each choice

B = TypeVar("B", bound=Body)


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedBody:
    """All that is kept of a body once it is parsed and tokenized."""

    id: str
    request: GenerationRequest  # its input is the prompts' token ids
    prompts: list[list[int]]
    writers: list[ChoiceWriter]
    reply: Reply
    is_stream: bool
    client_request_id: str | None
    num_ignored_fields: int


class Preparer:
    """Owns nothing that changes, so any thread may call it. Each method raises the error for a bad body."""

    def __init__(
        self, model_names: list[str], tokenizer: Tokenizer, chat: ChatTemplate, defaults: SamplingDefaults
    ) -> None:
        self.model_names = model_names
        self.tokenizer = tokenizer
        self._chat = chat
        self._defaults = defaults

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            message = f"the model {name[:256]!r} does not exist; this server has {served}"
            raise ApiError(404, message, "model", "model_not_found")

    def read_request(self, adapter: Adapter[Any], fields: Json) -> GenerationRequest:
        body, _ = self._validate(adapter.body_type, fields)
        return adapter.read_request(body)

    def tokenize(self, adapter: Adapter[Any], fields: Json, limits: ModelLimits) -> list[int]:
        request = self.read_request(adapter, fields)
        first, *others = self._given_prompts(request)
        if others:
            raise ApiError(400, "/tokenize takes one prompt", "prompt")
        return tokenize_prompt(first, request, self.tokenizer, limits, None, may_exceed_context=True).tokens

    def detokenize(self, fields: Json, limits: ModelLimits) -> str:
        body, _ = self._validate(DetokenizeBody, fields)
        check_token_ids(body.tokens, limits.vocab_size, "tokens")
        return self.tokenizer.decode(body.tokens)

    def prepare(self, adapter: Adapter[Any], fields: Json, limits: ModelLimits) -> PreparedBody:
        tokenizer = self.tokenizer
        body, num_ignored_fields = self._validate(adapter.body_type, self._defaults.apply(fields))
        request = self._with_length_limit(adapter.read_request(body), adapter.default_max_tokens)
        given_prompts = self._given_prompts(request)
        plan = ReplyPlan(constraint=request.constraint)
        find_own_branches = None
        if isinstance(request.input, Conversation):
            plan = self._chat.plan_reply(request.input, str(given_prompts[0]), request.constraint)
            if limits.needs_branch_points:
                find_own_branches = partial(find_branches, self._chat.render, request.input)
        template = self._complete_template(request.template, plan, limits)
        prompts = read_prompts(given_prompts, request, tokenizer, limits, find_own_branches)
        template = structs.replace(template, branch_points=prompts[0].branch_points or None)
        token_ids = [prompt.tokens for prompt in prompts]
        request = replace(request, input=list(token_ids), template=template, constraint=plan.constraint)
        _check_echo_size(request, sum(map(len, token_ids)))

        shown_tokens = plan.marker_tokens if request.skip_special_tokens else tokenizer.special_texts
        writers: list[ChoiceWriter] = []
        for prompt in prompts:
            for detokenizer in tokenizer.detokenizers(prompt.tokens, template.n, request.echo, shown_tokens):
                parser = ReplyParser(plan.syntax) if plan.syntax else None
                writers.append(ChoiceWriter(len(writers), detokenizer, request, prompt.echo, parser))
        own_id = uuid.uuid4().hex
        context = ReplyContext(
            reply_id=body.request_id or own_id,
            model=body.model or self.model_names[0],
            describe=tokenizer.describe,
        )
        return PreparedBody(
            id=own_id,
            request=request,
            prompts=token_ids,
            writers=writers,
            reply=adapter.start_reply(body, context),
            is_stream=body.stream,
            client_request_id=body.request_id,
            num_ignored_fields=num_ignored_fields,
        )

    def _validate(self, body_type: type[B], fields: Json) -> tuple[B, int]:
        body, num_ignored_fields = validate_body(body_type, fields)
        self.check_model(body.model)
        return body, num_ignored_fields

    def _given_prompts(self, request: GenerationRequest) -> list[Prompt]:
        return (
            [self._chat.render(request.input)] if isinstance(request.input, Conversation) else request.input
        )

    def _with_length_limit(self, request: GenerationRequest, default: int | None) -> GenerationRequest:
        if request.max_tokens is None:
            request = replace(request, max_tokens=default, may_end_at_context=True)
        limit = self._defaults.max_output_tokens
        if limit is not None and (request.max_tokens is None or request.max_tokens > limit):
            return replace(request, max_tokens=limit)
        return request

    def _complete_template(self, template: Request, plan: ReplyPlan, limits: ModelLimits) -> Request:
        """Check its token ids, and add what only the tokenizer knows."""
        check_token_ids(template.stop_tokens or [], limits.vocab_size, "stop_token_ids")
        check_token_ids(template.biased_tokens, limits.vocab_size, "logit_bias")
        check_token_ids(template.allowed_tokens or [], limits.vocab_size, "allowed_token_ids")
        if plan.stop_token is not None and plan.stop_token < limits.vocab_size and not template.ignore_eos:
            template = structs.replace(template, stop_tokens=[*(template.stop_tokens or []), plan.stop_token])
        special_texts = special_tokens_in(template.stop_strings or [], self.tokenizer.special_texts)
        return structs.replace(template, stop_special_texts=special_texts)


def special_tokens_in(stop_strings: list[str], special_texts: dict[int, str]) -> dict[int, str] | None:
    """The special tokens whose text is part of a stop string."""
    if not stop_strings:
        return None
    joined = "\0".join(stop_strings)
    return {token: text for token, text in special_texts.items() if text in joined} or None


def _check_echo_size(request: GenerationRequest, num_prompt_tokens: int) -> None:
    """This keeps a small body from multiplying into a huge reply."""
    template = request.template
    count = num_prompt_tokens * template.n * (1 + (template.logprobs or 0))
    if (request.echo or template.score_prompt) and count > MAX_ECHOED_ENTRIES:
        field = "echo" if request.echo else "prompt_logprobs"
        message = f"{field} may give {MAX_ECHOED_ENTRIES} tokens and alternatives, and this asks for {count}"
        raise ApiError(400, message, field)
