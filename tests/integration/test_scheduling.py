"""Short prompts beside long ones, and priorities, through real daemons."""

import pytest

from tests.support import checkpoints
from tests.support.cluster import PATHS, Cluster, at_once


@pytest.mark.parametrize("path", PATHS[:2])
def test_prompts_of_mixed_lengths_and_priorities_equal_transformers(tiny, path):
    device, transport = path
    flags = {"max_num_batched_tokens": 32, "scheduling_policy": "priority"}
    lengths_and_priorities = [
        (700, 0),
        (3, 0),
        (90, 0),
        (500, -1),
        (17, 1),
        (1, -1),
        (33, 0),
        (200, 2**63 - 1),
    ]
    prompts = [
        (checkpoints.random_prompt(length, seed=length), each) for length, each in lengths_and_priorities
    ]
    with Cluster(tiny, device=device, transport=transport, **flags) as cluster:
        cluster.start()
        answers = at_once(
            lambda each: cluster.tokens(each[0], priority=each[1], max_tokens=8, ignore_eos=True), prompts
        )
        assert answers == [checkpoints.greedy(tiny, prompt, 8) for prompt, _ in prompts]
        cluster.idle()
        assert cluster.total("decode", "prompt_tokens_computed") == 0
        assert cluster.total("prefill", "prompt_tokens_computed") == sum(len(prompt) for prompt, _ in prompts)
