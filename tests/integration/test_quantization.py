"""Quantized checkpoints, and workers that differ in their KV's format, through real daemons."""

import json
import signal

import pytest

from tests.support import checkpoints, quantized
from tests.support.checkpoints import TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, Daemon, wait_for

FP8_KV = {"kv_cache_dtype": "fp8"}
TWO_RANKS = {"tensor_parallel_size": 2}
WIDE = {"hidden_size": 160, "head_dim": 80, "num_hidden_layers": 2, "initializer_range": 0.08}
# Two ranks cut a block in half.
WIDE_EXPERTS = WIDE | {"intermediate_size": 192, "moe_intermediate_size": 384, "num_experts": 4}


def answer(cluster, prompt, max_tokens=16, **fields):
    """The prompt, the output and its log-probs; and the number of cached tokens."""
    reply = cluster.complete(prompt, max_tokens=max_tokens, ignore_eos=True, logprobs=0, **fields)
    (choice,) = reply["choices"]
    case = prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]
    return case, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("path", PATHS[:2])
@pytest.mark.parametrize(
    ("family", "changes", "scheme", "decode_flags"),
    [
        ("qwen3_moe", WIDE_EXPERTS, "block", TWO_RANKS | {"enable_expert_parallel": True}),
        ("gpt_oss", {"intermediate_size": 192}, "mxfp4", {}),
        ("qwen2", {}, "channel", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_format_with_unequal_ranks_equals_transformers(
    tmp_path, path, family, changes, scheme, decode_flags
):
    device, transport = path
    folder, dequantized = quantized.make(checkpoints.make(family, tmp_path / "plain", **changes), scheme)
    with Cluster(folder, device=device, transport=transport) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", **TWO_RANKS)
        cluster.start_worker("decode", **decode_flags)
        cluster.ready()
        cluster.model = dequantized  # the reference
        cluster.assert_parity(
            [random_prompt(length, seed=length) for length in (1, 17, 90)], 12, ignore_eos=True
        )
        assert not any("ignoring" in worker.log for worker in cluster.workers)


def test_quantizing_while_loading_is_the_same_on_any_ranks_and_all_workers_must_do_it(tmp_path):
    plain = checkpoints.make("qwen3_moe", tmp_path / "plain", **WIDE_EXPERTS)
    weights = quantized.read_weights(plain)
    for name, weight in weights.items():
        if quantized.MATRIX_NAME.search(name):
            *_, weights[name] = quantized.to_fp8(
                weight, "block" if ".experts." in name else "tensor", headroom=1
            )
    with Cluster(plain, quantization="fp8") as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", **TWO_RANKS)
        cluster.start_worker("decode", **TWO_RANKS, enable_expert_parallel=True)
        other = cluster.ready().start_worker("decode", quantization=None)
        wait_for(lambda: other.poll() is not None, "the worker to exit")
        assert "--quantization" in other.log.splitlines()[-1]
        cluster.model = quantized.save_copy(plain, tmp_path / "expected", weights)
        cluster.assert_parity(
            [random_prompt(length, seed=length) for length in (1, 17, 90)], 12, ignore_eos=True
        )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("family", "prefill_flags", "decode_flags"),
    [
        ("llama", {"verify_kv": True}, FP8_KV),
        ("llama", FP8_KV, {"verify_kv": True}),
        ("gpt_oss", {}, FP8_KV | TWO_RANKS),
        ("gpt_oss", FP8_KV | TWO_RANKS, {}),
        ("granitemoehybrid", FP8_KV, FP8_KV),
    ],
    ids=["narrows", "widens", "narrows windows by head", "widens windows by head", "both in fp8"],
)
def test_a_handoff_converts_and_the_narrower_form_crosses(
    tmp_path, path, family, prefill_flags, decode_flags
):
    device, transport = path
    plain = checkpoints.make(family, tmp_path / "plain")
    folder, scales = quantized.with_kv_scales(plain, tmp_path / "scaled")
    lengths = [1, 17, 49, 120]
    with Cluster(folder, device=device, transport=transport, max_num_batched_tokens=40) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", block_size=8, **prefill_flags)
        cluster.start_worker("decode", block_size=16, num_blocks=9, **decode_flags)  # its last block is used
        cluster.ready()
        cases = [answer(cluster, random_prompt(length, seed=length), 24)[0] for length in lengths]
        is_fp8 = ["kv_cache_dtype" in flags for flags in (prefill_flags, decode_flags)]
        quantized.assert_rounds_kv(plain, cases, *is_fp8, scales)
        cluster.idle()
        (decode,) = cluster.status("decode")
        assert decode["prompt_tokens_computed"] == decode["tokens_recomputed"] == 0
        assert decode["checksum_mismatches"] == decode["copy_violations"] == 0
        assert bool(decode["blocks_cached"]) == decode["has_fp8_kv"]
        if family == "llama":
            assert decode["kv_bytes_received"] == sum(lengths) * TOKEN_BYTES // 4  # from float32


@pytest.mark.parametrize("path", PATHS[:2])
def test_the_checksum_covers_the_conversion_on_the_receiver(tiny, path):
    device, transport = path
    with Cluster(tiny, device=device, transport=transport, verify_kv=True) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", **FP8_KV)
        cluster.start_worker("decode", fault="flip_bit")
        case, _ = answer(cluster.ready(), random_prompt(50, seed=0))
        quantized.assert_rounds_kv(tiny, [case], prefill_fp8=True, decode_fp8=False)
        assert cluster.total("decode", "checksum_mismatches") == 1


def test_unquantized_prefill_never_pulls_an_answer_back_from_fp8(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill")
        cluster.start_worker("decode", **FP8_KV)
        (prompt, output, _), _ = answer(cluster.ready(), random_prompt(64, seed=0), 100)
        cluster.idle()
        next_turn = prompt + output + random_prompt(5, seed=1)
        (_, first_token, _), num_cached = answer(cluster, next_turn, 1)
        assert num_cached == 64
        assert first_token == greedy(tiny, next_turn, 1, ignore_eos=True)
        assert cluster.total("prefill", "peer_tokens") == cluster.total("prefill", "pulls_failed") == 0


@pytest.mark.parametrize("path", PATHS[:3])
@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_pull_converts_to_fp8(tiny, tmp_path, path, tier):
    """Decode computes the short prompt and its long answer by itself, so those are its to cache."""
    device, transport = path
    folder, scales = quantized.with_kv_scales(tiny, tmp_path / "scaled")
    with Cluster(folder, device=device, transport=transport, verify_kv=True) as cluster:
        cluster.start_proxy(local_prefill_tokens=16)
        cluster.start_worker("prefill", **FP8_KV, **TWO_RANKS)
        cluster.start_worker("decode", num_blocks=12, kv_offloading_size=0.01)
        (prompt, output, _), _ = answer(cluster.ready(), random_prompt(10, seed=0), 120)
        if tier == "host":
            cluster.idle()
            answer(cluster, random_prompt(10, seed=1), 180)  # it takes the whole pool
        cluster.idle()
        history = (prompt + output)[:128]
        next_turns = [[*history, token] for token in range(10, 20)]
        cases = [answer(cluster, next_turn, 1)[0] for next_turn in next_turns]
        assert cluster.total("prefill", "peer_tokens") == 128
    # To the reference, the history is a prompt that was handed off, and the last token is decode's.
    for (*_, last_token), (token,), (logprob,) in cases:
        expected = quantized.logprobs_with_fp8_kv(tiny, history, [last_token, token], False, True, scales)
        assert logprob == pytest.approx(float(expected[1]), abs=0.02)


def test_kv_that_was_fp8_stays_out_of_the_cache_after_a_migration(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", **FP8_KV)
        source = cluster.start_worker("decode")
        prompt = random_prompt(40, seed=0)
        target = cluster.ready().start_worker("decode")
        cluster.ready()
        events = cluster.events(cluster.body(prompt, max_tokens=1500, ignore_eos=True))
        for _ in range(3):
            next(events)
        busy = wait_for(lambda: [each for each in cluster.status("decode") if each["running"]], "a heartbeat")
        if busy[0]["pid"] != source.pid:
            source, target = target, source
        source.send_signal(signal.SIGTERM)
        assert list(events)[-1] == "[DONE]"
        assert source.wait() == 0
        cluster.idle()
        status = cluster.status_of(target)
        assert status["tokens_generated"] > 0
        assert status["blocks_cached"] == status["tokens_recomputed"] == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_host_tier_keeps_fp8_as_it_is(tiny, device):
    with Cluster(tiny, device=device, num_blocks=12, kv_offloading_size=0.01, **FP8_KV) as cluster:
        cluster.start(prefill=0, decode=0, colocated=1)
        prompt = random_prompt(129, seed=0)
        answer(cluster, prompt)
        from_device, _ = answer(cluster, prompt)
        cluster.idle()
        answer(cluster, random_prompt(170, seed=2))
        assert answer(cluster, prompt) == (from_device, 128)
        assert cluster.total("colocated", "host_tokens") == 128


def quality_rows(folder, tmp_path):
    (tmp_path / "text").write_text("the prefill worker hands a request over. " * 200)
    flags = ["--device", "cpu", "--text", tmp_path / "text", "--windows", "1", "--json", tmp_path / "json"]
    command = Daemon("bench", "quality", folder, *flags)
    assert command.wait() == 0, command.log
    return json.loads((tmp_path / "json").read_text())["rows"]


def test_the_quality_benchmark_compares_each_variant_with_bf16(tiny, tmp_path):
    ratios = [row["ratio"] for row in quality_rows(tiny, tmp_path)]
    assert len({1, *ratios}) == 4
    assert ratios == pytest.approx([1] * 3, abs=0.3)


def test_the_quality_benchmark_gives_a_quantized_checkpoint_only_fp8_kv(tmp_path):
    folder, _ = quantized.make(checkpoints.make("llama", tmp_path / "plain"), "channel")
    (row,) = quality_rows(folder, tmp_path)
    assert (row["work"], row["against"]) == ("fp8 KV", "as stored")
