"""The canary: a greedy request that is repeated under load, and compared with the idle server's answer.

In bf16, the shape of a batch changes the rounding, so another token may win a near tie. That is allowed.
An answer counts as garbled if it picks a token that was far behind, or if a log-prob has changed a lot.
"""

import asyncio
import logging
import math
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from p2pkv.bench.serve.client import Client, RequestFailed
from p2pkv.bench.serve.prompts import Prompt
from p2pkv.bench.serve.tokenizer import RandomText
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

INTERVAL_S = 1
TEXT_TOKENS = 80  # of the text that the model is asked to repeat
CUE_TOKENS = 8  # of that text's beginning, which the prompt ends with
OUTPUT_TOKENS = 64
NUM_TOP_LOGPROBS = 5  # the most that OpenAI's completions API returns


class TokenLogprobs(NamedTuple):
    """One token of an answer."""

    token: str
    logprob: float
    top_logprobs: dict[str, float]


@dataclass
class CanaryResults:
    num_sent: int = 0
    worst_gap: float = 0
    garbled: list[str] = field(default_factory=list)  # a description of each garbled answer
    failed: list[str] = field(default_factory=list)  # the error of each failed request


def largest_gap(idle: list[TokenLogprobs], loaded: list[TokenLogprobs]) -> tuple[float, int]:
    """The largest disagreement in log-prob between two answers, and its position.

    The comparison ends at the first token that differs, since the contexts differ from there on.
    """
    gaps = [(0.0, 0)]
    for position, (expected, actual) in enumerate(zip(idle, loaded, strict=False)):
        gaps.append((abs(expected.logprob - actual.logprob), position))
        if expected.token != actual.token:
            gaps.append((_lead_over(expected, actual.token), position))
            gaps.append((_lead_over(actual, expected.token), position))
            break
    return max(gaps)


def _lead_over(chosen: TokenLogprobs, other_token: str) -> float:
    """How far the other token was behind. One outside the top ones is at least as far as their last."""
    lowest = min(chosen.top_logprobs.values(), default=-math.inf)
    return chosen.logprob - chosen.top_logprobs.get(other_token, lowest)


class Canary:
    """Owns the canary's prompt and the idle server's answer to it. Only the event loop may call it."""

    def __init__(self, client: Client, random_text: RandomText, tolerance: float) -> None:
        self._client = client
        self._tolerance = tolerance
        self._uses_vllm_fields = True  # cache_salt and ignore_eos, until the server refuses them
        # A trained model continues by copying the text. So every KV block decides some of the output's
        # tokens, and few of those are near ties.
        text = random_text.generate(TEXT_TOKENS)
        cue = text[: len(text) * CUE_TOKENS // TEXT_TOKENS].rsplit(" ", 1)[0]
        self._prompt = Prompt(f"Repeat this:\n{text}\n{cue}", num_tokens=0, num_output_tokens=OUTPUT_TOKENS)
        self._idle_answer: list[TokenLogprobs] = []

    async def record_idle_answer(self) -> None:
        """Call this before the load begins."""
        try:
            self._idle_answer = await self._ask()
        except RequestFailed as error:
            if not self._uses_vllm_fields or error.status not in (400, 422):
                raise SetupError(f"--canary: its request failed on the idle server: {error}") from error
            self._uses_vllm_fields = False
            await self.record_idle_answer()
            log.warning("the server refuses cache_salt or ignore_eos, so a cache may answer for the canary")

    async def repeat_until(self, load_ended: asyncio.Event) -> CanaryResults:
        """The last request is sent after the load has ended, to find damage that outlasts it."""
        results = CanaryResults()
        is_last = False
        while not is_last:
            with suppress(TimeoutError):
                is_last = await asyncio.wait_for(load_ended.wait(), INTERVAL_S)
            results.num_sent += 1
            try:
                self._compare(await self._ask(), results)
            except RequestFailed as error:
                results.failed.append(str(error))
        return results

    def _compare(self, answer: list[TokenLogprobs], results: CanaryResults) -> None:
        gap, position = largest_gap(self._idle_answer, answer)
        results.worst_gap = max(results.worst_gap, gap)
        if gap > self._tolerance:
            expected = self._idle_answer[position]
            actual = answer[position]
            results.garbled.append(
                f"token {position + 1} was {expected.token!r} at a log-prob of {expected.logprob:.2f} "
                f"when idle, and is {actual.token!r} at {actual.logprob:.2f}"
            )
        elif self._uses_vllm_fields and len(answer) < len(self._idle_answer):
            results.garbled.append(f"it has {len(answer)} tokens, and had {len(self._idle_answer)} when idle")

    async def _ask(self) -> list[TokenLogprobs]:
        fields = {"temperature": 0, **self._client.logprobs_fields(NUM_TOP_LOGPROBS)}
        if self._uses_vllm_fields:  # with a new salt, the KV is computed and transferred every time
            fields |= {"cache_salt": uuid.uuid4().hex, "ignore_eos": True}
        response = await self._client.complete(self._prompt, fields)
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            answer = _parse_logprobs(response["choices"][0]["logprobs"])
            if answer:
                return answer
        raise RequestFailed("the answer has no log-probs in OpenAI's form")


def _parse_logprobs(logprobs: Any) -> list[TokenLogprobs]:
    """Read either the chat API's format or the completions API's."""
    answer = []
    if "content" in logprobs:
        for entry in logprobs["content"]:
            top_logprobs = {top["token"]: float(top["logprob"]) for top in entry["top_logprobs"]}
            answer.append(TokenLogprobs(entry["token"], float(entry["logprob"]), top_logprobs))
    else:
        columns = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        for token, logprob, top in columns:
            top_logprobs = {other_token: float(value) for other_token, value in top.items()}
            answer.append(TokenLogprobs(token, float(logprob), top_logprobs))
    return answer
