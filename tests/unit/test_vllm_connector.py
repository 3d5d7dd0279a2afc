"""The connector without vLLM: real planners and movers on loopback, stepped as vLLM steps them."""

import errno
import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import zmq
from msgspec import structs

from p2pkv.integrations.vllm.mover import TICK_S, Mover
from p2pkv.integrations.vllm.peers import FORGET_AFTER_S
from p2pkv.integrations.vllm.planner import TICKET, Plan, Planner
from p2pkv.integrations.vllm.settings import Options, Settings, check_supported, read_settings
from p2pkv.integrations.vllm.tickets import Claim, Endpoint, Signer
from p2pkv.net import sockets
from p2pkv.net.addresses import free_ports
from p2pkv.transfer import SetupError

KEY = "a key for these tests alone"
SHAPE = {"L": 2, "B": 12, "H": 2, "N": 4, "C": 8}  # layers, blocks, heads, tokens, content
PROMPT = list(range(100, 110))  # all but its last token make three blocks
THEIRS, OURS = [7, 2, 5], [1, 9, 4]
HOLD_S, TIMEOUT_S = 1000, 100  # only the tests' own clock reaches them
POISON = -1.0

ids = (f"cmpl-{number}" for number in itertools.count())


def request(params, prompt=PROMPT, **fields):
    usual = {"request_id": next(ids), "cache_salt": None, "lora_request": None, "mm_features": []}
    return SimpleNamespace(
        kv_transfer_params=params, prompt_token_ids=prompt, num_prompt_tokens=len(prompt), **usual | fields
    )


def make_cache(layout="LBHNC", shape=SHAPE):
    """As [L, B, H, N, C], lying in memory in the layout's order, some way into its allocation."""
    sizes = [shape[axis] for axis in layout]
    memory = torch.full((16 + torch.Size(sizes).numel(),), POISON)[16:]
    return memory.view(sizes).permute([layout.index(axis) for axis in "LBHNC"])


def planner(key=KEY, traits=None, own=None, sends=True, loads=True):
    own = own or Endpoint(name="nobody", address="127.0.0.1:1", claims=None, started_at=0)  # never dialled
    settings = Settings(Options(hold_timeout=HOLD_S), key, 0, sends, loads)
    return Planner(settings, own, traits or {"the dtype": "float32"}, SHAPE["N"])


def issue(issuer, blocks=THEIRS, **fields):
    held, params = issuer.finish(request({"do_remote_decode": True}, **fields), blocks, True, now=0)
    assert held
    return params


def admit(admitter, asking, cached_tokens=0, now=0):
    admitter.arrive(asking, now)
    admitter.allocated(asking, OURS, admitter.tokens_to_load(asking, cached_tokens))
    return asking.request_id


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


class Server:
    def __init__(self, sends, cache=None, num_blocks=SHAPE["B"], port=0, **options):
        self.cache = make_cache() if cache is None else cache
        if sends:
            self.cache.copy_(torch.rand(self.cache.shape))
        options = Options(**{"hold_timeout": HOLD_S, "transfer_timeout": TIMEOUT_S} | options)
        self.mover = Mover(Settings(options, KEY, port, sends, not sends), list(self.cache), num_blocks)
        self.planner = planner(own=self.mover.endpoint)

    def step(self, now=0):
        """The outcomes of the holds and loads that have ended."""
        self.mover.start(self.planner.take_plan(), now)
        holds, loads = self.mover.poll(now)
        return [*holds.values(), *loads.values()]

    def untouched(self, but=()):
        others = [block for block in range(self.cache.shape[1]) if block not in but]
        return bool((self.cache[:, others] == POISON).all())


@pytest.fixture
def start():
    started = []

    def start(**settings):
        started.append(Server(**settings))
        return started[-1]

    yield start
    with ThreadPoolExecutor() as pool:  # each waits for its engine's next tick
        list(pool.map(lambda server: server.mover.close(), started))


@pytest.fixture
def pair(start):
    return start(sends=True), start(sends=False)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_only_the_missing_blocks_move_in_every_layout(start, layout):
    prefill = start(sends=True, cache=make_cache(layout))
    decode = start(sends=False, cache=make_cache(layout, SHAPE | {"B": 10}), num_blocks=10)
    admit(decode.planner, request(issue(prefill.planner)), cached_tokens=4)
    assert prefill.step() == []
    assert (until(decode.step), until(prefill.step)) == (["loaded"], ["sent"])
    assert torch.equal(decode.cache[:, OURS[1:]], prefill.cache[:, THEIRS[1:]])
    assert decode.untouched(but=OURS[1:])
    received = decode.cache[:, OURS[1:]].nbytes
    assert decode.mover.take_counts() == {"loads_loaded": 1, "bytes_received": received, "bytes_sent": 0}
    assert decode.mover.take_counts() == {}


