"""Role fallback, balancing, `profile` and `plan`, through real processes."""

import itertools
import json
import re
import shlex
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2pkv.planner.profile import StepCosts, read_profile, write_profile
from p2pkv.protocol.costs import StepShape
from tests.support.checkpoints import TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import Cluster, Daemon, wait_for
from tests.support.profiles import slow_profile


def answers_rightly(cluster, prompt, max_tokens):
    output = cluster.tokens(prompt, max_tokens=max_tokens, ignore_eos=True, cache_salt=uuid.uuid4().hex)
    return output == greedy(cluster.model, prompt, max_tokens, ignore_eos=True)


@pytest.mark.parametrize("lost_role", ["prefill", "decode"])
def test_a_fleet_serves_without_a_role_even_through_a_new_proxy(tiny, lost_role):
    prompt = random_prompt(40, seed=0)
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        workers = {role: cluster.start_worker(role) for role in ("prefill", "decode")}
        cluster.ready().idle()
        cluster.end(workers[lost_role])
        assert answers_rightly(cluster, prompt, 8)
        assert cluster.metric("p2pkv_role_fallback") == 1
        assert "each does both phases" in cluster.operate("status")[1]

        cluster.proxy.kill()
        cluster.proxy.wait()
        cluster.start_proxy()
        assert answers_rightly(cluster.ready(), prompt, 8)
        assert cluster.http.get("/ready").status_code == 200

        cluster.start_worker(lost_role)
        assert answers_rightly(cluster.ready(), prompt, 8)
        assert cluster.metric("p2pkv_role_fallback") == 0
        assert cluster.metric("p2pkv_fallback_requests_total") == 1
        status, output = cluster.operate("drain", cluster.status(lost_role)[0]["id"])
        assert status == 0
        assert f"is the last {lost_role} worker, so the remaining workers will do both phases" in output


def test_the_roles_follow_a_shifting_load_and_back_behind_two_proxies(tiny):
    long_prompts = random_prompt(700, seed=0), 4
    long_answers = random_prompt(10, seed=1), 40
    expected = {
        len(prompt): greedy(tiny, prompt, length, True) for prompt, length in (long_prompts, long_answers)
    }
    targets = {"target_ttft_ms": 3000, "target_tpot_ms": 70}

    with Cluster(tiny, max_num_seqs=4) as cluster, Cluster(tiny) as other:
        proxies = cluster, other
        for each in proxies:
            each.start_proxy(fault="quick_balancer", **targets)
        addresses = [f"127.0.0.1:{each.control_port}" for each in proxies]
        for role in "prefill", "decode", "decode":
            other.workers.append(
                cluster.start_worker(role, fault="steps_that_favour_a_split", proxy=addresses)
            )
        cluster.ready()
        other.ready()

        def load_until(load, is_reached):
            prompt, max_tokens = load
            is_done = threading.Event()

            def keep_sending(proxy):
                while not is_done.is_set():
                    salt = uuid.uuid4().hex
                    output = proxy.tokens(prompt, max_tokens=max_tokens, ignore_eos=True, cache_salt=salt)
                    assert output == expected[len(prompt)]

            with ThreadPoolExecutor(8) as pool:
                clients = [
                    pool.submit(keep_sending, each) for each in itertools.islice(itertools.cycle(proxies), 8)
                ]
                try:
                    wait_for(lambda: is_reached(len(cluster.status("prefill"))), "other roles", timeout=90)
                finally:
                    is_done.set()
            for client in clients:
                client.result()

        load_until(long_prompts, lambda num_prefill: num_prefill == 2)
        load_until(long_answers, lambda num_prefill: num_prefill < 2)
        load_until(long_prompts, lambda num_prefill: num_prefill == 2)

        holder, bystander = sorted(proxies, key=lambda each: -each.metric("p2pkv_balancer_lease"))
        assert holder.metric("p2pkv_role_changes_total", role="prefill", cause="more_prefill") >= 2
        assert "to prefill, because 2P1D can take" in holder.proxy.log
        assert "is to go from" not in bystander.proxy.log
        assert "2P1D can take" in bystander.operate("status")[1]
        assert bystander.metric("p2pkv_workers_needed") >= 1
        assert holder.metric("p2pkv_failovers_total") == bystander.metric("p2pkv_failovers_total") == 0
        assert not any(worker["tokens_recomputed"] for worker in cluster.idle())

        worker_id = cluster.status("decode")[0]["id"]
        assert cluster.operate("role", worker_id, "decode")[0] == 0
        assert f"an operator has fixed: {worker_id}" in cluster.operate("status")[1]
        assert cluster.operate("role", worker_id, "auto")[0] == 0
        wait_for(lambda: not any(each["role_is_pinned"] for each in cluster.status()), "the role to be free")


