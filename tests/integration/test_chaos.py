"""Real daemons under steady mixed traffic, while things go wrong. `make chaos-test` runs the long ones."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, product

import httpx
import pytest

from tests.support import checkpoints
from tests.support.cluster import PATHS, Cluster, wait_for
from tests.support.traffic import Clients, catalogue, make_conversations

FAULTS = ["kill", "freeze", "drain", "pause"]
VICTIM_ROLES = ["decode", "prefill", "decode"]
FAULTS_PER_RESET = 5  # so that resets meet every kind of fault in turn
# Each role has a worker of each kind. A pool holds 1,024 tokens, and a host tier about 5,600 of the Llama's.
# The traffic soon overflows both.
WORKER_KINDS = [
    {"block_size": 16, "num_blocks": 64, "kv_offloading_size": 0.004},
    {"block_size": 8, "num_blocks": 128},
]
REUSE_COUNTERS = ["device_tokens", "host_tokens", "peer_tokens", "host_copies_failed"]
REUSE_COUNTERS += [f"pulls_{outcome}" for outcome in ("complete", "short", "failed", "late", "cancelled")]
LONG = [pytest.mark.load, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def conversations(tiny):
    return make_conversations(tiny)


@contextmanager
def sharing_workers(model, num_proxies, **worker_flags):
    """A cluster for each proxy. They share their daemons, and the first one starts the workers."""
    with ExitStack() as stack:
        clusters = [stack.enter_context(Cluster(model, **worker_flags)) for _ in range(num_proxies)]
        first, *others = clusters
        first.worker_flags["proxy"] = [f"127.0.0.1:{cluster.control_port}" for cluster in clusters]
        for cluster in others:
            cluster.workers = first.workers
            cluster.daemons = first.daemons
        yield clusters


def start_worker(cluster, role, **flags):
    """Decode workers are slowed down, so that each fault finds requests that are still running."""
    return cluster.start_worker(role, fault="slow_steps" if role == "decode" else None, **flags)


class ReuseTotals:
    """Sums the workers' counters of reuse. A worker that is gone counts as it was last seen."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._last_seen = {}

    def read(self):
        self._last_seen |= {worker["id"]: worker for worker in self._cluster.status()}
        return {name: sum(worker[name] for worker in self._last_seen.values()) for name in REUSE_COUNTERS}


def reset_during_a_fault(cluster):
    """A worker that dies or freezes cannot confirm the reset, and then the reply must say so."""
    response = cluster.http.post("/reset_prefix_cache")
    assert response.status_code == 200 or response.json()["error"]["code"] == "reset_incomplete"


def wait_until_settled(cluster):
    """Wait until nothing is pinned in any tier, and this proxy's index counts what each worker holds."""

    def is_settled(worker):
        num_cached = worker["blocks_cached"] + worker["host_blocks_cached"]
        return worker["host_blocks_in_use"] == 0 and worker["indexed_blocks"] == num_cached

    cluster.idle()
    wait_for(lambda: all(map(is_settled, cluster.status())), "free host tiers and a true index", 30)


