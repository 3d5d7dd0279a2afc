"""Named tensors between real processes, on every transport."""

import pytest
import torch

from p2pkv.transfer import TransferError
from tests.support.cluster import PATHS
from tests.support.nodes import Node

KIB = 1024


@pytest.fixture(scope="module", params=PATHS)
def pair(request):
    device, transport = request.param
    settings = {"device": device, "transport": transport}
    with Node("a", **settings) as sender, Node("b", **settings) as receiver:
        link = sender.link_to(receiver)
        assert (link.state, link.transport) == ("open", transport), link
        yield sender, receiver


def test_named_tensors_spill_to_the_host_and_then_push_back(pair):
    sender, receiver = pair
    sender.make_exchange(send_bytes=1024 * KIB)
    receiver.make_exchange(receive_bytes=128 * KIB, spill_bytes=64 * KIB)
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

    with pytest.raises(TransferError, match="exceed both receive_bytes and spill_bytes"):
        sender.put("b", "large", torch.zeros(64 * KIB))
    with pytest.raises(TimeoutError, match="no tensor 'never'"):
        receiver.get("a", "never", 0.05)
