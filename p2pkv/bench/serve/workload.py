"""Makes the batches that the flags describe, whichever dataset they come from."""

import logging
import random

from p2pkv.bench.serve import possible_hits
from p2pkv.bench.serve.client import Reply
from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig
from p2pkv.bench.serve.load import Batch
from p2pkv.bench.serve.multi_turn import ConversationGenerator
from p2pkv.bench.serve.prompts import AnyPrompt, Conversation, TokenPrompt
from p2pkv.bench.serve.single_turn import PromptGenerator
from p2pkv.bench.serve.tokenizer import Tokenizer
from p2pkv.bench.serve.trace_files import TraceRow, read_trace
from p2pkv.bench.serve.traces import TracePrompt, trace_prompts
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

SUSPICIOUS_GAP_S = 60  # if a trace's requests are this far apart on average, its times may not be seconds


class GeneratedWorkload:
    """Single prompts or conversations, which arrive at --request-rate. It is for one thread."""

    def __init__(
        self,
        config: PromptsConfig,
        turns: MultiTurnConfig,
        tokenizer: Tokenizer,
        is_chat: bool,
        max_model_len: int | None,
        rng: random.Random,
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._is_chat = is_chat
        self._max_model_len = max_model_len
        self._generator: ConversationGenerator | PromptGenerator
        if turns.multi_turn:
            self._generator = ConversationGenerator(config, turns, tokenizer, is_chat, rng)
        else:
            self._generator = PromptGenerator(config, tokenizer, is_chat, rng)

    def batch(self, count: int) -> Batch:
        conversations: list[Conversation]
        if isinstance(self._generator, ConversationGenerator):
            conversations = self._generator.batch(count)
        elif self._config.prompt_token_ids:
            prompts = self._generator.batch(count)
            conversations = [
                [TokenPrompt((self._prompt_ids(each),), each.num_output_tokens)] for each in prompts
            ]
        else:
            conversations = [[prompt] for prompt in self._generator.batch(count)]
        fitting = [turns_that_fit(conversation, self._max_model_len) for conversation in conversations]
        num_requests = sum(map(len, conversations))
        num_too_long = num_requests - sum(map(len, fitting))
        report_too_long(num_too_long, num_requests, self._max_model_len)
        return Batch([conversation for conversation in fitting if conversation], num_too_long=num_too_long)

    def possible_hit_rate(self, replies: list[Reply]) -> float | None:
        return possible_hits.of_exchanges(
            possible_hits.Exchange(
                self._prompt_ids(reply.prompt), reply.token_ids or self._tokenizer.encode(reply.text)
            )
            for reply in replies
        )

    def _prompt_ids(self, prompt: AnyPrompt) -> list[int]:
        """The tokens that the server makes of the prompt, if it has the same tokenizer and template."""
        tokenizer = self._tokenizer
        body = prompt.body(self._is_chat)
        if self._is_chat and tokenizer.has_chat_template:
            return tokenizer.encode(tokenizer.apply_chat_template(body["messages"]))
        if self._is_chat:
            return tokenizer.encode("".join(message["content"] for message in body["messages"]))
        if isinstance(body["prompt"], str):
            return tokenizer.encode(body["prompt"], add_special_tokens=True)
        return list(body["prompt"])


class TraceWorkload:
    """The first rows of a timed trace. Each batch has new tokens. It is for one thread."""

    def __init__(
        self,
        config: PromptsConfig,
        trace: TraceConfig,
        tokenizer: Tokenizer,
        max_model_len: int | None,
        rng: random.Random,
    ) -> None:
        assert config.dataset_path
        self._rows = read_trace(config.dataset_path, trace)
        if config.output_len:
            self._rows = [row._replace(output_len=config.output_len) for row in self._rows]
        self._trace = trace
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._rng = rng

    def batch(self, count: int) -> Batch:
        rows = self._rows[:count]
        limit = self._max_model_len
        fitting = [row for row in rows if limit is None or row.input_len + row.output_len <= limit]
        num_too_long = len(rows) - len(fitting)
        log.info("taking the first %d of the trace's %d requests", len(rows), len(self._rows))
        report_too_long(num_too_long, len(rows), limit)
        chunk_size = self._trace.timed_trace_chunk_hash_size
        prompts = trace_prompts(fitting, chunk_size, self._tokenizer.ordinary_ids, self._rng)
        offsets_s = None if self._trace.self_timed is False else self._offsets_s(fitting)
        return Batch([[prompt] for prompt in prompts], offsets_s, num_too_long)

    def possible_hit_rate(self, replies: list[Reply]) -> float | None:
        return possible_hits.of_trace(
            reply.prompt for reply in replies if isinstance(reply.prompt, TracePrompt)
        )

    def _offsets_s(self, rows: list[TraceRow]) -> list[float]:
        offsets_s = [row.time_s - rows[0].time_s for row in rows]
        log.info("they arrive over %.1f s", offsets_s[-1])
        if offsets_s[-1] > SUSPICIOUS_GAP_S * len(rows):
            log.warning("if the trace's times are in ms, pass --timed-trace-sec-multiplier 0.001")
        return offsets_s


Workload = GeneratedWorkload | TraceWorkload


def turns_that_fit(conversation: Conversation, max_model_len: int | None) -> Conversation:
    """A conversation ends before the first turn that could outgrow the context."""
    num_tokens = 0
    for index, turn in enumerate(conversation):
        num_tokens += turn.num_tokens + turn.num_output_tokens
        if max_model_len is not None and num_tokens > max_model_len:
            return conversation[:index]
    return conversation


def report_too_long(num_too_long: int, num_requests: int, max_model_len: int | None) -> None:
    problem = f"a prompt and output that exceed the context of {max_model_len} tokens (--max-model-len)"
    if num_too_long == num_requests:
        raise SetupError(f"all {num_requests} requests have {problem}")
    if num_too_long:
        log.warning("left out %d of %d requests, which have %s", num_too_long, num_requests, problem)
