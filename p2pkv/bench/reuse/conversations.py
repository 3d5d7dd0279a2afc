"""The parts `conversations` and `answers`: agents' conversations as token ids, through real daemons.

A deployment takes a minute to start on a GPU, so the two parts share their 1P1D.
"""

import logging
import random
import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
import uvloop

from p2pkv.bench import daemons, models
from p2pkv.bench.report import Row, against, figure
from p2pkv.bench.reuse import figures
from p2pkv.bench.reuse.figures import logged
from p2pkv.bench.serve import possible_hits
from p2pkv.bench.serve.client import Client, Reply
from p2pkv.bench.serve.config import LoadConfig, MultiTurnConfig, PromptsConfig, ServerConfig
from p2pkv.bench.serve.load import Batch, LoadGenerator, LoadResult
from p2pkv.bench.serve.multi_turn import random_token_conversations
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

PARTS = "conversations", "answers"
_REQUEST_FIELDS = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@dataclass(frozen=True, kw_only=True)
class _Load:
    """Conversations that all start at once."""

    num_conversations: int
    num_turns: int
    shared_len: int
    own_len: int
    answer_len: int
    added_len: int  # by each later turn
    delay_ms: float

    def for_warm_up(self) -> "_Load":
        """A short load that takes the same paths: a handoff, a write-back and a pull."""
        return replace(self, num_conversations=1, num_turns=2, answer_len=64, delay_ms=0)


@dataclass(frozen=True, kw_only=True)
class _Sizes:
    model_changes: dict[str, int]  # to Llama-3.1-8B's config
    conversations: _Load
    answers: _Load
    split_flags: tuple[object, ...]
    token_budgets: tuple[int, ...]  # the colocated worker's --max-num-batched-tokens; each costs a start


_AGENTS = _Load(
    num_conversations=24,
    num_turns=8,
    shared_len=4096,
    own_len=8192,
    answer_len=100,
    added_len=2200,
    delay_ms=2000,
)
_GPU_SIZES = _Sizes(
    model_changes={},
    conversations=_AGENTS,
    answers=replace(_AGENTS, num_conversations=8, num_turns=3, answer_len=1000),
    split_flags=("--kv-offloading-size", 48),
    token_budgets=(8192, 2048),
)
# A colocated worker's pool should hold the whole history, and neither of the split's should. That history is
# 72 GiB, so a GPU with less memory than this gets half of the conversations.
_FULL_SIZE_GPU_BYTES = 120 << 30
_HALF_GPU_SIZES = replace(
    _GPU_SIZES,
    conversations=replace(_AGENTS, num_conversations=12),
    answers=replace(_GPU_SIZES.answers, num_conversations=4),
    split_flags=("--kv-offloading-size", 24),
)
_SMALL_AGENTS = _Load(
    num_conversations=6, num_turns=3, shared_len=256, own_len=512, answer_len=40, added_len=140, delay_ms=200
)
_CPU_SIZES = _Sizes(
    model_changes=models.TINY,
    conversations=_SMALL_AGENTS,
    answers=replace(_SMALL_AGENTS, num_conversations=2, num_turns=2, answer_len=400),
    # As on the GPU, a pool holds only a part of the history.
    split_flags=("--kv-offloading-size", 0.05, "--num-blocks", 192),
    token_budgets=(512,),
)


@dataclass(frozen=True)
class _Result:
    load: LoadResult
    counts: Counter[str]  # of all the workers

    @property
    def later_ttft_ms(self) -> float:
        later_turns = [reply for reply in self.load.replies if reply.turn]
        return 1000 * statistics.median(reply.arrivals[0] - reply.sent_at for reply in later_turns)


def measure(device: torch.device, parts: Collection[str]) -> list[Row]:
    sizes = _sizes_for(device)
    flags = ["--device", device, "--load-format", "dummy"]
    rows = []
    with models.dummy_model(**sizes.model_changes) as model:
        log.info("starting 1P1D")
        with daemons.running("serve", model, *flags, *sizes.split_flags) as port:
            uvloop.run(_converse(port, sizes.conversations.for_warm_up()))
            if "conversations" in parts:
                split = uvloop.run(_measure(port, sizes.conversations))
                rows += logged(_conversation_rows("1P1D", split) + _source_rows("1P1D", split.counts))
            if "answers" in parts:
                daemons.post(port, "/reset_prefix_cache")
                rows += logged(_answer_rows(uvloop.run(_measure(port, sizes.answers))))
        if "conversations" not in parts:
            return rows

        colocated = {}
        for budget in sizes.token_budgets:
            name = f"colocated, {budget} tokens a step"
            log.info("starting %s", name)
            colocated_flags = "--colocated", 1, "--max-num-batched-tokens", budget
            with daemons.running("serve", model, *flags, *colocated_flags) as port:
                uvloop.run(_converse(port, sizes.conversations.for_warm_up()))
                colocated[name] = uvloop.run(_measure(port, sizes.conversations))
                rows += logged(_conversation_rows(name, colocated[name]))
    return rows + logged(_comparison_rows(split, colocated))


