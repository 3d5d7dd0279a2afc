"""Which ranks exchange which heads, and how their legs add up to one transfer."""

from itertools import product
from types import SimpleNamespace

import pytest

from p2pkv.models.shards import Cut
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.requests import ChoiceState, Handoff
from p2pkv.scheduling.plan import AcceptKv, CancelKv, ExpectKv, Stretch, WithdrawKv
from p2pkv.worker.handoffs import Handoffs, KvEnded, KvWithdrawn
from p2pkv.worker.heads import legs
from p2pkv.worker.orders import LegEnded, LegWithdrawn

FIRST, SECOND = (0, 0), (0, 1)
ACCEPT = AcceptKv("r", [Stretch([3], 0, 1)])


@pytest.mark.parametrize("kv_heads", [1, 2, 6, 8])
def test_each_rank_gets_each_of_its_heads_once_from_a_rank_that_has_it(kv_heads):
    sizes = [size for size in range(1, 17) if not (kv_heads % size and size % kv_heads)]
    for senders, receivers in product(sizes, sizes):
        found = legs(kv_heads, senders, receivers)
        assert found[0][:2] == (0, 0) and len({leg[:2] for leg in found}) == len(found)
        for rank in range(receivers):
            received = [head for leg in found if leg.receiver == rank for head in leg.heads]
            assert received == list(range(*Cut.share(kv_heads, rank, receivers)[:2]))
        for leg in found:
            assert set(leg.heads) <= set(range(*Cut.share(kv_heads, leg.sender, senders)[:2]))
        assert senders != receivers or all(leg.sender == leg.receiver for leg in found)


@pytest.fixture
def receiving():
    """Two ranks that have accepted a transfer from one, and the orders that they get from now on."""
    orders = []
    own = SimpleNamespace(
        sizes={"p": 1}, legs=lambda size, sending: legs(2, 1, 2), perform=lambda order: None
    )
    handoffs = Handoffs(own, orders.append, emit=None)
    handoffs.perform(ExpectKv("r", "p"))
    handoffs.perform(ACCEPT)
    orders.clear()
    return handoffs, orders


def test_a_failed_leg_cancels_the_other_and_the_blocks_stay_lent_until_it_has_ended(receiving):
    handoffs, orders = receiving
    assert handoffs.hear(LegEnded("r", SECOND, error="the link broke")) is None
    assert orders == [CancelKv("r", "the link broke")]
    assert handoffs.hear(LegEnded("r", FIRST, error="cancelled")) == KvEnded("r", error="the link broke")


def test_blocks_are_withdrawn_only_when_every_leg_has_let_go(receiving):
    handoffs, _ = receiving
    handoffs.perform(WithdrawKv("r"))
    assert [handoffs.hear(LegWithdrawn("r", leg)) for leg in (SECOND, FIRST)] == [None, KvWithdrawn("r")]


def test_a_withdrawal_that_one_leg_has_outrun_is_undone(receiving):
    (handoffs, orders), handoff = receiving, Handoff("r", b"", [ChoiceState([2])], 0)
    handoffs.perform(WithdrawKv("r"))
    assert handoffs.hear(LegWithdrawn("r", SECOND)) is None
    assert handoffs.hear(LegEnded("r", FIRST, encode(handoff))) is None
    assert orders == [WithdrawKv("r"), ACCEPT]
    assert handoffs.hear(LegEnded("r", SECOND)) == KvEnded("r", handoff)


def test_a_link_is_open_only_when_all_its_legs_are(receiving):
    def state(*states):
        links = [
            LinkStatus(name, each, "why", "tcp") for name, each in zip(("p", "p/1"), states, strict=False)
        ]
        (link,) = receiving[0].links(links)
        return link.peer, link.state

    assert [state("open"), state("open", "failed"), state("open", "open")] == [
        ("p", each) for each in ("opening", "failed", "open")
    ]