def test_a_block_moves_whole_when_kernels_split_it_and_when_it_outgrows_a_row(start, monkeypatch):
    monkeypatch.setattr("p2pkv.integrations.vllm.pages.MAX_ROW_BYTES", 64)
    prefill, decode = (
        start(sends=sends, cache=make_cache(shape=SHAPE | {"B": 24, "N": 2})) for sends in (True, False)
    )
    admit(decode.planner, request(issue(prefill.planner)), cached_tokens=4)
    assert until(decode.step) == ["loaded"]
    assert torch.equal(decode.cache[:, [18, 19, 8, 9]], prefill.cache[:, [4, 5, 10, 11]])
    assert decode.untouched(but=[18, 19, 8, 9])


def test_a_cache_that_is_not_one_dense_allocation_is_refused(start):
    with pytest.raises(SetupError, match="without padding"):
        start(sends=False, cache=make_cache()[..., :4])
    with pytest.raises(SetupError, match="in one allocation"):
        start(sends=False, cache=[layer.clone() for layer in make_cache()])


def test_a_claim_may_overtake_the_schedulers_word_of_its_hold(pair):
    prefill, decode = pair
    admit(decode.planner, request(issue(prefill.planner)))
    assert until(decode.step) == ["loaded"]
    assert prefill.mover.poll(now=0).holds == {}
    assert until(prefill.step) == ["sent"]


def test_a_full_cache_hit_and_an_abort_release_the_holder(pair):
    prefill, decode = pair
    admit(decode.planner, request(issue(prefill.planner, prompt=PROMPT[:9]), PROMPT[:9]), cached_tokens=8)
    assert (decode.step(), until(prefill.step)) == ([], ["released"])
    aborted = request(issue(prefill.planner))
    decode.planner.arrive(aborted, now=0)
    assert decode.planner.finish(aborted, [], completed=False, now=0) == (False, None)
    assert (decode.step(), until(prefill.step)) == ([], ["released"])
    assert decode.untouched()


def test_expired_blocks_are_not_read_even_if_the_loaders_clock_is_behind(pair, caplog):
    prefill, decode = pair
    params = issue(prefill.planner)
    assert [prefill.step(now) for now in (0, HOLD_S - 1, HOLD_S)] == [[], [], ["expired"]]
    admit(decode.planner, request(params))
    assert until(decode.step) == ["failed"]
    assert "already used, or expired" in caplog.text
    assert decode.untouched()


def test_a_second_decode_server_gets_nothing_for_a_used_ticket(pair, start):
    (prefill, decode), second = pair, start(sends=False)
    params = issue(prefill.planner)
    admit(decode.planner, request(params))
    assert until(decode.step) == ["loaded"]
    admit(second.planner, request(params))
    assert until(second.step) == ["failed"]
    assert second.untouched()


