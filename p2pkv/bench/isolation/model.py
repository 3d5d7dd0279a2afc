"""A small checkpoint with a vocabulary of Llama 2's size, one long token, and one token that overflows."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from p2pkv.bench.models import TINY, byte_level_tokenizer

OVERFLOWING_TOKEN = 5  # its embedding is infinite; `fresh_prompt` uses only higher ids
WORDS = 32_000
LONG_TOKEN = WORDS + 256  # it is 80 characters long, and its id follows the special tokens'
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@contextmanager
def checkpoint() -> Iterator[Path]:
    tokenizer = byte_level_tokenizer(WORDS)
    tokenizer.add_tokens(["=" * 80])
    tokenizer.eos_token = "<|0|>"
    tokenizer.chat_template = CHAT_TEMPLATE
    shape = TINY | {
        "hidden_size": 64,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 131_072,
        "eos_token_id": tokenizer.eos_token_id,
    }
    disable_progress_bar()
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**shape))
    model.model.embed_tokens.weight.data[OVERFLOWING_TOKEN] = torch.inf
    model.lm_head.weight.data[OVERFLOWING_TOKEN] = 0  # so that no greedy stream writes it
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield Path(folder)
