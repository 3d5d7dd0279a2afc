"""Real daemons under steady mixed traffic, while things go wrong. `make chaos-test` runs the long ones."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle

import httpx
import pytest

from tests.support import checkpoints
from tests.support.cluster import PATHS, Cluster, wait_for
from tests.support.traffic import Clients, catalogue

FAULTS = ["kill", "freeze", "drain", "pause"]
VICTIM_ROLES = ["decode", "prefill", "decode"]
LONG = [pytest.mark.load, pytest.mark.timeout(3600)]


def start_worker(cluster, role, **flags):
    """Decode workers are slowed down, so that each fault finds requests that are still running."""
    cluster.start_worker(role, fault="slow_steps" if role == "decode" else None, **flags)


@pytest.mark.parametrize(
    ("path", "family", "tensor_parallel_sizes", "num_requests", "num_faults"),
    [
        *(pytest.param(*path.values, None, [1], 60, 4, id=path.id, marks=path.marks) for path in PATHS[:3]),
        pytest.param(("cpu", "tcp"), None, [1], 2000, 50, id="long", marks=LONG),
        pytest.param(("cpu", "tcp"), "granitemoehybrid", [1], 300, 16, id="hybrid", marks=LONG),
        pytest.param(("cpu", "tcp"), None, [2, 1, 2], 300, 16, id="ranks", marks=LONG),
    ],
)
def test_no_token_is_wrong_no_request_lost_and_no_block_leaked(
    tiny, cases, allowed, decode, tmp_path, path, family, tensor_parallel_sizes, num_requests, num_faults
):
    device, transport = path
    model = tiny
    if family:
        model = checkpoints.make(family, tmp_path)
        cases = catalogue(model, allowed, decode)
    rng = random.Random(num_faults)
    sizes = cycle(tensor_parallel_sizes)
    injected = Counter()
    with Cluster(
        model, device=device, transport=transport, num_blocks=64, max_num_batched_tokens=64
    ) as cluster:
        # A fault comes about every second, so one request may need many attempts.
        cluster.start_proxy(heartbeat_timeout=2, max_attempts=20)
        for role in ["prefill", "decode"] * 2:
            start_worker(cluster, role, tensor_parallel_size=next(sizes))
        cluster.ready()
        with Clients(lambda: cluster, cases, count=12, at_least=num_requests) as clients:
            for number in range(num_faults):
                goal = number * num_requests // num_faults
                wait_for(lambda goal=goal: clients.answered >= goal, "traffic")
                time.sleep(rng.random())
                role = VICTIM_ROLES[number % len(VICTIM_ROLES)]
                fault = FAULTS[number % len(FAULTS)]
                victim = rng.choice([worker for worker in cluster.workers if worker.args[0] == role])
                if fault in ("freeze", "pause"):  # a freeze outlasts the heartbeat timeout, unlike a pause
                    victim.send_signal(signal.SIGSTOP)
                    time.sleep(3 if fault == "freeze" else rng.random())
                    victim.send_signal(signal.SIGCONT)
                else:
                    victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                    assert victim.wait() == (-signal.SIGKILL if fault == "kill" else 0)
                    cluster.workers.remove(victim)
                    start_worker(cluster, role, tensor_parallel_size=next(sizes))
                cluster.ready()
                injected[f"{fault} {role}"] += 1
        num_failovers = cluster.metric("p2pkv_failovers_total")
        num_migrations = cluster.metric("p2pkv_moves_total")
        print(f"{clients.answered} requests, {num_failovers} failovers, {num_migrations} migrations")
        print(dict(injected))
        assert num_failovers > 0
        assert cluster.total("decode", "prompt_tokens_computed") == 0


def test_a_rolling_restart_behind_two_proxies_fails_no_request(tiny, cases):
    with Cluster(tiny) as first, Cluster(tiny) as second:
        # Each cluster has its own proxy. They share the workers, which the first one starts.
        clusters = [first, second]
        first.worker_flags["proxy"] = [f"127.0.0.1:{cluster.control_port}" for cluster in clusters]
        second.workers = first.workers

        def choose_ready_cluster():
            """Act as a load balancer that probes /ready just before each request."""
            for cluster in random.sample(clusters, 2):
                with suppress(httpx.TransportError):
                    if cluster.http.get("/ready").status_code == 200:
                        return cluster
            raise AssertionError("no proxy is ready")

        for cluster in clusters:
            cluster.start_proxy()
        for role in ["prefill", "decode"] * 2:
            start_worker(first, role)
        first.ready()
        second.ready()
        with Clients(choose_ready_cluster, cases, count=8) as clients:
            for old_worker in list(first.workers):
                old_worker.send_signal(signal.SIGTERM)
                assert old_worker.wait() == 0
                first.workers.remove(old_worker)
                start_worker(first, role=old_worker.args[0])
                first.ready()
                second.ready()
            assert [cluster.metric("p2pkv_failovers_total") for cluster in clusters] == [0, 0]
            for cluster in clusters:
                cluster.proxy.send_signal(signal.SIGTERM)
                assert cluster.proxy.wait() == 0
                cluster.start_proxy()
                cluster.ready()
                wait_for(lambda cluster=cluster: cluster.metric("p2pkv_generated_tokens_total"), "traffic")
        assert clients.answered > 20
