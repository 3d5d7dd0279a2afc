"""Named tensors and state dicts between real processes, on every transport."""

import math
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from p2pkv.transfer import TransferError
from p2pkv.transfer.tensors.chunks import CHUNK_BYTES, WINDOW
from tests.support import faults
from tests.support.cluster import PATHS, wait_for
from tests.support.nodes import Node

KIB = 1024
MIB = 1024 * KIB
BUFFERS = {"send_bytes": 40 * MIB, "receive_bytes": 128 * KIB, "spill_bytes": 64 * KIB}
STREAMED_BYTES = (WINDOW + 1) * CHUNK_BYTES + 12  # so that staging memory is used twice
CPU = ("cpu", "tcp")
GPU_PATHS = PATHS[1:]


@contextmanager
def linked(path=CPU, buffers=BUFFERS, receiver_device=None, **settings):
    device, transport = path
    settings["transport"] = transport
    with (
        Node("a", device=device, **settings) as sender,
        Node("b", device=receiver_device or device, **settings) as receiver,
    ):
        for node in sender, receiver:
            node.make_exchange(**buffers)
        link = sender.link_to(receiver)
        assert (link.state, link.transport) == ("open", transport), link
        yield sender, receiver


@pytest.fixture(scope="module", params=PATHS)
def pair(request):
    with linked(request.param) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def cpu_pair():
    with linked() as nodes:
        yield nodes


# Each of these makes data from a seed, so that a receiver can make what it should get.


def counting(seed, device, nbytes=STREAMED_BYTES):
    return torch.arange(seed, seed + nbytes // 4, dtype=torch.int32, device=device)


def permuted(seed, device):
    """Its chunks begin and end in the middle of every dimension."""
    shape = (1201, 7, 1303)
    return counting(seed, device, 4 * math.prod(shape)).view(shape).permute(1, 2, 0)


def reshaped(seed, device):
    return permuted(seed, device).contiguous()


def model(seed, device, is_tied=True):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Embedding(5000, 999), nn.BatchNorm1d(999), nn.Linear(999, 5000))
    layers[1](torch.randn(3, 999))
    layers.to(device)
    if is_tied:
        layers[2].weight = layers[0].weight
    return layers.state_dict(keep_vars=True)


def untied_model(seed, device):
    return model(seed, device, is_tied=False)


def oddities(seed, device):
    torch.manual_seed(seed)
    tensors = {
        "scalar": torch.tensor(seed),
        "empty": torch.empty(0, 4),
        "mask": torch.rand(99) > 0.5,
        "half": torch.randn(7).bfloat16(),
        "transposed": torch.randn(3, 5).T,
        "complex": torch.randn(2, 3, dtype=torch.complex128).T,
    }
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    tensors["stepped"] = torch.randn(20).to(device)[1::3]
    tensors["conjugate"] = torch.randn(5, dtype=torch.complex64).to(device).conj()
    return tensors | {f"layers.{index}": torch.randn(index % 11).to(device) for index in range(3000)}


def reversed_oddities(seed, device):
    return dict(reversed(oddities(seed, device).items()))


def nothing(seed, device):
    return {}


def weights(seed, device, **changes):
    tensors = {"first": counting(seed, device, 64), "last": counting(seed, device, 64)} | changes
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


# These run in a node's process. `data` is a function above, followed by its further keywords.


def make(local, data, seed):
    function, keywords = data if isinstance(data, tuple) else (data, {})
    return function(seed, **{"device": local.engine.device} | keywords)


