"""The router on seeded random fleets, against a brute-force statement of its policy."""

import io
import operator
import pickle
import random
from collections import Counter
from contextlib import suppress
from itertools import takewhile

import pytest
from msgspec import structs

from p2pkv.protocol.control import Heartbeat, LinkStatus, WorkerInfo, WorkerStats
from p2pkv.protocol.prefixes import CacheUpdate, PrefixHashes
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.links import LinkPlanner
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import Router

NAMES = [f"w{number}" for number in range(10)]


def random_heartbeat(rng, name, link_density):
    """Values come from short lists, so that ties are common."""
    info = WorkerInfo(
        id=name,
        role=rng.choice(["prefill"] * 4 + ["decode"] * 4 + ["colocated"]),
        pid=1,
        device="cpu",
        metrics_address="m",
        identity=rng.choice([{"tokenizer": "t"}, {"tokenizer": "t"}, {}]),
        vocab_size=9,
        max_model_len=rng.choice([200, 4096, 4096]),
        max_num_seqs=rng.choice([2, 64, 64]),
        block_size=rng.choice([8, 16]),
        blocks_total=rng.choice([24, 512, 512]),
        kv_address="kv",
        prefix_caching=rng.random() < 0.8,
        state_slots_total=rng.choice([0, 0, 0, 8]),
        host_blocks_total=rng.choice([0, 512]),
    )
    stats = WorkerStats(
        queued_prompt_tokens=rng.choice([0, 0, 128, 1024]),
        sequences=rng.choice([0, 0, 1, 8]),
        blocks_in_use=rng.choice([0, 0, 8, 400]),
    )
    links = [LinkStatus(peer, "open" if rng.random() < link_density else "failed", "") for peer in NAMES]
    return Heartbeat(info, stats, links, drain=int(rng.random() < 0.1))


def random_request(rng):
    """Prompts are made of runs of two tokens, so that many share a prefix."""
    tokens = [token for _ in range(6) for token in [rng.choice([1, 1, 2])] * 64]
    return Request(
        id="r",
        prompt=tokens[: rng.choice([3, 64, 130, 192, 384])],
        max_tokens=rng.choice([1, 8, 8, 100, 4000]),
        n=rng.choice([1, 1, 1, 2, 4, 65]),
        stop_strings=rng.choice([None, None, ["x"]]),
        prompt_only=rng.random() < 0.1,
        cache_salt=rng.choice(["", "", "salt"]),
    )


