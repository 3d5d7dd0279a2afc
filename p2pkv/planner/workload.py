"""The requests that a plan simulates, as token ids. Only a file of text needs a tokenizer."""

import logging
import random
from collections import defaultdict
from dataclasses import dataclass, replace

from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig, require_flags_of_dataset
from p2pkv.bench.serve.load import arrival_times
from p2pkv.bench.serve.multi_turn import random_token_conversations
from p2pkv.bench.serve.prompts import Conversation, TokenPrompt
from p2pkv.bench.serve.tokenizer import Tokenizer
from p2pkv.bench.serve.trace_files import HashId, TraceRow, read_trace
from p2pkv.bench.serve.traces import trace_prompts
from p2pkv.bench.serve.workload import GeneratedWorkload, report_too_long, turns_that_fit
from p2pkv.planner.config import WorkloadConfig
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

VOCABULARY = list(range(1, 32000))  # for made-up prompts


@dataclass(frozen=True, kw_only=True)
class Workload:
    conversations: list[Conversation]  # a single request is a conversation of one turn
    offsets_at_one_per_s: list[float]  # when each begins, if they come at a mean of one a second
    turn_delay_s: float = 0
    trace_rate: float | None = None  # the requests a second of the whole trace, as it was recorded

    @property
    def num_requests(self) -> int:
        return sum(map(len, self.conversations))

    @property
    def unit(self) -> str:
        return "requests/s" if self.num_requests == len(self.conversations) else "conversations/s"


def make_workload(
    config: WorkloadConfig,
    prompts: PromptsConfig,
    turns: MultiTurnConfig,
    trace: TraceConfig,
    default_tokenizer: str,
    context_len: int,
) -> Workload:
    _check_flags(config, prompts, turns, trace)
    context_len = min(context_len, prompts.max_model_len or context_len)
    rng = random.Random(config.seed)
    if prompts.dataset_name == "timed_trace":
        return _from_trace(config, prompts, trace, context_len, rng)
    conversations = _conversations(config.num_prompts, prompts, turns, default_tokenizer, rng)
    fitting = [turns_that_fit(conversation, context_len) for conversation in conversations]
    num_requests = sum(map(len, conversations))
    report_too_long(num_requests - sum(map(len, fitting)), num_requests, context_len)
    fitting = [conversation for conversation in fitting if conversation]
    return Workload(
        conversations=fitting,
        offsets_at_one_per_s=_arrivals(len(fitting), config),
        turn_delay_s=turns.multi_turn_delay_ms / 1000,
    )


def _check_flags(
    config: WorkloadConfig, prompts: PromptsConfig, turns: MultiTurnConfig, trace: TraceConfig
) -> None:
    require_flags_of_dataset(turns, prompts.dataset_name)
    require_flags_of_dataset(trace, prompts.dataset_name)
    if turns.multi_turn_concurrency:
        raise SetupError("a plan searches for a rate, so it cannot take --multi-turn-concurrency")
    if prompts.dataset_name == "timed_trace" and trace.self_timed is not False and config.burstiness != 1:
        raise SetupError("--burstiness needs --no-self-timed, since a trace has times of its own")
    if prompts.dataset_name not in ("sharegpt", "custom") and (
        prompts.tokenizer or prompts.trust_remote_code
    ):
        raise SetupError("a plan needs a tokenizer only for --dataset-name sharegpt or custom")


def _arrivals(count: int, config: WorkloadConfig) -> list[float]:
    """They are those that `p2pkv bench serve` draws from the same seed."""
    return arrival_times(count, 1, config.burstiness, random.Random(config.seed))


def _conversations(
    count: int, prompts: PromptsConfig, turns: MultiTurnConfig, default_tokenizer: str, rng: random.Random
) -> list[Conversation]:
    if prompts.dataset_name == "random":
        if not turns.multi_turn:
            turns = MultiTurnConfig(multi_turn=True, multi_turn_num_turns=1)
        return random_token_conversations(count, prompts, turns, VOCABULARY, rng)
    if prompts.dataset_name == "prefix_repetition":
        return _with_repeated_prefixes(count, prompts, rng)
    tokenizer = Tokenizer(prompts.tokenizer or default_tokenizer, prompts.trust_remote_code)
    prompts = replace(prompts, prompt_token_ids=True)
    return GeneratedWorkload(prompts, turns, tokenizer, False, None, rng).batch(count).conversations


def _with_repeated_prefixes(count: int, config: PromptsConfig, rng: random.Random) -> list[Conversation]:
    num_prefixes = min(count, config.prefix_repetition_num_prefixes)
    prefixes = [rng.choices(VOCABULARY, k=config.prefix_repetition_prefix_len) for _ in range(num_prefixes)]
    output_len = config.output_len or config.prefix_repetition_output_len
    conversations: list[Conversation] = []
    for index in range(count):
        suffix = rng.choices(VOCABULARY, k=config.prefix_repetition_suffix_len)
        conversations.append([TokenPrompt((prefixes[index % num_prefixes], suffix), output_len)])
    rng.shuffle(conversations)
    return conversations


def _from_trace(
    config: WorkloadConfig, prompts: PromptsConfig, trace: TraceConfig, context_len: int, rng: random.Random
) -> Workload:
    assert prompts.dataset_path
    all_rows = read_trace(prompts.dataset_path, trace)
    all_rows = [row._replace(output_len=prompts.output_len or row.output_len) for row in all_rows]
    fitting = [row for row in all_rows if row.input_len + row.output_len <= context_len]
    report_too_long(len(all_rows) - len(fitting), len(all_rows), context_len)
    rows = sample_by_conversation(fitting, config.num_prompts, rng)
    if len(rows) < len(fitting):
        log.info("simulating %d of the trace's %d requests, as whole conversations", len(rows), len(fitting))
    conversations: list[Conversation] = [
        [prompt] for prompt in trace_prompts(rows, trace.timed_trace_chunk_hash_size, VOCABULARY, rng)
    ]
    if trace.self_timed is False:
        return Workload(conversations=conversations, offsets_at_one_per_s=_arrivals(len(rows), config))
    start_s = fitting[0].time_s
    span_s = fitting[-1].time_s - start_s
    if not span_s:
        raise SetupError("all of the trace's requests have one time, so it has no pace; pass --no-self-timed")
    offsets = [(row.time_s - start_s) / span_s * len(rows) for row in rows]
    return Workload(
        conversations=conversations, offsets_at_one_per_s=offsets, trace_rate=len(fitting) / span_s
    )


def sample_by_conversation(rows: list[TraceRow], count: int, rng: random.Random) -> list[TraceRow]:
    """About this many rows, in their order. Single rows would lose the hits of their conversations."""
    conversations = _conversations_of(rows)
    rng.shuffle(conversations)
    chosen: list[int] = []
    for indexes in conversations:
        chosen += indexes[: count - len(chosen)]
    return [rows[index] for index in sorted(chosen)]


def _conversations_of(rows: list[TraceRow]) -> list[list[int]]:
    """A row continues an earlier one if it has that one's last whole chunk."""
    conversation_by_chunk: dict[HashId, int] = {}
    conversations = defaultdict[int, list[int]](list)
    for index, row in enumerate(rows):
        known = (conversation_by_chunk.get(hash_id) for hash_id in reversed(row.hash_ids))
        conversation = next((each for each in known if each is not None), index)
        conversations[conversation].append(index)
        if len(row.hash_ids) > 2:  # the last chunk may be a part of one, and the first is everyone's
            conversation_by_chunk[row.hash_ids[-2]] = conversation
    return list(conversations.values())