def assert_equal(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(actual, expected.to(actual.device))
        return
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_equal(actual[name], expected[name])


def begin_put(local, peer, name, data, seed=1):
    local.sent = make(local, data, seed)
    local.transfers[name] = local.exchange.put_async(peer, name, local.sent)


def put(local, peer, name, data, timeout):
    local.exchange.put(peer, name, make(local, data, 1), timeout)


def get_and_check(local, peer, name, data, out_data=None, timeout=60):
    out = make(local, out_data, 2) if out_data else None
    result = local.exchange.get(peer, name, timeout, out=out)
    assert out is None or result is out
    assert_equal(result, make(local, data, 1))


def get_error_with_out_untouched(local, name, out_data):
    out = make(local, out_data, 2)
    with pytest.raises(TransferError) as raised:
        local.exchange.get("a", name, 60, out=out)
    assert_equal(out, make(local, out_data, 2))
    return str(raised.value)


def cross(pair, data, out_data):
    sender, receiver = pair
    sender.run(begin_put, "b", "data", data)
    receiver.run(get_and_check, "a", "data", data, out_data)
    sender.wait("data")


def slow_landing(_, seconds):
    faults.slow_landing(seconds)


def test_named_tensors_spill_to_the_host_and_then_push_back(pair):
    sender, receiver = pair
    unusual_tensors = [
        torch.randn(3, 5).T,
        torch.tensor(7),
        torch.empty(0, 4),
        torch.randn(7).bfloat16(),
        torch.rand(9) > 0.5,
    ]
    for tensor in unusual_tensors:
        sender.put("b", "same name", tensor)
    for tensor in unusual_tensors:
        torch.testing.assert_close(receiver.get("a", "same name"), tensor, atol=0, rtol=0)

    tensors = {f"t{index}": torch.randn(16 * KIB) for index in range(4)}
    for name, tensor in tensors.items():
        sender.put_async("b", name, tensor)
    sender.wait("t2")
    assert receiver.held_bytes() == (128 * KIB, 64 * KIB)
    with pytest.raises(TimeoutError):
        sender.wait("t3", 0.3)
    for name in "t2", "t3", "t0", "t1":
        assert torch.equal(receiver.get("a", name), tensors[name])
    assert receiver.held_bytes() == (0, 0)

    with pytest.raises(TimeoutError, match="no tensor 'never'"):
        receiver.get("a", "never", 0.05)


def test_a_buffered_tensor_may_lie_in_scattered_pages(cpu_pair):
    sender, receiver = cpu_pair
    for index in range(8):  # a page each, which fills the receive buffer
        sender.put("b", f"page{index}", torch.tensor(index))
    for index in range(0, 8, 2):
        assert receiver.get("a", f"page{index}") == index
    data = (counting, {"nbytes": 60 * KIB})
    sender.run(put, "b", "scattered", data, 60)
    assert receiver.held_bytes() == (128 * KIB, 0)
    receiver.run(get_and_check, "a", "scattered", data, data)
    for index in range(1, 8, 2):
        assert receiver.get("a", f"page{index}") == index


@pytest.mark.parametrize("has_out", [False, True], ids=["new", "out"])
@pytest.mark.parametrize(
    "nbytes",
    [100 * KIB + 4, MIB + 4, CHUNK_BYTES, 2 * CHUNK_BYTES + 4, STREAMED_BYTES],
    ids=["fits both", "part of a chunk", "one chunk", "fits the sender", "fits neither"],
)
def test_a_tensor_crosses_whatever_the_buffers_hold(pair, nbytes, has_out):
    data = (counting, {"nbytes": nbytes})
    cross(pair, data, data if has_out else None)
    assert pair[1].held_bytes() == (0, 0)


@pytest.mark.parametrize(
    ("data", "out_data"),
    [
        (permuted, reshaped),
        (reshaped, permuted),
        (model, model),
        (model, untied_model),
        (oddities, None),
        (oddities, reversed_oddities),
        (nothing, nothing),
    ],
)
def test_only_names_shapes_and_dtypes_must_agree(pair, data, out_data):
    cross(pair, data, out_data)


def get_tied(local):
    tensors = local.exchange.get("a", "tied", 60)
    assert_equal(tensors, model(1, "cpu"))
    return tensors["0.weight"] is tensors["2.weight"]


def test_tied_weights_cross_once_and_stay_tied(cpu_pair):
    sender, receiver = cpu_pair
    before = receiver.stats().bytes_received
    sender.run(begin_put, "b", "tied", model)
    assert receiver.run(get_tied)
    assert receiver.stats().bytes_received - before < 1.01 * 5000 * 999 * 4


def get_across_inference_mode(local, is_out_made_in_it):
    with torch.inference_mode(is_out_made_in_it):
        out = model(2, "cpu")
    with torch.inference_mode(not is_out_made_in_it):
        local.exchange.get("a", "weights", 60, out=out)
    assert_equal(out, model(1, "cpu"))


def test_inference_mode_and_checksums_make_no_difference():
    with linked(verify=True) as (sender, receiver):
        for is_out_made_in_it in False, True:
            sender.run(begin_put, "b", "weights", model)
            receiver.run(get_across_inference_mode, is_out_made_in_it)


@pytest.mark.parametrize(
    ("out_data", "message"),
    [
        ((weights, {"last": None}), "the receiver lacks the entry 'last'"),
        ((weights, {"more": torch.ones(1)}), "the sender lacks the entry 'more'"),
        ((weights, {"last": torch.ones(16)}), "'last' is torch.int32 [16] at the sender and torch.float32"),
        ((weights, {"last": torch.ones(4, 4).int()}), "[16] at the sender and torch.int32 [4, 4] at the"),
        ((counting, {"nbytes": 64}), "the sender has a mapping, and the receiver a single tensor"),
    ],
)
def test_a_mismatch_is_named_at_both_ends_before_anything_is_written(cpu_pair, out_data, message):
    sender, receiver = cpu_pair
    sender.run(begin_put, "b", "mismatch", weights)
    error = receiver.run(get_error_with_out_untouched, "mismatch", out_data)
    assert message in error
    with pytest.raises(TransferError) as raised:
        sender.wait("mismatch")
    assert str(raised.value) == error


def test_a_buffered_tensor_outlasts_a_get_that_does_not_match(cpu_pair):
    sender, receiver = cpu_pair
    data = (counting, {"nbytes": 64})
    sender.run(put, "b", "kept", data, 60)
    assert "[16] at the sender" in receiver.run(
        get_error_with_out_untouched, "kept", (counting, {"nbytes": 8})
    )
    receiver.run(get_and_check, "a", "kept", data, data)


@pytest.mark.parametrize(
    ("entry", "message"),
    [(3, "is of type int, not a tensor"), (torch.empty(1, device="meta"), "is on the meta device")],
)
def test_an_entry_that_cannot_be_sent_is_named_at_both_ends(cpu_pair, entry, message):
    sender, receiver = cpu_pair
    with pytest.raises(ValueError, match=f"the entry 'step' of 'bad' {message}"):
        sender.run(begin_put, "b", "bad", (weights, {"step": entry}))
    with pytest.raises(TransferError, match=f"the entry 'step' of 'bad' {message}"):
        receiver.get("a", "bad")
    with pytest.raises(ValueError, match=f"the entry 'step' of out {message}"):
        receiver.run(get_and_check, "a", "bad", weights, (weights, {"step": entry}))


def change_what_is_being_sent(local):
    local.sent["last"].add_(1)


def test_a_change_before_the_put_is_done_fails_it(cpu_pair):
    sender, receiver = cpu_pair
    sender.run(begin_put, "b", "changed", weights)
    sender.run(change_what_is_being_sent)
    assert "changed the entry 'last'" in receiver.run(get_error_with_out_untouched, "changed", weights)
    with pytest.raises(TransferError, match="changed the entry 'last'"):
        sender.wait("changed")


def test_a_senders_timeout_reaches_one_get_unless_a_retry_comes_first(cpu_pair):
    sender, receiver = cpu_pair

    def time_out():
        with pytest.raises(TimeoutError, match="did not take 'late'"):
            sender.run(put, "b", "late", weights, 0.05)

    def wait_for_earlier_messages():
        sender.put("b", "behind", torch.ones(1))
        receiver.get("a", "behind")

    time_out()
    wait_for_earlier_messages()
    with pytest.raises(TransferError, match="the sender stopped waiting"):
        receiver.get("a", "late")
    time_out()
    sender.run(begin_put, "b", "late", weights)
    wait_for_earlier_messages()
    receiver.run(get_and_check, "a", "late", weights, weights)


def test_a_get_without_out_waits_for_the_retry_of_a_buffered_put(cpu_pair):
    sender, receiver = cpu_pair
    with pytest.raises(TimeoutError):
        sender.run(put, "b", "retried", (counting, {"nbytes": MIB}), 0.05)
    sender.put("b", "behind", torch.ones(1))
    receiver.get("a", "behind")
    with pytest.raises(TimeoutError, match="its last put failed: the sender stopped waiting"):
        receiver.get("a", "retried", 0.05)


def test_a_receivers_timeout_in_mid_stream_fails_the_put_and_nothing_else():
    with linked() as (sender, receiver):
        receiver.run(slow_landing, 0.15)
        sender.run(begin_put, "b", "slow", counting)
        with pytest.raises(TimeoutError, match="'slow' did not come whole from a"):
            receiver.run(get_and_check, "a", "slow", counting, counting, 0.3)
        with pytest.raises(TransferError, match="the receiver stopped waiting"):
            sender.wait("slow")
        cross((sender, receiver), weights, weights)


@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_death_in_mid_stream_fails_the_other_end(victim):
    with linked(timeout=2) as (sender, receiver), ThreadPoolExecutor() as threads:
        receiver.run(slow_landing, 0.3)
        sender.run(begin_put, "b", "cut", counting)
        getting = threads.submit(receiver.run, get_and_check, "a", "cut", counting, counting)
        wait_for(lambda: sender.stats().bytes_sent, "the first chunk")
        if victim == "sender":
            sender.kill()
            with pytest.raises(TransferError):
                getting.result()
            with pytest.raises(TransferError, match="a has been silent"):
                receiver.run(get_and_check, "a", "never begun", weights, weights)
        else:
            receiver.kill()
            with pytest.raises(TransferError):
                sender.wait("cut")


def test_a_get_may_wait_longer_than_a_transfer_may_take():
    with linked(queue_timeout=0.4) as (_, receiver), pytest.raises(TimeoutError, match="no tensor"):
        receiver.run(get_and_check, "a", "never", weights, weights, 1.3)


@pytest.mark.parametrize("path", PATHS)
def test_streams_that_cross_do_not_wait_for_each_other(path):
    with linked(path) as (a, b), ThreadPoolExecutor() as threads:
        assert b.link_to(a).state == "open"
        directions = [(a, b), (b, a)]
        for node, other in directions:
            node.run(begin_put, other.name, "crossing", permuted)
        gets = [
            threads.submit(node.run, get_and_check, other.name, "crossing", permuted, permuted)
            for node, other in directions
        ]
        for get in gets:
            get.result()
        a.wait("crossing")
        b.wait("crossing")


def get_from_each_at_once(local, seeds):
    outs = {peer: counting(0, "cpu") for peer in seeds}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda peer: local.exchange.get(peer, "shard", 60, out=outs[peer]), seeds))
    for peer, seed in seeds.items():
        assert_equal(outs[peer], counting(seed, "cpu"))


