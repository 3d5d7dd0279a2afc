"""Two vLLM servers behind vllm-router, against a third that has no connector. See docs/vllm.md."""

import json
import math
import random
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from p2pkv.net.addresses import free_ports
from tests.support.cluster import at_once, wait_for
from tests.vllm import servers
from tests.vllm.servers import BLOCK_BYTES, BLOCK_SIZE, MODEL

pytestmark = [
    pytest.mark.skipif(not servers.VENV, reason="needs VLLM_VENV; see docs/vllm.md"),
    pytest.mark.timeout(900),
]

RECEIVED = "p2pkv_kv_received_bytes_total"
SENT = "p2pkv_kv_sent_bytes_total"
COMPUTED = "vllm:prompt_tokens_by_source_total/local_compute"


def random_prompt(num_tokens, seed):
    return random.Random(seed).choices(range(300, 20000), k=num_tokens)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    logs = tmp_path_factory.mktemp("vllm")
    kv_port, claim_port = free_ports(2)
    with ExitStack() as stack:

        def kill_at_exit(server):
            stack.callback(server.kill)
            return server

        def start_prefill(name, **transfer_config):
            transfer_config["kv_connector_extra_config"] = {"claim_port": claim_port, "hold_timeout": 20}
            return kill_at_exit(servers.start_vllm(logs / name, kv_port=kv_port, **transfer_config))

        prefill = start_prefill("prefill.log", kv_role="kv_producer")
        decode = kill_at_exit(servers.start_vllm(logs / "decode.log", kv_role="kv_consumer", kv_port=0))
        reference = kill_at_exit(servers.start_vllm(logs / "reference.log"))
        for server in prefill, decode, reference:
            server.wait_until_ready()
        router = kill_at_exit(servers.start_router(logs / "router.log", prefill, decode))
        router.wait_until_ready()
        yield SimpleNamespace(
            prefill=prefill, decode=decode, reference=reference, router=router, start_prefill=start_prefill
        )


@pytest.fixture
def grew_by(fleet):
    """A function that waits for a server's counter to grow by an amount, and says if that was exact.

    Growth counts from the start of the test. At its end, the fixture waits for both pools to be idle.
    """
    before = {server: server.metrics() for server in (fleet.prefill, fleet.decode)}

    def grew_by(server, name, amount):
        def growth():
            return server.metrics()[name] - (before[server][name] if server in before else 0)

        wait_for(lambda: growth() >= amount, f"{name} to grow by {amount}")
        return growth() == amount

    yield grew_by
    wait_for(lambda: fleet.prefill.is_idle() and fleet.decode.is_idle(), "both pools to be idle")


def fails(server, prompt, params, reason, **fields):
    """Whether the request fails, and the server logs this reason for it."""
    count_before = server.log().count(reason)
    status = server.post(prompt, kv_transfer_params=params, **fields).status_code
    wait_for(lambda: server.log().count(reason) > count_before, f"{reason!r} in the log", timeout=10)
    return status == 500


def test_the_router_gives_one_servers_output_and_the_kv_comes_through_p2pkv(fleet, grew_by):
    lengths = [1, 2, BLOCK_SIZE, BLOCK_SIZE + 1, BLOCK_SIZE + 2, 100, 600]
    for length in lengths:
        prompt = random_prompt(length, seed=length)
        assert fleet.router.complete(prompt, max_tokens=16) == fleet.reference.complete(prompt, max_tokens=16)
    num_blocks = sum(math.ceil((length - 1) / BLOCK_SIZE) for length in lengths)
    assert grew_by(fleet.decode, RECEIVED, num_blocks * BLOCK_BYTES)
    assert grew_by(fleet.prefill, SENT, num_blocks * BLOCK_BYTES)
    assert grew_by(fleet.decode, "p2pkv_loads_total/loaded", len(lengths) - 1)
    assert grew_by(fleet.decode, COMPUTED, len(lengths))  # each prompt's last token


