"""How the proxy learns what workers hold, and what it tells them to reuse."""

from collections import Counter

import pytest

from p2pkv.cli.fleet_table import fleet_table
from p2pkv.protocol.control import (
    DropPrefix,
    GroupInfo,
    LinkStatus,
    Reserve,
    ResetPrefixCache,
    Submit,
    WorkerStats,
)
from p2pkv.protocol.costs import CostModel
from p2pkv.protocol.prefixes import CacheUpdate, PrefixHashes, PrefixSource
from p2pkv.protocol.requests import Failure, Output
from p2pkv_proxy.core.cache_control import RESET_TIMEOUT_S
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.dispatch.metrics import Metrics
from tests.support.scripted_fleet import FIRST, NOTHING, SECOND, THIRD, ScriptedFleet

TEXT = list(range(1000))
HOST = {"host_blocks_total": 1000}
HYBRID = {
    "other_groups": (GroupInfo("state", 1, blocks_total=4, host_blocks_total=4),),
    "state_slots_total": 4,
}


def pair(prefill=None, decode=None):
    """1P1D with links in both directions. The arguments are fields of each worker's info."""
    return ScriptedFleet().join("p", ["d"], **prefill or {}).join("d", ["p"], **decode or {})


def reuse_of(fleet, prompt, **options):
    """What the worker that computes a new prompt is told."""
    return fleet.send(prompt, **options)[0].order.reuse


def source_of(fleet, prompt, **options):
    source = reuse_of(fleet, prompt, **options).source
    return source and (source.worker, source.num_tokens)


def orders_of(effects, order_type):
    return {worker: order for worker, order in effects.sent if isinstance(order, order_type)}


def indexed_blocks(fleet):
    return {status.info.id: status.describe()["indexed_blocks"] for status in fleet.control_plane.statuses()}


# The index.


def test_a_block_stays_known_until_its_last_copy_goes():
    fleet = pair(prefill=HOST)
    for tier in "device", "host":
        fleet.store("p", TEXT[:80], tier)
    assert indexed_blocks(fleet) == {"p": 20, "d": 0}
    fleet.report("p", CacheUpdate(0, "device", [], fleet.names_of("p", TEXT[:80], start=24)))
    assert reuse_of(fleet, TEXT).num_expected_tokens == 80
    fleet.report("p", CacheUpdate(0, "host", [], fleet.names_of("p", TEXT[:80], start=56)))
    assert reuse_of(fleet, TEXT).num_expected_tokens == 56
    fleet.report("p", CacheUpdate(0, "host", [], [], starts_over=True))
    assert reuse_of(fleet, TEXT).num_expected_tokens == 24


def test_a_lost_report_empties_the_workers_index():
    fleet = pair()
    fleet.store("p", TEXT)
    heartbeat = fleet.worker("p").heartbeat
    fleet.lose_a_report("p")
    fleet.control_plane.heartbeat(heartbeat, fleet.now)
    assert indexed_blocks(fleet) == {"p": 0, "d": 0}


def test_the_index_never_outgrows_the_stated_pools():
    fleet = pair(prefill={"blocks_total": 10})
    fleet.store("p", TEXT)
    fleet.store("p", TEXT, "host")
    fleet.store_snapshot("p", TEXT)  # it has no such group
    assert indexed_blocks(fleet)["p"] == 10


@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize("holder", ["p", "d"])
def test_a_hybrid_models_hit_ends_at_its_last_snapshot(holder, tier):
    fleet = pair(HYBRID | HOST, HYBRID | HOST)
    fleet.store(holder, TEXT[:80], tier)
    assert reuse_of(fleet, TEXT).num_expected_tokens == 0
    for stop in 16, 32, 96:  # the last has no blocks before it
        fleet.store_snapshot(holder, TEXT[:stop], tier)
    assert reuse_of(fleet, TEXT).num_expected_tokens == 32


