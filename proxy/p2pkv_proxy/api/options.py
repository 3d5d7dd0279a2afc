"""Converts a body's fields to the request that workers take, and refuses contradictory ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from p2pkv.protocol.requests import Beams, Bias, Penalties, Request, Sampling
from p2pkv_proxy.api.bodies import Body, CompletionBody
from p2pkv_proxy.core.errors import ApiError

BEAM_FIELDS = ("length_penalty", "early_stopping", "beam_search_diversity_rate", "beam_width_array")


@dataclass(frozen=True)
class Options:
    """What all the prompts of a body share."""

    template: Request  # each prompt adds its id, its tokens, the grammar, a seed and the default length
    max_tokens: int | None  # None if the client gave none
    seed: int | None


def read_options(body: Body, special_texts: Mapping[int, str]) -> Options:
    echo = isinstance(body, CompletionBody) and body.echo
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if max_tokens == 0 and not echo:
        raise ApiError(400, "max_tokens must be at least 1, unless echo is set", "max_tokens")
    stop = [body.stop] if isinstance(body.stop, str) else body.stop
    if "" in stop and body.stop != "":
        raise ApiError(400, "stop holds an empty string", "stop")
    beams = _beams(body)
    logprobs = _logprobs(body)
    is_greedy = beams is not None or body.top_p == 0  # a top_p of 0 keeps only the likeliest token
    sampling = Sampling(
        temperature=0.0 if is_greedy else body.temperature,
        top_p=body.top_p or 1.0,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
    )
    template = Request(
        id="template",
        prompt=[0],
        max_tokens=max_tokens or 1,
        min_tokens=body.min_tokens,
        n=body.n,
        sampling=sampling,
        penalties=_penalties(body),
        beams=beams,
        ignore_eos=body.ignore_eos,
        stop_strings=stop if body.stop else None,
        stop_special_texts=_special_tokens_in(stop, special_texts),
        stop_tokens=body.stop_token_ids or None,
        logprobs=logprobs,
        score_prompt=echo and logprobs is not None,
        prompt_only=max_tokens == 0,
        cache_salt=body.cache_salt,
    )
    return Options(template, max_tokens, body.seed)


def _special_tokens_in(stop: list[str], special_texts: Mapping[int, str]) -> dict[int, str] | None:
    """The special tokens whose text is part of a stop string."""
    if not stop:
        return None
    joined = "\0".join(stop)
    return {token: text for token, text in special_texts.items() if text in joined} or None


def _logprobs(body: Body) -> int | None:
    """How many alternatives each token should have, or None for no log-probs."""
    if isinstance(body, CompletionBody):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    return body.top_logprobs if body.logprobs else None


def _penalties(body: Body) -> Penalties | None:
    for key in body.logit_bias:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise ApiError(400, f"logit_bias: {key[:64]!r} is not a token id", "logit_bias")
    penalties = Penalties(
        biases=[Bias(token=int(key), value=value) for key, value in body.logit_bias.items()],
        repetition=body.repetition_penalty,
        frequency=body.frequency_penalty,
        presence=body.presence_penalty,
    )
    has_effect = penalties.biases or penalties.repetition != 1 or penalties.frequency or penalties.presence
    return penalties if has_effect else None


def _refuse_beam_fields(body: Body) -> None:
    for name in BEAM_FIELDS:
        if getattr(body, name) != type(body).model_fields[name].default:
            raise ApiError(400, f"{name} needs use_beam_search", name)
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of needs use_beam_search", "best_of")


def _beams(body: Body) -> Beams | None:
    width = body.best_of or body.n
    if not body.use_beam_search:
        _refuse_beam_fields(body)
        return None
    if width < body.n:
        message = f"best_of ({width}) is the beam width, and must be at least n ({body.n})"
        raise ApiError(400, message, "best_of")
    if body.temperature not in (0, 1):
        raise ApiError(400, "beam search scores raw log-probs, so temperature must be 0 or 1", "temperature")
    sampling_fields = {"top_p": body.top_p != 1, "top_k": body.top_k > 0, "min_p": body.min_p > 0}
    for name, is_set in sampling_fields.items():
        if is_set:
            raise ApiError(400, f"beam search does not sample, so it cannot honour {name}", name)
    widths = body.beam_width_array or [width]
    if any(later < earlier for earlier, later in pairwise(widths)):
        raise ApiError(400, "beam_width_array must not narrow", "beam_width_array")
    if widths[-1] != width:
        raise ApiError(400, f"beam_width_array must end at the beam width, {width}", "beam_width_array")
    return Beams(
        widths=widths,
        length_penalty=body.length_penalty,
        early_stopping=body.early_stopping,
        diversity_rate=body.beam_search_diversity_rate,
    )
