"""Model folders for benchmarks that use dummy weights and so need no download."""

import json
import random
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

LLAMA_8B = Path(__file__).parent / "llama-8b-shape"
HYBRID_3B = Path(__file__).parent / "hybrid-3b-shape"
QWEN3_0_6B = Path(__file__).parent / "qwen3-0.6b-shape"
QWEN3_30B_A3B = Path(__file__).parent / "qwen3-30b-a3b-shape"
QWEN3_5_35B_A3B = Path(__file__).parent / "qwen3.5-35b-a3b-shape"
GPT_OSS_20B = Path(__file__).parent / "gpt-oss-20b-shape"
PROMPT_IDS = range(10, 1000)  # they are valid for every model in this file
TINY = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 1024,
    "max_position_embeddings": 16384,
    "eos_token_id": 0,
    "bos_token_id": 0,
}


@contextmanager
def dummy_model(**changes: int) -> Iterator[Path]:
    """A temporary folder with Llama-3.1-8B's config plus `changes`, and a tokenizer with a word per id."""
    config = json.loads((LLAMA_8B / "config.json").read_bytes()) | changes
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    files = {
        "config.json": config,
        "tokenizer.json": {
            "added_tokens": [],
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content))
        yield Path(folder)


def byte_level_tokenizer(size: int = 128_000) -> Any:
    """A BPE tokenizer like Llama 3's, with random words. A grammar's cost depends on the vocabulary."""
    rng = random.Random(0)
    words = ["\u0120", *string.ascii_letters]  # the first is how byte-level BPE writes a space
    merges = []
    vocab = {piece: token for token, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    while len(vocab) < size:
        stem = rng.choice(words)
        letter = rng.choice(string.ascii_lowercase)
        word = stem + letter
        if word not in vocab:
            vocab[word] = len(vocab)
            words.append(word)
            merges.append((stem, letter))
    backend = Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([f"<|{number}|>" for number in range(256)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def fresh_prompt(num_tokens: int) -> list[int]:
    """A random prompt, which no prefix cache holds."""
    return random.choices(PROMPT_IDS, k=num_tokens)
