"""The alerts under promtool, and the dashboard's queries on a Prometheus that scrapes real daemons."""

import json
import math
import subprocess
from contextlib import suppress

import httpx
import pytest

from p2pkv.net.addresses import free_ports
from tests.deploy.containers import tool
from tests.support.checkpoints import random_prompt
from tests.support.cluster import Cluster, wait_for
from tests.support.monitoring import FOLDER, alerts, dashboard_queries

pytestmark = pytest.mark.deploy

# Series in promtool's notation, with one sample a minute for half an hour.
FLAT = "0x30"
RISING = "0+60x30"
HEALTHY = {
    "p2pkv_paths": "1x30",
    'up{job="p2pkv-worker"}': "1x30",
    'p2pkv_requests_total{outcome="stop"}': RISING,
    'p2pkv_requests_total{outcome="error"}': FLAT,
    'p2pkv_refusals_total{status="429"}': FLAT,
    "p2pkv_workers_lost_total": FLAT,
    "p2pkv_role_fallback": FLAT,
    "p2pkv_worker_checksum_mismatches_total": FLAT,
    "p2pkv_worker_copy_violations_total": FLAT,
    "p2pkv_worker_preemptions_total": FLAT,
    'p2pkv_worker_info{device="cuda:0"}': "1x30",
    'p2pkv_link_info{transport="nccl"}': "1x30",
    "p2pkv_link_up": "1x30",
    **{
        f'p2pkv_{name}_seconds_bucket{{le="{edge}"}}': RISING
        for name in ("time_to_first_token", "inter_token_latency")
        for edge in ("0.05", "10", "+Inf")
    },
}
# For each alert, the series that differ from the healthy ones when it should fire.
FAULTS = {
    "P2pkvNoProxy": {"p2pkv_paths": "1x5"},
    "P2pkvNoPath": {"p2pkv_paths": FLAT},
    "P2pkvRequestsFail": {'p2pkv_requests_total{outcome="error"}': "0+2x30"},
    "P2pkvDamagedKv": {"p2pkv_worker_copy_violations_total": "0x20 1x10"},
    "P2pkvRoleFallback": {"p2pkv_role_fallback": "1x30"},
    "P2pkvDaemonDown": {'up{job="p2pkv-worker"}': FLAT},
    "P2pkvWorkerLost": {"p2pkv_workers_lost_total": "0x20 1x10"},
    "P2pkvLinkDown": {"p2pkv_link_up": FLAT},
    "P2pkvSlowTransport": {'p2pkv_link_info{transport="tcp"}': "1x30"},
    "P2pkvOverloaded": {'p2pkv_refusals_total{status="429"}': RISING},
    "P2pkvPoolFull": {"p2pkv_worker_preemptions_total": RISING},
    "P2pkvSlowFirstToken": {'p2pkv_time_to_first_token_seconds_bucket{le="0.05"}': FLAT},
    "P2pkvSlowTokens": {'p2pkv_inter_token_latency_seconds_bucket{le="0.05"}': FLAT},
}

# The ordinary life of links that open on demand. An idle link closes, and its series then goes stale.
LINKS_ON_DEMAND = {
    "p2pkv_paths": "2x20 4 4 2x8",
    'p2pkv_link_up{peer="opening now"}': "_x24 0 0",
    'p2pkv_link_up{peer="closed when idle"}': "_x15 0 1 1 stale",
    'p2pkv_link_up{peer="no longer wanted"}': "_x20 0 stale",
}


def test_each_alert_fires_for_its_fault_alone_and_none_when_all_is_well(tmp_path):
    def case(changes, firing):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": each} for name, each in (HEALTHY | changes).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "25m", "exp_samples": samples}],
        }

    assert FAULTS.keys() == alerts().keys()
    cases = [case({}, []), case(LINKS_ON_DEMAND, [])]
    cases += [case(changes, [name]) for name, changes in FAULTS.items()]
    (tmp_path / "test.yaml").write_text(
        json.dumps({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": cases})
    )
    subprocess.run([tool("promtool"), "check", "rules", FOLDER / "alerts.yaml"], check=True)
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "test.yaml"], check=True)


def test_every_dashboard_query_has_data_and_a_dead_worker_raises_alerts(tiny, tmp_path):
    (port,) = free_ports(1)

    def query(text):
        with suppress(httpx.TransportError):
            response = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": text})
            assert response.status_code in (200, 503), response.text
            return response.json()["data"]["result"] if response.status_code == 200 else []
        return []

    def has_finite_value(text):
        samples = [series["value"] for series in query(text)]
        return any(math.isfinite(float(value)) for _, value in samples)

    with Cluster(tiny, kv_offloading_size=0.01) as cluster:
        cluster.start_proxy(target_ttft_ms=60000)
        cluster.start_worker("prefill")
        decode = cluster.start_worker("decode")
        cluster.ready()
        targets = [f"127.0.0.1:{cluster.port}", *(each["metrics_address"] for each in cluster.status())]
        for target in targets:
            metrics = httpx.get(f"http://{target}/metrics").content
            subprocess.run([tool("promtool"), "check", "metrics"], input=metrics, check=True)
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(FOLDER / "alerts.yaml")],
            "scrape_configs": [{"job_name": "p2pkv", "static_configs": [{"targets": targets}]}],
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        flags = [f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]
        with subprocess.Popen(
            [tool("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
        ) as server:
            try:
                wait_for(lambda: len(query("up == 1")) == 3, "the first scrapes")
                cluster.assert_parity([random_prompt(40, seed) for seed in range(8)], 8)
                for text in dashboard_queries():
                    wait_for(lambda text=text: has_finite_value(text), text, timeout=10)
                cluster.end(decode)
                expected = {"P2pkvRoleFallback", "P2pkvDaemonDown", "P2pkvWorkerLost"}
                wait_for(
                    lambda: expected <= {each["metric"]["alertname"] for each in query("ALERTS")}, "alerts"
                )
            finally:
                server.terminate()
