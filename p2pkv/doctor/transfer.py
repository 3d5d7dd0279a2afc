"""Checks a transport with a real transfer between two processes, through the engine that workers use."""

from itertools import count

import torch

from p2pkv.bench.transfer.process_pair import ProcessPair, run_in_pair
from p2pkv.doctor.finding import Finding
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Transport
from p2pkv.transfer import Span, TransferEngine, TransferError

NUM_LAYERS = 8
NUM_BLOCKS = 64
BLOCK_SIZE = 16
CACHE_SHAPE = (NUM_LAYERS, NUM_BLOCKS, BLOCK_SIZE, 1024)  # 32 MiB of int32
REPEATS = 3
TIMEOUT_S = 120  # the first transfer compiles the copy kernels
FIXES: dict[Transport, str] = {
    "cuda-ipc": "Turn off expandable_segments in PYTORCH_CUDA_ALLOC_CONF, or pass --transport nccl.",
    "nccl": "Run this again with NCCL_DEBUG=WARN. If it hangs between two GPUs, try NCCL_P2P_DISABLE=1.",
    "tcp": "Allow connections on --host between processes of this machine.",
}


def check_transfer(transport: Transport, source: torch.device, target: torch.device, host: str) -> Finding:
    direction = f"from {source} to {target}"
    try:
        outcome = run_in_pair(REPEATS, _transfer_and_compare, transport, source, target, host)
    except (SetupError, RuntimeError, EOFError) as error:  # EOFError means that a process crashed
        cause = str(error).strip().rpartition("\n")[2] or "a process died"
        return Finding("fail", transport, f"{direction}: {cause}", FIXES[transport])
    return Finding("ok", transport, f"{direction}: {outcome}")


def _transfer_and_compare(
    pair: ProcessPair, transport: Transport, source: torch.device, target: torch.device, host: str
) -> str:
    device = source if pair.is_sender else target
    if device.type == "cuda":
        torch.cuda.set_device(device)
    generator = torch.Generator().manual_seed(0)
    expected = torch.randint(1 << 31, CACHE_SHAPE, dtype=torch.int32, generator=generator)
    # The receiver starts with every bit wrong, so any byte that fails to arrive shows.
    cache = (expected if pair.is_sender else ~expected).to(device)
    with TransferEngine(
        pair.name, device=device, host=host, transport=transport, queue_timeout=TIMEOUT_S
    ) as engine:
        spans = [Span(engine.register(cache), range(NUM_BLOCKS), 0, NUM_BLOCKS * BLOCK_SIZE)]
        keys = map(str, count())
        engine.add_peer(pair.peer_name, pair.exchange(engine.address))
        try:
            ms = pair.median_ms(
                send=lambda: engine.send(pair.peer_name, next(keys), spans).wait(),
                receive=lambda: engine.receive(pair.peer_name, next(keys), spans).wait(),
            )
        except TransferError as error:
            raise SetupError(str(error)) from error
    is_peer_intact = pair.exchange(torch.equal(cache.cpu(), expected))
    if not is_peer_intact:
        raise SetupError("the bytes that arrived differ from those sent")
    return f"{expected.nbytes >> 20} MiB arrived intact in {ms:.1f} ms"
