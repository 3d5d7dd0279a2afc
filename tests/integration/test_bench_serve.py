"""`p2pkv bench serve`, against real daemons and against a server that misbehaves."""

import json

import pytest
from transformers import AutoTokenizer

from p2pkv.net.addresses import free_ports
from tests.support import vllm_client
from tests.support.cluster import Cluster, Daemon
from tests.support.mock_server import mock_server

SMALL = "--random-input-len 40 --random-output-len 6 --num-prompts 4"
# What vLLM 0.35 saves for the command in the test below.
VLLM_KEYS = {
    *("date", "endpoint_type", "backend", "label", "model_id", "tokenizer_id", "num_prompts", "request_rate"),
    *("burstiness", "max_concurrency", "duration", "completed", "failed", "total_input_tokens", "rtfx"),
    *("total_output_tokens", "request_throughput", "request_goodput", "output_throughput"),
    *("total_token_throughput", "max_output_tokens_per_s", "max_concurrent_requests"),
    *(
        f"{figure}_{latency}_ms"
        for figure in ("mean", "median", "std", "p90", "p95", "p99")
        for latency in ("ttft", "tpot", "itl", "e2el")
    ),
}


@pytest.fixture
def bench(tiny, tmp_path):
    """Runs the command, and returns its exit status, its output and the result that it saved, if any."""

    def run(port, flags, *more, environment=(), fault=None):
        path = tmp_path / "new" / "result.json"
        saving = "--result-dir", path.parent, "--result-filename", path.name
        arguments = "--port", port, "--tokenizer", tiny, *saving, *flags.split(), *more
        command = Daemon("bench", "serve", *arguments, environment=environment, fault=fault)
        status = command.wait()
        assert "Traceback" not in command.log, command.log
        result = json.loads(path.read_bytes()) if path.exists() else None
        return status, command.log, result

    return run


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny) as cluster:
        cluster.http.headers["Authorization"] = "Bearer key"
        cluster.start_proxy(served_model_name="base_model", api_key="key")
        cluster.start_worker("prefill")
        cluster.start_worker("decode")
        yield cluster.ready()


def test_vllm_s_command_gives_vllm_s_keys_and_exact_totals(cluster, bench):
    flags = """--backend vllm --model base_model --dataset-name random --host 127.0.0.1 --random-input-len 100
        --random-output-len 8 --ignore-eos --burstiness 100 --percentile-metrics ttft,tpot,itl,e2el
        --metric-percentiles 90,95,99 --seed 1798290000 --trust-remote-code
        --request-rate 20 --num-prompts 6"""
    status, log, result = bench(cluster.port, flags, environment={"OPENAI_API_KEY": "key"})
    assert status == 0
    assert "6/6" in log
    assert result.keys() >= VLLM_KEYS
    assert [result[f"total_{each}_tokens"] for each in ("input", "output")] == [600, 48]
    assert result["completed"] == 6
    assert result["cache_hit_rate"] == 0


def test_shared_prefixes_show_in_the_hit_rate_and_a_sound_canary_passes(cluster, bench):
    flags = f"{SMALL} --api-key key --random-prefix-len 70 --max-concurrency 1 --canary --backend vllm"
    status, _, result = bench(cluster.port, flags)
    assert status == 0
    assert result["cache_hit_rate"] == 3 * 64 / (4 * 110)
    assert result["possible_cache_hit_rate"] == pytest.approx(3 * 70 / (4 * 110), abs=0.005)
    assert result["canaries"] > 0
    assert result["canary_worst_gap"] < 1e-3


@pytest.mark.parametrize("backend", ["vllm", "openai-chat"])
def test_a_canary_finds_one_damaged_block(tiny, bench, backend):
    damage = json.dumps({"cache_salt": "damage"})
    flags = f"--backend {backend} --input-len 60 --output-len 4 --num-prompts 2 --canary"
    flags += " --canary-tolerance 0.1"  # float32 needs little, and a random model's tokens are all near ties
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill")
        cluster.start_worker("decode", fault="lasting_damage")
        status, log, result = bench(cluster.ready().port, flags, "--extra-body", damage)
    assert status == 1, log
    assert result["failed"] == 0, log
    assert result["canaries_garbled"] > 0
    assert "A canary was garbled: token" in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--api-key"),
        ("--api-key key --model other", "--served-model-name"),
        ("--api-key key --top-p 7", "top_p"),
        ("--goodput ttft:5 gap:9", "not 'gap'"),
        ("--sweep --request-rate 1", "needs --goodput"),
        ("--dataset-name sharegpt --dataset-path x --random-input-len 9", "is for --dataset-name random"),
        ("--api-key key --result-dir /dev/null/x", "cannot save"),
    ],
)
def test_a_mistake_is_named_before_any_load(cluster, bench, flags, cause):
    status, log, result = bench(cluster.port, flags)
    assert (status, result) == (1, None)
    assert cause in log


