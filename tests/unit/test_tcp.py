"""TCP reads and writes a CPU pool in place, as a list of contiguous runs of bytes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from p2pkv.protocol.peers import Region
from p2pkv.transfer import PagedPool, Span, TransferEngine
from p2pkv.transfer.copier import Copier
from p2pkv.transfer.link import PROBE_REGION
from p2pkv.transfer.transports import tcp


@given(st.permutations(range(5)), st.integers(0, 2), st.integers(0, 19), st.data())
def test_runs_hold_a_regions_rows_by_layer_and_then_token(blocks, first_layer, start, data):
    words = torch.arange(3 * 5 * 4 * 4, dtype=torch.int32).view(3, 5, 4, 4)
    layers = data.draw(st.integers(1, 3 - first_layer))
    tokens = data.draw(st.integers(1, 20 - start))
    runs = Span(PagedPool(words), blocks, 0, 20).runs_of(Region(0, first_layer, layers, start, tokens))
    rows = words[:, blocks].flatten(1, 2)[first_layer : first_layer + layers, start : start + tokens]
    assert b"".join(runs) == rows.numpy().tobytes()


@pytest.mark.parametrize("bad_block", [-1, 2])
def test_a_block_out_of_bounds_gives_no_runs(bad_block):
    span = Span(PagedPool(torch.zeros(2, 2, 4, 4)), [0, bad_block], 0, 8)
    assert span.runs_of(Region(0, first_layer=0, layers=1, start=0, tokens=4))
    assert span.runs_of(Region(0, first_layer=0, layers=1, start=0, tokens=5)) is None


def limit_system_calls(monkeypatch, endpoint_class, max_bytes):
    transfer_some = endpoint_class._transfer_some

    def transfer_less(self, connection, runs):
        return transfer_some(self, connection, [runs[0][:max_bytes]])

    monkeypatch.setattr(endpoint_class, "_transfer_some", transfer_less)


@pytest.mark.parametrize("max_bytes", [None, 3000], ids=["whole", "short calls"])
def test_more_blocks_than_one_call_takes_arrive_without_a_copy(monkeypatch, max_bytes):
    if max_bytes:
        limit_system_calls(monkeypatch, tcp.TcpSendEndpoint, max_bytes)
        limit_system_calls(monkeypatch, tcp.TcpReceiveEndpoint, max_bytes)
    copied_regions = []
    launch = Copier.launch

    def record_and_launch(self, region, *arguments):
        copied_regions.append(region)
        launch(self, region, *arguments)

    monkeypatch.setattr(Copier, "launch", record_and_launch)
    blocks = torch.randperm(tcp.MAX_RUNS + 1, generator=torch.Generator().manual_seed(0))
    source = torch.randn(2, len(blocks), 4, tcp.MIN_RUN_BYTES // 16)
    target = torch.full_like(source, torch.nan)
    tokens = 4 * len(blocks)
    with TransferEngine("a") as a, TransferEngine("b") as b:
        a.add_peer("b", b.address)
        b.add_peer("a", a.address)
        a.send("b", "key", [Span(a.register(source), range(len(blocks)), 0, tokens)])
        b.receive("a", "key", [Span(b.register(target), blocks, 0, tokens)]).wait(30)
    assert torch.equal(target[:, blocks], source)
    assert copied_regions == [PROBE_REGION, PROBE_REGION]  # the probe's gather and its scatter