@pytest.mark.parametrize(
    ("path", "family", "tensor_parallel_sizes", "num_proxies", "num_requests", "num_faults"),
    [
        *(
            pytest.param(*path.values, None, [1], 1, 60, 4, id=path.id, marks=path.marks)
            for path in PATHS[:3]
        ),
        pytest.param(("cpu", "tcp"), None, [1], 2, 2000, 50, id="long", marks=LONG),
        pytest.param(("cpu", "tcp"), "granitemoehybrid", [1], 1, 300, 16, id="hybrid", marks=LONG),
        pytest.param(("cpu", "tcp"), "qwen3_5_text", [1, 1, 2], 1, 300, 16, id="delta net", marks=LONG),
        pytest.param(("cpu", "tcp"), "gpt_oss", [1, 1, 2], 1, 300, 16, id="windows", marks=LONG),
        pytest.param(("cpu", "tcp"), None, [2, 1, 2], 1, 300, 16, id="ranks", marks=LONG),
    ],
)
def test_no_token_is_wrong_no_request_lost_and_no_block_leaked(
    tiny,
    cases,
    conversations,
    allowed,
    decode,
    tmp_path,
    path,
    family,
    tensor_parallel_sizes,
    num_proxies,
    num_requests,
    num_faults,
):
    device, transport = path
    model = tiny
    if family:
        model = checkpoints.make(family, tmp_path)
        cases = catalogue(model, allowed, decode)
        conversations = make_conversations(model)
    rng = random.Random(num_faults)
    sizes = cycle(tensor_parallel_sizes)
    injected = Counter()
    kinds = {}  # of each worker, which its replacement has too
    resets = []
    flags = {"device": device, "transport": transport, "max_num_batched_tokens": 64}
    with sharing_workers(model, num_proxies, **flags) as clusters, ThreadPoolExecutor() as background:
        first = clusters[0]
        reuse = ReuseTotals(first)

        def add_worker(role, kind):
            worker = start_worker(first, role, tensor_parallel_size=next(sizes), **kind)
            kinds[worker] = kind

        def inject(fault, victim):
            """Signal the victim, and return once it has been replaced or has resumed."""
            if fault in ("freeze", "pause"):  # a freeze outlasts the heartbeat timeout, unlike a pause
                victim.send_signal(signal.SIGSTOP)
                time.sleep(3 if fault == "freeze" else rng.random())
                victim.send_signal(signal.SIGCONT)
            else:
                victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                assert victim.wait() == (-signal.SIGKILL if fault == "kill" else 0)
                first.workers.remove(victim)
                add_worker(victim.args[0], kinds[victim])

        for cluster in clusters:
            # A fault comes about every second, so one request may need many attempts.
            cluster.start_proxy(heartbeat_timeout=2, max_attempts=20)
        for kind, role in product(WORKER_KINDS, ["prefill", "decode"]):
            add_worker(role, kind)
        for cluster in clusters:
            cluster.ready()
        with Clients(lambda: random.choice(clusters), cases, 12, num_requests, conversations) as clients:
            for number in range(num_faults):
                goal = number * num_requests // num_faults
                wait_for(lambda goal=goal: clients.answered >= goal, "traffic")
                time.sleep(rng.random())
                reuse.read()
                role = VICTIM_ROLES[number % len(VICTIM_ROLES)]
                fault = FAULTS[number % len(FAULTS)]
                if number % FAULTS_PER_RESET == 0:
                    resets.append(background.submit(reset_during_a_fault, rng.choice(clusters)))
                inject(fault, rng.choice([worker for worker in first.workers if worker.args[0] == role]))
                for cluster in clusters:
                    cluster.ready()
                injected[f"{fault} {role}"] += 1
            wait_for(lambda: reuse.read()["host_tokens"], "a load from a host tier")
            wait_for(lambda: reuse.read()["peer_tokens"], "a pull from a peer")
        for reset in resets:
            reset.result()
        for cluster in clusters:
            wait_until_settled(cluster)

        num_failovers = sum(cluster.metric("p2pkv_failovers_total") for cluster in clusters)
        num_migrations = sum(cluster.metric("p2pkv_moves_total") for cluster in clusters)
        print(f"{clients.answered} requests, {num_failovers} failovers, {num_migrations} migrations")
        print(dict(injected), f"and {len(resets)} resets")
        print(reuse.read())
        assert num_failovers > 0
        assert reuse.read()["host_copies_failed"] == 0
        # A retry would hide KV that made the logits NaN, but its prefix would have been dropped.
        assert not any(cluster.metric("p2pkv_prefixes_dropped_total") for cluster in clusters)
        assert not any(worker["prompt_tokens_computed"] for worker in first.status("decode"))


def test_a_rolling_restart_behind_two_proxies_fails_no_request(tiny, cases, conversations):
    with sharing_workers(tiny, 2, kv_offloading_size=0.01) as clusters:
        first, second = clusters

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
        with Clients(choose_ready_cluster, cases, count=8, conversations=conversations) as clients:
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
        for cluster in clusters:
            wait_until_settled(cluster)
