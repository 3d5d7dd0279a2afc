"""The connector without vLLM: its real scheduler and worker sides on loopback, called as vLLM calls them."""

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

from p2pkv.integrations.vllm.kv_transfer_params import TICKET_KEY, TicketSigner
from p2pkv.integrations.vllm.metadata import Claim, ConnectorMetadata, ServerInfo
from p2pkv.integrations.vllm.peers import REMOVE_AFTER_S
from p2pkv.integrations.vllm.scheduler import ConnectorScheduler
from p2pkv.integrations.vllm.settings import Options, Settings, check_supported, read_settings
from p2pkv.integrations.vllm.worker import POLL_INTERVAL_S, ConnectorWorker
from p2pkv.net import sockets
from p2pkv.net.addresses import free_ports
from p2pkv.transfer import SetupError
from p2pkv.transfer.channel.peer_channel import ZmqConnection

KEY = "a key for these tests alone"
SHAPE = {"L": 2, "B": 12, "H": 2, "N": 4, "C": 8}  # layers, blocks, heads, tokens, content
PROMPT = list(range(100, 110))  # all but its last token make three blocks
PREFILL_BLOCKS = [7, 2, 5]
DECODE_BLOCKS = [1, 9, 4]
# The tests pass in their own clock. Real time never reaches these.
HOLD_TIMEOUT_S = 1000
TRANSFER_TIMEOUT_S = 100
POISON = -1.0
REMOTE_DECODE = {"do_remote_decode": True}

request_ids = (f"cmpl-{number}" for number in itertools.count())


def make_request(params, prompt=PROMPT, **fields):
    """The parts of vLLM's `Request` that the connector reads."""
    defaults = {"request_id": next(request_ids), "cache_salt": None, "lora_request": None, "mm_features": []}
    return SimpleNamespace(
        kv_transfer_params=params, prompt_token_ids=prompt, num_prompt_tokens=len(prompt), **defaults | fields
    )


def make_cache(layout="LBHNC", shape=SHAPE):
    """A view [L, B, H, N, C] whose axes lie in the layout's order, at an offset into its allocation."""
    sizes = [shape[axis] for axis in layout]
    memory = torch.full((16 + torch.Size(sizes).numel(),), POISON)[16:]
    return memory.view(sizes).permute([layout.index(axis) for axis in "LBHNC"])


def make_scheduler(key=KEY, compatibility=None, server=None):
    # Nothing ever connects to the default server.
    server = server or ServerInfo(name="nobody", address="127.0.0.1:1", claim_address=None, started_at=0)
    options = Options(hold_timeout=HOLD_TIMEOUT_S)
    settings = Settings(options, key, kv_port=0, is_kv_producer=True, is_kv_consumer=True)
    return ConnectorScheduler(settings, server, compatibility or {"the dtype": "float32"}, SHAPE["N"])


def finish_prefill(scheduler, block_ids=PREFILL_BLOCKS, **fields):
    """End a request on the prefill server, and return the `kv_transfer_params` of its response."""
    request = make_request(REMOTE_DECODE, **fields)
    delay_free, params = scheduler.request_finished(request, block_ids, completed=True, now=0)
    assert delay_free
    return params


def admit(scheduler, request, num_cached_tokens=0, now=0):
    """Schedule a request on the decode server, and return its id."""
    scheduler.on_new_request(request, now)
    num_external_tokens = scheduler.get_num_new_matched_tokens(request, num_cached_tokens)
    scheduler.update_state_after_alloc(request, DECODE_BLOCKS, num_external_tokens)
    return request.request_id


