"""The balancer and the router with targets, on the planner's simulated fleets."""

import random
from collections import Counter, deque
from functools import partial
from itertools import pairwise

import pytest

from p2pkv.bench.serve.prompts import TokenPrompt
from p2pkv.planner.profile import read_profile
from p2pkv.planner.replay import replay_simulated
from p2pkv.planner.simulation.clients import Clients
from p2pkv.planner.simulation.fleet import Layout
from p2pkv.planner.simulation.sizes import scheduler_config, worker_info
from p2pkv.planner.simulation.worker import _Device
from p2pkv.planner.workload import Workload
from p2pkv.protocol.control import ChangeRole, Command
from p2pkv.protocol.requests import Request
from p2pkv.scheduling.runner_io import RunnerOutput
from p2pkv_proxy.core.balancing.decision import decide
from p2pkv_proxy.core.balancing.demand import FleetDemand
from p2pkv_proxy.core.balancing.headroom import LoadModel, TypicalWorker
from p2pkv_proxy.core.balancing.roles import Member
from p2pkv_proxy.core.policy import Policy, Targets
from tests.support.profiles import slow_profile
from tests.support.scripted_fleet import ScriptedFleet

LIMITS_MS = {"ttft": 1500, "tpot": 32}
TARGETS = Targets(1.5, 0.032)
# A phase has requests a second, their prompt tokens, and their output tokens.
LONG_PROMPTS = 9, 1000, 8
LONG_ANSWERS = 12, 100, 160
LIGHT = 1, 100, 10


def workload(*phases, seconds=40, num_turns=1):
    rng = random.Random(0)
    conversations = []
    offsets = []
    for index, (rate, prompt_len, output_len) in enumerate(phases):
        for offset in sorted(rng.uniform(0, seconds) for _ in range(int(rate * seconds))):
            offsets.append(index * seconds + offset)
            lengths = [prompt_len] + [20] * (num_turns - 1)
            conversations.append(
                [TokenPrompt((rng.choices(range(1, 999), k=n),), output_len) for n in lengths]
            )
    return Workload(conversations=conversations, offsets_at_one_per_s=offsets)


def clients_of(load, targets=TARGETS, **counts):
    layout = Layout(**counts, max_num_batched_tokens=512, targets=targets)
    return Clients(slow_profile(), layout, 1e10, load, LIMITS_MS)


def roles(clients):
    return Counter(worker.membership.role for worker in clients.fleet.workers.values())


def at(clients, time, observe):
    """Returns a list, which gets what `observe` gives at that time."""
    observed = []
    clients.fleet.clock.at(time, lambda: observed.append(observe()))
    return observed


def wait(clients, seconds):
    clock = clients.fleet.clock
    end = clock.now + seconds
    clock.run_until(lambda: clock.now >= end)


def test_the_roles_follow_a_shifting_load_and_beat_every_fixed_layout():
    load = workload(LONG_PROMPTS, LONG_ANSWERS, LONG_PROMPTS)
    clients = clients_of(load, prefill=2, decode=2)
    counts = [at(clients, time, lambda: roles(clients)["prefill"]) for time in (40, 80, 118)]
    outcome = clients.run(1)
    (first,), (second,), (third,) = counts
    assert first == third == 3
    assert second <= 1
    assert outcome.num_role_changes <= 14
    for fixed in {"prefill": 3, "decode": 1}, {"prefill": 2, "decode": 2}, {"colocated": 4}:
        assert clients_of(load, None, **fixed).run(1, outcome.attainment).attainment < outcome.attainment
    wait(clients, 1)
    assert all(worker.scheduler.stats().is_idle for worker in clients.fleet.workers.values())


def test_a_steady_load_on_two_decode_workers_changes_nothing_and_needs_them_both():
    """One of them alone would have 120% of its sequence slots in use."""
    clients = clients_of(workload((10, 520, 160)), prefill=2, decode=2)
    balancer = clients.fleet.control_plane.balancer
    needed = [at(clients, time, lambda: balancer.num_workers_needed) for time in range(14, 40)]
    outcome = clients.run(1)
    assert outcome.num_role_changes == 0
    assert outcome.attainment > 0.95
    assert {count for (count,) in needed} <= {4, 5}