def test_a_hit_of_a_windowed_model_ends_where_the_whole_window_before_it_is_held():
    windowed = {"other_groups": (GroupInfo("window", num_tokens_to_resume=24, blocks_total=100),)}
    fleet = pair(windowed, windowed)
    fleet.store("p", TEXT[:160])
    for start, stop in (40, 64), (144, 160):
        fleet.report("p", CacheUpdate(1, "device", fleet.names_of("p", TEXT[:stop])[start // 8 :], []))
    assert reuse_of(fleet, TEXT).num_expected_tokens == 64


def test_a_request_with_more_sequences_than_windows_must_fit_their_pool_whole():
    fleet = pair(decode={"blocks_total": 500, "window_blocks_total": 50, "max_windowed_seqs": 2})
    assert fleet.send(TEXT[:800], n=2)
    assert fleet.send(TEXT[:80], n=3)
    with pytest.raises(ApiError, match="in each of 3 sequences"):
        fleet.send(TEXT[:800], n=3)


def test_a_prompt_is_hashed_once_and_only_as_far_as_needed(monkeypatch):
    hashed = []
    compute = PrefixHashes._compute
    monkeypatch.setattr(
        PrefixHashes, "_compute", lambda self, stop: hashed.append(stop) or compute(self, stop)
    )
    ScriptedFleet().join("c", **HOST).open(TEXT)
    pair({"prefix_caching": False}, {"prefix_caching": False}).open(TEXT)
    pair().open(TEXT, score_prompt=True)
    assert hashed == []

    fleet = ScriptedFleet(c0=[], c1=[], c2=[])
    fleet.open(TEXT)
    fleet.report("c0", Output(FIRST, 0, [5]))
    assert fleet.kill("c0").submitted == [SECOND]
    assert hashed == [8]


# Costs.


def test_a_prompt_follows_its_prefix_until_that_workers_queue_is_longer():
    fleet = ScriptedFleet(p0=["d"], p1=["d"], d=[])
    fleet.store("p1", TEXT[:160])
    assert [fleet.open(TEXT[:160] + [1] * 100)[0] for _ in range(3)] == ["p1", "p1", "p0"]


def test_a_salt_hides_a_prefix_from_the_router():
    fleet = ScriptedFleet(p0=["d"], p1=["d"], d=[])
    fleet.store("p1", TEXT)
    assert fleet.open(TEXT, cache_salt="other") == ["p0", "d"]


def test_only_the_tokens_to_compute_join_the_queue_and_they_leave_it_again():
    fleet = pair()
    fleet.store("p", TEXT[:400])
    fleet.store("d", TEXT[:800])
    fleet.open(TEXT)
    assert fleet.worker("p").own_load.prompt_tokens == 200
    fleet.report("p", Output(FIRST, 0, [5]))
    assert fleet.worker("p").queue_cost == 0


@pytest.mark.parametrize("question_len", [1, 200])
@pytest.mark.parametrize("may_pull", [False, True])
def test_a_burst_with_one_popular_prefix_reaches_every_prefill_worker(question_len, may_pull):
    others = ["p1", "p2", "p3"]
    fleet = ScriptedFleet(p0=["d", *others] if may_pull else ["d"], **dict.fromkeys(others, ("d",)), d=[])
    system_prompt = TEXT * 8
    fleet.store("p0", system_prompt)
    chosen = Counter(fleet.open(system_prompt + [number] * question_len)[0] for number in range(64))
    assert chosen.keys() == {"p0", *others}
    assert chosen["p0"] == max(chosen.values())


@pytest.mark.parametrize(("tier", "chosen"), [("device", "d1"), ("host", "d0")])
def test_only_a_decode_workers_device_draws_a_request(tier, chosen):
    fleet = ScriptedFleet(p=["d0", "d1"]).join("d0", **HOST).join("d1", **HOST)
    fleet.store("d1", TEXT, tier)
    assert fleet.open(TEXT) == ["p", chosen]


# Sources.


@pytest.mark.parametrize("routing", ["load", "round-robin"])
def test_a_source_needs_only_the_blocks_after_the_pullers_own_hit(routing):
    fleet = ScriptedFleet(Policy(routing), p=["d"]).join("d", ["p"], **HOST)
    fleet.store("d", TEXT[:300], "host", start=100)
    assert source_of(fleet, TEXT) is None
    fleet.store("p", TEXT[:100])
    assert source_of(fleet, TEXT) == ("d", 296)
    assert fleet.control_plane.counts()["pulls_named"] == 1


def test_a_source_with_a_system_prompt_and_a_later_answer_gives_only_the_system_prompt():
    fleet = pair(decode=HOST)
    fleet.store("d", TEXT[:96])
    fleet.store("d", TEXT, "host", start=400)
    assert source_of(fleet, TEXT) == ("d", 96)


@pytest.mark.parametrize(
    ("sizes", "own", "held", "expected"),
    [((8, 32), 40, 100, 96), ((32, 8), 32, 88, 64), ((32, 8), 32, 56, None), ((8, 12), 0, 60, 48)],
)
def test_a_pull_ends_at_a_block_edge_of_both_workers(sizes, own, held, expected):
    fleet = pair({"block_size": sizes[0]}, {"block_size": sizes[1]})
    fleet.store("p", TEXT[:own])
    fleet.store("d", TEXT[:held])
    submit, reserve = (sent.order for sent in fleet.send(TEXT))
    assert (submit.reuse.source and submit.reuse.source.num_tokens) == expected
    assert submit.reuse.fleet_block_size == reserve.reuse.fleet_block_size == max(sizes)


def test_the_last_token_and_a_scored_prompt_are_computed():
    fleet = pair()
    fleet.store("d", TEXT)
    assert source_of(fleet, TEXT[:80]) == ("d", 72)
    assert source_of(fleet, TEXT[:81]) == ("d", 80)
    for _, order in fleet.send(TEXT, score_prompt=True):
        assert (order.reuse.source, order.reuse.num_expected_tokens) == (None, 0)


def test_equal_sources_take_turns_and_a_quiet_one_is_not_named():
    fleet = ScriptedFleet(p=["d0"], d0=["p"], d1=["p"])
    for name in "d0", "d1":
        fleet.store(name, TEXT)
    assert [source_of(fleet, TEXT)[0] for _ in range(4)] == ["d0", "d1"] * 2
    fleet.now = 2
    fleet.heartbeat("d1")
    assert [source_of(fleet, TEXT)[0] for _ in range(2)] == ["d1"] * 2


def test_a_source_without_a_link_gives_way_and_its_link_is_asked_for_at_once():
    fleet = ScriptedFleet(p0=["d"], p1=[], d=["p0"])
    fleet.store("d", TEXT[:80])
    fleet.store("p1", TEXT[:800])
    assert source_of(fleet, TEXT) == ("d", 80)
    assert fleet.control_plane.counts()["pulls_skipped_no_link"] == 1
    assert "p0" in fleet.receivers["p1"]
    fleet.heartbeat("p1", links=[LinkStatus("p0", "open", "")])
    assert source_of(fleet, TEXT) == ("p1", 800)


@pytest.mark.parametrize(
    ("bytes_per_s", "tokens_per_s", "state_bytes", "timeout_s"),
    [
        (41_000, 400, 0, 3),
        (39_000, 400, 0, None),
        (41_000, 400, 3000, None),
        (0, 400, 0, 3),
        (1, 0, 0, 1.8),
    ],
)
def test_a_pull_is_named_only_if_it_is_quicker(bytes_per_s, tokens_per_s, state_bytes, timeout_s):
    """The pull would move 80,000 bytes and the state. Computing its 800 tokens takes 2 s at 400 a second."""
    info = {"kv_bytes_per_token": 100, "other_groups": (GroupInfo("state", 1, 4, state_bytes),)}
    fleet = pair(info, info)
    for name, peer in ("p", "d"), ("d", "p"):
        links = [LinkStatus(peer, "open", "", bytes_per_s=bytes_per_s)]
        costs = CostModel((1 / tokens_per_s, 2 / tokens_per_s), 0, 0, 0) if tokens_per_s else None
        fleet.heartbeat(name, links=links, costs=costs)
    fleet.store("d", TEXT[:800])
    fleet.store_snapshot("d", TEXT[:800])
    submit, reserve = (sent.order for sent in fleet.send(TEXT[:803]))
    assert submit.reuse.source == (timeout_s and PrefixSource("d", 8, 800, timeout_s))
    assert reserve.reuse.source == (timeout_s and PrefixSource("p", 8, 800, timeout_s))
    assert fleet.control_plane.counts()["pulls_skipped_slower"] == (timeout_s is None)


def test_a_decode_worker_that_computes_a_short_prompt_pulls_too():
    fleet = ScriptedFleet(Policy(local_prefill_tokens=100), p=["d"], d=[])
    fleet.store("p", TEXT)
    assert source_of(fleet, TEXT[:90]) == ("p", 88)


# Failovers.


def lose_decode(fleet, held_by_survivor, **options):
    """d0 dies after 20 tokens that follow a prompt of 100. Returns the orders of the next attempt."""
    assert fleet.open(TEXT[:100], max_tokens=50, **options) == ["p", "d0"]
    for choice in range(options.get("n", 1)):
        fleet.report("d0", Output(FIRST, 0, TEXT[100:120], choice=choice))
    for name, num_tokens in held_by_survivor.items():
        fleet.store(name, TEXT[:num_tokens])
    return orders_of(fleet.kill("d0"), Submit)


@pytest.mark.parametrize("score_prompt", [False, True])
@pytest.mark.parametrize(("holder", "source"), [("d1", None), ("d2", "d2")])
def test_a_failover_stays_on_one_worker_if_that_saves_generated_tokens(holder, source, score_prompt):
    fleet = ScriptedFleet(p=["d0", "d1"], d0=[], d1=[], d2=["d1"])
    fleet.heartbeat("d2", drain=1)
    ((worker, submit),) = lose_decode(fleet, {holder: 120}, score_prompt=score_prompt).items()
    assert (worker, submit.decode) == ("d1", None)
    assert submit.resume[0].tokens == TEXT[100:120]
    assert submit.reuse.num_expected_tokens == 100
    assert submit.reuse.source == (source and PrefixSource(source, 8, 112, 1.112))
    assert fleet.control_plane.counts()["local_prefills"] == 0


@pytest.mark.parametrize(("held", "options"), [(96, {}), (120, {"n": 2})])
def test_any_other_failover_rebuilds_the_prompt_on_prefill(held, options):
    fleet = ScriptedFleet(p=["d0", "d1"], d0=[], d1=["p"])
    submit = lose_decode(fleet, {"d1": held}, **options)["p"]
    assert submit.decode == "d1"
    assert (submit.reuse.source.worker, submit.reuse.source.num_tokens) == ("d1", 96)


def test_a_worker_that_has_just_failed_a_request_is_not_its_source():
    fleet = ScriptedFleet(c0=["c1"], c1=[])
    fleet.open(TEXT)
    fleet.store("c0", TEXT)
    assert orders_of(fleet.report("c0", Failure(FIRST, "unlucky")), Submit)["c1"].reuse.source is None


# The keeper.


def keeper_of(fleet, prompt, **options):
    (keeper,) = [worker for worker, order in fleet.send(prompt, **options) if order.reuse.offloads_prompt]
    return keeper


def test_the_only_host_tier_keeps_the_prompt():
    assert keeper_of(pair(prefill=HOST), TEXT) == "p"
    assert keeper_of(pair(decode=HOST), TEXT) == "d"
    fleet = pair(HOST, HOST)
    assert [keeper_of(fleet, TEXT, max_tokens=1) for _ in range(2)] == ["p"] * 2


def test_new_conversations_rotate_by_size_despite_a_shared_system_prompt():
    fleet = pair(HOST, {"host_blocks_total": 3000})
    fleet.store("p", TEXT[:200], "host")
    fleet.store("d", TEXT[:8], "host")
    keepers = Counter(keeper_of(fleet, TEXT[:200] + [number] * 4000) for number in range(40))
    assert keepers == {"p": pytest.approx(10, abs=1), "d": pytest.approx(30, abs=1)}


@pytest.mark.parametrize(("holder", "other"), [("p", "d"), ("d", "p")])
def test_a_conversation_stays_with_the_host_tier_that_has_its_history(holder, other):
    fleet = pair(HOST, HOST)
    fleet.store(holder, TEXT[:600], "host")
    fleet.store(other, TEXT[:200], "host")
    fleet.store(other, TEXT, "device")
    assert {keeper_of(fleet, TEXT) for _ in range(4)} == {holder}


def test_a_tier_with_the_system_prompt_and_a_long_answer_does_not_seem_to_hold_the_conversation():
    fleet = pair(HOST, HOST)
    fleet.store("p", TEXT[:400], "host")
    fleet.store("d", TEXT[:200], "host")
    fleet.store("d", TEXT, "host", start=400)
    assert fleet.control_plane.fleet.workers["d"].index.host_stop(PrefixHashes("", TEXT), 1000) == 200


def test_prefill_keeps_the_prompts_of_a_hybrid_model_if_it_can():
    fleet = pair(HOST | HYBRID, HOST | HYBRID)
    assert {keeper_of(fleet, [number] * 100) for number in range(4)} == {"p"}
    assert keeper_of(pair(HYBRID, HOST | HYBRID), TEXT) == "d"


def test_a_new_host_tier_starts_level_with_the_others():
    fleet = ScriptedFleet().join("p", ["d0", "d1"], **HOST).join("d0", **HOST)
    for _ in range(20):
        fleet.open(TEXT)
    fleet.heartbeat("d0", drain=1)
    fleet.join("d1", **HOST)
    assert Counter(keeper_of(fleet, TEXT) for _ in range(10)) == {"p": 5, "d1": 5}


@pytest.mark.parametrize(
    ("prefill", "decode", "gives_up"), [(HOST, {}, True), ({}, HOST, False), ({}, {}, False)]
)
def test_a_source_gives_up_its_host_copy_only_to_another_keeper(prefill, decode, gives_up):
    fleet = pair(prefill, decode)
    fleet.store("d", TEXT)
    assert reuse_of(fleet, TEXT).source.gives_up_host_copy == gives_up


# Damaged KV.


@pytest.fixture
def warm():
    """A request has two tokens from d0, and every worker holds its prompt."""
    fleet = ScriptedFleet(Policy(max_attempts=2), p0=["d0"], p1=["d1"], d0=["p1"], d1=["p1"])
    fleet.open(TEXT)
    for name in "p0", "d0", "d1":
        fleet.store(name, TEXT)
    fleet.report("p0", Output(FIRST, 0, [5, 6]))
    return fleet


def assert_drops_and_then_reuses_nothing(effects, attempt_id):
    orders = [order for _, order in effects.sent if isinstance(order, DropPrefix | Submit | Reserve)]
    *drops, submit, reserve = orders
    assert orders_of(effects, DropPrefix).keys() == {"p0", "p1", "d0", "d1"}
    assert drops == [DropPrefix([*TEXT, 5, 6])] * 4
    assert submit.request.id == attempt_id
    for order in submit, reserve:
        assert (order.reuse.enabled, order.reuse.source, order.reuse.num_expected_tokens) == (False, None, 0)


@pytest.mark.parametrize("reporter", ["p0", "d0"])
def test_a_tainted_prefix_is_dropped_everywhere_once(warm, reporter):
    failure = Failure(FIRST, "a bad checksum", unrelated=True, tainted=True)
    assert_drops_and_then_reuses_nothing(warm.report(reporter, failure), SECOND)
    assert warm.report("d0", failure) == NOTHING
    decode = next(name for name in ("d0", "d1") if warm.worker(name).num_attempts)
    effects = warm.report(decode, Failure(SECOND, "not finite", tainted=True))
    assert effects.submitted == [THIRD]  # the unrelated failure cost no attempt
    assert not any(order.reuse.enabled for order in orders_of(effects, Submit | Reserve).values())
    assert warm.control_plane.counts()["prefixes_dropped"] == 1


def test_a_taint_that_is_heard_after_the_retry_began_starts_that_retry_over(warm):
    assert warm.report("d0", Failure(FIRST, "the KV transfer failed")).submitted == [SECOND]
    effects = warm.report("p0", Failure(FIRST, "not finite", tainted=True))
    assert_drops_and_then_reuses_nothing(effects, THIRD)


def test_a_prefix_is_dropped_even_if_its_request_has_no_attempt_left():
    fleet = ScriptedFleet(Policy(max_attempts=1), c=[])
    fleet.open(TEXT, cache_salt="salt")
    effects = fleet.report("c", Failure(FIRST, "not finite", tainted=True))
    assert orders_of(effects, DropPrefix) == {"c": DropPrefix(TEXT, "salt")}
    assert effects.error_codes == ["attempts_exhausted"]


def test_a_tainted_migration_leaves_the_request_running_and_the_next_one_reuses_nothing():
    fleet = ScriptedFleet(c0=["c1"], c1=[])
    fleet.open()
    fleet.report("c0", Output(FIRST, 0, [5]))
    fleet.heartbeat("c0", drain=1)
    assert orders_of(fleet.wait(0.25), Reserve)["c1"].reuse.fleet_block_size == 8
    assert fleet.report("c1", Failure(SECOND, "a bad checksum", tainted=True)).submitted == []
    assert not orders_of(fleet.wait(1), Reserve)["c1"].reuse.enabled


# Resets.


@pytest.fixture
def resetting():
    """A reset that p has confirmed, and d has not."""
    fleet = pair()
    fleet.reset_id = fleet.control_plane.caches.begin_reset(fleet.now)
    assert fleet.take_effects().sent == [(name, ResetPrefixCache(fleet.reset_id)) for name in "pd"]
    assert fleet.report("p", fleet.reset_id) == NOTHING
    return fleet


def test_a_reset_ends_when_the_last_worker_confirms_it(resetting):
    assert resetting.report("p", resetting.reset_id) == NOTHING
    assert resetting.kill("p") == NOTHING
    assert resetting.report("d", resetting.reset_id).resets == [None]
    assert resetting.wait(RESET_TIMEOUT_S) == NOTHING


def test_a_reset_names_a_worker_that_is_lost(resetting):
    (error,) = resetting.kill("d").resets
    assert error.status == 503
    assert error.message.startswith("d died before")


def test_a_reset_names_a_worker_that_never_confirms_it(resetting):
    assert resetting.pause_proxy(100) == NOTHING
    (error,) = resetting.wait(RESET_TIMEOUT_S).resets
    assert error.status == 503
    assert error.message.startswith("d did not confirm")
    assert resetting.report("d", resetting.reset_id) == NOTHING


def test_a_reset_with_no_workers_is_not_a_success():
    with pytest.raises(ApiError, match="no worker has joined"):
        ScriptedFleet().control_plane.caches.begin_reset(0)


# What an operator sees.


def test_the_metrics_count_the_index_and_the_pulls():
    fleet = pair(decode=HOST)
    fleet.store("d", TEXT[:80], "host")
    fleet.open(TEXT)
    registry = Metrics(fleet.control_plane).registry
    assert registry.get_sample_value("p2pkv_indexed_blocks", {"tier": "host"}) == 10
    assert registry.get_sample_value("p2pkv_indexed_blocks", {"tier": "device"}) == 0
    assert registry.get_sample_value("p2pkv_pulls_named_total") == 1
    assert registry.get_sample_value("p2pkv_prefixes_dropped_total") == 0


@pytest.mark.parametrize("decode", [HOST, {}])
def test_the_table_shows_host_tiers_only_if_there_is_one(decode):
    fleet = pair(decode=decode)
    fleet.heartbeat("d", stats=WorkerStats(host_blocks_cached=250))
    table = fleet_table(200, {status.info.id: status for status in fleet.control_plane.statuses()})
    cells = {column.header: [str(cell) for cell in column.cells] for column in table.columns}
    assert cells.get("host tier") == (["", "25%"] if decode else None)
