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
LONG = [pytest.mark.load, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("path", "family", "sizes", "requests", "faults"),
    [
        *(pytest.param(*path.values, None, [1], 60, 4, id=path.id, marks=path.marks) for path in PATHS[:3]),
        pytest.param(("cpu", "tcp"), None, [1], 2000, 50, id="long", marks=LONG),
        pytest.param(("cpu", "tcp"), "granitemoehybrid", [1], 300, 16, id="hybrid", marks=LONG),
        pytest.param(("cpu", "tcp"), None, [2, 1, 2], 300, 16, id="ranks", marks=LONG),
    ],
)
def test_no_token_is_wrong_no_request_lost_and_no_block_leaked(
    tiny, cases, allowed, decode, tmp_path, path, family, sizes, requests, faults
):
    chance, done, flags = random.Random(faults), Counter(), {"num_blocks": 64, "max_num_batched_tokens": 64}
    model, sizes = checkpoints.make(family, tmp_path) if family else tiny, cycle(sizes)
    cases = catalogue(model, allowed, decode) if family else cases
    with Cluster(model, device=path[0], transport=path[1], **flags) as cluster:

        def start(role):
            cluster.start_worker(
                role, fault="slow_steps" * (role == "decode"), tensor_parallel_size=next(sizes)
            )

        # Faults come every second or so, and one request can meet many.
        cluster.start_proxy(heartbeat_timeout=2, max_attempts=20)
        for role in ["prefill", "decode"] * 2:
            start(role)
        cluster.ready()
        with Clients(lambda: cluster, cases, count=12, at_least=requests) as clients:
            for number in range(faults):
                goal = number * requests // faults
                wait_for(lambda goal=goal: clients.answered >= goal, "traffic")
                time.sleep(chance.random())
                role, fault = ["decode", "prefill", "decode"][number % 3], FAULTS[number % 4]
                victim = chance.choice([worker for worker in cluster.workers if worker.args[0] == role])
                if fault in ("freeze", "pause"):
                    victim.send_signal(signal.SIGSTOP)
                    time.sleep(3 if fault == "freeze" else chance.random())
                    victim.send_signal(signal.SIGCONT)
                else:
                    victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                    assert victim.wait() == (-signal.SIGKILL if fault == "kill" else 0)
                    cluster.workers.remove(victim)
                    start(role)
                cluster.ready()
                done[f"{fault} {role}"] += 1
        counts = {name: cluster.metric(f"p2pkv_{name}_total") for name in ("failovers", "moves")}
        print(f"{clients.answered} requests, {dict(done)}, {counts}")
        assert counts["failovers"] > 0 == cluster.total("decode", "prompt_tokens_computed")


def test_a_rolling_restart_behind_two_proxies_fails_no_request(tiny, cases):
    with Cluster(tiny) as one, Cluster(tiny) as other:
        doors = one, other
        one.worker_flags["proxy"] = [f"127.0.0.1:{door.control_port}" for door in doors]
        other.workers = one.workers

        def balance():
            """As a load balancer would, but with a fresher probe."""
            for door in random.sample(doors, 2):
                with suppress(httpx.TransportError):
                    if door.http.get("/ready").status_code == 200:
                        return door
            raise AssertionError("no proxy is ready")

        for door in doors:
            door.start_proxy()
        for role in ["prefill", "decode"] * 2:
            one.start_worker(role, fault="slow_steps" * (role == "decode"))
        one.ready(), other.ready()
        with Clients(balance, cases, count=8) as clients:
            for old in one.workers[:]:
                old.send_signal(signal.SIGTERM)
                assert old.wait() == 0
                one.workers.remove(old)
                one.start_worker(old.args[0], fault="slow_steps" * (old.args[0] == "decode"))
                one.ready(), other.ready()
            assert [door.metric("p2pkv_failovers_total") for door in doors] == [0, 0]
            for door in doors:
                door.proxy.send_signal(signal.SIGTERM)
                assert door.proxy.wait() == 0
                door.start_proxy()
                door.ready()
                wait_for(lambda door=door: door.metric("p2pkv_generated_tokens_total"), "traffic")
        assert clients.answered > 20