def test_a_target_for_the_gaps_cuts_a_prompt_only_while_a_stream_runs(tiny):
    prompt = random_prompt(500, seed=0)  # in one step, it takes at least 129 ms
    with Cluster(tiny) as cluster:
        cluster.start_proxy(target_itl_ms=90)
        worker = cluster.start_worker("colocated", fault="slow_logged_steps")
        cluster.ready()

        def longest_chunk():
            log_start = len(worker.log)
            assert answers_rightly(cluster, prompt, 2)
            return max(max(json.loads(each)) for each in re.findall(r"chunks: (.*])", worker.log[log_start:]))

        def has_learned_the_prompts_time():
            assert longest_chunk() == len(prompt)
            costs = StepCosts(**cluster.status_of(worker)["costs"]).model()
            return costs.step_s(StepShape.of_chunks([(0, len(prompt))])) > 0.12

        wait_for(has_learned_the_prompts_time, "the cost model to fit")
        stream = cluster.events(cluster.body([1, 2, 3], max_tokens=900, ignore_eos=True))
        next(stream)
        assert longest_chunk() < len(prompt)
        stream.close()


def test_a_profile_has_the_workers_sizes_and_costs(tiny, tmp_path):
    flags = ["--max-model-len", "256", "--max-num-seqs", "3", "--no-enable-prefix-caching"]
    command = Daemon("profile", tiny, "--device", "cpu", *flags, "--output", tmp_path / "profile.json")
    assert command.wait() == 0, command.log
    profile = read_profile(str(tmp_path / "profile.json"))
    assert profile.flags == flags
    assert (profile.max_num_seqs, profile.kv_bytes_per_token, profile.is_gpu) == (3, TOKEN_BYTES, False)
    assert list(profile.costs.products_s) == sorted(profile.costs.products_s)


def plan(tmp_path, *flags):
    write_profile(slow_profile(), tmp_path / "profile.json")
    arguments = ["plan", "--profile", tmp_path / "profile.json", "--json", tmp_path / "plan.json", *flags]
    return subprocess.run(
        [sys.executable, "-m", "p2pkv", *map(str, arguments)], capture_output=True, text=True
    )


def test_a_plan_finds_the_split_that_a_limit_on_gaps_needs_and_gives_its_command(tmp_path):
    workload = "--num-prompts 60 --input-len 1000 --output-len 8 --request-rate 2"
    result = plan(tmp_path, "--gpus", 3, "--goodput", "ttft:1000", "itl:60", *workload.split())
    assert result.returncode == 0, result.stderr
    saved = json.loads((tmp_path / "plan.json").read_text())
    layouts = {each["name"]: each for each in saved["layouts"]}
    assert layouts["2P1D"]["goodput"] > 1.5 * layouts["1P2D"]["goodput"]
    assert 0.7 < layouts["2P1D"]["goodput"] / (2 / 0.24) < 1.2  # a prompt takes two steps of 120 ms
    assert layouts["2P1D"]["goodput"] > 1.5 * layouts["colocated, 512 tokens a step"]["goodput"]
    assert layouts["2P1D"]["at_request_rate"]["attainment"] > 0.9
    assert shlex.split(layouts["2P1D"]["command"])[1:] == [
        *("serve", "org/model", "--max-num-seqs", "32", "--prefill", "2", "--decode", "1")
    ]
    assert layouts[saved["best"]]["command"] in result.stdout
    assert "simulated" in result.stdout
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("limit", "message"), [("tpot:5", "No layout meets"), ("ttft:99000", "at any rate")])
def test_a_plan_names_no_best_if_the_limits_decide_nothing(tmp_path, limit, message):
    command = plan(tmp_path, "--gpus", 1, "--goodput", limit, "--num-prompts", 5, "--output-len", 3)
    assert command.returncode == 1
    assert message in command.stdout
