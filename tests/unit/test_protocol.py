"""The codec, and both ends of a transfer joined in memory."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from p2pkv.protocol.codec import PROTOCOL_VERSION, WrongVersion, encode
from p2pkv.protocol.control import Submit, decode_to_worker
from p2pkv.protocol.peers import Accept, Offer, Piece, Receipt, Region, Seal, Segment
from p2pkv.protocol.receiver import Land, Receiver
from p2pkv.protocol.requests import Request
from p2pkv.protocol.sender import Sender, Transmit, cut
from p2pkv.protocol.transfers import Ended

SUBMIT = Submit(request=Request(id="r", prompt=[1, 2, 70000], max_tokens=4), decode="d")
SEGMENT = Segment(layers=4, row_bytes=16, start=0, stop=10)


def test_a_message_survives_the_wire():
    assert decode_to_worker(encode(SUBMIT)) == SUBMIT


def test_another_protocol_version_is_named():
    with pytest.raises(WrongVersion, match=f"{PROTOCOL_VERSION} here, 99 at the peer"):
        decode_to_worker(msgpack.encode([99, {"kind": "anything"}]))


@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 100))
def test_pieces_cover_a_region_once_and_in_order(layers, tokens, most):
    covered = {layer: [] for layer in range(2, 2 + layers)}
    for piece in cut(Region(segment=0, first_layer=2, layers=layers, start=5, tokens=tokens), most):
        assert piece.layers * piece.tokens <= most
        for layer in range(piece.first_layer, piece.first_layer + piece.layers):
            covered[layer] += range(piece.start, piece.start + piece.tokens)
    assert all(each == list(range(5, 5 + tokens)) for each in covered.values())


def taken(machine, kind):
    actions, machine.actions = machine.actions, []
    return [action for action in actions if isinstance(action, kind)]


def piece(round_=1, **region):
    region = Region(**{"segment": 0, "first_layer": 0, "layers": 4, "start": 0, "tokens": 10} | region)
    return Piece(link="l", number=1, key="k", round=round_, region=region, row_bytes=16)


def test_a_cancelled_sender_holds_its_blocks_until_the_receiver_is_through():
    sender = Sender(timeout_s=9)
    sender.link_opened(piece_bytes=160, window=2)
    sender.offer("k", [SEGMENT], b"", now=0)
    sender.handle(Accept(key="k", round=1, segments=[SEGMENT]), now=0)
    sender.seal("k", b"", fence=None)
    assert len(taken(sender, Transmit)) == 2
    sender.cancel("k", "why")
    sender.landed()
    assert taken(sender, Transmit | Ended) == []
    sender.landed()
    assert taken(sender, Transmit | Ended) == [Ended("k", "why")]


@pytest.mark.parametrize("order", list(itertools.permutations(["seal", "land", "offer"])))
def test_the_note_comes_only_with_all_the_data(order):
    receiver = Receiver(timeout_s=9)
    receiver.expect("k", now=0)
    receiver.accept("k", [SEGMENT])
    receiver.announce(piece())
    events = {
        "seal": lambda: receiver.handle(Seal(key="k", note=b"note"), now=0),
        "land": receiver.landed,
        "offer": lambda: receiver.handle(Offer(key="k", segments=[SEGMENT]), now=0),
    }
    for name in order:
        events[name]()
    (ended,) = taken(receiver, Ended)
    assert (ended.error is None) == (order[-1] != "offer")  # a sender that never offered is not believed


@pytest.mark.parametrize(
    "region", [{"start": 1, "tokens": 9}, {"tokens": 11}, {"first_layer": 1}, {"segment": 1}]
)
def test_a_piece_out_of_place_touches_no_memory(region):
    receiver = Receiver(timeout_s=9)
    receiver.expect("k", now=0)
    receiver.accept("k", [SEGMENT])
    receiver.announce(piece(**region))
    receipt, ended, land = taken(receiver, Receipt | Ended | Land)
    assert "out of place" in receipt.error and ended.error and not land.keep


def test_a_piece_of_an_earlier_round_is_dropped():
    receiver = Receiver(timeout_s=9)
    receiver.expect("k", now=0)
    receiver.accept("k", [SEGMENT])
    receiver.withdraw("k")
    receiver.accept("k", [SEGMENT])
    receiver.announce(piece(round_=1))
    receiver.announce(piece(round_=3))
    assert [land.keep for land in taken(receiver, Land)] == [False, True]
