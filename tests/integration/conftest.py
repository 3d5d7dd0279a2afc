import json

import llguidance
import pytest
import torch
from transformers import AutoTokenizer

from p2pkv_proxy.text.grammar_trial import translate
from tests.support.checkpoints import EOS, VOCAB
from tests.support.cluster import PATHS, Cluster
from tests.support.traffic import catalogue


@pytest.fixture(scope="session")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="session")
def decode(tokenizer):
    return lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="session")
def allowed(tokenizer):
    """`allowed(constraint)(output)` is the mask of tokens that may follow. Each call uses a new matcher."""
    vocabulary = llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), n_vocab=VOCAB, eos_token=EOS)

    def for_constraint(constraint):
        ((kind, value),) = constraint.items()
        grammar = translate(kind, value if isinstance(value, str) else json.dumps(value))

        def after(output):
            matcher = llguidance.LLMatcher(vocabulary, grammar)
            assert matcher.consume_tokens(output)
            return torch.tensor(list(matcher.compute_logit_bias())) > 0

        return after

    return for_constraint


@pytest.fixture(scope="session")
def cases(tiny, allowed, decode):
    return catalogue(tiny, allowed, decode)


@pytest.fixture(scope="module", params=PATHS[:3])
def split(request, tiny):
    """1P1D with different block sizes and small prefill chunks.

    The pools are large enough for every test, so decode must never compute or recompute a token of a prompt.
    """
    device, transport = request.param
    with Cluster(tiny, device=device, transport=transport, max_num_batched_tokens=48) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", block_size=8)
        cluster.start_worker("decode", block_size=16)
        yield cluster.ready()
        assert cluster.total("decode", "kv_bytes_received") > 0
        (decode_status,) = cluster.status("decode")
        assert decode_status["prompt_tokens_computed"] == 0
        assert decode_status["tokens_recomputed"] == 0