class BruteForceRouter:
    """The policy of docs/fleet.md, applied to every pair of workers. It shares no code with the router."""

    def __init__(self, policy):
        self.policy = policy
        self.heartbeats = {}  # in the order of registration
        self.heard_at = {}
        self.last_chosen = Counter()
        self.last_named = Counter()
        self.prefixes = {}  # the salt and the tokens of the one prefix in each tier of each worker
        self.num_recorded = 0

    def on_message(self, heartbeat, now):
        info = heartbeat.info
        if info.id not in self.heartbeats:
            self.last_chosen[info.id] = 0
            self.last_named[info.id] = 0
            self.prefixes[info.id] = {"device": ("", []), "host": ("", [])}
        self.heartbeats[info.id] = heartbeat
        self.heard_at[info.id] = now

    def pairs(self):
        """Every placement, in the order that decides ties."""
        ready = {name: each for name, each in self.heartbeats.items() if not each.drain}
        pairs = [(name, name) for name, each in ready.items() if each.info.role == "colocated"]
        for name, heartbeat in ready.items():
            for peer in sorted(link.peer for link in heartbeat.links if link.state == "open"):
                if heartbeat.info.role == "prefill" and peer in ready and ready[peer].info.role == "decode":
                    pairs.append((name, peer))
        return pairs

    def can_hold(self, name, request, num_output_tokens, num_copies):
        info = self.heartbeats[name].info
        length = len(request.prompt) + num_output_tokens
        num_shared = len(request.prompt) // info.block_size
        num_own = -(-length // info.block_size) - num_shared
        return (
            request.n <= info.max_num_seqs
            and ("tokenizer" in info.identity or not request.stop_strings)
            and length <= info.max_model_len
            and num_shared + num_copies * num_own <= info.blocks_total
        )

    def fitting_pairs(self, request):
        def fits(prefill, decode):
            if not self.can_hold(prefill, request, 0, 1):
                return False
            if request.prompt_only:
                return self.can_hold(decode, request, 0, 1)
            return self.can_hold(decode, request, request.max_tokens, request.n)

        return [pair for pair in self.pairs() if fits(*pair)]

    def num_held(self, name, request, tiers=("device", "host"), puller=None):
        """The whole blocks, of both workers, that match the prompt without its last token."""
        longest = 0
        for tier in tiers:
            salt, tokens = self.prefixes[name][tier]
            if salt == request.cache_salt:
                matches = map(operator.eq, tokens, request.prompt[:-1])
                longest = max(longest, sum(takewhile(bool, matches)))
        block_size = max(self.heartbeats[each].info.block_size for each in (name, puller or name))
        return longest // block_size * block_size

    def source_for(self, puller, request, in_doubt):
        """The best peer with an open link, or None."""
        sources = [
            name
            for name, heartbeat in self.heartbeats.items()
            if name not in in_doubt
            and self.heartbeats[puller].info.prefix_caching
            and any(link.peer == puller and link.state == "open" for link in heartbeat.links)
            and self.num_held(name, request, puller=puller) > self.num_held(puller, request)
        ]

        def rank(name):
            return -self.num_held(name, request, puller=puller), self.last_named[name]

        return min(sources, key=rank, default=None)

    def cost(self, prefill, decode, request, in_doubt):
        info = self.heartbeats[decode].info
        stats = self.heartbeats[decode].stats
        num_received = len(request.prompt) - self.num_held(decode, request, ["device"])
        blocks = stats.blocks_in_use + num_received // info.block_size + request.n
        share = max(blocks / info.blocks_total, (stats.sequences + request.n) / info.max_num_seqs)

        num_own = self.num_held(prefill, request)
        num_loaded = num_own - self.num_held(prefill, request, ["device"])
        source = self.source_for(prefill, request, in_doubt)
        num_pulled = self.num_held(source, request, puller=prefill) - num_own if source else 0
        num_computed = len(request.prompt) - num_own - num_pulled
        queued = self.heartbeats[prefill].stats.queued_prompt_tokens
        return queued + num_computed + num_loaded // 10 + num_pulled // 8 + 8192 * share

    def choose_and_record(self, request, now, suspects):
        """Returns the two workers and the source, or the status of the refusal."""
        pairs = self.fitting_pairs(request)
        if not pairs:
            return 400 if self.pairs() else 503
        if len(request.prompt) <= self.policy.local_prefill_tokens:
            pairs = [(decode, decode) for _, decode in pairs]
        in_doubt = {name for name in self.heartbeats if name in suspects or now - self.heard_at[name] > 1}

        def rank(pair):
            prefill, decode = pair
            num_in_doubt = sum(name in in_doubt for name in pair)
            cost = self.cost(prefill, decode, request, in_doubt) if self.policy.routing == "load" else 0
            return num_in_doubt, cost, self.last_chosen[decode], self.last_chosen[prefill]

        prefill, decode = min(pairs, key=rank)
        source = self.source_for(prefill, request, in_doubt) if len(self.heartbeats) > 1 else None
        self.num_recorded += 1
        self.last_chosen[prefill] = self.num_recorded
        self.last_chosen[decode] = self.num_recorded
        self.last_named[source] = self.num_recorded
        return prefill, decode, source


class RandomFleet:
    """A real fleet and router, and the brute-force router, which hear the same heartbeats."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0
        self.link_density = self.rng.choice([0.2, 0.6, 1])
        policy = Policy(self.rng.choice(["load", "load", "round-robin"]), self.rng.choice([0, 0, 130]))
        self.fleet = Fleet("x", {}, Policy(role_fallback=False))
        self.router = Router(self.fleet, LinkPlanner(self.fleet), policy)
        self.brute_force = BruteForceRouter(policy)
        for name in self.rng.sample(NAMES, self.rng.randint(1, len(NAMES))):
            self.on_message(random_heartbeat(self.rng, name, self.link_density))

    def on_message(self, heartbeat):
        self.brute_force.on_message(heartbeat, self.now)
        if worker := self.fleet.workers.get(heartbeat.info.id):
            self.fleet.update(worker, heartbeat, self.now)
        else:
            self.fleet.register(heartbeat, self.now)

    def fill_a_tier(self):
        """One tier of one worker forgets what it had, and takes as much of a new prompt as it can."""
        worker = self.rng.choice(list(self.fleet.workers.values()))
        info = worker.info
        tier = self.rng.choice(["device", "host"])
        num_blocks = info.blocks_total if tier == "device" else info.host_blocks_total
        request = random_request(self.rng)
        tokens = request.prompt[: self.rng.choice([72, 136, 384])][: num_blocks * info.block_size]
        if info.prefix_caching:
            names = PrefixHashes(request.cache_salt, tokens).of_blocks(info.block_size)
            worker.index.apply(CacheUpdate(0, tier, names, [], starts_over=True))
            self.brute_force.prefixes[worker.id][tier] = request.cache_salt, tokens

    def change(self):
        """One worker joins, leaves, or changes one thing. Most of the others repeat their heartbeat."""
        self.now += 0.6
        for worker in self.fleet.workers.values():
            if self.rng.random() < 0.7:
                self.on_message(worker.heartbeat)
        name = self.rng.choice(NAMES)
        heartbeat = random_heartbeat(self.rng, name, self.link_density)
        worker = self.fleet.workers.get(name)
        if worker is None:
            self.on_message(heartbeat)
        elif self.rng.random() < 0.3 and len(self.fleet.workers) > 1:
            self.fleet.remove(worker)
            del self.brute_force.heartbeats[name]
        else:
            heartbeat = structs.replace(
                heartbeat, info=structs.replace(worker.info, role=heartbeat.info.role)
            )
            field = self.rng.choice(["info", "stats", "links", "drain"])
            self.on_message(structs.replace(worker.heartbeat, **{field: getattr(heartbeat, field)}))

    def choose_and_record(self, request, suspect_names):
        suspects = [worker for name, worker in self.fleet.workers.items() if name in suspect_names]
        try:
            placement = self.router.choose(request, self.now, suspects)
        except ApiError as error:
            return error.status
        reuse, _ = self.router.record(placement, hands_off=placement.prefill is not placement.decode)
        return placement.prefill.id, placement.decode.id, reuse.source and reuse.source.worker


def test_the_router_chooses_what_a_search_of_every_pair_would():
    outcomes = Counter()
    for seed in range(330):
        world = RandomFleet(seed)
        for step in range(30):
            world.fill_a_tier()
            request = random_request(world.rng)
            suspects = world.rng.sample(NAMES, world.rng.choice([0, 0, 2]))
            expected = world.brute_force.choose_and_record(request, world.now, suspects)
            assert world.choose_and_record(request, suspects) == expected, f"seed {seed}, step {step}"
            assert world.fleet.topology().count_placements() == len(world.brute_force.pairs())
            outcomes[expected if expected in (400, 503) else "placed"] += 1
            outcomes["pulled"] += expected not in (400, 503) and expected[2] is not None
            if world.rng.random() < 0.5:
                world.change()
    assert outcomes["placed"] > 3000
    assert outcomes["pulled"] > 200
    assert outcomes[400] > 500
    assert outcomes[503] > 500


def snapshot(world):
    """All the state of the router, its links and its workers, but for the fleet's cached topology."""

    class WithoutFleet(pickle.Pickler):
        def persistent_id(self, value):
            return "the fleet" if value is world.fleet else None

    state = io.BytesIO()
    WithoutFleet(state).dump([world.router, world.fleet.workers])
    return state.getvalue()


@pytest.mark.parametrize("seed", range(20))
def test_a_query_changes_nothing(seed):
    world = RandomFleet(seed)
    for _ in range(10):
        world.fill_a_tier()
        request = random_request(world.rng)
        before = snapshot(world)
        with suppress(ApiError):
            placement = world.router.choose(request, world.now)
            assert world.router.choose(request, world.now, prefix=placement.prefix) == placement
        for source in world.fleet.workers.values():
            world.router.choose_migration_target(source, request, len(request.prompt))
        assert snapshot(world) == before

        was_placed = world.choose_and_record(request, []) not in (400, 503)
        assert (snapshot(world) != before) == was_placed


def test_a_heartbeat_that_changes_only_the_load_keeps_the_topology():
    world = RandomFleet(seed=0)
    topology = world.fleet.topology()
    for worker in world.fleet.workers.values():
        links = [structs.replace(link, sent_bytes=1 << 20) for link in worker.heartbeat.links]
        world.on_message(structs.replace(worker.heartbeat, stats=WorkerStats(sequences=5), links=links))
    assert world.fleet.topology() is topology
