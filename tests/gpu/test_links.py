"""What only a GPU can get wrong: stream order, leases, mappings and the choice of transport."""

import threading
import time
import uuid

import pytest
import torch

from p2pkv.transfer import TransferError, handles
from p2pkv.transfer.transports import ipc, nccl
from tests.support.cluster import wait_for
from tests.support.nodes import Node, transfer_and_check

pytestmark = pytest.mark.gpu

CYCLES_PER_S = 2 * 10**9  # of the GPU, roughly


def allocate_on_the_default_stream(_):
    def allocate(self):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return self._allocate_buffer()

    nccl.NcclReceiveEndpoint._allocate_receive_buffer = allocate


def queue_a_write_to_freed_memory(local):
    """Free a tensor of the staging size while its write is still queued on the default stream.

    The write comes after NCCL has filled the staging buffer, and the scatter is held until after that.
    """
    freed = torch.empty(nccl.NcclReceiveEndpoint.piece_bytes // 4, dtype=torch.int32, device="cuda")
    freed.fill_(7)  # loads the kernels, since a first launch would wait for the receive
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    torch.cuda._sleep(3 * CYCLES_PER_S)
    freed.fill_(7)
    del freed
    written = torch.cuda.Event()
    link = local.engine._peers["a"]._receiving.link
    written.record()
    land = link._land

    def land_after_the_write(*arguments):
        local.raced = not written.query()
        written.synchronize()
        land(*arguments)

    link._land = land_after_the_write


def raced(local):
    return local.raced


@pytest.mark.parametrize("wrong_stream", [False, True], ids=["as shipped", "allocated on the wrong stream"])
def test_a_queued_write_to_freed_memory_cannot_reach_a_receive_buffer(wrong_stream):
    with Node("a", device="cuda", transport="nccl") as sender, Node("b", device="cuda") as receiver:
        assert sender.link_to(receiver).transport == "nccl"
        if wrong_stream:
            receiver.run(allocate_on_the_default_stream)
        source = sender.block_table(1, 500)
        target = receiver.block_table(2, 500)
        sender.fill(3, source, 500)
        receiver.begin("receive", "a", "race", target, 0, 500)
        receiver.run(queue_a_write_to_freed_memory)
        sender.begin("send", "b", "race", source, 0, 500)
        receiver.wait("race")
        assert receiver.run(raced)
        assert receiver.holds_exactly(3, target, 0, 500) is not wrong_stream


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
