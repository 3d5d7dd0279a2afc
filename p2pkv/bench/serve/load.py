"""Sends a batch of conversations. A single request is a conversation of one turn.

Conversations start in an open loop: their arrival times do not depend on the server's replies. Each later
turn waits for the answer before it, and sends the whole history.
"""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from p2pkv.bench.serve.canary import Canary, CanaryResults
from p2pkv.bench.serve.client import Client, Reply
from p2pkv.bench.serve.config import LoadConfig, MultiTurnConfig
from p2pkv.bench.serve.prompts import AnyPrompt, ChatPrompt, Conversation, Json, TokenPrompt


@dataclass(frozen=True)
class Batch:
    conversations: list[Conversation]
    offsets_s: list[float] | None = None  # when each is due, if a trace says so
    num_too_long: int = 0  # the requests that were left out because they exceed the context


@dataclass(frozen=True)
class LoadResult:
    rate: float
    replies: list[Reply]  # in the order sent
    duration_s: float
    canaries: CanaryResults | None
    num_too_long: int = 0

    @property
    def completed(self) -> list[Reply]:
        return [reply for reply in self.replies if not reply.error]


def arrival_times(count: int, rate: float, burstiness: float, rng: random.Random) -> list[float]:
    """When each request is due. The gaps are gamma-distributed, and scaled so that the rate is exact."""
    gaps = [1.0 if math.isinf(burstiness) else rng.gammavariate(burstiness, 1) for _ in range(count)]
    unscaled_times = list(itertools.accumulate(gaps))
    unscaled_duration = unscaled_times[-1] or 1  # at a tiny burstiness, every gap can round to 0
    return [unscaled / unscaled_duration * count / rate for unscaled in unscaled_times]


def with_history(previous: Reply, turn: AnyPrompt) -> AnyPrompt:
    """The whole prompt of a later turn: the previous prompt, the server's answer, and what the turn adds."""
    history = previous.prompt
    if isinstance(history, TokenPrompt) and isinstance(turn, TokenPrompt):
        answer = previous.token_ids
        if previous.finish_reason == "stop" and answer[-1:] == turn.token_ids[:1]:
            answer = answer[:-1]  # the chat template ends the answer with the same token
        return TokenPrompt((*history.pieces, answer, *turn.pieces), turn.num_output_tokens)
    assert isinstance(history, ChatPrompt) and isinstance(turn, ChatPrompt)
    messages = (*history.messages, {"role": "assistant", "content": previous.text}, *turn.messages)
    answer_len = previous.usage.completion_tokens or len(previous.arrivals)
    return ChatPrompt(messages, history.num_tokens + answer_len + turn.num_tokens, turn.num_output_tokens)


def _limit(count: int | None) -> AbstractAsyncContextManager[None]:
    return asyncio.Semaphore(count) if count else nullcontext()


class LoadGenerator:
    """Owns the random arrival times and the limits on concurrency. Only the event loop may call it."""

    def __init__(
        self,
        client: Client,
        request_fields: Json,
        config: LoadConfig,
        turns: MultiTurnConfig,
        canary: Canary | None = None,
        quiet: bool = True,
    ) -> None:
        self._client = client
        self._request_fields = request_fields
        self._config = config
        self._turns = turns
        self._canary = canary
        self._quiet = quiet
        self._rng = random.Random(config.seed)
        self._conversation_limit = _limit(turns.multi_turn_concurrency or config.max_concurrency)
        self._request_limit = _limit(config.max_concurrency)

    async def warm_up(self, batch: Batch) -> None:
        await asyncio.gather(
            *(self._converse(turns, due_at=0, on_reply=lambda _: None) for turns in batch.conversations)
        )

    async def run(self, batch: Batch, rate: float) -> LoadResult:
        """`rate` applies only if the batch has no times of its own."""
        conversations = batch.conversations
        offsets_s = batch.offsets_s
        if offsets_s is None:
            offsets_s = arrival_times(len(conversations), rate, self._config.burstiness, self._rng)
        else:
            rate = len(offsets_s) / offsets_s[-1] if offsets_s[-1] else math.inf
        progress = self._new_progress()
        unit = "conversations" if self._turns.multi_turn else "requests"
        title = f"{rate:.3g} {unit}/s" if math.isfinite(rate) else unit
        bar = progress.add_task(title, total=sum(map(len, conversations)), failed=0)
        replies = []
        num_failed = 0

        def record(conversation: int, reply: Reply) -> None:
            nonlocal num_failed
            reply.conversation = conversation
            replies.append(reply)
            if reply.error:
                num_failed += 1
            progress.update(bar, advance=1, failed=num_failed)

        load_ended = asyncio.Event()
        with progress:
            canary_task = (
                asyncio.ensure_future(self._canary.repeat_until(load_ended)) if self._canary else None
            )
            tasks = []
            start = time.perf_counter()
            for index, (turns, offset_s) in enumerate(zip(conversations, offsets_s, strict=True)):
                due_at = start + offset_s
                await asyncio.sleep(max(0, due_at - time.perf_counter()))
                tasks.append(asyncio.ensure_future(self._converse(turns, due_at, partial(record, index))))
            await asyncio.gather(*tasks)
            duration_s = time.perf_counter() - start
        load_ended.set()
        canaries = await canary_task if canary_task else None
        replies.sort(key=lambda reply: reply.sent_at)
        return LoadResult(rate, replies, duration_s, canaries, batch.num_too_long)

    async def _converse(self, turns: Conversation, due_at: float, on_reply: Callable[[Reply], None]) -> None:
        """A failed turn ends its conversation, since the next would need its answer."""
        delay_s = self._turns.multi_turn_delay_ms / 1000
        reply = None
        async with self._conversation_limit:
            for index, turn in enumerate(turns):
                prompt = turn
                if reply:
                    due_at = time.perf_counter() + delay_s
                    prompt = with_history(reply, turn)
                    await asyncio.sleep(delay_s)
                async with self._request_limit:
                    reply = await self._client.stream(prompt, self._request_fields)
                reply.queued_s = max(0, reply.sent_at - due_at)
                reply.turn = index
                on_reply(reply)
                if reply.error:
                    return

    def _new_progress(self) -> Progress:
        return Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[failed]} failed"),
            console=Console(stderr=True),
            refresh_per_second=2,  # drawing holds the GIL, which delays the timestamps of arriving tokens
            disable=self._quiet,
        )
