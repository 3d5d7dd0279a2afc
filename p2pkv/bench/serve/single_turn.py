"""Makes the prompts of single requests. They are text, because not every server accepts token ids."""

import itertools
import logging
import math
import random
from collections.abc import Iterator

from p2pkv.bench.serve import datasets
from p2pkv.bench.serve.config import PromptsConfig
from p2pkv.bench.serve.prompts import Prompt
from p2pkv.bench.serve.tokenizer import RandomText, Tokenizer
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

CUSTOM_OUTPUT_TOKENS = 256
# vLLM's bounds on a ShareGPT request, so that the results can be compared with its client's.
SHAREGPT_MIN_TOKENS = 4
SHAREGPT_MAX_PROMPT_TOKENS = 1024
SHAREGPT_MAX_TOTAL_TOKENS = 2048


def vary(length: int, ratio: float, rng: random.Random) -> int:
    """A random length that is within this fraction of the given one."""
    shortest = max(1, math.floor(length * (1 - ratio)))
    longest = math.ceil(length * (1 + ratio))
    return rng.randint(shortest, longest)


class PromptGenerator:
    """Owns the dataset. It is for one thread.

    No two batches share a prompt or a prefix, so one batch does not warm the server's cache for the next.
    """

    def __init__(
        self, config: PromptsConfig, tokenizer: Tokenizer, is_chat: bool, rng: random.Random
    ) -> None:
        self._config = config
        self._rng = rng
        self._is_first_batch = True
        self._records = _read_dataset(config)
        self._tokenizer = tokenizer
        self._random_text = RandomText(self._tokenizer, rng)
        self._num_special_tokens = self._tokenizer.count_tokens("", add_special_tokens=True)
        # On the chat route, the server applies the template.
        self._applies_template = config.dataset_name == "custom" and not (
            is_chat or config.skip_chat_template
        )
        if self._applies_template:
            tokenizer.require_chat_template()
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
        prefix = self._random_text.generate(config.random_prefix_len)
        prompts = []
        for _ in range(count):
            prompt_len = config.random_prefix_len + vary(
                mean_suffix_len, config.random_range_ratio, self._rng
            )
            output_len = vary(mean_output_len, config.random_range_ratio, self._rng)
            prompts.append(self._random_prompt(prompt_len, prefix, output_len))
        return prompts

    def _prefix_repetition_batch(self, count: int) -> list[Prompt]:
        config = self._config
        prefix_len = config.prefix_repetition_prefix_len
        prompt_len = prefix_len + config.prefix_repetition_suffix_len
        output_len = config.output_len or config.prefix_repetition_output_len
        num_prefixes = min(count, config.prefix_repetition_num_prefixes)
        prefixes = [self._random_text.generate(prefix_len) for _ in range(num_prefixes)]
        prompts = [
            self._random_prompt(prompt_len, prefixes[index % num_prefixes], output_len)
            for index in range(count)
        ]
        self._rng.shuffle(prompts)
        return prompts

    def _random_prompt(self, num_tokens: int, prefix: str, output_len: int) -> Prompt:
        text = self._random_text.generate(num_tokens, prefix)
        return Prompt(text, num_tokens + self._num_special_tokens, output_len)

    def _dataset_batch(self, count: int) -> list[Prompt]:
        # Every batch starts at the top of the file. Two random tokens in front keep its prompts uncached.
        prefix = "" if self._is_first_batch else self._random_text.generate(2) + " "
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
                text = self._tokenizer.apply_chat_template([{"role": "user", "content": text}])
            prompt_len = self._tokenizer.count_tokens(text, add_special_tokens=True)
            if self._config.dataset_name == "custom":
                yield Prompt(
                    text, prompt_len, fixed_output_len or record.output_tokens or CUSTOM_OUTPUT_TOKENS
                )
                continue
            output_len = fixed_output_len
            if output_len is None:
                output_len = self._tokenizer.count_tokens(record.answer, add_special_tokens=True)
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
