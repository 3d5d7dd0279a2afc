"""A real transfer between two processes, through the engine that workers use."""

from itertools import count

import torch

from p2pkv.bench.transfer.duet import Duet, perform
from p2pkv.doctor.finding import Finding
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Transport
from p2pkv.transfer import Span, TransferEngine, TransferError

SHAPE = 8, 64, 16, 1024  # layers, blocks, tokens and words: 32 MiB
TIMEOUT_S = 120  # the first transfer compiles the copy kernels
FIXES: dict[Transport, str] = {
    "cuda-ipc": "Turn off expandable_segments in PYTORCH_CUDA_ALLOC_CONF, or pass --transport nccl.",
    "nccl": "Run this again with NCCL_DEBUG=WARN. If it hangs between two GPUs, try NCCL_P2P_DISABLE=1.",
    "tcp": "Allow connections on --host between processes of this machine.",
}


def check_transfer(transport: Transport, devices: tuple[torch.device, torch.device], host: str) -> Finding:
    route = f"from {devices[0]} to {devices[1]}"
    try:
        outcome = perform(3, _move, transport, devices, host)
    except (SetupError, RuntimeError, EOFError) as error:  # the last is a crash
        cause = str(error).strip().rpartition("\n")[2] or "a process died"
        return Finding("fail", transport, f"{route}: {cause}", FIXES[transport])
    return Finding("ok", transport, f"{route}: {outcome}")


def _move(duet: Duet, transport: Transport, devices: tuple[torch.device, ...], host: str) -> str:
    name, peer = ("sender", "receiver") if duet.sends else ("receiver", "sender")
    if (device := devices[not duet.sends]).type == "cuda":
        torch.cuda.set_device(device)
    words = torch.randint(1 << 31, SHAPE, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    cache = (words if duet.sends else ~words).to(device)
    with TransferEngine(
        name, device=device, host=host, transport=transport, queue_timeout=TIMEOUT_S
    ) as engine:
        spans = [Span(engine.register(cache), range(SHAPE[1]), 0, SHAPE[1] * SHAPE[2])]
        keys = map(str, count())
        engine.add_peer(peer, duet.swap(engine.address))
        try:
            ms = duet.median_ms(
                lambda: engine.send(peer, next(keys), spans).wait(),
                lambda: engine.receive(peer, next(keys), spans).wait(),
            )
        except TransferError as error:
            raise SetupError(str(error)) from error
    if not duet.swap(torch.equal(cache.cpu(), words)):
        raise SetupError("the bytes that arrived differ from those sent")
    return f"{words.nbytes >> 20} MiB arrived intact in {ms:.1f} ms"
