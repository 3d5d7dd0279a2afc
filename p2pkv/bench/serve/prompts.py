"""Makes the load's prompts. They are text, because not every server accepts token ids."""

import itertools
import logging
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from p2pkv.bench.serve import datasets
from p2pkv.bench.serve.config import PromptsConfig
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

CUSTOM_OUTPUT_TOKENS = 256
# vLLM's bounds on a ShareGPT request, so that the results can be compared with its client's.
SHAREGPT_MIN_TOKENS = 4
SHAREGPT_MAX_PROMPT_TOKENS = 1024
SHAREGPT_MAX_TOTAL_TOKENS = 2048


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    num_tokens: int  # by the client's tokenizer; it is used only if the server reports no usage
    num_output_tokens: int


class RandomText:
    """Generates random texts of an exact length in tokens."""

    def __init__(self, tokenizer: Any, rng: random.Random) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        special_ids = set(tokenizer.all_special_ids) | set(tokenizer.added_tokens_decoder)
        token_ids = sorted(set(tokenizer.get_vocab().values()) - special_ids)
        texts = tokenizer.batch_decode([[token_id] for token_id in token_ids])
        # Only tokens of ASCII letters are used. Others, such as parts of a character, change when they are
        # decoded and encoded again.
        self._letter_ids = [
            token_id
            for token_id, text in zip(token_ids, texts, strict=True)
            if text.isascii() and text.strip().isalpha()
        ]
        if not self._letter_ids:
            raise SetupError("the tokenizer has no tokens of plain letters to make prompts from")

    def count_tokens(self, text: str, add_special_tokens: bool = False) -> int:
        return len(self._encode(text, add_special_tokens))

    def generate(self, num_tokens: int, prefix: str = "") -> str:
        """Neighbouring tokens may merge when the text is encoded, so it is cut or extended until it fits."""
        token_ids = self._encode(prefix)
        for _ in range(32):
            num_missing = max(0, num_tokens - len(token_ids))
            token_ids = token_ids[:num_tokens] + self._rng.choices(self._letter_ids, k=num_missing)
            text = str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
            token_ids = self._encode(text)
            if len(token_ids) == num_tokens:
                break
        return text

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


class PromptGenerator:
    """Owns the tokenizer and the dataset. It is for one thread.

    No two batches share a prompt or a prefix, so one batch does not warm the server's cache for the next.
    """

    def __init__(self, config: PromptsConfig, model: str, is_chat: bool, rng: random.Random) -> None:
        self._config = config
        self._rng = rng
        self._is_first_batch = True
        self._records = _read_dataset(config)
        self._tokenizer = _load_tokenizer(config.tokenizer or model, config.trust_remote_code)
        self.random_text = RandomText(self._tokenizer, rng)
        self._num_special_tokens = self.random_text.count_tokens("", add_special_tokens=True)
        # On the chat route, the server applies the template.
        self._applies_template = config.dataset_name == "custom" and not (
            is_chat or config.skip_chat_template
        )
        if self._applies_template and not self._tokenizer.chat_template:
            raise SetupError("the tokenizer has no chat template for the prompts; pass --skip-chat-template")
        if not config.disable_shuffle:
            rng.shuffle(self._records)

    def batch(self, count: int) -> list[Prompt]:
        if self._config.dataset_name == "random":
            prompts = self._random_batch(count)
        elif self._config.dataset_name == "prefix_repetition":
            prompts = self._prefix_repetition_batch(count)
        else:
            prompts = self._dataset_batch(count)
        self._is_first_batch = False
        return prompts

    def _random_batch(self, count: int) -> list[Prompt]:
        config = self._config
        input_len = config.input_len or config.random_input_len
        mean_suffix_len = max(1, input_len - self._num_special_tokens)
        mean_output_len = config.output_len or config.random_output_len
        prefix = self.random_text.generate(config.random_prefix_len)
        prompts = []
        for _ in range(count):
            prompt_len = config.random_prefix_len + self._vary(mean_suffix_len)
            output_len = self._vary(mean_output_len)
            prompts.append(self._random_prompt(prompt_len, prefix, output_len))
        return prompts

    def _vary(self, length: int) -> int:
        ratio = self._config.random_range_ratio
        shortest = max(1, math.floor(length * (1 - ratio)))
        longest = math.ceil(length * (1 + ratio))
        return self._rng.randint(shortest, longest)

    def _prefix_repetition_batch(self, count: int) -> list[Prompt]:
        config = self._config
        prefix_len = config.prefix_repetition_prefix_len
        prompt_len = prefix_len + config.prefix_repetition_suffix_len
        output_len = config.output_len or config.prefix_repetition_output_len
        num_prefixes = min(count, config.prefix_repetition_num_prefixes)
        prefixes = [self.random_text.generate(prefix_len) for _ in range(num_prefixes)]
        prompts = [
            self._random_prompt(prompt_len, prefixes[index % num_prefixes], output_len)
            for index in range(count)
        ]
        self._rng.shuffle(prompts)
        return prompts

    def _random_prompt(self, num_tokens: int, prefix: str, output_len: int) -> Prompt:
        text = self.random_text.generate(num_tokens, prefix)
        return Prompt(text, num_tokens + self._num_special_tokens, output_len)

    def _dataset_batch(self, count: int) -> list[Prompt]:
        # Every batch starts at the top of the file. Two random tokens in front keep its prompts uncached.
        prefix = "" if self._is_first_batch else self.random_text.generate(2) + " "
        prompts = list(itertools.islice(self._usable_prompts(prefix), count))
        if not prompts:
            raise SetupError(
                f"{self._config.dataset_path} has no prompt of {SHAREGPT_MIN_TOKENS} to "
                f"{SHAREGPT_MAX_PROMPT_TOKENS} tokens whose answer has at least {SHAREGPT_MIN_TOKENS} "
                f"and ends within {SHAREGPT_MAX_TOTAL_TOKENS}"
            )
        if len(prompts) < count:
            log.warning("the file has %d usable prompts, so they repeat and may hit a cache", len(prompts))
        return list(itertools.islice(itertools.cycle(prompts), count))

    def _usable_prompts(self, prefix: str) -> Iterator[Prompt]:
        fixed_output_len = self._config.fixed_dataset_output_len
        for record in self._records:
            text = prefix + record.prompt
            if self._applies_template:
                messages = [{"role": "user", "content": text}]
                text = self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False
                )
            prompt_len = self.random_text.count_tokens(text, add_special_tokens=True)
            if self._config.dataset_name == "custom":
                yield Prompt(
                    text, prompt_len, fixed_output_len or record.output_tokens or CUSTOM_OUTPUT_TOKENS
                )
                continue
            output_len = fixed_output_len
            if output_len is None:
                output_len = self.random_text.count_tokens(record.answer, add_special_tokens=True)
                if output_len < SHAREGPT_MIN_TOKENS:
                    continue
            is_prompt_in_bounds = SHAREGPT_MIN_TOKENS <= prompt_len <= SHAREGPT_MAX_PROMPT_TOKENS
            if is_prompt_in_bounds and prompt_len + output_len <= SHAREGPT_MAX_TOTAL_TOKENS:
                yield Prompt(text, prompt_len, output_len)


def _read_dataset(config: PromptsConfig) -> list[datasets.Record]:
    if not config.dataset_path:
        return []
    if config.dataset_name == "sharegpt":
        return datasets.read_sharegpt(config.dataset_path)
    return datasets.read_custom(config.dataset_path)


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # the import takes seconds, so it comes after the flag checks

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers raises many types
        raise SetupError(f"cannot load the tokenizer {name!r}; --tokenizer names one. {error}") from error