def test_a_streamed_chat_matches(fleet, grew_by):
    messages = [{"role": "user", "content": "My cat is called Turnip. What is my cat called?"}]
    body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 24}
    whole = httpx.post(f"{fleet.reference.url}/v1/chat/completions", json=body, timeout=120).json()
    stream = httpx.post(f"{fleet.router.url}/v1/chat/completions", json=body | {"stream": True}, timeout=120)
    lines = [line for line in stream.text.splitlines() if line.startswith("data: {")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    assert text == whole["choices"][0]["message"]["content"]
    assert "Turnip" in text
    assert grew_by(fleet.decode, "p2pkv_loads_total/loaded", 1)


def test_concurrent_requests_each_get_their_own_kv(fleet, grew_by):
    prompts = [random_prompt(40 + 9 * index, seed=f"concurrent {index}") for index in range(8)]
    assert at_once(fleet.router.complete, prompts) == at_once(fleet.reference.complete, prompts)
    assert grew_by(fleet.decode, "p2pkv_loads_total/loaded", len(prompts))


def test_cached_blocks_are_not_sent_and_a_full_hit_releases_the_sender(fleet, grew_by):
    prompt = random_prompt(4 * BLOCK_SIZE + 1, seed="cached")
    for prefix in prompt[: 2 * BLOCK_SIZE + 1], prompt, prompt:
        assert fleet.router.complete(prefix) == fleet.reference.complete(prefix)
    assert grew_by(fleet.decode, RECEIVED, 4 * BLOCK_BYTES)
    assert grew_by(fleet.prefill, "p2pkv_holds_total/sent", 2)
    assert grew_by(fleet.prefill, "p2pkv_holds_total/released", 1)


def test_the_samples_of_a_request_share_one_transfer(fleet, grew_by):
    prompt = random_prompt(2 * BLOCK_SIZE + 1, seed="samples")
    fields = {"n": 4, "temperature": 1, "seed": 7}
    assert fleet.router.complete(prompt, **fields) == fleet.reference.complete(prompt, **fields)
    assert grew_by(fleet.decode, RECEIVED, 2 * BLOCK_BYTES)
    assert grew_by(fleet.decode, COMPUTED, 4)
    wait_for(fleet.prefill.is_idle, "the prefill pool to be idle")
    assert grew_by(fleet.prefill, "p2pkv_holds_total/expired", 0)


def test_a_list_of_prompts_is_refused_and_only_its_first_is_held(fleet, grew_by):
    prompts = [random_prompt(30, seed=f"listed {index}") for index in range(3)]
    assert fleet.router.post(prompts).status_code == 500
    assert "only the first has a ticket" in fleet.decode.log()
    wait_for(fleet.prefill.is_idle, "the prefill pool to be idle")
    assert grew_by(fleet.prefill, "p2pkv_holds_total/expired", 0)


def test_a_ticket_works_once_and_only_unaltered(fleet, grew_by):
    prompt = random_prompt(50, seed="once")
    params = fleet.prefill.prefill(prompt)
    ticket = params["p2pkv_ticket"]
    altered = ticket[:40] + ("B" if ticket[40] == "A" else "A") + ticket[41:]
    assert fails(fleet.decode, prompt, params | {"p2pkv_ticket": altered}, "the ticket was altered")
    assert fails(fleet.decode, prompt, {"do_remote_prefill": True}, "has no ticket")
    assert grew_by(fleet.decode, RECEIVED, 0)
    assert fleet.decode.complete(prompt, kv_transfer_params=params) == fleet.reference.complete(prompt)
    assert fails(fleet.decode, prompt, params, "the ticket was already used")
    assert grew_by(fleet.decode, "p2pkv_loads_total/refused", 3)
    assert grew_by(fleet.decode, RECEIVED, 2 * BLOCK_BYTES)


def test_a_ticket_for_another_prompt_or_salt_loads_nothing(fleet, grew_by):
    prompt = random_prompt(70, seed="meant")
    other = random_prompt(70, seed="other")
    assert fails(fleet.decode, other, fleet.prefill.prefill(prompt), "another prompt")
    assert fails(fleet.decode, prompt, fleet.prefill.prefill(prompt), "another prompt", cache_salt="salt")
    assert grew_by(fleet.prefill, "p2pkv_holds_total/released", 2)
    assert grew_by(fleet.decode, RECEIVED, 0)
    assert fleet.decode.complete(other) == fleet.reference.complete(other)


def test_a_request_for_the_other_role_fails(fleet, grew_by):
    prompt = random_prompt(10, seed="role")
    assert fails(fleet.decode, prompt, {"do_remote_decode": True}, "kv_role is kv_consumer")
    assert fails(fleet.prefill, prompt, {"do_remote_prefill": True}, "kv_role is kv_producer")


def test_a_request_that_decode_rejects_releases_the_sender(fleet, grew_by):
    prompt = random_prompt(50, seed="rejected")
    params = fleet.prefill.prefill(prompt)
    assert fleet.decode.post(prompt, kv_transfer_params=params, model="another").status_code == 404
    assert grew_by(fleet.prefill, "p2pkv_holds_total/released", 1)


def test_unclaimed_blocks_expire_on_an_idle_server(fleet, grew_by):
    prompt = random_prompt(50, seed="expired")
    params = fleet.prefill.prefill(prompt)
    wait_for(lambda: not fleet.prefill.is_idle(), "the blocks to show as held")
    assert grew_by(fleet.prefill, "p2pkv_holds_total/expired", 1)
    assert fails(fleet.decode, prompt, params, "the ticket expired")
    assert grew_by(fleet.decode, RECEIVED, 0)


def test_a_client_that_leaves_during_a_load_leaks_nothing(fleet, grew_by):
    prompt = random_prompt(50, seed="left")
    params = fleet.prefill.prefill(prompt)
    fleet.prefill.signal(signal.SIGSTOP)
    try:
        with pytest.raises(httpx.ReadTimeout):
            fleet.decode.post(prompt, timeout=2, kv_transfer_params=params)
        wait_for(lambda: not fleet.decode.metrics()["vllm:num_requests_waiting"], "the abort")
    finally:
        fleet.prefill.signal(signal.SIGCONT)
    assert grew_by(fleet.prefill, "p2pkv_holds_total/sent", 1)
    assert fleet.decode.complete(prompt) == fleet.reference.complete(prompt)


def test_a_dead_sender_fails_its_request_and_its_successor_serves(fleet, grew_by):
    prompt = random_prompt(50, seed="dead")
    params = fleet.prefill.prefill(prompt)
    fleet.prefill.kill()
    assert fails(fleet.decode, prompt, params, "could not load")
    assert grew_by(fleet.decode, "p2pkv_loads_total/failed", 1)

    fleet.prefill = fleet.start_prefill(
        "successor.log", kv_role="kv_both", kv_load_failure_policy="recompute"
    )
    fleet.prefill.wait_until_ready()
    params = fleet.prefill.prefill(prompt)
    assert fleet.decode.complete(prompt, kv_transfer_params=params) == fleet.reference.complete(prompt)
    assert grew_by(fleet.decode, RECEIVED, 2 * BLOCK_BYTES)

    # Under the successor's policy, a failed load is computed instead.
    prompt = random_prompt(50, seed="recomputed")
    unsigned = {"do_remote_prefill": True}
    assert fleet.prefill.complete(prompt, kv_transfer_params=unsigned) == fleet.reference.complete(prompt)
    assert grew_by(fleet.prefill, "p2pkv_loads_total/refused", 1)
