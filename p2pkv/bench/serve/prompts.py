"""What the load asks for. Prompts are text, since not every server takes token ids."""

import itertools
import logging
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from p2pkv.bench.serve import files
from p2pkv.bench.serve.config import PromptsConfig
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

CUSTOM_OUTPUT_TOKENS = 256
# vLLM's bounds on a ShareGPT request, so that the figures compare.
SHAREGPT_LEAST, SHAREGPT_PROMPT, SHAREGPT_TOTAL = 4, 1024, 2048


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    tokens: int  # by our tokenizer; the server's own count wins if it gives one
    output_tokens: int


class Words:
    """Random texts of an exact length in tokens."""

    def __init__(self, tokenizer: Any, chance: random.Random) -> None:
        self._tokenizer, self._chance = tokenizer, chance
        special = set(tokenizer.all_special_ids) | set(tokenizer.added_tokens_decoder)
        ids = sorted(set(tokenizer.get_vocab().values()) - special)
        # Other tokens, such as parts of a character, do not survive being text.
        spelled = zip(ids, tokenizer.batch_decode([[each] for each in ids]), strict=True)
        self._plain = [each for each, text in spelled if text.isascii() and text.strip().isalpha()]
        if not self._plain:
            raise SetupError("the tokenizer has no tokens of plain letters to make prompts from")

    def encode(self, text: str, special: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def text(self, tokens: int, prefix: str = "") -> str:
        """Neighbouring tokens merge when the text is read again, so it is cut or filled until it fits."""
        ids = self.encode(prefix)
        for _ in range(32):
            ids = ids[:tokens] + self._chance.choices(self._plain, k=max(0, tokens - len(ids)))
            text = str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
            if len(ids := self.encode(text)) == tokens:
                break
        return text


class Prompts:
    """Each batch has prompts and prefixes of its own, so that none finds another's in a cache."""

    def __init__(self, config: PromptsConfig, model: str, chat: bool, chance: random.Random) -> None:
        self._config, self._chance, self._batches = config, chance, 0
        self._records = _read(config)
        self._tokenizer = _load_tokenizer(config.tokenizer or model, config.trust_remote_code)
        self.words = Words(self._tokenizer, chance)
        self._special = len(self.words.encode("", special=True))
        self._templated = config.dataset_name == "custom" and not (chat or config.skip_chat_template)
        if self._templated and not self._tokenizer.chat_template:
            raise SetupError("the tokenizer has no chat template for the prompts; pass --skip-chat-template")
        if not config.disable_shuffle:
            chance.shuffle(self._records)

    def batch(self, count: int) -> list[Prompt]:
        makers = {"random": self._random, "prefix_repetition": self._repeated}
        prompts = makers.get(self._config.dataset_name, self._recorded)(count)
        self._batches += 1
        return prompts

    def _random(self, count: int) -> list[Prompt]:
        config, ratio = self._config, self._config.random_range_ratio

        def about(length: int) -> int:
            least, most = math.floor(length * (1 - ratio)), math.ceil(length * (1 + ratio))
            return self._chance.randint(max(1, least), most)

        own = max(1, (config.input_len or config.random_input_len) - self._special)
        prefix = self.words.text(config.random_prefix_len)
        output = config.output_len or config.random_output_len
        return [
            self._made_up(config.random_prefix_len + about(own), prefix, about(output)) for _ in range(count)
        ]

    def _repeated(self, count: int) -> list[Prompt]:
        config, shared = self._config, self._config.prefix_repetition_prefix_len
        prefixes = [self.words.text(shared) for _ in range(min(count, config.prefix_repetition_num_prefixes))]
        length, output = shared + config.prefix_repetition_suffix_len, config.prefix_repetition_output_len
        prompts = [
            self._made_up(length, prefix, config.output_len or output)
            for prefix in itertools.islice(itertools.cycle(prefixes), count)
        ]
        self._chance.shuffle(prompts)
        return prompts

    def _made_up(self, tokens: int, prefix: str, output_tokens: int) -> Prompt:
        return Prompt(self.words.text(tokens, prefix), tokens + self._special, output_tokens)

    def _recorded(self, count: int) -> list[Prompt]:
        # A file runs out. Two random tokens in front make its prompts new to a cache.
        lead = self.words.text(2) + " " if self._batches else ""
        prompts = list(itertools.islice(self._usable(lead), count))
        if not prompts:
            raise SetupError(
                f"{self._config.dataset_path} has no prompt of {SHAREGPT_LEAST} to {SHAREGPT_PROMPT} tokens "
                f"whose answer has at least {SHAREGPT_LEAST} and ends within {SHAREGPT_TOTAL}"
            )
        if len(prompts) < count:
            log.warning("the file has %d usable prompts, so they repeat and may hit a cache", len(prompts))
        return list(itertools.islice(itertools.cycle(prompts), count))

    def _usable(self, lead: str) -> Iterator[Prompt]:
        config = self._config
        fixed = config.output_len or config.sharegpt_output_len or max(0, config.custom_output_len or 0)
        for record in self._records:
            text = lead + record.prompt
            if self._templated:
                messages = [{"role": "user", "content": text}]
                text = self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False
                )
            tokens = len(self.words.encode(text, special=True))
            if config.dataset_name == "custom":
                yield Prompt(text, tokens, fixed or record.output_tokens or CUSTOM_OUTPUT_TOKENS)
                continue
            output = fixed or len(self.words.encode(record.answer, special=True))
            fits = SHAREGPT_LEAST <= tokens <= SHAREGPT_PROMPT and tokens + output <= SHAREGPT_TOTAL
            if fits and (fixed or output >= SHAREGPT_LEAST):
                yield Prompt(text, tokens, output)


def _read(config: PromptsConfig) -> list[files.Record]:
    read = files.read_sharegpt if config.dataset_name == "sharegpt" else files.read_custom
    return read(config.dataset_path) if config.dataset_path else []


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # takes seconds, which a wrong flag should not wait for

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers raises many types
        raise SetupError(f"cannot load the tokenizer {name!r}; --tokenizer names one. {error}") from error
