"""A CPU's pool, which TCP reads and writes in place."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from p2pkv.protocol.peers import Region
from p2pkv.transfer import PagedPool, Span, TransferEngine
from p2pkv.transfer.copier import Copier
from p2pkv.transfer.link import PROBE
from p2pkv.transfer.transports import tcp


@given(st.permutations(range(5)), st.integers(0, 2), st.integers(0, 19), st.data())
def test_runs_hold_a_regions_rows_by_layer_and_then_token(blocks, first_layer, start, data):
    words = torch.arange(3 * 5 * 4 * 4, dtype=torch.int32).view(3, 5, 4, 4)
    layers, tokens = data.draw(st.integers(1, 3 - first_layer)), data.draw(st.integers(1, 20 - start))
    runs = Span(PagedPool(words), blocks, 0, 20).runs_of(Region(0, first_layer, layers, start, tokens))
    rows = words[:, blocks].flatten(1, 2)[first_layer : first_layer + layers, start : start + tokens]
    assert b"".join(runs) == rows.numpy().tobytes()


@pytest.mark.parametrize("bad", [-1, 2])
def test_a_block_out_of_bounds_gives_no_runs(bad):
    span = Span(PagedPool(torch.zeros(2, 2, 4, 4)), [0, bad], 0, 8)
    assert span.runs_of(Region(0, 0, 1, 0, 4)) and span.runs_of(Region(0, 0, 1, 0, 5)) is None


@pytest.mark.parametrize("most", [None, 3000], ids=["whole", "short calls"])
def test_more_blocks_than_one_call_takes_arrive_without_a_copy(monkeypatch, most):
    def cut_short(move_some):
        return lambda self, connection, runs: move_some(self, connection, [runs[0][:most]])

    for end in (tcp.TcpSend, tcp.TcpReceive) if most else ():
        monkeypatch.setattr(end, "_move_some", cut_short(end._move_some))
    copies, launch = [], Copier.launch
    monkeypatch.setattr(Copier, "launch", lambda *each: (copies.append(each[1].tokens), launch(*each)))
    blocks = torch.randperm(tcp.MAX_RUNS + 1, generator=torch.Generator().manual_seed(0))
    source = torch.randn(2, len(blocks), 4, tcp.MIN_RUN_BYTES // 16)
    target, tokens = torch.zeros_like(source), 4 * len(blocks)
    with TransferEngine("a") as a, TransferEngine("b") as b:
        a.add_peer("b", b.address)
        b.add_peer("a", a.address)
        a.send("b", "key", [Span(a.register(source), range(len(blocks)), 0, tokens)])
        b.receive("a", "key", [Span(b.register(target), blocks, 0, tokens)]).wait(30)
    assert torch.equal(target[:, blocks], source)
    assert copies == [PROBE.tokens] * 2
