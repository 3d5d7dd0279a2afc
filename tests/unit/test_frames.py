"""The frames that daemons and transfer engines exchange: their format, and what a damaged one does."""

from array import array
from contextlib import suppress
from typing import get_args

import msgpack
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import inspect

from p2pkv.integrations.vllm.metadata import Claim, Ticket
from p2pkv.protocol import control, peers, prefixes, requests
from p2pkv.protocol.codec import PROTOCOL_VERSION, BadFrame, Decoder, WrongVersion, encode
from p2pkv.transfer.tensors import label
from p2pkv.worker.kv_transfer import rank_transfers
from p2pkv.worker.ranks import messages as rank_messages
from tests.support.json_values import values

REQUEST = requests.Request(
    "p/r.1", [1, 2, 70000], 4, beams=requests.Beams([1, 2]), stop_strings=["é"], logprobs=1
)
STATE = requests.ChoiceState([5], logprobs=[bytes(16)], score=-1.5)
INFO = control.WorkerInfo("w", "decode", 1, "cpu", "m", {"dtype": "x"}, 9, 9, 9, 8, 9, "kv")
PIECE = peers.Piece("l", 1, "k", 1, peers.Region(0, 0, 2, 0, 5), 16, blocks=bytes(4))
REPORT = control.Report("w", 1, [requests.Output("r", 0, [5], stop=5)], [], [requests.Migrated("r", "s")])
ENVELOPE = peers.Envelope("w", "i", 0, [peers.Ping(peers.PeerInfo("m")), PIECE, peers.Seal("k", b"n")])
REUSE = prefixes.Reuse(source=prefixes.PrefixSource("w", 16, 32, 1.5), num_expected_tokens=32)
UPDATE = prefixes.CacheUpdate(0, "host", [bytes(16)], [b"\1" * 16])
MESSAGES = [
    (control.decode_to_worker, control.Submit(REQUEST, "d", [STATE], REUSE)),
    (control.decode_to_worker, control.DropPrefix([1, 70000], "salt")),
    (control.decode_to_worker, control.Migrate("a", "b", "w", [3], 9)),
    (control.decode_to_worker, control.PeerList("p/1", 2, {"w": ["h:1"]}, ["w"], 4.0)),
    (control.decode_to_proxy, control.Heartbeat(INFO, control.WorkerStats(running=2), [])),
    (control.decode_to_proxy, REPORT),
    (control.decode_to_proxy, control.Report("w", 2, [], [], [], [UPDATE], ["p/reset-1"])),
    (peers.decode_envelope, ENVELOPE),
    (prefixes.decode_pull_request, prefixes.PullRequest("t", [16, 0], 1, [bytes(16)], 8, 1.5)),
    (prefixes.decode_pull_answer, prefixes.PullAnswer(32, [prefixes.TokenRun(0, 16, 32)])),
    (requests.decode_handoff, requests.Handoff("r", REQUEST.digest(), [STATE], 0, [STATE])),
]


def test_a_message_survives_the_wire():
    submit = control.Submit(request=requests.Request(id="r", prompt=[1, 2, 70000], max_tokens=4), decode="d")
    assert control.decode_to_worker(encode(submit)) == submit


def test_another_protocol_version_is_named():
    with pytest.raises(WrongVersion, match=f"{PROTOCOL_VERSION} here, 99 at the peer"):
        control.decode_to_worker(msgpack.packb([99, {"kind": "anything"}]))


# Frames are standard msgpack: the `msgpack` package reads what msgspec writes, and the other way round.


def decoded_kinds(decode):
    """Every kind of message that a socket takes, read from the union that its decoder was made with."""
    (union,) = get_args(decode.__orig_class__)
    return get_args(union) or (union,)


