"""A checkpoint whose configs and whose tokenizer name different EOS tokens."""

import json
import shutil

from tests.support.cluster import Cluster

END_OF_TURN = 1  # the tokenizer's
END_OF_TEXT = 2


def test_the_tokenizers_eos_ends_a_turn_on_either_side_of_the_handoff(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    for path in folder / "config.json", folder / "generation_config.json":
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"eos_token_id": END_OF_TEXT}))

    with Cluster(folder) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill")
        cluster.start_worker("decode", tensor_parallel_size=2)
        cluster.ready()

        def complete(**fields):
            reply = cluster.complete("a", max_tokens=8, logit_bias={END_OF_TURN: 100}, **fields)
            (choice,) = reply["choices"]
            return choice["token_ids"], choice["finish_reason"]

        assert complete() == ([END_OF_TURN], "stop")
        tokens, reason = complete(min_tokens=3)
        assert tokens[3:] == [END_OF_TURN]
        assert reason == "stop"
        assert complete(ignore_eos=True) == ([END_OF_TURN] * 8, "length")