def test_a_refused_ticket_fails_its_load_and_makes_no_connection(start):
    decode = start(sends=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        stranger = planner(
            "another key, as long as ours",
            own=Endpoint(name="s", address=address, claims=address, started_at=0),
        )
        admit(decode.planner, request(issue(stranger)))
        assert decode.step() == ["refused"]
        assert decode.mover.engine.peers() == []
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("sockets_left", [0, 1, 2])
def test_a_loader_out_of_descriptors_fails_that_load_alone(pair, monkeypatch, sockets_left):
    prefill, decode = pair
    make_socket = sockets._socket
    left = iter(range(sockets_left))

    def run_out(*arguments):
        if next(left, None) is None:
            raise zmq.ZMQError(errno.EMFILE)
        return make_socket(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sockets, "_socket", run_out)
        admit(decode.planner, request(issue(prefill.planner)))
        assert decode.step() == ["failed"]
    admit(decode.planner, request(issue(prefill.planner)))
    assert until(decode.step) == ["loaded"]


def test_a_fault_that_lasts_does_not_spin_the_claims_thread(start, monkeypatch):
    attempts = []

    def fail(*_):
        attempts.append(time.monotonic())
        raise zmq.ZMQError(errno.EMFILE)

    mover = start(sends=True).mover
    drain = sockets.Reader.drain
    monkeypatch.setattr(
        sockets.Reader,
        "drain",
        lambda self, *wait: fail() if self._socket is mover._claims else drain(self, *wait),
    )
    until(lambda: len(attempts) >= 3)
    assert attempts[2] - attempts[0] >= TICK_S


def test_a_dead_holder_fails_the_load_and_is_forgotten(pair):
    prefill, decode = pair
    admit(decode.planner, request(issue(prefill.planner)))
    prefill.mover.close()
    assert [decode.step(now) for now in (0, TIMEOUT_S - 1, TIMEOUT_S)] == [[], [], ["failed"]]
    assert decode.mover.engine.peers() == [prefill.mover.endpoint.name]
    for now in 0, FORGET_AFTER_S + 1:
        decode.mover.peers.sweep(time.monotonic() + now)
    assert decode.mover.engine.peers() == []


def test_a_holder_frees_the_blocks_of_a_loader_that_died_after_claiming(start):
    prefill, decode = start(sends=True, hold_timeout=0, transfer_timeout=1), start(sends=False)
    decode.mover.close()
    ticket = Signer(KEY).verify(issue(prefill.planner)[TICKET])
    prefill.mover.holder.serve(Claim(ticket=ticket, receiver=decode.mover.endpoint))
    assert until(prefill.step) == ["failed"]


def test_a_restarted_holder_replaces_the_old_one_and_honours_none_of_its_tickets(start, monkeypatch):
    port, claim_port = free_ports(2)
    old, decode = start(sends=True, port=port, claim_port=claim_port), start(sends=False)
    early, late = issue(old.planner), issue(old.planner)
    admit(decode.planner, request(early))
    assert until(decode.step) == ["loaded"]
    old.mover.close()

    new = start(sends=True, port=port, claim_port=claim_port)
    fresh = issue(new.planner)  # its number is that of `early`
    new.mover.holder.serve(Claim(ticket=Signer(KEY).verify(early[TICKET]), receiver=None))
    assert new.step() == []
    admit(decode.planner, request(fresh))
    assert until(decode.step) == ["loaded"]
    assert torch.equal(decode.cache[:, OURS], new.cache[:, THEIRS])
    admit(decode.planner, request(late))
    assert decode.step() == ["failed"]
    assert decode.mover.engine.peers() == [new.mover.endpoint.name]

    monkeypatch.setattr("p2pkv.integrations.vllm.peers.STRAGGLERS_S", 0)
    decode.mover.peers.meet(structs.replace(new.mover.endpoint, name="set back", started_at=0))
    assert decode.mover.engine.peers() == ["set back"]


def test_later_prompts_of_a_list_hold_nothing_and_leave_the_ticket_to_the_first():
    issuer, admitter, names = planner(), planner(), [f"cmpl-7-{index}-12345678" for index in (0, 1)]
    params, later = (
        issue(issuer, request_id=names[0]),
        request({"do_remote_decode": True}, request_id=names[1]),
    )
    assert issuer.finish(later, THEIRS, True, now=0) == (False, None)
    assert list(issuer.take_plan().holds) == names[:1]
    for name in reversed(names):
        admit(admitter, request(params, request_id=name))
    plan = admitter.take_plan()
    assert (list(plan.loads), plan.refusals, plan.releases) == (names[:1], names[1:], [])


def test_a_ticket_with_too_few_blocks_or_replayed_under_the_same_id_is_refused():
    issuer, admitter = planner(), planner()
    short, params = admit(admitter, request(issue(issuer, blocks=[7]))), issue(issuer)
    for _ in range(2):
        admit(admitter, request(params, request_id="0_same"))
    assert admitter.take_plan().refusals == [short, "0_same"]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: None,
        lambda text: {"blocks": [1]},
        lambda text: "",
        lambda text: text.partition(".")[0],
        lambda text: text[:20] + text[21:],
        lambda text: "\ud800" + text,
    ],
)
def test_an_unsigned_or_altered_ticket_is_refused_and_does_not_spend_the_real_one(change):
    params, decode = issue(planner()), planner()
    refused = admit(decode, request(params | {TICKET: change(params[TICKET])}))
    assert decode.take_plan() == Plan(refusals=[refused])
    accepted = admit(decode, request(params))
    assert list(decode.take_plan().loads) == [accepted]


def test_a_replayed_or_expired_ticket_is_refused(caplog):
    prefill, decode = planner(), planner()
    params, unused = issue(prefill), issue(prefill)
    admit(decode, request(params))
    decode.take_plan()
    refused = [admit(decode, request(params), now=HOLD_S - 1)]
    refused += [admit(decode, request(each), now=HOLD_S) for each in (params, unused)]
    assert decode.take_plan() == Plan(refusals=refused)
    assert (caplog.text.count("already used"), caplog.text.count("ticket expired")) == (1, 2)


PICTURE = SimpleNamespace(identifier="hash", mm_position=SimpleNamespace(offset=1, length=4))


