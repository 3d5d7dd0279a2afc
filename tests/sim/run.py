"""One seed's story: traffic and faults, then healing, and then every promise is checked.

python -m tests.sim.run FIRST STOP
"""

import itertools
import logging
import sys
from collections import Counter
from functools import partial

from msgspec import structs

from p2pkv.protocol.control import Drain
from p2pkv_proxy.core.policy import Policy
from tests.sim.engine import engines_in
from tests.sim.proxy import Proxy
from tests.sim.worker import TIMEOUT_S, Worker
from tests.sim.world import World
from tests.support.fake_model import expected_tokens, random_request

REQUESTS, TROUBLE_S, HEALING_S = 12, 3, 60


class Story:
    def __init__(self, world):
        self.world, self.rng, self._names = world, world.rng, itertools.count()
        self.workers, self.proxies, self.asked, self._upsets = [], [], [], 3
        self._recurrent = self.rng.random() < 0.5
        self._addresses = [f"proxy{number}:1" for number in range(self.rng.randint(1, 2))]
        for address in self._addresses:
            self._start_proxy(address)
        for role in (
            "prefill",
            "decode",
            *self.rng.choices(["prefill", "decode", "decode", "decode", "colocated"], k=2),
        ):
            self._start_worker(role)

    def tell(self):
        world, rng = self.world, self.rng
        world.run(1)
        for number in range(REQUESTS):
            request = random_request(rng, f"r{number}", max_num_seqs=rng.choice([1, 1, 4]), max_tokens=40)
            request = structs.replace(
                request, logprobs=rng.choice([None, 0]), ignore_eos=not request.beams and number % 2 == 0
            )
            if number % 3 == 0:
                request = structs.replace(request, grammar="any")
            if number % 4 == 1:
                request = structs.replace(request, stop_strings=["abc", "ee"])
            world.after(rng.random() ** 2 * (TROUBLE_S - 1), partial(self._ask, request))
        faults = [self._kill, self._freeze, self._cut, self._cut, *[self._drain] * 3, self._hang_up]
        for fault in rng.choices(
            [*faults, self._restart_proxy], [4] * len(faults) + [1], k=rng.randint(1, 8)
        ):
            world.after(rng.uniform(0, TROUBLE_S - 0.5), fault)
        world.run(TROUBLE_S)
        while not (self._answered() and self._free()):
            assert world.now < HEALING_S, (
                "blocks or books are not free" if self._answered() else "a request never ended"
            )
            self._staff()
            world.run(0.5)
        for proxy, request in self.asked:
            assert proxy.answers.get(request.id) in (None, expected_tokens(request)), (
                f"{request.id} has wrong tokens"
            )
        seen = sum((proxy.hub.tracker.counts for proxy in self.proxies), Counter())
        seen.update(answers=sum(bool(proxy.answers.get(request.id)) for proxy, request in self.asked))
        seen.update(preemptions=sum(worker.scheduler.counters.preemptions for worker in self.workers))
        seen.update(late_masks=sum(worker.grammars.times_late for worker in self.workers))
        return seen

    def _answered(self):
        return all(request.id in proxy.answers for proxy, request in self.asked if proxy.alive)

    def _free(self):
        return all(each.is_free() for each in self.workers + self.proxies if each.alive)

    def _start_proxy(self, address):
        routing, local = self.rng.choice(["load", "round-robin"]), self.rng.choice([0, 0, 4])
        policy = Policy(routing, local, TIMEOUT_S, max_attempts=99, failover_timeout_s=HEALING_S)
        self.proxies.append(Proxy(self.world, address, f"p{next(self._names)}", policy, self._upset_a_move))

    def _start_worker(self, role):
        name = f"w{next(self._names)}"
        self.workers.append(Worker(self.world, name, role, self._addresses, self._recurrent))

    def _staff(self):
        """As a supervisor would, see that each role has a worker."""
        for role in "prefill", "decode":
            if not any(worker.alive and worker.membership.role == role for worker in self.workers):
                self._start_worker(role)

    def _any(self, processes):
        return self.rng.choice([each for each in processes if each.alive] or processes)

    def _ask(self, request):
        proxy = self._any(self.proxies)
        self.asked.append((proxy, request))
        proxy.do(partial(proxy.submit, request))

    # Faults.

    def _upset_a_move(self):
        """A move takes milliseconds, so a fault at a random time would seldom meet one."""
        if self._upsets and self.rng.random() < 0.3:
            self._upsets -= 1
            fault = self.rng.choice(
                [self._kill, self._freeze, self._cut, self._cut, self._hang_up, self._drain]
            )
            self.world.after(self.rng.random() ** 3 * 0.1, fault)

    def _hang_up(self):
        proxy = self._any(self.proxies)
        for request in list(proxy.open)[::2]:
            proxy.do(partial(proxy.hang_up, request))

    def _kill(self):
        worker = self._any(self.workers)
        worker.alive = False
        if self.rng.random() < 0.7:
            self.world.after(self.rng.random(), partial(self._start_worker, worker.membership.role))

    def _freeze(self):
        self._any(self.workers + self.proxies).freeze(self.rng.uniform(0, 2 * TIMEOUT_S))

    def _cut(self):
        ends = self._any(self.workers).address, self._any(self.workers + self.proxies).address
        seconds = self.rng.choice([0.01, 0.1, 0.5, 2 * TIMEOUT_S])
        for source, target in self.rng.choice([[ends], [ends[::-1]], [ends, ends[::-1]]]):
            self.world.cut(source, target, seconds)

    def _drain(self):
        running = [worker for worker in self.workers if worker.alive and worker.scheduler.stats().sequences]
        worker, role = (
            self._any(running or self.workers),
            self.rng.choice([None, None, "prefill", "decode", "colocated"]),
        )
        worker.do(lambda: worker.membership.drain(Drain(role), self.world.now))

    def _restart_proxy(self):
        proxy = self._any(self.proxies)
        proxy.alive = False
        self._start_proxy(proxy.address)


def run(seeds):
    """What happened in all of them together. A broken promise names its seed."""
    seen = Counter()
    logging.disable(logging.ERROR)
    try:
        for seed in seeds:
            with engines_in(world := World(seed)):
                try:
                    seen += Story(world).tell()
                except Exception as error:
                    error.add_note(f"seed {seed}, at {world.now:.3f} s")
                    raise
    finally:
        logging.disable(logging.NOTSET)
    return seen


if __name__ == "__main__":
    print(dict(run(range(int(sys.argv[1]), int(sys.argv[2])))))
