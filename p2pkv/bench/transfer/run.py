"""Times the transfer engine on each transport, checks the bytes, and reports each transport's limit."""

import importlib.util
import logging
import time
import uuid
from collections.abc import Iterable
from typing import get_args

import torch
from torch import Tensor

from p2pkv.bench.report import Row
from p2pkv.bench.transfer import limits, nixl
from p2pkv.bench.transfer.process_pair import ProcessPair, run_in_pair
from p2pkv.bench.transfer.shape import (
    BLOCK_SIZE,
    BYTES_PER_TOKEN,
    HEAD_DIM,
    NUM_LAYERS,
    ROW_BYTES,
    num_pool_blocks,
    random_block_table,
)
from p2pkv.ops.quantized import to_fp8
from p2pkv.ops.rows import Fp8View
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Transport
from p2pkv.transfer import Incoming, PagedPool, Span, TransferEngine
from p2pkv.transfer.pool import PoolAsFp8

log = logging.getLogger(__name__)

IDLE_S = 0.005  # long enough for cores to sleep and lose their caches


def run(device: torch.device, transports: list[str], lengths: list[int], repeats: int) -> list[Row]:
    all_transports = list(get_args(Transport))
    if not transports:
        transports = all_transports if device.type == "cuda" else ["tcp"]
    for transport in transports:
        if transport not in all_transports:
            raise SetupError(f"--transport must be cuda-ipc, nccl or tcp, not {transport!r}")
    rows = []
    for transport in transports:
        log.info("measuring %s", transport)
        rows += run_in_pair(repeats, _measure, device, transport, lengths)
    if device.type == "cuda" and importlib.util.find_spec("nixl"):
        log.info("measuring NIXL")
        nixl_times = run_in_pair(repeats, nixl.measure, device, lengths)
        ms_by_length = dict(zip(lengths, nixl_times, strict=True))
        rows += [_row("NIXL", num_tokens, ms) for num_tokens, ms in ms_by_length.items()]
    return rows


def _row(transport: str, num_tokens: int, ms: float) -> Row:
    gb_per_s = num_tokens * BYTES_PER_TOKEN / ms / 1e6
    return {"transport": transport, "tokens": num_tokens, "ms": ms, "GB/s": gb_per_s}


