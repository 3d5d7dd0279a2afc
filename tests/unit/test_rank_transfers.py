"""Which ranks exchange which heads, and how their rank transfers add up to one transfer."""

from itertools import product
from types import SimpleNamespace

import pytest

from p2pkv.models.shards import ShardRange
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.requests import ChoiceState, Handoff
from p2pkv.scheduling.transfers import AcceptKV, CancelKV, ExpectKV, SequenceKV, WithdrawKV
from p2pkv.worker.kv_transfer.coordinator import TransferCoordinator, TransferEnded, TransferWithdrawn
from p2pkv.worker.kv_transfer.messages import RankTransferEnded, RankTransferWithdrawn
from p2pkv.worker.kv_transfer.sharding import PeerLayout, plan_rank_transfers

FIRST = (0, 0)
SECOND = (0, 1)
ACCEPT = AcceptKV("r", [SequenceKV([[3]], 0, 1)])


def heads_of(rank, tp_size, kv_heads):
    shard = ShardRange.share(kv_heads, rank, tp_size)
    return list(range(shard.start, shard.stop))


@pytest.mark.parametrize("kv_heads", [1, 2, 6, 8])
def test_each_rank_gets_each_of_its_heads_once_from_a_rank_that_has_it(kv_heads):
    sizes = [size for size in range(1, 17) if not (kv_heads % size and size % kv_heads)]
    for senders, receivers in product(sizes, sizes):
        found = plan_rank_transfers((kv_heads,), senders, receivers)
        assert found[0].ranks == (0, 0)
        assert len({each.ranks for each in found}) == len(found)
        for rank in range(receivers):
            received = [head for each in found if each.receiver == rank for head in each.heads[kv_heads]]
            assert received == heads_of(rank, receivers, kv_heads)
        for each in found:
            assert set(each.heads[kv_heads]) <= set(heads_of(each.sender, senders, kv_heads))
        assert senders != receivers or all(each.sender == each.receiver for each in found)


@pytest.fixture
def receiving():
    """Two ranks that have accepted a transfer from one, and the commands that they get from now on."""
    commands = []
    own = SimpleNamespace(
        peer_layouts={"p": PeerLayout(1)},
        plan=lambda size, sending: plan_rank_transfers((2,), 1, 2),
        run=lambda command: None,
    )
    coordinator = TransferCoordinator(own, commands.append, emit=None)
    coordinator.run(ExpectKV("r", "p"))
    coordinator.run(ACCEPT)
    commands.clear()
    return coordinator, commands


def test_a_failed_rank_transfer_cancels_the_other_and_the_blocks_stay_pinned_until_it_has_ended(receiving):
    coordinator, commands = receiving
    assert coordinator.on_rank_event(RankTransferEnded("r", SECOND, error="the link broke")) is None
    assert commands == [CancelKV("r", "the link broke")]
    assert coordinator.on_rank_event(RankTransferEnded("r", FIRST, error="cancelled")) == TransferEnded(
        "r", error="the link broke"
    )


def test_blocks_are_withdrawn_only_when_every_rank_has_let_go(receiving):
    coordinator, _ = receiving
    coordinator.run(WithdrawKV("r"))
    assert [coordinator.on_rank_event(RankTransferWithdrawn("r", each)) for each in (SECOND, FIRST)] == [
        None,
        TransferWithdrawn("r"),
    ]


def test_a_withdrawal_that_one_rank_has_outrun_is_undone(receiving):
    coordinator, commands = receiving
    handoff = Handoff("r", b"", [ChoiceState([2])], 0)
    coordinator.run(WithdrawKV("r"))
    assert coordinator.on_rank_event(RankTransferWithdrawn("r", SECOND)) is None
    assert coordinator.on_rank_event(RankTransferEnded("r", FIRST, encode(handoff))) is None
    assert commands == [WithdrawKV("r"), ACCEPT]
    assert coordinator.on_rank_event(RankTransferEnded("r", SECOND)) == TransferEnded("r", handoff)


def test_a_link_is_open_only_when_those_of_all_ranks_are(receiving):
    def state(*states):
        links = [
            LinkStatus(name, each, "why", "tcp") for name, each in zip(("p", "p/1"), states, strict=False)
        ]
        (link,) = receiving[0].merge_links(links)
        return link.peer, link.state

    assert [state("open"), state("open", "failed"), state("open", "open")] == [
        ("p", each) for each in ("opening", "failed", "open")
    ]
