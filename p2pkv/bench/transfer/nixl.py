"""NIXL at its best: a block's layers are contiguous, so it needs one descriptor a block."""

import numpy as np
import torch

from p2pkv.bench.transfer.duet import Duet
from p2pkv.bench.transfer.shape import BLOCK_SIZE, TOKEN_BYTES, pool_blocks, scattered


def measure(duet: Duet, device: torch.device, sizes: list[int]) -> list[float]:
    """For each size, the median from the write's call until the receiver has its notification."""
    from nixl._api import nixl_agent

    torch.cuda.set_device(device)
    blocks, block_bytes = pool_blocks(sizes), BLOCK_SIZE * TOKEN_BYTES
    pool = torch.randint(256, (blocks, block_bytes), dtype=torch.uint8, device=device)
    agent = nixl_agent("sender" if duet.sends else "receiver")
    agent.register_memory([(pool.data_ptr(), pool.nbytes, device.index, "")], "VRAM")
    ours = [(block.data_ptr(), block_bytes, device.index) for block in pool]
    metadata, theirs = duet.swap((agent.get_agent_metadata(), ours))
    peer = agent.add_remote_agent(metadata)
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", ours, "VRAM")
    remote = agent.prep_xfer_dlist(peer, theirs, "VRAM")

    def median_ms(tokens: int) -> float:
        source, target = (np.array(scattered(blocks, tokens, seed), dtype=np.int32) for seed in (0, 1))

        def send() -> None:
            write = agent.make_prepped_xfer("WRITE", local, source, remote, target, b"done")
            state = agent.transfer(write)
            while state == "PROC":
                state = agent.check_xfer_state(write)
            if state != "DONE":
                raise RuntimeError(f"NIXL's write ended as {state}")
            agent.release_xfer_handle(write)

        def receive() -> None:
            while not agent.get_new_notifs():
                pass

        return duet.median_ms(send, receive)

    return [median_ms(tokens) for tokens in sizes]