def test_the_workers_needed_grow_smoothly_and_do_not_depend_on_how_many_there_are():
    profile = slow_profile()
    info = worker_info("any", "colocated", profile, scheduler_config(profile, 512))
    worker = TypicalWorker(info, profile.costs.model())
    counts = []
    for length in range(500, 5000, 100):  # from well within the TTFT target to beyond it
        load = LoadModel(FleetDemand(2 * length, length**2, 64, 64 * length, length), TARGETS, worker, worker)
        fleets = [[Member(str(index), "colocated", True, 0) for index in range(size)] for size in (1, 4, 40)]
        (count,) = {decide(members, load).num_workers_needed for members in fleets}
        counts.append(count)
    assert {later - earlier for earlier, later in pairwise(counts)} == {0, 1}


def test_a_short_shared_prefix_draws_no_prompt_to_the_decode_worker_that_has_it():
    fleet = ScriptedFleet(Policy(targets=TARGETS), p=["d"], d=["p"])
    fleet.store("d", range(32))
    assert fleet.open([*range(32), *[1] * 1500]) == ["p", "d"]
    assert fleet.open([*range(32), *[1] * 10]) == ["d"]


def test_a_prefill_worker_runs_a_request_alone_while_decode_has_no_room():
    load = workload((20, 50, 150), seconds=2.5)  # 50 streams, and a worker has 32 slots
    clients = clients_of(load, prefill=1, decode=1)
    assert clients.run(1).attainment == 1
    assert clients.fleet.workers["worker-0"].scheduler.counters.tokens_generated > 10 * 150


def test_an_idle_fleet_needs_its_minimum_and_still_serves_both_phases():
    clients = clients_of(workload((30, 1000, 8), seconds=10), prefill=1, decode=2)
    balancer = clients.fleet.control_plane.balancer
    in_the_burst = at(clients, 11, lambda: balancer.num_workers_needed)
    clients.run(1)
    assert in_the_burst[0] > 6
    wait(clients, 30)
    assert balancer.num_workers_needed == 1
    assert not clients.fleet.control_plane.fleet.in_role_fallback
    assert clients.fleet.control_plane.fleet.topology()


def test_a_worker_whose_figures_stop_is_not_taken_for_idle():
    clients = clients_of(workload(LIGHT, seconds=20), colocated=3)
    fleet = clients.fleet
    balancer = fleet.control_plane.balancer
    clients.run(1)
    assert balancer.num_workers_needed == 1
    heartbeat = fleet.control_plane.heartbeat
    fleet.control_plane.heartbeat = lambda each, now: each.info.id == "worker-0" or heartbeat(each, now)
    wait(clients, 3)
    assert balancer.num_workers_needed == 3


def test_a_change_that_only_some_workers_carry_out_is_made_up_for_later():
    clients = clients_of(workload(LONG_PROMPTS), colocated=4)
    membership = clients.fleet.workers["worker-3"].membership
    on_message = membership.on_message
    refused = []

    def refuse_the_first(proxy, message, now):
        if isinstance(message, ChangeRole) and not refused:
            refused.append(message)
            message = ChangeRole(message.role, message.num_earlier_changes + 1, message.reason)
        on_message(proxy, message, now)

    membership.on_message = refuse_the_first
    clients.run(1)
    assert refused
    assert roles(clients) == {"prefill": 3, "decode": 1}


def test_the_balancer_works_around_the_roles_that_an_operator_has_set():
    clients = clients_of(workload(LONG_PROMPTS), prefill=1, decode=3)
    for name in "worker-1", "worker-2":
        clients.fleet.control_plane.command(Command(name, "decode"))
    clients.run(1)
    assert [each.membership.role for each in clients.fleet.workers.values()] == [
        "prefill",
        "decode",
        "decode",
        "prefill",
    ]


@pytest.mark.parametrize(("targets", "is_local"), [(TARGETS, True), (None, False)])
def test_a_later_turn_stays_on_the_decode_worker_that_has_its_history(targets, is_local):
    load = workload((1, 400, 100), seconds=5, num_turns=3)
    clients = clients_of(load, targets, prefill=1, decode=2)
    assert clients.run(1).attainment == 1
    assert clients.fleet.control_plane.counts()["local_prefills"] == (10 if is_local else 0)


def test_a_target_for_the_gaps_limits_every_step_that_has_streams():
    load = workload((1, 600, 200), seconds=8)
    paced, unpaced = (
        clients_of(load, targets, colocated=1).run(1) for targets in (Targets(itl_s=0.04), None)
    )
    assert paced.mean_ms["itl"] < 40 < 100 < unpaced.mean_ms["itl"]


