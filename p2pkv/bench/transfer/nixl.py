"""Times NIXL on its best layout: a block's layers are contiguous, so each block needs one descriptor."""

import numpy as np
import torch

from p2pkv.bench.transfer.process_pair import ProcessPair
from p2pkv.bench.transfer.shape import BLOCK_SIZE, BYTES_PER_TOKEN, num_pool_blocks, random_block_table


def measure(pair: ProcessPair, device: torch.device, lengths: list[int]) -> list[float]:
    """For each request length, the median ms from the write until the receiver has its notification."""
    from nixl._api import nixl_agent

    torch.cuda.set_device(device)
    num_blocks = num_pool_blocks(lengths)
    block_bytes = BLOCK_SIZE * BYTES_PER_TOKEN
    pool = torch.randint(256, (num_blocks, block_bytes), dtype=torch.uint8, device=device)
    agent = nixl_agent(pair.name)
    agent.register_memory([(pool.data_ptr(), pool.nbytes, device.index, "")], "VRAM")
    own_descriptors = [(block.data_ptr(), block_bytes, device.index) for block in pool]
    peer_metadata, peer_descriptors = pair.exchange((agent.get_agent_metadata(), own_descriptors))
    peer = agent.add_remote_agent(peer_metadata)
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", own_descriptors, "VRAM")
    remote = agent.prep_xfer_dlist(peer, peer_descriptors, "VRAM")

    def median_ms(num_tokens: int) -> float:
        source = np.array(random_block_table(num_blocks, num_tokens, seed=0), dtype=np.int32)
        target = np.array(random_block_table(num_blocks, num_tokens, seed=1), dtype=np.int32)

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

        return pair.median_ms(send, receive)

    return [median_ms(num_tokens) for num_tokens in lengths]
