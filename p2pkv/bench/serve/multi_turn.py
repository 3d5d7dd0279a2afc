"""Makes conversations of several turns: as token ids for the completions route, or as chat messages."""

import itertools
import logging
import random
from collections.abc import Sequence
from typing import NamedTuple

from p2pkv.bench.serve import datasets
from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig
from p2pkv.bench.serve.prompts import AnyPrompt, ChatPrompt, Conversation, Message, TokenPrompt
from p2pkv.bench.serve.single_turn import vary
from p2pkv.bench.serve.tokenizer import RandomText, Tokenizer

log = logging.getLogger(__name__)


class _TurnLengths(NamedTuple):
    num_new_tokens: int
    num_output_tokens: int


def random_token_conversations(
    count: int, prompts: PromptsConfig, turns: MultiTurnConfig, vocabulary: Sequence[int], rng: random.Random
) -> list[Conversation]:
    """Conversations of random token ids, which need no tokenizer. They share only their new prefix."""
    prefix = rng.choices(vocabulary, k=prompts.random_prefix_len)
    conversations: list[Conversation] = []
    for _ in range(count):
        conversation: list[AnyPrompt] = []
        for lengths in _random_lengths(prompts, turns, rng):
            new_tokens = rng.choices(vocabulary, k=lengths.num_new_tokens)
            pieces = (new_tokens,) if conversation else (prefix, new_tokens)
            conversation.append(TokenPrompt(pieces, lengths.num_output_tokens))
        conversations.append(conversation)
    return conversations


def _random_lengths(prompts: PromptsConfig, turns: MultiTurnConfig, rng: random.Random) -> list[_TurnLengths]:
    first_len = prompts.input_len or prompts.random_input_len
    later_len = turns.per_turn_input_len or first_len
    output_len = prompts.output_len or prompts.random_output_len
    num_turns = rng.randint(*turns.random_turn_range)
    ratio = prompts.random_range_ratio
    return [
        _TurnLengths(vary(input_len, ratio, rng), vary(output_len, ratio, rng))
        for input_len in [first_len] + [later_len] * (num_turns - 1)
    ]


class ConversationGenerator:
    """Owns the dataset. It is for one thread. No two batches share a prefix."""

    def __init__(
        self,
        config: PromptsConfig,
        turns: MultiTurnConfig,
        tokenizer: Tokenizer,
        is_chat: bool,
        rng: random.Random,
    ) -> None:
        self._config = config
        self._turns = turns
        self._tokenizer = tokenizer
        self._is_chat = is_chat
        self._rng = rng
        self._random_text = RandomText(tokenizer, rng)
        self._is_first_batch = True
        self._dialogues: list[datasets.Dialogue] = []
        if config.dataset_path:
            self._dialogues = datasets.read_dialogues(config.dataset_path, turns.min_recorded_turns)
            if not (is_chat or config.skip_chat_template):
                tokenizer.require_chat_template()
            if not config.disable_shuffle:
                rng.shuffle(self._dialogues)
        # On the chat route the server applies the template, and this client only counts its tokens.
        self._uses_template = tokenizer.has_chat_template and (is_chat or not config.skip_chat_template)

    def batch(self, count: int) -> list[Conversation]:
        if self._dialogues:
            return self._recorded_batch(count)
        if self._is_chat:
            return self._random_chat_batch(count)
        vocabulary = self._tokenizer.ordinary_ids
        return random_token_conversations(count, self._config, self._turns, vocabulary, self._rng)

    def _random_chat_batch(self, count: int) -> list[Conversation]:
        prefix_len = self._config.random_prefix_len
        prefix = self._random_text.generate(prefix_len)
        conversations: list[Conversation] = []
        for _ in range(count):
            first, *later = _random_lengths(self._config, self._turns, self._rng)
            question = self._random_text.generate(prefix_len + first.num_new_tokens, prefix)
            conversation = [self._first_turn("", question, first.num_output_tokens)]
            for lengths in later:
                question = self._random_text.generate(lengths.num_new_tokens)
                conversation.append(self._later_turn(question, lengths.num_output_tokens))
            conversations.append(conversation)
        return conversations

    def _recorded_batch(self, count: int) -> list[Conversation]:
        # Every batch starts at the top of the file. Two random tokens in front keep its prompts uncached.
        prefix = "" if self._is_first_batch else self._random_text.generate(2) + " "
        self._is_first_batch = False
        conversations = [self._from_dialogue(dialogue, prefix) for dialogue in self._dialogues[:count]]
        if len(conversations) < count:
            log.warning(
                "the file has %d conversations, so they repeat and may hit a cache", len(conversations)
            )
        return list(itertools.islice(itertools.cycle(conversations), count))

    def _from_dialogue(self, dialogue: datasets.Dialogue, prefix: str) -> Conversation:
        first, *later = dialogue.turns[: self._turns.multi_turn_max_turns or None]
        if dialogue.system:
            first_turn = self._first_turn(prefix + dialogue.system, first.prompt, self._output_len(first))
        else:
            first_turn = self._first_turn("", prefix + first.prompt, self._output_len(first))
        return [first_turn, *(self._later_turn(turn.prompt, self._output_len(turn)) for turn in later)]

    def _output_len(self, turn: datasets.Record) -> int:
        return self._config.fixed_dataset_output_len or max(1, self._tokenizer.count_tokens(turn.answer))

    def _first_turn(self, system: str, question: str, output_len: int) -> AnyPrompt:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": question})
        if self._uses_template:
            token_ids = self._tokenizer.encode(self._tokenizer.apply_chat_template(messages))
        else:
            text = "\n".join(message["content"] for message in messages)
            token_ids = self._tokenizer.encode(text, add_special_tokens=True)
        return self._turn(messages, token_ids, output_len)

    def _later_turn(self, question: str, output_len: int) -> AnyPrompt:
        text = self._tokenizer.template_after_answer(question) if self._uses_template else f"\n{question}"
        return self._turn([{"role": "user", "content": question}], self._tokenizer.encode(text), output_len)

    def _turn(self, messages: list[Message], token_ids: list[int], output_len: int) -> AnyPrompt:
        if self._is_chat:
            return ChatPrompt(tuple(messages), len(token_ids), output_len)
        return TokenPrompt((token_ids,), output_len)