def until(function):
    """Call the function until its result is true, and return that result."""
    deadline = time.monotonic() + 60
    while not (result := function()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


class Server:
    """Both sides of one server's connector, with a KV cache. Only a prefill server's cache has content."""

    def __init__(self, role, cache=None, num_blocks=SHAPE["B"], kv_port=0, **options):
        self.cache = make_cache() if cache is None else cache
        if role == "prefill":
            self.cache.copy_(torch.rand(self.cache.shape))
        timeouts = {"hold_timeout": HOLD_TIMEOUT_S, "transfer_timeout": TRANSFER_TIMEOUT_S}
        settings = Settings(
            Options(**timeouts | options),
            KEY,
            kv_port,
            is_kv_producer=role == "prefill",
            is_kv_consumer=role == "decode",
        )
        self.worker = ConnectorWorker(settings, list(self.cache), num_blocks)
        self.scheduler = make_scheduler(server=self.worker.server)

    def step(self, now=0):
        """Return the outcomes of the sends and loads that have finished."""
        self.worker.start_load_kv(self.scheduler.build_connector_meta(), now)
        finished = self.worker.get_finished(now)
        return [*finished.sending.values(), *finished.recving.values()]

    def is_untouched(self, but=()):
        other_blocks = [block for block in range(self.cache.shape[1]) if block not in but]
        return bool((self.cache[:, other_blocks] == POISON).all())


@pytest.fixture
def start():
    servers = []

    def start(role, **settings):
        server = Server(role, **settings)
        servers.append(server)
        return server

    yield start
    with ThreadPoolExecutor() as pool:  # in parallel, because each shutdown waits for its engine's next tick
        list(pool.map(lambda server: server.worker.shutdown(), servers))


@pytest.fixture
def prefill(start):
    return start("prefill")


@pytest.fixture
def decode(start):
    return start("decode")


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_only_the_missing_blocks_are_transferred_in_every_layout(start, layout):
    prefill = start("prefill", cache=make_cache(layout))
    decode = start("decode", cache=make_cache(layout, SHAPE | {"B": 10}), num_blocks=10)
    admit(decode.scheduler, make_request(finish_prefill(prefill.scheduler)), num_cached_tokens=4)
    assert prefill.step() == []
    assert until(decode.step) == ["loaded"]
    assert until(prefill.step) == ["sent"]
    received = decode.cache[:, DECODE_BLOCKS[1:]]
    assert torch.equal(received, prefill.cache[:, PREFILL_BLOCKS[1:]])
    assert decode.is_untouched(but=DECODE_BLOCKS[1:])
    assert decode.worker.take_stats() == {
        "loads_loaded": 1,
        "bytes_received": received.nbytes,
        "bytes_sent": 0,
    }
    assert decode.worker.take_stats() == {}


def test_a_block_arrives_whole_when_kernels_split_it_and_when_it_outgrows_a_row(start, monkeypatch):
    monkeypatch.setattr("p2pkv.integrations.vllm.kv_cache.MAX_ROW_BYTES", 64)
    half_blocks = SHAPE | {"B": 24, "N": 2}
    prefill = start("prefill", cache=make_cache(shape=half_blocks))
    decode = start("decode", cache=make_cache(shape=half_blocks))
    admit(decode.scheduler, make_request(finish_prefill(prefill.scheduler)), num_cached_tokens=4)
    assert until(decode.step) == ["loaded"]
    assert torch.equal(decode.cache[:, [18, 19, 8, 9]], prefill.cache[:, [4, 5, 10, 11]])
    assert decode.is_untouched(but=[18, 19, 8, 9])


def test_a_cache_that_is_not_one_dense_allocation_is_refused(start):
    with pytest.raises(SetupError, match="without padding"):
        start("decode", cache=make_cache()[..., :4])
    with pytest.raises(SetupError, match="in one allocation"):
        start("decode", cache=[layer.clone() for layer in make_cache()])


def test_a_claim_may_arrive_before_the_metadata_that_names_its_ticket(prefill, decode):
    admit(decode.scheduler, make_request(finish_prefill(prefill.scheduler)))
    assert until(decode.step) == ["loaded"]
    assert prefill.worker.get_finished(now=0).sending == {}
    assert until(prefill.step) == ["sent"]


def test_a_full_cache_hit_and_an_abort_release_the_senders_blocks(prefill, decode):
    params = finish_prefill(prefill.scheduler, prompt=PROMPT[:9])
    admit(decode.scheduler, make_request(params, PROMPT[:9]), num_cached_tokens=8)
    assert decode.step() == []
    assert until(prefill.step) == ["released"]

    aborted = make_request(finish_prefill(prefill.scheduler))
    decode.scheduler.on_new_request(aborted, now=0)
    assert decode.scheduler.request_finished(aborted, [], completed=False, now=0) == (False, None)
    assert decode.step() == []
    assert until(prefill.step) == ["released"]
    assert decode.is_untouched()


def test_expired_blocks_are_not_read_even_if_the_receivers_clock_is_behind(prefill, decode, caplog):
    params = finish_prefill(prefill.scheduler)
    assert prefill.step(now=0) == []
    assert prefill.step(now=HOLD_TIMEOUT_S - 1) == []
    assert prefill.step(now=HOLD_TIMEOUT_S) == ["expired"]
    admit(decode.scheduler, make_request(params))
    assert until(decode.step) == ["failed"]
    assert "already used, or expired" in caplog.text
    assert decode.is_untouched()


def test_a_second_decode_server_gets_nothing_for_a_used_ticket(prefill, decode, start):
    second_decode = start("decode")
    params = finish_prefill(prefill.scheduler)
    admit(decode.scheduler, make_request(params))
    assert until(decode.step) == ["loaded"]
    admit(second_decode.scheduler, make_request(params))
    assert until(second_decode.step) == ["failed"]
    assert second_decode.is_untouched()


def test_a_refused_ticket_fails_its_load_and_makes_no_connection(decode):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        address = f"127.0.0.1:{port}"
        server = ServerInfo(name="s", address=address, claim_address=address, started_at=0)
        stranger = make_scheduler("another key, as long as ours", server=server)
        admit(decode.scheduler, make_request(finish_prefill(stranger)))
        assert decode.step() == ["refused"]
        assert decode.worker.engine.peers() == []
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("num_sockets_left", [0, 1, 2])
def test_a_receiver_out_of_descriptors_fails_that_load_alone(prefill, decode, monkeypatch, num_sockets_left):
    new_socket = sockets._new_socket
    num_sockets_made = itertools.count()

    def new_socket_until_none_is_left(*arguments):
        if next(num_sockets_made) >= num_sockets_left:
            raise zmq.ZMQError(errno.EMFILE)
        return new_socket(*arguments)

    send = ZmqConnection.send
    incarnations = set()

    def record_and_send(connection, envelope):
        if envelope.sender == decode.worker.engine.name:
            incarnations.add(envelope.incarnation)
        send(connection, envelope)

    monkeypatch.setattr(ZmqConnection, "send", record_and_send)
    with monkeypatch.context() as patch:
        patch.setattr(sockets, "_new_socket", new_socket_until_none_is_left)
        admit(decode.scheduler, make_request(finish_prefill(prefill.scheduler)))
        assert decode.step() == ["failed"]
    admit(decode.scheduler, make_request(finish_prefill(prefill.scheduler)))
    assert until(decode.step) == ["loaded"]
    assert len(incarnations) == 1  # a late ping of a second one would look like a restart


def test_a_fault_that_lasts_does_not_spin_the_claims_thread(prefill, monkeypatch):
    attempt_times = []
    drain = sockets.Reader.drain

    def drain_all_but_claims(reader, *arguments):
        if reader._socket is not prefill.worker._claim_socket:
            return drain(reader, *arguments)
        attempt_times.append(time.monotonic())
        raise zmq.ZMQError(errno.EMFILE)

    monkeypatch.setattr(sockets.Reader, "drain", drain_all_but_claims)
    until(lambda: len(attempt_times) >= 3)
    assert attempt_times[2] - attempt_times[0] >= POLL_INTERVAL_S


def test_a_dead_sender_fails_the_load_and_is_forgotten(prefill, decode):
    admit(decode.scheduler, make_request(finish_prefill(prefill.scheduler)))
    prefill.worker.shutdown()
    assert decode.step(now=0) == []
    assert decode.step(now=TRANSFER_TIMEOUT_S - 1) == []
    assert decode.step(now=TRANSFER_TIMEOUT_S) == ["failed"]
    assert decode.worker.engine.peers() == [prefill.worker.server.name]
    decode.worker.peers.remove_dead(time.monotonic())
    decode.worker.peers.remove_dead(time.monotonic() + REMOVE_AFTER_S + 1)
    assert decode.worker.engine.peers() == []


def test_a_sender_frees_the_blocks_of_a_receiver_that_died_after_claiming(start, decode):
    prefill = start("prefill", hold_timeout=0, transfer_timeout=1)
    decode.worker.shutdown()
    ticket = TicketSigner(KEY).verify(finish_prefill(prefill.scheduler)[TICKET_KEY])
    prefill.worker.sender.on_claim(Claim(ticket=ticket, receiver=decode.worker.server))
    assert until(prefill.step) == ["failed"]


def test_a_restarted_sender_replaces_the_old_one_and_honours_none_of_its_tickets(start, decode, monkeypatch):
    kv_port, claim_port = free_ports(2)
    old = start("prefill", kv_port=kv_port, claim_port=claim_port)
    used_params = finish_prefill(old.scheduler)
    stale_params = finish_prefill(old.scheduler)
    admit(decode.scheduler, make_request(used_params))
    assert until(decode.step) == ["loaded"]
    old.worker.shutdown()

    new = start("prefill", kv_port=kv_port, claim_port=claim_port)
    fresh_params = finish_prefill(new.scheduler)  # its ticket has the same number as the used one
    used_ticket = TicketSigner(KEY).verify(used_params[TICKET_KEY])
    new.worker.sender.on_claim(Claim(ticket=used_ticket, receiver=None))
    assert new.step() == []
    admit(decode.scheduler, make_request(fresh_params))
    assert until(decode.step) == ["loaded"]
    assert torch.equal(decode.cache[:, DECODE_BLOCKS], new.cache[:, PREFILL_BLOCKS])
    admit(decode.scheduler, make_request(stale_params))
    assert decode.step() == ["failed"]
    assert decode.worker.engine.peers() == [new.worker.server.name]

    monkeypatch.setattr("p2pkv.integrations.vllm.peers.STALE_TICKETS_S", 0)
    decode.worker.peers.add(structs.replace(new.worker.server, name="clock set back", started_at=0))
    assert decode.worker.engine.peers() == ["clock set back"]


def test_later_prompts_of_a_list_pin_nothing_and_leave_the_ticket_to_the_first():
    producer = make_scheduler()
    consumer = make_scheduler()
    first_id = "cmpl-7-0-12345678"
    later_id = "cmpl-7-1-12345678"
    params = finish_prefill(producer, request_id=first_id)
    later = make_request(REMOTE_DECODE, request_id=later_id)
    assert producer.request_finished(later, PREFILL_BLOCKS, completed=True, now=0) == (False, None)
    assert list(producer.build_connector_meta().reqs_to_send) == [first_id]

    admit(consumer, make_request(params, request_id=later_id))
    admit(consumer, make_request(params, request_id=first_id))
    metadata = consumer.build_connector_meta()
    assert list(metadata.reqs_to_recv) == [first_id]
    assert metadata.reqs_to_refuse == [later_id]
    assert metadata.tickets_to_release == []


def test_a_ticket_with_too_few_blocks_or_replayed_under_the_same_id_is_refused():
    producer = make_scheduler()
    consumer = make_scheduler()
    short_id = admit(consumer, make_request(finish_prefill(producer, block_ids=[7])))
    params = finish_prefill(producer)
    for _ in range(2):
        admit(consumer, make_request(params, request_id="0_same"))
    assert consumer.build_connector_meta().reqs_to_refuse == [short_id, "0_same"]


@pytest.mark.parametrize(
    "alter",
    [
        lambda text: None,
        lambda text: {"blocks": [1]},
        lambda text: "",
        lambda text: text.partition(".")[0],
        lambda text: text[:20] + text[21:],
        lambda text: "\ud800" + text,
    ],
)
def test_an_unsigned_or_altered_ticket_is_refused_and_does_not_use_up_the_real_one(alter):
    params = finish_prefill(make_scheduler())
    consumer = make_scheduler()
    refused_id = admit(consumer, make_request(params | {TICKET_KEY: alter(params[TICKET_KEY])}))
    assert consumer.build_connector_meta() == ConnectorMetadata(reqs_to_refuse=[refused_id])
    accepted_id = admit(consumer, make_request(params))
    assert list(consumer.build_connector_meta().reqs_to_recv) == [accepted_id]


def test_a_replayed_or_expired_ticket_is_refused(caplog):
    producer = make_scheduler()
    consumer = make_scheduler()
    used_params = finish_prefill(producer)
    unused_params = finish_prefill(producer)
    admit(consumer, make_request(used_params))
    consumer.build_connector_meta()
    refused_ids = [
        admit(consumer, make_request(used_params), now=HOLD_TIMEOUT_S - 1),
        admit(consumer, make_request(used_params), now=HOLD_TIMEOUT_S),
        admit(consumer, make_request(unused_params), now=HOLD_TIMEOUT_S),
    ]
    assert consumer.build_connector_meta() == ConnectorMetadata(reqs_to_refuse=refused_ids)
    assert caplog.text.count("already used") == 1
    assert caplog.text.count("ticket expired") == 2


PICTURE = SimpleNamespace(identifier="hash", mm_position=SimpleNamespace(offset=1, length=4))


@pytest.mark.parametrize(
    ("fields", "compatibility", "reason"),
    [
        ({"prompt": [*PROMPT[:3], 0, *PROMPT[4:]]}, None, "another prompt"),
        ({"prompt": PROMPT[:-1]}, None, "another prompt"),
        ({"cache_salt": "\ud800"}, None, "another prompt"),
        ({"lora_request": SimpleNamespace(lora_name="a", lora_path="b")}, None, "another prompt"),
        ({"mm_features": [PICTURE]}, None, "another prompt"),
        ({}, {"the dtype": "float16"}, "the dtype differs: float16 here, float32 on the prefill server"),
    ],
)
def test_a_ticket_for_other_kv_is_refused_and_released(fields, compatibility, reason, caplog):
    consumer = make_scheduler(compatibility=compatibility)
    request = make_request(finish_prefill(make_scheduler()), **fields)
    admit(consumer, request)
    consumer.request_finished(request, [], completed=False, now=0)
    metadata = consumer.build_connector_meta()
    assert metadata.reqs_to_recv == {}
    assert metadata.reqs_to_refuse == [request.request_id]
    assert len(metadata.tickets_to_release) == 1
    assert reason in caplog.text


def test_the_samples_of_one_request_share_a_ticket_and_a_load():
    producer = make_scheduler()
    consumer = make_scheduler()
    params = finish_prefill(producer, request_id="1_cmpl-p")
    sibling = make_request(REMOTE_DECODE, request_id="0_cmpl-p")
    assert producer.request_finished(sibling, DECODE_BLOCKS, completed=True, now=0) == (False, params)
    assert list(producer.build_connector_meta().reqs_to_send) == ["1_cmpl-p"]

    first = make_request(params, request_id="0_cmpl-d")
    second = make_request(params, request_id="1_cmpl-d")
    unrelated = make_request(params, request_id="1_cmpl-e")
    admit(consumer, first)
    consumer.on_new_request(second, now=0)
    assert consumer.get_num_new_matched_tokens(second, 0) is None
    consumer.update_state_after_alloc(first, DECODE_BLOCKS, 0)  # its load is over, and it starts to run
    assert consumer.get_num_new_matched_tokens(second, 8) == 0
    admit(consumer, unrelated)
    metadata = consumer.build_connector_meta()
    assert list(metadata.reqs_to_recv) == ["0_cmpl-d"]
    assert metadata.reqs_to_refuse == ["1_cmpl-e"]
    assert metadata.tickets_to_release == []


def test_an_aborted_or_ordinary_request_pins_nothing():
    producer = make_scheduler()
    aborted = make_request(REMOTE_DECODE)
    assert producer.request_finished(aborted, PREFILL_BLOCKS, completed=False, now=0) == (False, None)
    ordinary = make_request(None)
    assert producer.request_finished(ordinary, PREFILL_BLOCKS, completed=True, now=0) == (False, None)
    assert producer.build_connector_meta() == ConnectorMetadata()


def make_transfer_config(**extra_config):
    return SimpleNamespace(
        kv_role="kv_consumer",
        is_kv_producer=False,
        is_kv_consumer=True,
        kv_port=0,
        kv_connector_extra_config=extra_config,
        enable_permute_local_kv=False,
        kv_buffer_device="cpu",
    )


@pytest.mark.parametrize(
    ("extra_config", "key", "message"),
    [
        ({}, "", "set P2PKV_CLUSTER_KEY"),
        ({}, "short", "at least 16 characters"),
        ({"hots": "x"}, KEY, "unknown field `hots`"),
        ({"transport": "rdma"}, KEY, "transport"),
        ({"hold_timeout": 5}, KEY, "a setting of the prefill server"),
        ({"host": "0.0.0.0"}, KEY, "set advertise_host"),
    ],
)
def test_bad_settings_are_refused(extra_config, key, message, monkeypatch):
    monkeypatch.setenv("P2PKV_CLUSTER_KEY", KEY)
    assert read_settings(make_transfer_config()).hosts == ("127.0.0.1", "127.0.0.1")
    monkeypatch.setenv("P2PKV_CLUSTER_KEY", key)
    with pytest.raises(SetupError, match=message):
        read_settings(make_transfer_config(**extra_config))


def test_an_advertised_name_need_not_resolve_here(monkeypatch):
    monkeypatch.setenv("P2PKV_CLUSTER_KEY", KEY)
    monkeypatch.delattr("socket.gethostbyname")
    config = make_transfer_config(host="127.0.0.1", advertise_host="peers-only.test")
    assert read_settings(config).hosts == ("127.0.0.1", "peers-only.test")


def test_what_is_not_supported_is_named():
    sizes = {f"{kind}_parallel_size": 1 for kind in ("tensor", "pipeline", "prefill_context", "data")}
    features = ["is_hybrid", "is_attention_free", "enable_prompt_embeds", "enable_sleep_mode"]
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(**sizes),
        model_config=SimpleNamespace(**dict.fromkeys(features, False)),
        kv_transfer_config=make_transfer_config(),
        speculative_config=None,
    )
    check_supported(config, "cpu")
    config.parallel_config.tensor_parallel_size = 2
    config.model_config.is_hybrid = True
    with pytest.raises(SetupError, match=r"support tensor parallelism or models with recurrent state$"):
        check_supported(config, "cpu")
