"""A body's prompts as token ids. This may run on a thread, so it reads nothing that changes."""

from dataclasses import dataclass
from typing import cast

from p2pkv_proxy.api.bodies import ChatBody, CompletionBody
from p2pkv_proxy.api.options import Body
from p2pkv_proxy.app.choices import Echo
from p2pkv_proxy.core.errors import ApiError, context_exceeded
from p2pkv_proxy.text.tokenizer import Tokenizer

MAX_CHOICES = 2048  # prompts times n
MAX_PROMPT_TOKENS = 1 << 22  # of all the prompts in a list
MAX_COUNTED_TOKENS = 1 << 19  # `/tokenize` counts a text beyond the context, up to about this


@dataclass(frozen=True, slots=True)
class ModelLimits:
    context: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    echo: Echo | None = None


def read_prompts(body: Body, tokenizer: Tokenizer, limits: ModelLimits) -> list[Prompt]:
    given = _given_prompts(body, tokenizer)
    if len(given) * body.n > MAX_CHOICES:
        message = f"{len(given)} prompts with n = {body.n} exceed the limit of {MAX_CHOICES} choices"
        raise ApiError(400, message, "prompt")
    prompts = []
    total_tokens = 0
    for each in given:
        tokens = _tokens(each, body, tokenizer, limits, limits.context)
        if len(tokens) > limits.context:
            raise context_exceeded(limits.context, f"your prompt has {len(tokens)} tokens")
        total_tokens += len(tokens)
        if total_tokens > MAX_PROMPT_TOKENS:
            message = f"the prompts have more than {MAX_PROMPT_TOKENS} tokens; send fewer prompts at once"
            raise ApiError(400, message, "prompt")
        echo = None
        if isinstance(body, CompletionBody) and body.echo:
            text, offsets = tokenizer.echo(each, body.add_special_tokens)
            echo = Echo(text, tokens, offsets)
        prompts.append(Prompt(tokens, echo))
    return prompts


def tokenize_one(body: Body, tokenizer: Tokenizer, limits: ModelLimits) -> list[int]:
    """For `/tokenize`, which is also how a client learns by how much a prompt is too long."""
    first, *others = _given_prompts(body, tokenizer)
    if others:
        raise ApiError(400, "/tokenize takes one prompt", "prompt")
    return _tokens(first, body, tokenizer, limits, max(limits.context, MAX_COUNTED_TOKENS))


def check_ids(tokens: list[int], vocab_size: int, field: str) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            message = f"{field}: the token id {token} is outside the vocabulary of {vocab_size}"
            raise ApiError(400, message, field)


def _given_prompts(body: Body, tokenizer: Tokenizer) -> list[str | list[int]]:
    if isinstance(body, ChatBody):
        options = {
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        messages = [message.for_template() for message in body.messages]
        return [tokenizer.render(messages, options, body.chat_template_kwargs)]
    prompt = body.prompt
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [cast(str | list[int], prompt)]
    return list(prompt)


def _tokens(
    prompt: str | list[int], body: Body, tokenizer: Tokenizer, limits: ModelLimits, most_tokens: int
) -> list[int]:
    if isinstance(prompt, str):
        if tokenizer.is_far_longer(prompt, limits.context, most_tokens):
            raise context_exceeded(limits.context, f"your prompt of {len(prompt)} characters is far longer")
        prompt = tokenizer.encode(prompt, body.add_special_tokens)
    if not prompt:
        raise ApiError(400, "the prompt is empty", "prompt")
    check_ids(prompt, limits.vocab_size, "prompt")
    return prompt
