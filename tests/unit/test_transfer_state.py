"""The state machines of a transfer's sender and receiver, driven by hand."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from p2pkv.protocol.peers import Accept, Offer, Piece, Receipt, Region, Seal, Segment
from p2pkv.transfer.state.receiver import ReceivePiece, Receiver
from p2pkv.transfer.state.sender import Sender, SendPiece, split_region
from p2pkv.transfer.state.table import MAX_TRANSFERS, Ended

SEGMENT = Segment(layers=4, row_bytes=16, start=0, stop=10)
WHOLE_SEGMENT = Region(segment=0, first_layer=0, layers=4, start=0, tokens=10)


def take(machine, kind):
    """The machine's new actions of this kind. The others are dropped."""
    return [action for action in machine.take_actions() if isinstance(action, kind)]


def piece(region=WHOLE_SEGMENT, round_=1):
    return Piece(link="l", number=1, key="k", round=round_, region=region, row_bytes=16)


@pytest.fixture
def receiver():
    """It has accepted the transfer "k"."""
    receiver = Receiver(timeout_s=9)
    receiver.expect("k", now=0)
    receiver.accept("k", [SEGMENT])
    return receiver


@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 100), st.booleans())
def test_the_parts_of_a_region_cover_it_once_and_in_order(layers, tokens, max_rows, keep_layers_together):
    region = Region(segment=0, first_layer=2, layers=layers, start=5, tokens=tokens)
    tokens_by_layer = {layer: [] for layer in range(2, 2 + layers)}
    for part in split_region(region, max_rows, keep_layers_together):
        if keep_layers_together and layers <= max_rows:
            assert part.layers == layers
        assert part.layers * part.tokens <= max_rows
        for layer in range(part.first_layer, part.first_layer + part.layers):
            tokens_by_layer[layer] += range(part.start, part.start + part.tokens)
    assert all(covered == list(range(5, 5 + tokens)) for covered in tokens_by_layer.values())


def test_a_cancelled_sender_holds_its_blocks_until_its_pieces_have_landed():
    sender = Sender(timeout_s=9)
    sender.on_link_opened(piece_bytes=160, window=2)
    sender.offer("k", [SEGMENT], b"", now=0)
    sender.on_message(Accept(key="k", round=1, segments=[SEGMENT]), now=0)
    sender.seal("k", b"", fence=None)
    assert len(take(sender, SendPiece)) == 2

    sender.cancel("k", "why")
    sender.on_landed()
    assert take(sender, SendPiece | Ended) == []
    sender.on_landed()
    assert take(sender, SendPiece | Ended) == [Ended("k", "why")]


def test_transfers_that_only_the_peer_cancelled_use_up_no_room():
    sender = Sender(timeout_s=9)
    for number in range(MAX_TRANSFERS + 1):
        sender.on_message(Receipt(key=str(number), error="cancelled"), now=0)
    assert sender.take_actions() == []


@pytest.mark.parametrize("order", list(itertools.permutations(["seal", "land", "offer"])))
def test_the_note_comes_only_with_all_the_data(receiver, order):
    receiver.on_piece(piece())
    events = {
        "seal": lambda: receiver.on_message(Seal(key="k", note=b"note"), now=0),
        "land": receiver.on_landed,
        "offer": lambda: receiver.on_message(Offer(key="k", segments=[SEGMENT]), now=0),
    }
    for name in order:
        events[name]()
    (ended,) = take(receiver, Ended)
    was_offered_in_time = order[-1] != "offer"  # without an offer, the token counts cannot be compared
    assert (ended.error is None) == was_offered_in_time


@pytest.mark.parametrize(
    "changes", [{"start": 1, "tokens": 9}, {"tokens": 11}, {"first_layer": 1}, {"segment": 1}]
)
def test_a_piece_out_of_place_touches_no_memory(receiver, changes):
    receiver.on_piece(piece(structs.replace(WHOLE_SEGMENT, **changes)))
    receipt, ended, receive = take(receiver, Receipt | Ended | ReceivePiece)
    assert "out of place" in receipt.error
    assert ended.error
    assert not receive.keep


def test_a_piece_of_an_earlier_round_is_dropped(receiver):
    receiver.withdraw("k")
    receiver.accept("k", [SEGMENT])
    receiver.on_piece(piece(round_=1))
    receiver.on_piece(piece(round_=3))
    assert [receive.keep for receive in take(receiver, ReceivePiece)] == [False, True]
