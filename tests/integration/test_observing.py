"""What an operator sees of a running fleet: logs, metrics and `status --watch`."""

import json
import re
import signal
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import TOKEN_BYTES, random_prompt
from tests.support.cluster import Cluster, Daemon, wait_for
from tests.support.monitoring import alerts, dashboard_queries

SECRET = "zanzibar"


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny, {"P2PKV_LOG_FORMAT": "json", "P2PKV_LOG_LEVEL": "debug"}) as cluster:
        cluster.start_proxy()
        for role in "prefill", "decode":
            cluster.start_worker(role)
        yield cluster.ready()


def log_lines(daemon, request_id):
    """The daemon's log lines about the prompts of one HTTP request."""
    lines = map(json.loads, daemon.log.splitlines())
    return [line for line in lines if line.get("request", "").startswith(request_id)]


def scrape(address):
    """Each sample's value, by a tuple of its name and its labels' values."""
    families = text_string_to_metric_families(httpx.get(f"http://{address}/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def samples(cluster):
    """Each daemon's samples, by its role."""
    addresses = {"proxy": f"127.0.0.1:{cluster.port}"}
    addresses |= {worker["role"]: worker["metrics_address"] for worker in cluster.idle()}
    return {role: scrape(address) for role, address in addresses.items()}


def stages_timed_once(gains):
    return {
        labels[0]
        for (name, *labels), gain in gains.items()
        if name == "p2pkv_stage_duration_seconds_count" and gain == 1
    }


@pytest.mark.parametrize("stream", [False, True])
def test_every_daemon_logs_a_request_under_the_id_that_its_client_got(cluster, stream):
    body = cluster.body([f"{SECRET} one", f"{SECRET} two"], max_tokens=3, ignore_eos=True, stream=stream)
    response = cluster.http.post("/v1/completions", json=body)
    request = response.headers["x-request-id"]
    assert f'"cmpl-{request}"' in response.text
    cluster.idle()
    proxy, prefill, decode = (log_lines(daemon, request) for daemon in cluster.daemons)
    assert [(line["outcome"], line["output_tokens"]) for line in proxy] == [("length", 3)] * 2
    assert [{"queue_ms", "prefill_ms", "send_ms"} <= line.keys() for line in prefill] == [True] * 2
    assert [("decode_ms" in line, "prefill_ms" in line) for line in decode] == [(True, False)] * 2


def test_no_log_holds_a_client_s_text(cluster):
    dead_end = {"structured_outputs": {"regex": SECRET}, "min_tokens": 30, "max_tokens": 30}
    for fields in dead_end, {"structured_outputs": {"regex": f"({SECRET}"}}, {"x": SECRET}, {"model": SECRET}:
        response = cluster.http.post("/v1/completions", json=cluster.body(SECRET, **fields))
        assert response.status_code in (400, 404)
    cluster.idle()
    assert '"outcome": "rejected"' in cluster.proxy.log
    assert not any(SECRET in daemon.log for daemon in cluster.daemons)


def test_the_log_has_a_refused_field_and_the_clients_own_id(cluster):
    headers = {"X-Request-Id": 'mine "1"'}
    refused = cluster.http.post(
        "/v1/completions", json=cluster.body("a", **{"new\nfield": 1}), headers=headers
    )
    served = cluster.http.post("/v1/completions", json=cluster.body("a", max_tokens=2), headers=headers)
    assert (refused.status_code, served.status_code) == (400, 200)
    cluster.idle()
    lines = [json.loads(line) for line in cluster.proxy.log.splitlines() if "client_request" in line]
    assert [line["client_request"] for line in lines] == ["mine%20%221%22"] * 2
    refusal, ending = lines
    assert (refusal["route"], refusal["field"]) == ("/v1/completions", "new%0Afield")
    assert ending["request"] == served.headers["x-request-id"]


def test_the_metrics_count_each_stage_and_link_and_have_all_that_is_queried(cluster):
    before = samples(cluster)
    cluster.tokens(random_prompt(50, 1), max_tokens=4, structured_outputs={"regex": "[a-z]{20}"})
    after = samples(cluster)
    gains = {role: {key: value - before[role][key] for key, value in after[role].items()} for role in after}
    assert stages_timed_once(gains["proxy"]) == {"tokenize"}
    assert stages_timed_once(gains["prefill"]) == {"grammar", "queue", "prefill", "send"}
    assert stages_timed_once(gains["decode"]) - {"room"} == {"grammar", "expect", "receive", "decode"}

    peer = cluster.status("decode")[0]["id"]
    assert gains["prefill"]["p2pkv_link_sent_bytes_total", peer] == 50 * TOKEN_BYTES
    assert gains["prefill"]["p2pkv_link_busy_seconds_total", peer] > 0
    assert gains["decode"]["p2pkv_worker_steps_total",] == 3
    queried = set(re.findall(r"p2pkv_\w+", " ".join([*dashboard_queries(), *alerts().values()])))
    only_with_targets = {"p2pkv_workers_needed", "p2pkv_role_changes_total"}
    assert queried - only_with_targets <= {name for each in after.values() for name, *_ in each}


def test_a_later_turn_is_counted_by_source_with_its_pull_and_its_fetch(cluster):
    prompt = random_prompt(40, seed=2)
    history = prompt + cluster.tokens(prompt, max_tokens=30, ignore_eos=True)
    before = samples(cluster)
    cluster.tokens(history, max_tokens=2)
    after = samples(cluster)
    gains = {role: {key: value - before[role][key] for key, value in after[role].items()} for role in after}
    sources = "gpu", "host", "peer", "computed"
    # Prefill has the first prompt's two full blocks, and decode has two more.
    assert [gains["prefill"]["p2pkv_worker_prompt_tokens_total", each] for each in sources] == [32, 0, 32, 6]
    assert not any(gains["decode"]["p2pkv_worker_prompt_tokens_total", each] for each in sources)
    assert gains["proxy"]["p2pkv_cached_prompt_tokens_total",] == 64
    assert gains["proxy"]["p2pkv_pulls_named_total",] == 1
    assert gains["prefill"]["p2pkv_worker_pulls_total", "complete"] == 1
    assert "fetch" in stages_timed_once(gains["prefill"])
    peer = cluster.status("prefill")[0]["id"]
    assert gains["decode"]["p2pkv_link_sent_bytes_total", peer] == 32 * TOKEN_BYTES


def test_status_watches_the_fleet_until_it_is_interrupted(cluster):
    watch = ["status", "--watch", "--proxy", f"127.0.0.1:{cluster.control_port}"]
    table = Daemon(*watch)
    as_json = Daemon(*watch, "--json")
    try:
        wait_for(lambda: "output/s" in table.log, "the first table")
        cluster.tokens([5, 6], max_tokens=40, ignore_eos=True)
        wait_for(lambda: re.search(r"decode .* \d+/512 +0 +[1-9]\d* ", table.log), "a rate of tokens")
        wait_for(lambda: as_json.log.count("\n") > 1, "two lines")
    finally:
        for daemon in table, as_json:
            daemon.send_signal(signal.SIGINT)
    assert table.wait() == 0
    assert as_json.wait() == 0
    assert {len(json.loads(line)["workers"]) for line in as_json.log.splitlines()} == {2}


@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_status_fits_a_terminal_of_80_columns(cluster, flags):
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}
    status = Daemon("status", *flags, "--proxy", f"127.0.0.1:{cluster.control_port}", environment=terminal)
    try:
        for worker in cluster.idle():
            row = rf"{worker['id']} +{worker['role']} .* 0/512 "
            wait_for(lambda row=row: re.search(row, status.log), "a row in one piece", timeout=20)
    finally:
        if flags:
            status.send_signal(signal.SIGINT)
        status.wait()


def test_a_colocated_worker_times_the_prompt_apart_and_text_logs_have_the_id(tiny):
    with Cluster(tiny) as cluster:
        reply = cluster.start(0, 0, colocated=1).complete([5, 6], max_tokens=3, ignore_eos=True)
        request = reply["id"].removeprefix("cmpl-")
        cluster.idle()
        pattern = rf"released request={request} attempt=1 queue_ms=\S+ prefill_ms=\S+ decode_ms=\S+\n"
        assert re.search(pattern, cluster.workers[0].log)


def test_a_fatal_error_is_json_too(tiny):
    daemon = Daemon("decode", tiny, "--log-format", "json", "--block-size", 12)
    assert daemon.wait() == 1
    assert "power of two" in json.loads(daemon.log)["message"]


def test_json_logs_switch_off_the_hub_s_progress_bars():
    script = """
from p2pkv.cli.main import app
try:
    app(["serve", "--log-format", "json", "--block-size", "12"])
finally:
    from huggingface_hub.utils import are_progress_bars_disabled
    print(are_progress_bars_disabled())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True\n"