def _sizes_for(device: torch.device) -> _Sizes:
    if device.type != "cuda":
        return _CPU_SIZES
    is_large = torch.cuda.get_device_properties(device).total_memory >= _FULL_SIZE_GPU_BYTES
    return _GPU_SIZES if is_large else _HALF_GPU_SIZES


async def _measure(port: int, load: _Load) -> _Result:
    before = await figures.settled_workers(port)
    skipped_before = await figures.skipped_pulls(port)
    result = await _converse(port, load)
    counts = figures.increase(before, await figures.settled_workers(port))
    return _Result(result, counts + (await figures.skipped_pulls(port) - skipped_before))


async def _converse(port: int, load: _Load) -> LoadResult:
    """Hold new conversations. Any failure raises, so that it never counts as a fast run."""
    prompts = PromptsConfig(
        random_prefix_len=load.shared_len, random_input_len=load.own_len, random_output_len=load.answer_len
    )
    turns = MultiTurnConfig(
        multi_turn=True,
        multi_turn_num_turns=load.num_turns,
        multi_turn_delay_ms=load.delay_ms,
        per_turn_input_len=load.added_len,
    )
    conversations = random_token_conversations(
        load.num_conversations, prompts, turns, models.PROMPT_IDS, random.Random()
    )
    async with Client(ServerConfig(port=port)) as client:
        await client.wait_until_ready(_REQUEST_FIELDS)
        generator = LoadGenerator(client, _REQUEST_FIELDS, LoadConfig(), turns)
        result = await generator.run(Batch(conversations), LoadConfig.request_rate)
    for reply in result.replies:
        if reply.error:
            raise SetupError(f"turn {reply.turn + 1} of a conversation failed: {reply.error}")
    return result


def _conversation_rows(name: str, result: _Result) -> list[Row]:
    replies = result.load.replies
    num_cached = sum(reply.cached_tokens or 0 for reply in replies)
    hit_rate = num_cached / sum(reply.prompt.num_tokens for reply in replies)
    possible = possible_hits.of_exchanges(
        possible_hits.Exchange(reply.prompt.body(is_chat=False)["prompt"], reply.token_ids)
        for reply in replies
    )
    assert possible
    return [
        figure(f"{name}: whole run", result.load.duration_s, "s"),
        figure(f"{name}: later turns' median TTFT", result.later_ttft_ms, "ms"),
        against(f"{name}: prompt tokens hit", 100 * hit_rate, "the possible", 100 * possible, "%"),
    ]


def _source_rows(name: str, counts: Counter[str]) -> list[Row]:
    return [
        figure(f"{name}: prompt tokens computed", counts["prompt_tokens_computed"], "tokens"),
        figure(f"{name}: tokens recomputed after a preemption", counts["tokens_recomputed"], "tokens"),
        figure(f"{name}: tokens from the worker's own pool", counts["device_tokens"], "tokens"),
        *figures.fetch_rows(name, counts),
    ]


def _comparison_rows(split: _Result, colocated: dict[str, _Result]) -> list[Row]:
    """Each figure is compared with the colocated worker that is best at it."""
    duration_s, fastest = min((result.load.duration_s, name) for name, result in colocated.items())
    ttft_ms, promptest = min((result.later_ttft_ms, name) for name, result in colocated.items())
    return [
        against("whole run", split.load.duration_s, fastest, duration_s, "s"),
        against("later turns' median TTFT", split.later_ttft_ms, promptest, ttft_ms),
    ]


def _answer_rows(result: _Result) -> list[Row]:
    """An answer follows its prompt in the next turn, so a hit that is longer than that prompt reuses it."""
    num_tokens = 0
    num_reused = 0
    latest: dict[int, Reply] = {}  # of each conversation
    for reply in result.load.replies:
        if previous := latest.get(reply.conversation):
            answer_len = len(previous.token_ids)
            num_beyond_prompt = (reply.cached_tokens or 0) - previous.prompt.num_tokens
            num_tokens += answer_len
            num_reused += min(max(0, num_beyond_prompt), answer_len)
        latest[reply.conversation] = reply
    return [
        against("answers: tokens reused", num_reused, "all that a turn follows", num_tokens, "tokens"),
        *figures.fetch_rows("answers", result.counts),
    ]