def _measure(pair: ProcessPair, device: torch.device, transport: Transport, lengths: list[int]) -> list[Row]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with TransferEngine(pair.name, device=device, transport=transport) as engine:
        shape = (NUM_LAYERS, num_pool_blocks(lengths), BLOCK_SIZE, ROW_BYTES // 4)
        torch.manual_seed(_seed(pair))
        pool = engine.register(torch.randint(1 << 31, shape, dtype=torch.int32, device=device))
        engine.add_peer(pair.peer_name, pair.exchange(engine.address))
        if pair.is_sender:
            _open_link(engine, pair.peer_name)
        pair.barrier()
        raw_nccl = limits.RawNccl(pair) if transport == "nccl" else None
        rows = []
        for num_tokens in lengths:
            ms = _engine_ms(pair, engine, pool, num_tokens, idle_s=0)
            after_idle_ms = _engine_ms(pair, engine, pool, num_tokens, idle_s=IDLE_S)
            contiguous = pool.words.view(-1)[: num_tokens * BYTES_PER_TOKEN // 4]
            per_layer_ms = None
            if raw_nccl:
                limit = "one raw send"
                limit_ms = raw_nccl.one_send_ms(contiguous)
                per_layer_ms = raw_nccl.per_layer_ms(contiguous, NUM_LAYERS)
            elif transport == "tcp":
                limit = "plain socket"
                limit_ms = limits.plain_socket_ms(pair, contiguous)
            else:
                limit = "device copy"
                limit_ms = limits.contiguous_copy_ms(pair, contiguous)
            row = _row(transport, num_tokens, ms)
            row.update(
                after_idle_ms=after_idle_ms, limit=limit, limit_ms=limit_ms, share_of_limit=limit_ms / ms
            )
            if per_layer_ms:
                row.update(per_layer_ms=per_layer_ms, times_faster=per_layer_ms / ms)
            rows.append(row)
            fp8_ms = _to_fp8_ms(pair, engine, pool, num_tokens)
            rows.append(
                _row(f"{transport}, bf16 to fp8", num_tokens, fp8_ms) | {"share_of_bf16": fp8_ms / ms}
            )
        if transport == "cuda-ipc":
            rows.append({"transport": "one ZMQ message", "ms": limits.one_message_ms(pair)})
        return rows


def _seed(pair: ProcessPair) -> int:
    """The two processes start with different contents and block tables, so a lost transfer shows."""
    return 1 if pair.is_sender else 0


def _open_link(engine: TransferEngine, peer: str) -> None:
    engine.open_link(peer)
    while (link := engine.links()[0]).state == "opening":
        time.sleep(0.05)
    if link.state == "failed":
        raise SetupError(link.reason)


def _engine_ms(
    pair: ProcessPair, engine: TransferEngine, pool: PagedPool, num_tokens: int, idle_s: float
) -> float:
    span = _scattered_span(pair, pool, num_tokens)
    ms = _transfer_ms(pair, engine, span, idle_s)
    _check_equal(pair, (layer[list(span.blocks)] for layer in pool.words), num_tokens)
    return ms


def _to_fp8_ms(pair: ProcessPair, engine: TransferEngine, pool: PagedPool, num_tokens: int) -> float:
    """The sender's rows count as bf16, and the receiver takes the first half of its pool for fp8."""
    scales = torch.ones(NUM_LAYERS, 2, device=pool.words.device)
    if pair.is_sender:
        span = _scattered_span(pair, PoolAsFp8(pool, Fp8View(torch.bfloat16, HEAD_DIM, scales)), num_tokens)
        kv = pool.words.view(torch.bfloat16).normal_()
        layers = (to_fp8(layer[list(span.blocks)], scales[0, 0]).view(torch.int32) for layer in kv)
    else:
        half = pool.words.view(2, NUM_LAYERS, pool.num_blocks, BLOCK_SIZE, -1)[0]
        span = _scattered_span(pair, PagedPool(half), num_tokens)
        layers = (layer[list(span.blocks)] for layer in half)
    ms = _transfer_ms(pair, engine, span, idle_s=0)
    _check_equal(pair, layers, num_tokens)
    return ms


def _scattered_span(pair: ProcessPair, pool: PagedPool, num_tokens: int) -> Span:
    return Span(pool, random_block_table(pool.num_blocks, num_tokens, _seed(pair)), 0, num_tokens)


def _transfer_ms(pair: ProcessPair, engine: TransferEngine, span: Span, idle_s: float) -> float:
    peer = pair.peer_name
    key = ""
    posted_receives: list[Incoming] = []

    def prepare() -> None:
        """Agree on a key, and post the receive before the clock starts.

        A worker also has the receiver's accept by the time its prompt is computed. The empty transfer is
        ordered behind that accept, so the accept has arrived when the empty transfer ends.
        """
        nonlocal key
        own_key = uuid.uuid4().hex
        key = min(own_key, pair.exchange(own_key))
        if pair.is_sender:
            engine.send(peer, f"after {key}", []).wait()
        else:
            posted_receives.append(engine.receive(peer, key, [span]))
            engine.receive(peer, f"after {key}", []).wait()

    return pair.median_ms(
        send=lambda: engine.send(peer, key, [span]).wait(),
        receive=lambda: posted_receives.pop().wait(),
        prepare=prepare,
        idle_s=idle_s,
    )


def _check_equal(pair: ProcessPair, layers: Iterable[Tensor], num_tokens: int) -> None:
    """Each layer is the span's blocks, as words. The two processes compare the sum of each token's row."""
    checksums = [blocks.flatten(0, 1)[:num_tokens].sum(1).tolist() for blocks in layers]
    if checksums != pair.exchange(checksums):
        raise RuntimeError("the receiver's bytes differ from the sender's")
