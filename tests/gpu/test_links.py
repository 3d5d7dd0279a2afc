"""What only a GPU can get wrong: stream order, staging, leases, mappings and the choice of transport."""

import threading
import time
import uuid
from contextlib import ExitStack

import pytest
import torch

from p2pkv.transfer import Span, TransferError, handles, staging
from p2pkv.transfer.pool import BlockMajorPool
from p2pkv.transfer.transports import ipc, nccl
from tests.support.cluster import wait_for
from tests.support.nodes import Node, pattern, transfer_and_check

pytestmark = pytest.mark.gpu

CYCLES_PER_S = 2 * 10**9  # of the GPU, roughly


def allocate_without_waiting(_):
    def allocate(device):
        return torch.empty(staging.DEVICE_BUFFER_BYTES // 4, dtype=torch.int32, device=device)

    staging._allocate_on_device = allocate


def survives_a_queued_write_to_freed_memory(local):
    """Free a tensor whose write is still queued. Then fill a new staging buffer on another link's stream."""
    first_stream = torch.cuda.Stream()
    second_stream = torch.cuda.Stream()
    with torch.cuda.stream(first_stream):
        freed = torch.empty(staging.DEVICE_BUFFER_BYTES // 4, dtype=torch.int32, device="cuda")
        freed.fill_(7)  # loads the kernel, since a first launch would wait for the sleep
        torch.cuda._sleep(CYCLES_PER_S // 2)
        freed.fill_(7)
        address = freed.data_ptr()
        del freed
        buffer = staging.StagingPool.on_device(local.engine.device).acquire("link", wait_s=0)
    assert buffer.data_ptr() == address, "torch did not reuse the memory, so this test shows nothing"
    with torch.cuda.stream(second_stream):
        buffer.fill_(1)
    torch.cuda.synchronize()
    return bool((buffer == 1).all())


@pytest.mark.parametrize("is_faulty", [False, True], ids=["as shipped", "allocated without waiting"])
def test_a_queued_write_to_freed_memory_cannot_reach_a_staging_buffer(is_faulty):
    with Node("a", device="cuda") as node:
        if is_faulty:
            node.run(allocate_without_waiting)
        assert node.run(survives_a_queued_write_to_freed_memory) is not is_faulty


def send_from_host(local, key, seed, start, stop, parts_per_row=None):
    """Send `pattern(seed)` from shuffled blocks of a pinned, block-major pool, or from a part of its rows."""
    num_layers, _, row_words = local.shape
    block_size = local.block_size
    num_blocks = stop // block_size
    rows = pattern(seed, stop, local.shape).view(num_layers, num_blocks, block_size, row_words)
    blocks = torch.randperm(num_blocks)
    host = torch.full(
        (num_blocks, num_layers, block_size, row_words * (parts_per_row or 1)), -1, dtype=torch.int32
    )
    host[blocks, :, :, -row_words:] = rows.transpose(0, 1)
    pool = BlockMajorPool(host.pin_memory())
    ids = blocks * num_layers
    if parts_per_row:
        pool = pool.narrow(parts_per_row)
        row_ids = (ids[:, None] * block_size + torch.arange(block_size)).flatten()
        ids = row_ids * parts_per_row + parts_per_row - 1
    local.transfers[key] = local.engine.send("b", key, [Span(pool, ids.tolist(), start, stop)])


def verify_from_now_on(local):
    local.engine._peers["b"]._sending.link._verify = True


def staging_bytes_allocated(local):
    """Only staging buffers have their size."""
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    sizes = [block["requested_size"] for block in blocks if block["state"] == "active_allocated"]
    return sizes.count(staging.DEVICE_BUFFER_BYTES) * staging.DEVICE_BUFFER_BYTES


@pytest.mark.parametrize("transport", ["cuda-ipc", "nccl", "tcp"])
def test_a_pinned_block_major_pool_is_sent_whole_and_in_parts_with_and_without_checksums(transport):
    settings = {"device": "cuda", "transport": transport, "shape": (8, 13312, 1024)}  # over three buffers
    with Node("a", **settings) as sender, Node("b", **settings) as receiver:
        assert sender.link_to(receiver).transport == transport

        def send_and_check(key, start, stop, parts_per_row=None):
            target = receiver.block_table(2, stop)
            receiver.poison()
            receiver.begin("receive", "a", key, target, start, stop)
            sender.run(send_from_host, key, 1, start, stop, parts_per_row)
            receiver.wait(key)
            sender.wait(key)
            assert receiver.holds_exactly(1, target, start, stop), key

        send_and_check("by the copy engine", 5, 13312)
        send_and_check("by the kernel", 5, 256, parts_per_row=2)
        sender.run(verify_from_now_on)
        send_and_check("verified", 5, 512)
        send_and_check("verified parts", 5, 256, parts_per_row=2)
        assert receiver.stats().checksum_mismatches == sender.stats().links_broken == 0
        assert sender.run(staging_bytes_allocated) <= 3 * staging.DEVICE_BUFFER_BYTES


def close_links_after(local, seconds):
    local.engine._context.idle_link_s = seconds


def num_link_threads(_, transport):
    return sum(thread.name == f"p2pkv-{transport}" for thread in threading.enumerate())


@pytest.mark.parametrize("transport", ["cuda-ipc", "nccl"])
def test_an_idle_link_ends_on_both_sides_and_the_next_transfer_opens_another(transport):
    with Node("a", device="cuda", transport=transport) as sender, Node("b", device="cuda") as receiver:
        assert sender.link_to(receiver).transport == transport
        sender.run(close_links_after, 0.1)

        def has_closed():
            threads = [node.run(num_link_threads, transport) for node in (sender, receiver)]
            return not sender.on_engine("links") and not any(threads)

        for key in "first", "second":
            wait_for(has_closed, "the link to close")
            transfer_and_check(sender, receiver, key, 500)
        for node in sender, receiver:
            assert node.stats().links_broken == 0
            # Each link's one piece takes the buffer that the last link left. Device pools need none over IPC.
            num_buffers = 1 if transport == "nccl" else 0
            assert node.run(staging_bytes_allocated) == num_buffers * staging.DEVICE_BUFFER_BYTES


def stream_in_pieces(local, peers, stop, num_pieces):
    for index in range(1, num_pieces + 1):
        for peer in peers:
            local.transfers[f"to {peer}"].advance(stop * index // num_pieces)
    for peer in peers:
        local.transfers[f"to {peer}"].seal()


def test_nccl_peers_that_want_more_buffers_than_there_are_share_them():
    with ExitStack() as stack:
        names = ["hub", "a", "b", "c"]
        hub, *peers = (stack.enter_context(Node(name, device="cuda", transport="nccl")) for name in names)
        source = hub.block_table(1, 4096)
        hub.fill(1, source, 4096)
        for peer in peers:
            assert hub.link_to(peer).transport == "nccl"
        for peer in peers:
            peer.begin("receive", "hub", f"to {peer.name}", peer.block_table(2, 4096), 0, 4096)
            hub.begin("offer", peer.name, f"to {peer.name}", source, 0, 4096)
        hub.run(stream_in_pieces, names[1:], 4096, 8)
        for peer in peers:
            peer.wait(f"to {peer.name}")
        for peer in peers:
            assert peer.holds_exactly(1, peer.block_table(2, 4096), 0, 4096)
        assert 0 < hub.run(staging_bytes_allocated) <= staging.MAX_STAGING_BYTES // 2
        assert hub.stats().links_broken == 0


def test_auto_takes_cuda_ipc_on_one_gpu_and_tcp_to_a_cpu():
    with Node("a", device="cuda") as sender, Node("b", device="cuda") as gpu, Node("c") as cpu:
        link = sender.link_to(gpu)
        assert (link.transport, link.reason) == ("cuda-ipc", "both ends are on one GPU")
        link = sender.link_to(cpu)
        assert (link.transport, link.reason) == ("tcp", "a pool is on the CPU")
        transfer_and_check(sender, cpu, "down", 100)


def forbid_mapping(_):
    def refuse(*_):
        raise RuntimeError("no IPC in this container")

    ipc.IpcReceiveEndpoint._map = refuse


@pytest.mark.parametrize(("setting", "outcome"), [("auto", "tcp"), ("cuda-ipc", None)])
def test_a_failed_probe_is_reported_and_only_auto_tries_another(setting, outcome):
    with Node("a", device="cuda", transport=setting) as sender, Node("b", device="cuda") as receiver:
        receiver.run(forbid_mapping)
        link = sender.link_to(receiver)
        assert link.transport == outcome
        assert "cuda-ipc failed: no IPC in this container" in link.reason


def hear_nothing_and_read_late(local):
    """Act as if frozen between a piece's announcement and its copy, and then copy before any other work."""
    local.may_read = threading.Event()
    peer = local.engine._peers["a"]
    endpoint = peer._receiving.link.endpoint
    try_receive = endpoint.try_receive

    def receive_late(piece):
        peer.channel._deliver = lambda *_: None
        peer.tick = lambda *_: None
        local.may_read.wait()
        return try_receive(piece)

    endpoint.try_receive = receive_late


def let_it_read(local):
    local.may_read.set()


def test_a_receiver_that_reads_after_the_deadline_keeps_nothing():
    with Node("a", device="cuda", timeout=2) as sender, Node("b", device="cuda") as receiver:
        assert sender.link_to(receiver).transport == "cuda-ipc"
        receiver.run(hear_nothing_and_read_late)
        receiver.begin("receive", "a", "late", [0], 0, 16)
        sender.begin("send", "b", "late", [0], 0, 16)
        with pytest.raises(TransferError):
            sender.wait("late")
        receiver.run(let_it_read)
        with pytest.raises(TransferError, match="gave up its blocks"):
            receiver.wait("late")


def receive_on_a_new_thread(local, key, block_table):
    """That thread has never called CUDA, and polls for as long as it takes."""
    handles.POLL_S = 60
    local.landed_on = []
    local.begin("receive", "a", key, block_table, 0, 16)
    local.transfers[key].done.add_done_callback(
        lambda _: local.landed_on.append(threading.current_thread().name)
    )
    threading.Thread(target=local.wait, args=(key,), name="caller", daemon=True).start()


def landed_on(local):
    return local.landed_on


def test_any_thread_that_waits_can_launch_the_copy():
    with Node("a", device="cuda") as sender, Node("b", device="cuda") as receiver:
        assert sender.link_to(receiver).transport == "cuda-ipc"
        sender.fill(3, [5], 16)

        def caller_came_first():  # the engine's own thread reads too, and may come first
            key = uuid.uuid4().hex
            receiver.poison()
            receiver.run(receive_on_a_new_thread, key, [7])
            time.sleep(0.05)  # for its accept, and for the thread to start
            sender.begin("send", "b", key, [5], 0, 16)
            sender.wait(key)
            assert receiver.holds_exactly(3, [7], 0, 16)
            return receiver.run(landed_on) == ["caller"]

        wait_for(caller_came_first, "a copy on the caller's thread")


def watch_mappings(local):
    local.endpoint = local.engine._peers["a"]._receiving.link.endpoint
    return num_mappings(local)


def num_mappings(local):
    return len(local.endpoint._base_by_handle)


def test_a_dead_senders_pool_is_unmapped():
    with Node("a", device="cuda") as sender, Node("b", device="cuda", timeout=2) as receiver:
        assert sender.link_to(receiver).transport == "cuda-ipc"
        assert receiver.run(watch_mappings)
        sender.kill()
        wait_for(lambda: not receiver.run(num_mappings), "the mappings to close")


def hang_in_abort(_):
    nccl.NcclReceiveEndpoint.interrupt = lambda self: time.sleep(3600)


def test_an_abort_that_hangs_holds_up_neither_the_transfer_nor_the_exit():
    with (
        Node("a", device="cuda", transport="nccl") as sender,
        Node("b", device="cuda", timeout=2) as receiver,
    ):
        assert sender.link_to(receiver).transport == "nccl"
        receiver.run(hang_in_abort)
        receiver.begin("receive", "a", "stuck", [0], 0, 16)
        sender.freeze()
        with pytest.raises(TransferError, match="silent"):
            receiver.wait("stuck")
        receiver.on_engine("close")
