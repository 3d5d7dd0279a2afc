"""Converts a request's prompts to token ids. This may run on a thread, so it reads nothing that changes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from p2pkv_proxy.app.choices import Echo
from p2pkv_proxy.core.errors import ApiError, context_exceeded
from p2pkv_proxy.generation.request import GenerationRequest, Prompt
from p2pkv_proxy.text.tokenizer import Tokenizer

MAX_CHOICES = 2048  # prompts times n
MAX_PROMPT_TOKENS = 1 << 22  # of all the prompts in a list
# A text that is only counted, or is truncated, may exceed the context up to this.
MAX_COUNTED_TOKENS = 1 << 19

FindBranches = Callable[[str], list[int]]  # gives the offsets at which later prompts will part from this one


@dataclass(frozen=True, slots=True)
class ModelLimits:
    context_len: int
    vocab_size: int
    needs_branch_points: bool = False  # whether the model has recurrent layers or sliding windows


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    tokens: list[int]
    branch_points: list[int] = field(default_factory=list)  # as in a worker's `Request`
    echo: Echo | None = None


def read_prompts(
    given_prompts: list[Prompt],
    request: GenerationRequest,
    tokenizer: Tokenizer,
    limits: ModelLimits,
    find_branches: FindBranches | None,
) -> list[TokenizedPrompt]:
    n = request.template.n
    if len(given_prompts) * n > MAX_CHOICES:
        message = f"{len(given_prompts)} prompts with n = {n} exceed the limit of {MAX_CHOICES} choices"
        raise ApiError(400, message, "prompt")
    prompts = []
    total_tokens = 0
    for given_prompt in given_prompts:
        prompt = tokenize_prompt(
            given_prompt, request, tokenizer, limits, find_branches, may_exceed_context=False
        )
        tokens = prompt.tokens
        if len(tokens) > limits.context_len:
            raise context_exceeded(limits.context_len, f"your prompt has {len(tokens)} tokens")
        total_tokens += len(tokens)
        if total_tokens > MAX_PROMPT_TOKENS:
            message = f"the prompts have more than {MAX_PROMPT_TOKENS} tokens; send fewer prompts at once"
            raise ApiError(400, message, "prompt")
        if request.echo:
            echoed = tokens if request.truncate_prompt_tokens else given_prompt
            text, offsets = tokenizer.echo(echoed, request.add_special_tokens)
            prompt = replace(prompt, echo=Echo(text, tokens, offsets))
        prompts.append(prompt)
    return prompts


def check_token_ids(tokens: list[int], vocab_size: int, name: str) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            message = f"{name}: the token id {token} is outside the vocabulary of {vocab_size}"
            raise ApiError(400, message, name)


def tokenize_prompt(
    prompt: Prompt,
    request: GenerationRequest,
    tokenizer: Tokenizer,
    limits: ModelLimits,
    find_branches: FindBranches | None,
    may_exceed_context: bool,
) -> TokenizedPrompt:
    """A client that only counts tokens may exceed the context, so that it can learn by how much it does."""
    num_kept = request.truncate_prompt_tokens
    branch_points: list[int] = []
    if isinstance(prompt, str):
        is_lenient = may_exceed_context or num_kept
        token_limit = max(limits.context_len, MAX_COUNTED_TOKENS) if is_lenient else limits.context_len
        if tokenizer.is_far_too_long(prompt, token_limit if num_kept else limits.context_len, token_limit):
            reason = f"your prompt of {len(prompt)} characters is far longer"
            raise context_exceeded(limits.context_len, reason)
        if find_branches:
            branches = find_branches(prompt)
            prompt, branch_points = tokenizer.encode_and_locate(prompt, request.add_special_tokens, branches)
        else:
            prompt = tokenizer.encode(prompt, request.add_special_tokens)
    if not prompt:
        raise ApiError(400, "the prompt is empty", "prompt")
    check_token_ids(prompt, limits.vocab_size, "prompt")
    if num_kept == -1:
        num_kept = max(1, limits.context_len - (request.max_tokens or 1))
    if num_kept and num_kept < len(prompt):  # a later prompt will be cut elsewhere, and share nothing
        return TokenizedPrompt(prompt[-num_kept:])
    return TokenizedPrompt(prompt, branch_points)