@pytest.mark.parametrize(
    ("fields", "traits", "reason"),
    [
        ({"prompt": [*PROMPT[:3], 0, *PROMPT[4:]]}, None, "another prompt"),
        ({"prompt": PROMPT[:-1]}, None, "another prompt"),
        ({"cache_salt": "\ud800"}, None, "another prompt"),
        ({"lora_request": SimpleNamespace(lora_name="a", lora_path="b")}, None, "another prompt"),
        ({"mm_features": [PICTURE]}, None, "another prompt"),
        ({}, {"the dtype": "float16"}, "the dtype differs: float16 here, float32 on the prefill server"),
    ],
)
def test_a_ticket_for_other_kv_is_refused_and_released(fields, traits, reason, caplog):
    decode, asking = planner(traits=traits), request(issue(planner()), **fields)
    admit(decode, asking)
    decode.finish(asking, [], completed=False, now=0)
    plan = decode.take_plan()
    assert (plan.loads, plan.refusals, len(plan.releases)) == ({}, [asking.request_id], 1)
    assert reason in caplog.text


def test_the_samples_of_one_request_share_a_hold_and_a_load():
    prefill, decode = planner(), planner()
    params = issue(prefill, request_id="1_cmpl-p")
    sibling = request({"do_remote_decode": True}, request_id="0_cmpl-p")
    assert prefill.finish(sibling, OURS, True, now=0) == (False, params)
    assert list(prefill.take_plan().holds) == ["1_cmpl-p"]

    first, second, foreign = (
        request(params, request_id=name) for name in ("0_cmpl-d", "1_cmpl-d", "1_cmpl-e")
    )
    admit(decode, first)
    decode.arrive(second, now=0)
    assert decode.tokens_to_load(second, 0) is None
    decode.allocated(first, OURS, 0)  # the load is over, and it runs
    assert decode.tokens_to_load(second, 8) == 0
    admit(decode, foreign)
    plan = decode.take_plan()
    assert (list(plan.loads), plan.refusals, plan.releases) == (["0_cmpl-d"], ["1_cmpl-e"], [])


def test_an_aborted_or_ordinary_request_holds_nothing():
    prefill = planner()
    assert prefill.finish(request({"do_remote_decode": True}), THEIRS, False, now=0) == (False, None)
    assert prefill.finish(request(None), THEIRS, True, now=0) == (False, None)
    assert prefill.take_plan() == Plan()


def transfer_config(**changes):
    usual = {"kv_role": "kv_consumer", "is_kv_producer": False, "is_kv_consumer": True, "kv_port": 0}
    usual |= {"kv_connector_extra_config": {}, "enable_permute_local_kv": False, "kv_buffer_device": "cpu"}
    return SimpleNamespace(**usual | changes)


@pytest.mark.parametrize(
    ("extra", "key", "message"),
    [
        ({}, "", "set P2PKV_CLUSTER_KEY"),
        ({}, "short", "at least 16 characters"),
        ({"hots": "x"}, KEY, "unknown field `hots`"),
        ({"transport": "rdma"}, KEY, "transport"),
        ({"hold_timeout": 5}, KEY, "a setting of the prefill server"),
        ({"host": "0.0.0.0"}, KEY, "set advertise_host"),
    ],
)
def test_bad_settings_are_refused(extra, key, message, monkeypatch):
    monkeypatch.setenv("P2PKV_CLUSTER_KEY", KEY)
    assert read_settings(transfer_config()).hosts == ("127.0.0.1", "127.0.0.1")
    monkeypatch.setenv("P2PKV_CLUSTER_KEY", key)
    with pytest.raises(SetupError, match=message):
        read_settings(transfer_config(kv_connector_extra_config=extra))


def test_an_advertised_name_need_not_resolve_here(monkeypatch):
    monkeypatch.setenv("P2PKV_CLUSTER_KEY", KEY)
    monkeypatch.delattr("socket.gethostbyname")
    extra = {"host": "127.0.0.1", "advertise_host": "peers-only.test"}
    assert read_settings(transfer_config(kv_connector_extra_config=extra)).hosts == tuple(extra.values())


def test_what_is_not_supported_is_named():
    sizes = {f"{kind}_parallel_size": 1 for kind in ("tensor", "pipeline", "prefill_context", "data")}
    features = ["is_hybrid", "is_attention_free", "enable_prompt_embeds", "enable_sleep_mode"]
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(**sizes),
        model_config=SimpleNamespace(**dict.fromkeys(features, False)),
        kv_transfer_config=transfer_config(),
        speculative_config=None,
    )
    check_supported(config, "cpu")
    config.parallel_config.tensor_parallel_size, config.model_config.is_hybrid = 2, True
    with pytest.raises(SetupError, match=r"support tensor parallelism or models with recurrent state$"):
        check_supported(config, "cpu")