def test_streams_from_several_peers_pass_full_buffers():
    with linked() as (a, receiver), Node("c") as c:
        c.make_exchange(**BUFFERS)
        c.link_to(receiver)
        for _ in range(4):  # the last one waits for room
            a.put_async("b", "unread", torch.ones(16 * KIB))
        a.run(begin_put, "b", "shard", counting, 5)
        c.run(begin_put, "b", "shard", counting, 6)
        receiver.run(get_from_each_at_once, {"a": 5, "c": 6})
        assert receiver.held_bytes() == (128 * KIB, 64 * KIB)


def make_embedding(local, is_sender):
    if is_sender:
        local.embedding = counting(1, "cpu", 300_000_000).view(75_000, 1000)
    else:  # it is strided, so that flattening it would show as a copy
        local.embedding = torch.full((75_000, 1001), -1, dtype=torch.int32)[:, :1000]


def peak_bytes(_):
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB


def put_embedding(local):
    local.transfers["embedding"] = local.exchange.put_async("b", "embedding", local.embedding)


def get_embedding(local):
    local.exchange.get("a", "embedding", 60, out=local.embedding)


def check_embedding(local):
    assert_equal(local.embedding, counting(1, "cpu", 300_000_000).view(75_000, 1000))


def test_a_300_mb_embedding_crosses_the_default_buffers_in_bounded_memory():
    with linked(buffers={}) as nodes:
        sender, receiver = nodes
        sender.run(make_embedding, True)
        receiver.run(make_embedding, False)
        before = [node.run(peak_bytes) for node in nodes]
        sender.run(put_embedding)
        receiver.run(get_embedding)
        sender.wait("embedding")
        for node, peak_before in zip(nodes, before, strict=True):
            assert node.run(peak_bytes) - peak_before < 100 * MIB
        receiver.run(check_embedding)