@pytest.mark.parametrize(
    ("counts", "fresh_lens", "question_lens"),
    [
        ({"colocated": 1}, [50], [1500]),
        ({"colocated": 1}, [], [20] * 30),
        ({"prefill": 1, "decode": 1}, [2500] * 20, []),
    ],
    ids=["a deep chunk behind a shallow one", "many deep chunks", "handoffs"],
)
def test_no_gap_exceeds_its_target_whatever_shares_a_step(counts, fresh_lens, question_lens):
    def tokens(count):
        return rng.choices(range(1, 999), k=count)

    rng = random.Random(0)
    document = tokens(60000 if question_lens else 1)
    prompts = [(tokens(length),) for length in fresh_lens] + [(document, tokens(n)) for n in question_lens]
    first_requests = [[TokenPrompt((document,), 1)], [TokenPrompt((tokens(100),), 150)]]
    load = Workload(
        conversations=first_requests + [[TokenPrompt(pieces, 3)] for pieces in prompts],
        offsets_at_one_per_s=[0, 5]
        + [5.1 + (0 if question_lens else 0.025 * n) for n in range(len(prompts))],
    )
    layout = Layout(**counts, max_num_batched_tokens=8192, targets=Targets(ttft_s=0.3, itl_s=0.06))
    timelines = replay_simulated(read_profile("llama-8b-h100"), layout, load, rate=1)
    assert max(later - earlier for each in timelines for earlier, later in pairwise(each.token_times)) < 0.06


def test_a_short_prompt_gets_half_of_a_long_ones_tokens_when_the_streams_leave_no_time():
    rng = random.Random(0)
    document, question, stream, short = (rng.choices(range(1, 999), k=n) for n in (30000, 3000, 20, 200))
    requests = [((document,), 1), ((stream,), 200), ((document, question), 1), ((short,), 1)]
    load = Workload(
        conversations=[[TokenPrompt(*each)] for each in requests], offsets_at_one_per_s=[0, 3, 3.1, 3.2]
    )
    layout = Layout(colocated=1, max_num_batched_tokens=8192, targets=Targets(itl_s=0.005))
    timelines = replay_simulated(read_profile("llama-8b-h100"), layout, load, rate=1)
    assert max(timelines, key=lambda each: each.sent_at).ttft_s < 30 * 0.01  # 25 steps of 8 tokens


def test_streams_with_time_to_spare_let_a_prompt_take_whole_steps():
    load = workload((0.5, 600, 200), seconds=8)
    paced, unpaced = (clients_of(load, targets, colocated=1).run(1) for targets in (TARGETS, None))
    assert paced.mean_ms["itl"] > 2 * 32
    assert paced.mean_ms["ttft"] == pytest.approx(unpaced.mean_ms["ttft"], rel=0.02)


def test_a_queue_of_prompts_takes_no_stream_beyond_its_mean():
    load = workload((10, 1000, 30), seconds=2)
    paced, unpaced = (
        Clients(slow_profile(), layout, 1e10, load, {"tpot": 32}).run(1)
        for layout in (
            Layout(colocated=1, max_num_batched_tokens=512, targets=targets) for targets in (TARGETS, None)
        )
    )
    assert paced.attainment == 1
    assert unpaced.attainment < 0.3


def test_streams_that_end_long_before_max_tokens_soon_stop_lending_time(monkeypatch):
    def read_output(device):
        """Each answer's twelfth token stops it."""
        unpatched_read_output(device)
        return RunnerOutput([int(position == 1000 + 11) for position in positions.popleft()])

    def forward(device, forward_input, samples, on_written):
        positions.append([sample.position for sample in samples])
        unpatched_forward(device, forward_input, samples, on_written)

    positions = deque()
    unpatched_read_output = _Device.read_output
    unpatched_forward = _Device.forward
    monkeypatch.setattr(_Device, "read_output", read_output)
    monkeypatch.setattr(_Device, "forward", forward)
    monkeypatch.setattr("p2pkv.planner.simulation.clients.Request", partial(Request, stop_tokens=[1]))
    layout = Layout(colocated=1, max_num_batched_tokens=512, targets=TARGETS)
    timelines = replay_simulated(slow_profile(), layout, workload((10, 1000, 500), seconds=2), rate=1)
    assert {len(each.token_times) for each in timelines} == {12}
    assert timelines[0].tpot_s > TARGETS.tpot_s
    assert max(each.tpot_s for each in timelines[8:]) <= TARGETS.tpot_s


def test_a_few_requests_are_no_reason_to_change_roles():
    """Within any 6 s, they look like a load of long prompts alone or of long answers alone."""
    clients = clients_of(workload(*[(2, 2000, 8), (2, 100, 100)] * 2, seconds=7), colocated=3)
    assert clients.run(1).num_role_changes == 0