def test_the_hint_that_the_server_may_be_down_appears_only_if_it_is_unreachable(cluster, bench):
    (unused_port,) = free_ports(1)
    _, log, _ = bench(unused_port, SMALL)
    assert "Is the server up" in log
    status, log, _ = bench(cluster.port, '--api-key key --extra-body {"stream":false}')
    assert status == 1
    assert "Is the server up" not in log


def test_the_extra_body_may_leave_the_length_to_the_server(cluster, bench):
    status, _, result = bench(cluster.port, f"{SMALL} --api-key key", "--extra-body", '{"max_tokens": null}')
    assert status == 0
    assert result["total_output_tokens"] == 4 * 16


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("cut", "without a finish reason"),
        ("short", "5 of 6 tokens"),
        ("error", "it broke"),
        ("busy", "HTTP 429: 'too [busy]'"),
        ("garbage", "DecodeError"),
    ],
)
def test_an_incomplete_stream_counts_as_a_failure(bench, kind, cause):
    with mock_server() as server:
        status, log, result = bench(server.server_port, f"{SMALL} --model {kind} --save-detailed")
    assert status == 1
    assert result["completed"] == 2
    assert result["failed"] == 2
    assert result["total_output_tokens"] == 12
    assert cause in log
    assert sorted(result["output_lens"]) == [0, 0, 6, 6]


def test_the_flags_reach_another_vendor_s_server_that_reports_no_usage(tiny, bench):
    flags = f"{SMALL} --max-concurrency 2 --header A=1 B=2 --temperature 0.5 --goodput ttft:1 e2el:90000"
    with mock_server() as server:
        status, log, result = bench(
            server.server_port, flags, "--model", "no usage", "--metadata", "gpu=none"
        )
    answer = AutoTokenizer.from_pretrained(tiny).encode(" the" * 6, add_special_tokens=False)
    assert status == 0
    assert result["total_input_tokens"] == 160
    assert result["total_output_tokens"] == 4 * len(answer)
    assert result["request_goodput"] == 0
    assert result["gpu"] == "none"
    assert result["cache_hit_rate"] is None
    assert "not reported" in log
    assert server.peak <= 2
    _, headers, body = server.requests[-1]
    assert headers["A"] == "1"
    assert headers["B"] == "2"
    assert body["temperature"] == 0.5
    assert body["ignore_eos"] is True


@pytest.mark.parametrize("tokens", [1, 2])  # one token has no TPOT to plot
def test_a_sweep_has_fresh_prompts_at_each_point_and_draws_a_plot(bench, tmp_path, tokens):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"question {each}"}) + "\n" for each in range(8)))
    flags = f"--model sound --dataset-name custom --custom-output-len {tokens} --num-prompts 2"
    flags += " --request-rate 20 --sweep"
    with mock_server() as server:
        more = "--dataset-path", prompts, "--goodput", "ttft:90000", "--sweep-points", 3
        status, log, result = bench(server.server_port, flags, *more)
    assert (status, result["best_request_rate"]) == (0, 80)
    assert "may be higher" in log
    assert {each["request_rate"]: each["completed"] for each in result["points"]} == {20: 2, 40: 4, 80: 8}
    assert len({body["prompt"] for _, _, body in server.requests[1:]}) == 14
    assert (tmp_path / "new/result.png").read_bytes().startswith(b"\x89PNG")


def test_the_result_is_saved_even_if_standard_output_is_a_full_disk(bench):
    full = {"STDOUT_PATH": "/dev/full"}
    with mock_server() as server:
        flags = f"{SMALL} --model sound --disable-tqdm"
        status, log, result = bench(server.server_port, flags, environment=full, fault="redirect")
    assert status == 1
    assert result["completed"] == 4
    assert log.endswith("error: cannot write to standard output: No space left on device\n")


def test_a_result_that_does_not_fit_leaves_the_earlier_ones_whole(bench, tmp_path):
    earlier = {"label": "x" * 100_000}
    (tmp_path / "new").mkdir()
    (tmp_path / "new/result.json").write_text(json.dumps(earlier))
    limit = {"MAX_FILE_BYTES": "100100"}
    with mock_server() as server:
        flags = f"{SMALL} --model sound --append-result"
        status, log, result = bench(server.server_port, flags, environment=limit, fault="limit_files")
    assert status == 1
    assert result == earlier
    assert "Successful requests" in log
    assert "result.json: File too large" in log


