"""Runs one scenario for each seed: traffic and faults, then time to recover, and then the checks.

python -m tests.sim.run FIRST STOP
"""

import itertools
import logging
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

from msgspec import structs

from p2pkv.protocol.control import Drain
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.policy import Policy, Targets
from tests.sim.proxy import Proxy
from tests.sim.worker import TIMEOUT_S, Worker
from tests.sim.world import World
from tests.support.fake_model import VOCAB, expected_tokens, random_request

NUM_REQUESTS = 10
NUM_CONVERSATIONS = 3
MAX_CONVERSATION_TOKENS = 64  # the smallest pool holds this many
START_S = 1  # for the fleet to form
FAULTS_S = 3  # requests and faults begin within this time
DEADLINE_S = 60  # by now every request must have ended, and everything must be free
DEMAND_WINDOW_S = 0.4
REUSE_COUNTERS = (
    "host_tokens", "peer_tokens", "host_copies_failed",
    "pulls_complete", "pulls_short", "pulls_failed", "pulls_late", "pulls_cancelled",
)  # fmt: skip


class Scenario:
    """A fleet, its requests and its faults, all drawn from the world's seed."""

    def __init__(self, world):
        self.world = world
        self.rng = world.rng
        self.workers = []  # the dead ones too
        self.proxies = []
        self.submitted = []  # each request, with its proxy
        self._num_turns_to_come = 0
        self._process_numbers = itertools.count()
        self._migration_faults_left = 3
        kind = self.rng.choice(["attention", "recurrent", "windowed"])
        self._is_recurrent = kind == "recurrent"
        self._window = self.rng.choice([2, 5, 8, 11]) if kind == "windowed" else None
        self._is_balanced = self.rng.random() < 0.4
        self._proxy_addresses = [f"proxy{number}:1" for number in range(self.rng.randint(1, 2))]
        for address in self._proxy_addresses:
            self._start_proxy(address)
        extra_roles = self.rng.choices(["prefill", "prefill", "decode", "decode", "decode", "colocated"], k=2)
        for role in "prefill", "decode", *extra_roles:
            self._start_worker(role)

    def run(self):
        """Returns counts of what happened."""
        self.world.run(START_S)
        self._schedule_requests()
        self._schedule_conversations()
        self._schedule_faults()
        self.world.run(FAULTS_S)
        self._recover()
        self._check_indexes()
        for proxy, request in self.submitted:
            answer = proxy.answers.get(request.id)  # None if its client hung up, or its proxy died
            assert answer in (None, expected_tokens(request)), f"{request.id} has wrong tokens"
        return self._counts()

    def _schedule_requests(self):
        rng = self.rng
        for number in range(NUM_REQUESTS):
            request = random_request(rng, f"r{number}", max_num_seqs=rng.choice([1, 1, 4]), max_tokens=40)
            request = structs.replace(
                request, logprobs=rng.choice([None, 0]), ignore_eos=not request.beams and number % 2 == 0
            )
            if number % 3 == 0:
                request = structs.replace(request, grammar="any")
            if number % 5 < 2:
                request = structs.replace(request, branch_points=[number % 13, number % 29])
                request = structs.replace(request, priority=number % 7 - 3)
            if number % 4 == 1:
                request = structs.replace(request, stop_strings=["abc", "ee"])
            self.world.after(rng.random() ** 2 * (FAULTS_S - 1), partial(self._submit, request))

    def _schedule_conversations(self):
        system_prompt = self.rng.choices(range(VOCAB), k=self.rng.randint(0, 16))
        for _ in range(NUM_CONVERSATIONS):
            self._schedule_turn(system_prompt, self.rng.choice(["", "", "salt"]))

    def _schedule_turn(self, history, cache_salt):
        self._num_turns_to_come += 1
        self.world.after(self.rng.random() ** 2, partial(self._take_turn, history, cache_salt))

    def _take_turn(self, history, cache_salt):
        """Each turn sends the whole history. Now and then it leaves out the end of the last answer."""
        rng = self.rng
        self._num_turns_to_come -= 1
        prompt = history[: len(history) - rng.choice([0, 0, 0, 3])] + rng.choices(
            range(VOCAB), k=rng.randint(1, 6)
        )
        max_tokens = rng.randint(1, 16)
        if len(prompt) + max_tokens > MAX_CONVERSATION_TOKENS:
            return
        name = f"turn{next(self._process_numbers)}"
        request = Request(name, prompt, max_tokens, ignore_eos=True, cache_salt=cache_salt)
        proxy = self._submit(request)
        proxy.on_answer[name] = lambda answer: self._schedule_turn(prompt + answer[0], cache_salt)

    def _schedule_faults(self):
        weights = {
            self._kill: 4,
            self._freeze: 4,
            self._cut: 8,
            self._drain: 20,
            self._hang_up: 4,
            self._restart_proxy: 1,
            self._make_index_stale: 3,
            self._corrupt_pieces: 2,
            self._reset_caches: 1,
        }
        num_faults = self.rng.randint(1, 8)
        for fault in self.rng.choices(list(weights), list(weights.values()), k=num_faults):
            self.world.after(self.rng.uniform(0, FAULTS_S - 0.5), fault)

    def _recover(self):
        while not (self._all_answered() and self._all_free()):
            if self.world.now >= DEADLINE_S:
                assert self._all_answered(), "a request never ended"
                raise AssertionError("blocks or records are not free")
            self._replace_missing_roles()
            self.world.run(0.5)

    def _all_answered(self):
        if self._num_turns_to_come:
            return False
        return all(request.id in proxy.answers for proxy, request in self.submitted if proxy.alive)

    def _check_indexes(self):
        """Whatever was lost or restarted, each proxy must come to know just what each worker holds."""

        def is_true(proxy, worker):
            known = proxy.control_plane.fleet.workers.get(worker.address)
            group = worker.scheduler.kv_cache.groups[0]
            held = [set(pool.cached_hashes()) for pool in (group.cache, group.host) if pool.num_blocks]
            return known is not None and known.index.block_sets() == held

        while not all(
            is_true(proxy, worker)
            for proxy, worker in itertools.product(self.proxies, self.workers)
            if proxy.alive and worker.alive and not worker.has_lied
        ):
            assert self.world.now < DEADLINE_S, "an index differs from its worker's caches"
            self.world.run(0.5)

    def _all_free(self):
        return all(process.is_free() for process in self.workers + self.proxies if process.alive)

    def _counts(self):
        counts = sum((proxy.control_plane.counts() for proxy in self.proxies), Counter())
        for proxy in self.proxies:
            if balancer := proxy.control_plane.balancer:
                counts["role_changes"] += balancer.role_changes.total()
        counts.update(
            answers=sum(bool(proxy.answers.get(request.id)) for proxy, request in self.submitted),
            preemptions=sum(worker.scheduler.counters.preemptions for worker in self.workers),
            late_masks=sum(worker.grammars.times_late for worker in self.workers),
        )
        for worker in self.workers:
            counts.update({name: getattr(worker.scheduler.counters, name) for name in REUSE_COUNTERS})
        return counts

    def _start_proxy(self, address):
        routing = self.rng.choice(["load", "round-robin"])
        max_local_prefill_tokens = self.rng.choice([0, 0, 4])
        policy = Policy(
            routing, max_local_prefill_tokens, TIMEOUT_S, max_attempts=99, failover_timeout_s=DEADLINE_S
        )
        if self._is_balanced:
            ttft_s = self.rng.choice([0.3, 3])
            targets = self.rng.choice([Targets(ttft_s, tpot_s=0.1, itl_s=0.2), Targets(ttft_s, tpot_s=1)])
            policy = replace(policy, routing="load", targets=targets, demand_window_s=DEMAND_WINDOW_S)
        elif self.rng.random() < 0.3:
            policy = replace(policy, role_fallback=False)
        name = f"p{next(self._process_numbers)}"
        self.proxies.append(Proxy(self.world, address, name, policy, self._on_migration))

    def _start_worker(self, role):
        name = f"w{next(self._process_numbers)}"
        self.workers.append(
            Worker(self.world, name, role, self._proxy_addresses, self._is_recurrent, self._window)
        )

    def _replace_missing_roles(self):
        """Do what a supervisor would. Beside a balancer it only sees to it that there is a worker."""
        if self._is_balanced and any(worker.alive for worker in self.workers):
            return
        for role in "prefill", "decode":
            if not any(worker.alive and worker.membership.role == role for worker in self.workers):
                self._start_worker(role)

    def _pick(self, processes):
        """A live one, if there is any."""
        alive = [process for process in processes if process.alive]
        return self.rng.choice(alive or processes)

    def _submit(self, request):
        proxy = self._pick(self.proxies)
        self.submitted.append((proxy, request))
        proxy.do(partial(proxy.submit, request))
        return proxy

    # Faults.

    def _on_migration(self):
        """A migration takes milliseconds, so a fault at a random time would seldom meet one."""
        if self._migration_faults_left and self.rng.random() < 0.3:
            self._migration_faults_left -= 1
            faults = [self._kill, self._freeze, self._cut, self._cut, self._hang_up, self._drain]
            fault = self.rng.choice(faults)
            self.world.after(self.rng.random() ** 3 * 0.1, fault)

    def _hang_up(self):
        proxy = self._pick(self.proxies)
        for request_id in list(proxy.open)[::2]:
            proxy.do(partial(proxy.hang_up, request_id))

    def _kill(self):
        worker = self._pick(self.workers)
        worker.alive = False
        if self.rng.random() < 0.7:
            self.world.after(self.rng.random(), partial(self._start_worker, worker.membership.role))

    def _freeze(self):
        process = self._pick(self.workers + self.proxies)
        process.freeze(self.rng.uniform(0, 2 * TIMEOUT_S))

    def _cut(self):
        worker = self._pick(self.workers)
        other = self._pick(self.workers + self.proxies)
        seconds = self.rng.choice([0.01, 0.1, 0.5, 2 * TIMEOUT_S])
        direction = self.rng.choice(["out", "in", "both"])
        if direction != "in":
            self.world.cut(worker.address, other.address, seconds)
        if direction != "out":
            self.world.cut(other.address, worker.address, seconds)

    def _drain(self):
        busy = [worker for worker in self.workers if worker.alive and worker.scheduler.stats().sequences]
        worker = self._pick(busy or self.workers)
        next_role = self.rng.choice([None, None, "prefill", "decode", "colocated"])
        worker.do(lambda: worker.membership.drain(Drain(next_role), self.world.now))

    def _make_index_stale(self):
        worker = self._pick(self.workers)
        worker.do(worker.forget_blocks_silently)

    def _corrupt_pieces(self):
        self._pick(self.workers).corrupts_pieces_until = self.world.now + self.rng.random()

    def _reset_caches(self):
        proxy = self._pick(self.proxies)
        proxy.do(proxy.reset_caches)

    def _restart_proxy(self):
        proxy = self._pick(self.proxies)
        proxy.alive = False
        self._start_proxy(proxy.address)


def run(seeds):
    """Returns the counts of all scenarios together. A failure names its seed."""
    counts = Counter()
    logging.disable(logging.ERROR)
    try:
        for seed in seeds:
            world = World(seed)
            try:
                counts += Scenario(world).run()
            except Exception as error:
                error.add_note(f"seed {seed}, at {world.now:.3f} s")
                raise
    finally:
        logging.disable(logging.NOTSET)
    return counts


if __name__ == "__main__":
    first, stop = map(int, sys.argv[1:])
    print(dict(run(range(first, stop))))
