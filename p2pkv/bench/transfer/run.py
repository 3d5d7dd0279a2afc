"""Times the engine on each transport, checks the bytes, and sets the limits beside it."""

import importlib.util
import logging
import time
import uuid
from typing import get_args

import torch
from torch import Tensor

from p2pkv.bench.report import Row
from p2pkv.bench.transfer import limits, nixl
from p2pkv.bench.transfer.duet import Duet, perform
from p2pkv.bench.transfer.shape import BLOCK_SIZE, LAYERS, ROW_BYTES, TOKEN_BYTES, pool_blocks, scattered
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Transport
from p2pkv.transfer import Incoming, PagedPool, Span, TransferEngine

log = logging.getLogger(__name__)

IDLE_S = 0.005  # long enough for cores to sleep and lose their caches


def run(device: torch.device, transports: list[str], sizes: list[int], repeats: int) -> list[Row]:
    transports = transports or list(get_args(Transport) if device.type == "cuda" else ["tcp"])
    if unknown := set(transports) - set(get_args(Transport)):
        raise SetupError(f"--transport must be cuda-ipc, nccl or tcp, not {unknown.pop()!r}")
    rows = []
    for transport in transports:
        log.info("measuring %s", transport)
        rows += perform(repeats, _measure, device, transport, sizes)
    if device.type == "cuda" and importlib.util.find_spec("nixl"):
        log.info("measuring NIXL")
        times = dict(zip(sizes, perform(repeats, nixl.measure, device, sizes), strict=True))
        rows += [_row("NIXL", tokens, ms) for tokens, ms in times.items()]
    return rows


def _row(transport: str, tokens: int, ms: float) -> Row:
    return {"transport": transport, "tokens": tokens, "ms": ms, "GB/s": tokens * TOKEN_BYTES / ms / 1e6}


def _measure(duet: Duet, device: torch.device, transport: Transport, sizes: list[int]) -> list[Row]:
    name, peer = ("sender", "receiver") if duet.sends else ("receiver", "sender")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with TransferEngine(name, device=device, transport=transport) as engine:
        shape = (LAYERS, pool_blocks(sizes), BLOCK_SIZE, ROW_BYTES // 4)
        torch.manual_seed(duet.sends)
        pool = engine.register(torch.randint(1 << 31, shape, dtype=torch.int32, device=device))
        engine.add_peer(peer, duet.swap(engine.address))
        if duet.sends:
            _open_link(engine, peer)
        duet.swap(None)
        raw_nccl = limits.RawNccl(duet) if transport == "nccl" else None
        rows = []
        for tokens in sizes:
            ms, after_idle = (_engine_ms(duet, engine, peer, pool, tokens, idle) for idle in (0, IDLE_S))
            data, per_layer = pool.words.view(-1)[: tokens * TOKEN_BYTES // 4], None
            if raw_nccl:
                limit, limit_ms = "one raw send", raw_nccl.one_send_ms(data)
                per_layer = raw_nccl.per_layer_ms(data, LAYERS)
            elif transport == "tcp":
                limit, limit_ms = "plain socket", limits.plain_socket_ms(duet, data)
            else:
                limit, limit_ms = "device copy", limits.contiguous_copy_ms(duet, data)
            row = _row(transport, tokens, ms)
            row.update(after_idle_ms=after_idle, limit=limit, limit_ms=limit_ms, share_of_limit=limit_ms / ms)
            if per_layer:
                row.update(per_layer_ms=per_layer, times_faster=per_layer / ms)
            rows.append(row)
        if transport == "cuda-ipc":
            rows.append({"transport": "one ZMQ message", "ms": limits.one_message_ms(duet)})
        return rows


def _open_link(engine: TransferEngine, peer: str) -> None:
    engine.open_link(peer)
    while (link := engine.links()[0]).state == "opening":
        time.sleep(0.05)
    if link.state == "failed":
        raise SetupError(link.reason)


def _engine_ms(
    duet: Duet, engine: TransferEngine, peer: str, pool: PagedPool, tokens: int, idle_s: float
) -> float:
    span = Span(pool, scattered(pool.num_blocks, tokens, seed=duet.sends), 0, tokens)
    key, incoming = "", list[Incoming]()

    def prepare() -> None:
        """The accept arrives first, as it does while a prompt is computed: an empty transfer follows it."""
        nonlocal key
        ours = uuid.uuid4().hex
        key = min(ours, duet.swap(ours))
        if not duet.sends:
            incoming.append(engine.receive(peer, key, [span]))
        (engine.send if duet.sends else engine.receive)(peer, f"after {key}", []).wait()

    ms = duet.median_ms(
        lambda: engine.send(peer, key, [span]).wait(), lambda: incoming.pop().wait(), prepare, idle_s
    )
    digest = _digest(pool.words, span)
    if digest != duet.swap(digest):
        raise RuntimeError("the receiver's bytes differ from the sender's")
    return ms


def _digest(words: Tensor, span: Span) -> list[list[int]]:
    """The sum of each token's row in each layer."""
    return [layer[list(span.blocks)].flatten(0, 1)[: span.stop].sum(1).tolist() for layer in words]
