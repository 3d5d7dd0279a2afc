"""Seeded properties of the frames that daemons and transfer engines exchange."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from p2pkv.protocol import control, peers, requests
from p2pkv.protocol.codec import PROTOCOL_VERSION, BadFrame, encode
from tests.support.json_values import values

REQUEST = requests.Request(
    "p/r.1", [1, 2, 70000], 4, beams=requests.Beams([1, 2]), stop_strings=["é"], logprobs=1
)
STATE = requests.ChoiceState([5], logprobs=[bytes(16)], score=-1.5)
INFO = control.WorkerInfo("w", "decode", 1, "cpu", "m", {"dtype": "x"}, 9, 9, 9, 8, 9, "kv")
PIECE = peers.Piece("l", 1, "k", 1, peers.Region(0, 0, 2, 0, 5), 16, blocks=bytes(4))
MESSAGES = [
    (control.decode_to_worker, control.Submit(REQUEST, "d", [STATE])),
    (control.decode_to_worker, control.Migrate("a", "b", "w", [3], 9)),
    (control.decode_to_worker, control.PeerList("p/1", 2, {"w": ["h:1"]}, ["w"], 4.0)),
    (control.decode_to_proxy, control.Heartbeat(INFO, control.WorkerStats(running=2), [])),
    (
        control.decode_to_proxy,
        control.Report("w", 1, [requests.Output("r", 0, [5], stop=5)], [], [requests.Migrated("r", "s")]),
    ),
    (
        peers.decode_envelope,
        peers.Envelope("w", "i", 0, [peers.Ping(peers.Card("m")), PIECE, peers.Seal("k", b"n")]),
    ),
    (requests.decode_handoff, requests.Handoff("r", REQUEST.digest(), [STATE], 0, [STATE])),
]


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
