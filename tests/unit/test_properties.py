"""Seeded properties of the three places where outside data meets our own: frames, blocks and bodies."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack, structs

from p2pkv.protocol import control, peers, requests
from p2pkv.protocol.codec import PROTOCOL_VERSION, BadFrame, encode
from p2pkv.scheduling.blocks import BlockPool
from p2pkv_proxy.api.bodies import ChatBody, CompletionBody, parse
from p2pkv_proxy.api.formats import constraint
from p2pkv_proxy.api.options import read_options
from p2pkv_proxy.core.errors import ApiError

REQUEST = requests.Request(
    "p/r.1", [1, 2, 70000], 4, beams=requests.Beams([1, 2]), stop_strings=["é"], logprobs=1
)
STATE = requests.ChoiceState([5], logprobs=[bytes(16)], score=-1.5)
INFO = control.WorkerInfo("w", "decode", 1, "cpu", "m", {"dtype": "x"}, 9, 9, 9, 8, 9, "kv")
PIECE = peers.Piece("l", 1, "k", 1, peers.Region(0, 0, 2, 0, 5), 16, blocks=bytes(4))
MESSAGES = [
    (control.decode_to_worker, control.Submit(REQUEST, "d", [STATE])),
    (control.decode_to_worker, control.Move("a", "b", "w", [3], 9)),
    (control.decode_to_worker, control.Roster("p/1", 2, {"w": ["h:1"]}, ["w"], 4.0)),
    (control.decode_to_proxy, control.Heartbeat(INFO, control.WorkerStats(running=2), [])),
    (
        control.decode_to_proxy,
        control.Report("w", 1, [requests.Output("r", 0, [5], stop=5)], [], [requests.Left("r", "s")]),
    ),
    (
        peers.decode_envelope,
        peers.Envelope("w", "i", 0, [peers.Ping(peers.Card("m")), PIECE, peers.Seal("k", b"n")]),
    ),
    (requests.decode_handoff, requests.Handoff("r", REQUEST.digest(), [STATE], 0, [STATE])),
]

scalars = (
    st.none() | st.booleans() | st.integers(-(1 << 63), (1 << 64) - 1) | st.integers(-2, 130) | st.floats()
)
scalars |= st.floats(-1, 3) | st.text(max_size=4) | st.sampled_from(["never", "json_object", "regex", "7"])
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "regex", "7", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def is_bad_or_sound(decode, frame):
    """Anything but a `BadFrame` fails the test, and so does a message that cannot be passed on."""
    with suppress(BadFrame):
        message = decode(frame)
        assert encode(decode(encode(message))) == encode(message)


@pytest.mark.parametrize(("decode", "message"), MESSAGES)
@given(data=st.data())
def test_damaged_bytes_are_a_message_or_a_bad_frame(decode, message, data):
    frame = bytearray(encode(message))
    assert decode(bytes(frame)) == message
    for at in data.draw(st.lists(st.integers(0, len(frame) - 1), max_size=3)):
        frame[at] = data.draw(st.integers(0, 255))
    is_bad_or_sound(decode, bytes(frame[: data.draw(st.just(len(frame)) | st.integers(0, len(frame)))]))


@pytest.mark.parametrize(("decode", "message"), MESSAGES)
@given(data=st.data())
def test_any_value_in_any_field_is_a_message_or_a_bad_frame(decode, message, data):
    _, node = frame = msgpack.decode(encode(message))
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if not (node[key] and isinstance(node[key], dict | list) and data.draw(st.booleans())):
            break
        node = node[key]
    node[key] = data.draw(values)
    is_bad_or_sound(decode, msgpack.encode(frame))


@pytest.mark.parametrize(
    "bomb", [b"\x91" * 1_000_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff"], ids=range(3)
)
def test_depth_and_promised_size_are_refused(bomb):
    with pytest.raises(BadFrame):
        control.decode_to_worker(bytes([0x92, PROTOCOL_VERSION]) + bomb)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["take", "fork", "publish", "release"]), st.integers(0, 5), st.integers(0, 4)
        ),
        max_size=60,
    )
)
def test_the_pool_never_hands_out_a_held_block_or_finds_an_overwritten_one(steps):
    pool, tables, contents = BlockPool(8), [], {}
    for verb, pick, count in steps:
        digest, held = bytes([pick]), Counter(block for table in tables for block in table)
        if verb == "take":
            cached = pool.lookup([digest])
            assert all(contents[block] == digest for block in cached)
            blocks = pool.take(cached, count)
            assert (blocks is None) == (len({*held, *cached}) + count > 8)
            if blocks:
                fresh = blocks[len(cached) :]
                assert len(set(blocks)) == len(cached) + count and not held.keys() & fresh
                contents |= dict.fromkeys(fresh)
                tables.append(blocks)
        elif tables and verb == "fork":
            pool.hold(table := tables[pick % len(tables)])
            tables.append(table)
        elif tables and verb == "publish" and contents[block := tables[count % len(tables)][-1]] is None:
            contents[block] = digest
            pool.publish(block, digest)
        elif tables and verb == "release":
            pool.release(tables.pop(pick % len(tables)))
        held = Counter(block for table in tables for block in table)
        assert pool.free == 8 - len(held)
        assert all(pool.is_shared(block) == (held[block] > 1) for block in range(8))


@pytest.mark.parametrize("kind", [CompletionBody, ChatBody])
@settings(max_examples=600)
@given(data=st.data())
def test_a_body_gets_a_400_or_becomes_a_request_that_workers_can_decode(kind, data):
    fields = {"prompt": "hi"} if kind is CompletionBody else {"messages": [{"role": "user", "content": "hi"}]}
    fields |= data.draw(st.sampled_from([{}, {"use_beam_search": True, "n": 2}]))
    fields |= data.draw(
        st.dictionaries(st.sampled_from([*kind.model_fields, "tools", "x"]), values, max_size=2)
    )
    try:
        body = parse(kind, {name: value for name, value in fields.items() if value is not None})
        request = read_options(body, special_texts={}).template
        constraint(body.response_format, body.structured_outputs)
    except ApiError as error:
        assert error.status == 400 and error.message
    else:
        submit = control.Submit(structs.replace(request, id="p/r.1"))
        assert control.decode_to_worker(encode(submit)) == submit
