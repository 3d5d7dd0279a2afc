"""A greedy request that is repeated under load, and compared with the idle server's answer.

In bf16 a batch's shape changes the rounding, so another token may win a near tie. That is allowed.
A token that was far behind is not, and nor is a log-prob that has moved far.
"""

import asyncio
import logging
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from p2pkv.bench.serve.prompts import Prompt, Words
from p2pkv.bench.serve.server import Failed, Server
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

INTERVAL_S = 1
TEXT_TOKENS, CUE_TOKENS, OUTPUT_TOKENS = 80, 8, 64
ALTERNATIVES = 5  # the most that OpenAI's completions give


class Step(NamedTuple):
    token: str
    logprob: float
    best: dict[str, float]


@dataclass
class Tally:
    sent: int = 0
    worst_gap: float = 0
    garbled: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


def gap(idle: list[Step], loaded: list[Step]) -> tuple[float, int]:
    """The largest disagreement in log-prob, and where it is. After two answers part, nothing compares."""
    gaps = [(0.0, 0)]
    for place, (ours, theirs) in enumerate(zip(idle, loaded, strict=False)):
        if ours.token == theirs.token:
            gaps.append((abs(ours.logprob - theirs.logprob), place))
            continue
        for one, other in (ours, theirs), (theirs, ours):
            # A token that is not among the best is at least as far behind as the last of them.
            behind = one.best.get(other.token, min(one.best.values(), default=-float("inf")))
            gaps += (one.logprob - behind, place), (abs(one.logprob - other.logprob), place)
        break
    return max(gaps)


class Canary:
    def __init__(self, server: Server, words: Words, tolerance: float) -> None:
        self._server, self._tolerance, self._salted = server, tolerance, True
        # A trained model goes on copying the text, so each block of KV decides some tokens, and few are ties.
        text = words.text(TEXT_TOKENS)
        cue = text[: len(text) * CUE_TOKENS // TEXT_TOKENS].rsplit(" ", 1)[0]
        self._prompt = Prompt(f"Repeat this:\n{text}\n{cue}", 0, OUTPUT_TOKENS)
        self._idle: list[Step] = []

    async def learn(self) -> None:
        """Call this before the load begins."""
        try:
            self._idle = await self._ask()
        except Failed as error:
            if not (self._salted and error.status in (400, 422)):
                raise SetupError(f"--canary: its request failed on the idle server: {error}") from error
            self._salted = False
            await self.learn()
            log.warning("the server refuses cache_salt or ignore_eos, so a cache may answer for the canary")

    async def fly(self, landed: asyncio.Event) -> Tally:
        """The last one follows the load, and shows damage that outlasts it."""
        tally, last = Tally(), False
        while not last:
            with suppress(TimeoutError):
                last = await asyncio.wait_for(landed.wait(), INTERVAL_S)
            tally.sent += 1
            try:
                self._judge(await self._ask(), tally)
            except Failed as error:
                tally.failed.append(str(error))
        return tally

    def _judge(self, loaded: list[Step], tally: Tally) -> None:
        size, place = gap(self._idle, loaded)
        tally.worst_gap = max(tally.worst_gap, size)
        if size > self._tolerance:
            idle, now = self._idle[place], loaded[place]
            tally.garbled.append(
                f"token {place + 1} was {idle.token!r} at a log-prob of {idle.logprob:.2f} when idle, "
                f"and is {now.token!r} at {now.logprob:.2f}"
            )
        elif self._salted and len(loaded) < len(self._idle):
            tally.garbled.append(f"it has {len(loaded)} tokens, and had {len(self._idle)} when idle")

    async def _ask(self) -> list[Step]:
        options = {"temperature": 0, **self._server.logprobs(ALTERNATIVES)}
        if self._salted:  # a fresh salt, so that its KV is computed and moved every time
            options |= {"cache_salt": uuid.uuid4().hex, "ignore_eos": True}
        answer = await self._server.whole(self._prompt, options)
        try:
            if steps := _steps(answer["choices"][0]["logprobs"]):
                return steps
        except (LookupError, TypeError, ValueError, AttributeError):
            pass
        raise Failed("the answer has no log-probs in OpenAI's form")


def _steps(logprobs: Any) -> list[Step]:
    if "content" in logprobs:
        return [
            Step(
                each["token"],
                float(each["logprob"]),
                {top["token"]: float(top["logprob"]) for top in each["top_logprobs"]},
            )
            for each in logprobs["content"]
        ]
    columns = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [
        Step(token, float(own), {name: float(each) for name, each in best.items()})
        for token, own, best in columns
    ]