def example(info):
    """A value of a type, with every optional field filled in. The type is as `msgspec.inspect` gives it."""
    match info:
        case inspect.StructType() | inspect.DataclassType() | inspect.NamedTupleType():
            return info.cls(**{field.name: example(field.type) for field in info.fields})
        case inspect.UnionType():
            return example(next(each for each in info.types if not isinstance(each, inspect.NoneType)))
        case inspect.ListType(item_type=inspect.UnionType() as union):
            return [example(each) for each in union.types]  # so an envelope holds every kind of message
        case inspect.ListType():
            return [example(info.item_type)]
        case inspect.VarTupleType():
            return (example(info.item_type),) * (info.min_length or 1)
        case inspect.FrozenSetType():
            return frozenset([example(info.item_type)])
        case inspect.TupleType():
            return tuple(example(each) for each in info.item_types)
        case inspect.DictType():
            return {example(info.key_type): example(info.value_type)}
        case inspect.LiteralType():
            return info.values[-1]
        case inspect.IntType():
            return info.le or (info.lt or 1 << 40) - 1  # the largest, which takes the widest encoding
        case inspect.FloatType():
            return 0.25
        case inspect.BoolType():
            return True
        case inspect.StrType():
            return "é"
        case inspect.BytesType():
            return b"\xff" * (info.min_length or 8)
        case inspect.CustomType() if info.cls is array:
            return array("i", [-1, 2**31 - 1])
        case inspect.NoneType():
            return None
    raise NotImplementedError(f"add an example of {info}")


def with_lists_for_tuples(value):
    if isinstance(value, dict):
        return {key: with_lists_for_tuples(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_lists_for_tuples(each) for each in value]
    return value


DECODERS = [
    value
    for module in (control, peers, prefixes, requests, rank_messages, rank_transfers, label)
    for value in vars(module).values()
    if isinstance(value, Decoder)
]
DECODERS += [Decoder[kind](kind) for kind in (Ticket, Claim)]  # between vLLM's connectors
EVERY_KIND = [
    pytest.param(decode, kind, id=kind.__name__) for decode in DECODERS for kind in decoded_kinds(decode)
]


@pytest.mark.parametrize(("decode", "kind"), EVERY_KIND)
def test_the_msgpack_package_reads_and_writes_every_kind_of_frame(decode, kind):
    message = example(inspect.type_info(kind))
    version, body = msgpack.unpackb(encode(message), strict_map_key=False)  # some maps have token ids as keys
    assert version == PROTOCOL_VERSION
    assert body == with_lists_for_tuples(msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=bytes))
    assert decode(msgpack.packb([version, body])) == message


def test_the_search_for_kinds_of_frame_reaches_every_message():
    kinds = {kind for decode in DECODERS for kind in decoded_kinds(decode)}
    unions = [control.ToProxy, control.ToWorker, rank_messages.ToFollower, rank_messages.ToLeader]
    assert kinds >= {kind for union in unions for kind in get_args(union)}
    assert kinds >= {control.FleetStatus, peers.Envelope, requests.Handoff, label.Label}
    assert kinds >= {prefixes.PullRequest, prefixes.PullAnswer}
    envelope = example(inspect.type_info(peers.Envelope))
    assert {type(message) for message in envelope.messages} == set(get_args(peers.PeerMessage))


# Damaged frames.


def assert_is_message_or_bad_frame(decode, frame):
    """Any other exception fails the test, and so does a message that cannot be passed on."""
    with suppress(BadFrame):
        message = decode(frame)
        assert encode(decode(encode(message))) == encode(message)


@pytest.mark.parametrize(("decode", "message"), MESSAGES)
@given(data=st.data())
def test_damaged_bytes_are_a_message_or_a_bad_frame(decode, message, data):
    frame = bytearray(encode(message))
    assert decode(bytes(frame)) == message
    for position in data.draw(st.lists(st.integers(0, len(frame) - 1), max_size=3)):
        frame[position] = data.draw(st.integers(0, 255))
    length = data.draw(st.just(len(frame)) | st.integers(0, len(frame)))
    assert_is_message_or_bad_frame(decode, bytes(frame[:length]))


@pytest.mark.parametrize(("decode", "message"), MESSAGES)
@given(data=st.data())
def test_any_value_in_any_field_is_a_message_or_a_bad_frame(decode, message, data):
    version, body = msgspec.msgpack.decode(encode(message))
    container = body
    while True:  # walk down to a random depth
        keys = list(container) if isinstance(container, dict) else list(range(len(container)))
        key = data.draw(st.sampled_from(keys))
        has_children = isinstance(container[key], dict | list) and container[key]
        if not (has_children and data.draw(st.booleans())):
            break
        container = container[key]
    container[key] = data.draw(values)
    assert_is_message_or_bad_frame(decode, msgspec.msgpack.encode([version, body]))


@pytest.mark.parametrize(
    "body",
    [b"\x91" * 1_000_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff"],
    ids=["deep nesting", "a huge array", "a huge map"],
)
def test_depth_and_promised_size_are_refused(body):
    with pytest.raises(BadFrame):
        control.decode_to_worker(bytes([0x92, PROTOCOL_VERSION]) + body)