def test_conversations_of_token_ids_send_the_server_s_own_answers_back(bench):
    flags = """--multi-turn --num-prompts 2 --multi-turn-num-turns 3 --multi-turn-concurrency 1
        --random-prefix-len 20 --random-input-len 30 --per-turn-input-len 10 --random-output-len 2
        --multi-turn-delay-ms 100 --save-detailed"""
    with mock_server() as server:
        status, log, result = bench(server.server_port, flags, "--model", "token ids")
    assert status == 0, log
    prompts = [body["prompt"] for _, _, body in server.requests[1:]]
    assert [len(prompt) for prompt in prompts] == [50, 62, 74] * 2
    assert prompts[2][:64] == [*prompts[0], 2000, 2001, *prompts[1][52:], 3000, 3001]
    assert prompts[0][:20] == prompts[3][:20]
    assert prompts[0][20] != prompts[3][20]
    assert result["possible_cache_hit_rate"] == (20 + 2 * (52 + 64)) / (2 * 186)
    assert "reports no usage.prompt_tokens_details.cached_tokens" in log
    assert result["conversations"] == [0, 0, 0, 1, 1, 1]
    assert result["turns"] == [0, 1, 2] * 2
    ttfts = result["ttfts"]
    assert result["mean_first_turn_ttft_ms"] == pytest.approx(1000 * (ttfts[0] + ttfts[3]) / 2)
    assert result["mean_later_turn_ttft_ms"] == pytest.approx(1000 * sum(ttfts[1:3] + ttfts[4:]) / 4)
    assert result["start_times"][1] >= result["start_times"][0] + result["latencies"][0] + 0.09


def test_a_chat_sends_its_whole_history_and_ends_at_a_failed_turn(bench, tmp_path):
    messages = [{"role": "system", "content": [{"type": "text", "text": "be brief"}]}]
    for question in "one", "two", "three":
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": "recorded"}]
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": messages}))
    flags = f"""--backend openai-chat --model busy --multi-turn --num-prompts 2 --multi-turn-concurrency 1
        --dataset-name sharegpt --dataset-path {path} --output-len 2"""
    with mock_server() as server:  # it refuses the first conversation's first turn, and the second's second
        status, _, result = bench(server.server_port, flags)
    assert status == 1
    assert (result["completed"], result["failed"], result["conversations_failed"]) == (1, 2, 2)
    _, _, last_body = server.requests[-1]
    assert [(message["role"], message["content"]) for message in last_body["messages"]] == [
        ("system", "be brief"),
        ("user", "one"),
        ("assistant", " the the"),
        ("user", "two"),
    ]


def test_conversations_of_token_ids_are_refused_if_the_server_returns_none(bench):
    with mock_server() as server:
        status, log, result = bench(server.server_port, f"{SMALL} --model sound --multi-turn")
    assert (status, result) == (1, None)
    assert "--backend openai-chat" in log


def test_a_trace_keeps_its_times_and_prefixes_and_leaves_out_what_exceeds_the_context(
    cluster, bench, tmp_path
):
    rows = [(1000, 70, [1, 2, 3]), (1400, 4096, list(range(128))), (1600, 96, [1, 2, 4]), (9000, 32, [1])]
    path = tmp_path / "trace.jsonl"
    with path.open("w") as file:
        for time_ms, input_len, hash_ids in rows:
            row = {"timestamp": time_ms, "input_length": input_len, "output_length": 3, "hash_ids": hash_ids}
            print(json.dumps(row), file=file)
    flags = f"""--api-key key --dataset-name timed_trace --dataset-path {path} --num-prompts 3 --save-detailed
        --timed-trace-chunk-hash-size 32 --timed-trace-sec-multiplier 0.001 --max-concurrency 1"""
    status, log, result = bench(cluster.port, flags)
    assert status == 0, log
    assert "left out 1 of 3 requests" in log
    assert (result["requests_too_long"], result["max_model_len"]) == (1, 2048)
    assert result["input_lens"] == [70, 96]
    assert result["output_lens"] == [3, 3]
    due_times = [
        sent - queued for sent, queued in zip(result["start_times"], result["queue_times"], strict=True)
    ]
    assert due_times[1] - due_times[0] == pytest.approx(0.6, abs=0.01)
    assert result["cache_hit_rate"] == result["possible_cache_hit_rate"] == 64 / 166


@vllm_client.needs_client
def test_it_writes_every_key_that_vllm_s_client_does(tiny, bench):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(served_model_name="base_model")
        cluster.start_worker("colocated")
        theirs = vllm_client.bench(cluster.ready(), tiny, requests=2, prompt=100, output=4, rate=10)
        flags = (
            f"{SMALL} --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 90,95,99 --save-detailed"
        )
        _, _, ours = bench(cluster.port, flags)
    # This key belongs to an option that only the standalone build of vLLM's client has.
    assert theirs.keys() - ours.keys() <= {"steady_state"}