@pytest.mark.gpu
@pytest.mark.parametrize(("engines", "tensors"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_tensors_need_not_be_on_their_engines_device(engines, tensors):
    with linked((engines, "tcp")) as nodes:
        for function in permuted, model:
            data = (function, {"device": tensors})
            cross(nodes, data, data)


@pytest.mark.gpu
@pytest.mark.parametrize(("sender_device", "receiver_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_state_dict_crosses_between_a_gpu_and_a_cpu(sender_device, receiver_device):
    with linked((sender_device, "tcp"), receiver_device=receiver_device) as nodes:
        cross(nodes, model, model)


def queue_a_late_write(target, source):
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # about a second
    target.copy_(source)


def put_behind_a_late_write(local):
    local.sent = counting(7, "cuda")
    local.final = counting(1, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        queue_a_late_write(local.sent, local.final)
        local.transfers["ordered"] = local.exchange.put_async("b", "ordered", local.sent)


def get_behind_a_late_write(local):
    out = counting(8, "cuda")
    stale = counting(9, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        queue_a_late_write(out, stale)
        local.exchange.get("a", "ordered", 60, out=out)
    torch.cuda.synchronize()
    assert_equal(out, counting(1, "cuda"))


@pytest.mark.parametrize("path", GPU_PATHS)
def test_a_stream_follows_the_work_queued_on_each_callers_cuda_stream(path):
    with linked(path) as (sender, receiver):
        cross((sender, receiver), counting, counting)  # allocations and first launches would hide a race
        sender.run(put_behind_a_late_write)
        receiver.run(get_and_check, "a", "ordered", counting, counting)
        sender.run(begin_put, "b", "ordered", counting)
        receiver.run(get_behind_a_late_write)
        sender.wait("ordered")
