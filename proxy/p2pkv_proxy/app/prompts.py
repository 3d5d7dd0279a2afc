"""Converts a body's prompts to token ids. This may run on a thread, so it reads nothing that changes."""

from dataclasses import dataclass
from typing import cast

from p2pkv_proxy.api.bodies import Body, ChatBody, CompletionBody
from p2pkv_proxy.app.choices import Echo
from p2pkv_proxy.core.errors import ApiError, context_exceeded
from p2pkv_proxy.text.tokenizer import Tokenizer

MAX_CHOICES = 2048  # prompts times n
MAX_PROMPT_TOKENS = 1 << 22  # of all the prompts in a list
MAX_COUNTED_TOKENS = 1 << 19  # `/tokenize` accepts a text that exceeds the context, up to about this


@dataclass(frozen=True, slots=True)
class ModelLimits:
    context_len: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    echo: Echo | None = None


def read_prompts(body: Body, tokenizer: Tokenizer, limits: ModelLimits) -> list[Prompt]:
    given_prompts = _given_prompts(body, tokenizer)
    if len(given_prompts) * body.n > MAX_CHOICES:
        message = f"{len(given_prompts)} prompts with n = {body.n} exceed the limit of {MAX_CHOICES} choices"
        raise ApiError(400, message, "prompt")
    prompts = []
    total_tokens = 0
    for given_prompt in given_prompts:
        tokens = _to_token_ids(given_prompt, body, tokenizer, limits, limits.context_len)
        if len(tokens) > limits.context_len:
            raise context_exceeded(limits.context_len, f"your prompt has {len(tokens)} tokens")
        total_tokens += len(tokens)
        if total_tokens > MAX_PROMPT_TOKENS:
            message = f"the prompts have more than {MAX_PROMPT_TOKENS} tokens; send fewer prompts at once"
            raise ApiError(400, message, "prompt")
        echo = None
        if isinstance(body, CompletionBody) and body.echo:
            text, offsets = tokenizer.echo(given_prompt, body.add_special_tokens)
            echo = Echo(text, tokens, offsets)
        prompts.append(Prompt(tokens, echo))
    return prompts


def tokenize_one(body: Body, tokenizer: Tokenizer, limits: ModelLimits) -> list[int]:
    """For `/tokenize`. The prompt may exceed the context, so that a client can learn by how much it does."""
    first, *others = _given_prompts(body, tokenizer)
    if others:
        raise ApiError(400, "/tokenize takes one prompt", "prompt")
    return _to_token_ids(first, body, tokenizer, limits, max(limits.context_len, MAX_COUNTED_TOKENS))


def check_token_ids(tokens: list[int], vocab_size: int, field: str) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            message = f"{field}: the token id {token} is outside the vocabulary of {vocab_size}"
            raise ApiError(400, message, field)


def _given_prompts(body: Body, tokenizer: Tokenizer) -> list[str | list[int]]:
    """Each prompt as a text or as token ids. A chat has one, which its template renders."""
    if isinstance(body, ChatBody):
        options = {
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        messages = [message.for_template() for message in body.messages]
        return [tokenizer.render(messages, options, body.chat_template_kwargs)]
    prompt = body.prompt
    is_one_prompt = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    if is_one_prompt:
        return [cast(str | list[int], prompt)]
    return list(cast(list[str | list[int]], prompt))


def _to_token_ids(
    prompt: str | list[int], body: Body, tokenizer: Tokenizer, limits: ModelLimits, token_limit: int
) -> list[int]:
    if isinstance(prompt, str):
        if tokenizer.is_far_too_long(prompt, limits.context_len, token_limit):
            reason = f"your prompt of {len(prompt)} characters is far longer"
            raise context_exceeded(limits.context_len, reason)
        prompt = tokenizer.encode(prompt, body.add_special_tokens)
    if not prompt:
        raise ApiError(400, "the prompt is empty", "prompt")
    check_token_ids(prompt, limits.vocab_size, "prompt")
    return prompt
