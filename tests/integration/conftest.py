import pytest
from transformers import AutoTokenizer

from tests.support.cluster import PATHS, Cluster


@pytest.fixture(scope="session")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="session")
def decode(tokenizer):
    return lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module", params=PATHS[:3])
def split(request, tiny):
    """1P1D with unequal blocks, small chunks and room for every test, so that decode computes no prompt."""
    device, transport = request.param
    with Cluster(tiny, device=device, transport=transport, max_num_batched_tokens=48) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", block_size=8)
        cluster.start_worker("decode", block_size=16)
        yield cluster.ready()
        assert cluster.total("decode", "kv_bytes_received") > 0
        assert [
            (each["prompt_tokens_computed"], each["tokens_recomputed"]) for each in cluster.status("decode")
        ] == [(0, 0)]
