"""How an NCCL link opens and ends. A scripted library stands in for NCCL; tests/gpu has the real one."""

import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from p2pkv.protocol.peers import Open, PeerInfo
from p2pkv.transfer.transports import nccl, nccl_communicator, nccl_conf
from p2pkv.transfer.transports.endpoint import LinkError
from p2pkv.transfer.transports.nccl_communicator import ID_BYTES, IN_PROGRESS, SUCCESS, Communicator
from tests.support.cluster import wait_for

REMOTE_ERROR = 6


class FakeNccl:
    """Every call leaves the communicator in progress, until the test sets `status`."""

    def __init__(self):
        self.status = IN_PROGRESS
        self.calls = []
        self.may_return = threading.Event()
        self.may_return.set()

    def ncclGetVersion(self, code):
        code._obj.value = 22809
        return SUCCESS

    def ncclGetErrorString(self, status):
        return b"the peer has gone"

    def ncclGetUniqueId(self, unique_id):
        self.calls.append("id")
        return SUCCESS

    def ncclCommInitRankConfig(self, handle, ranks, unique_id, rank, config):
        handle._obj.value = 1
        self.config = config._obj
        self.calls.append("join")
        return IN_PROGRESS

    def ncclSend(self, *_):
        self.status = IN_PROGRESS
        self.calls.append("send")
        self.may_return.wait()
        self.calls.append("sent")
        return IN_PROGRESS

    ncclRecv = ncclSend

    def ncclCommGetAsyncError(self, handle, status):
        self.calls.append("poll")
        status._obj.value = self.status
        return SUCCESS

    def ncclCommAbort(self, handle):
        self.calls.append("abort")
        return SUCCESS


@pytest.fixture
def library(monkeypatch):
    library = FakeNccl()
    monkeypatch.setattr(nccl_communicator, "_library", lambda: library)
    return library


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as executor:
        yield executor


@pytest.fixture
def joined(library):
    library.status = SUCCESS
    communicator = Communicator()
    communicator.join(bytes(ID_BYTES), 0)
    library.calls.clear()
    yield communicator
    library.may_return.set()
    communicator.abort()


def test_an_abort_ends_a_join_that_waits_for_the_peer(library, threads):
    communicator = Communicator()
    joining = threads.submit(communicator.join, bytes(ID_BYTES), 0)
    wait_for(lambda: "poll" in library.calls, "the join")
    communicator.abort()
    with pytest.raises(LinkError, match="aborted"):
        joining.result(30)
    assert library.calls[-1] == "abort"
    assert library.config.blocking == 0
    assert library.config.maxCTAs == nccl_communicator.MAX_CHANNELS
    assert library.config.nvlsHostMode == nccl_communicator.NVLS_DISABLED


def test_a_link_that_closed_first_never_joins(library):
    communicator = Communicator()
    communicator.abort()
    with pytest.raises(LinkError, match="aborted"):
        communicator.join(bytes(ID_BYTES), 0)
    assert library.calls == []


@pytest.mark.parametrize("verb", ["send", "receive"])
def test_a_call_returns_only_once_its_kernel_is_on_the_stream(library, threads, joined, verb):
    call = threads.submit(getattr(joined, verb), 0, 16, 1, 0)
    wait_for(lambda: library.calls.count("poll") > 2, "some polls")
    assert not call.done()
    library.status = SUCCESS
    call.result(30)


def test_an_error_while_a_call_is_in_progress_is_raised(library, threads, joined):
    call = threads.submit(joined.send, 0, 16, 1, 0)
    wait_for(lambda: "poll" in library.calls, "a poll")
    library.status = REMOTE_ERROR
    with pytest.raises(LinkError, match="the peer has gone"):
        call.result(30)


def test_an_abort_waits_for_a_call_that_is_inside_nccl_and_comes_once(library, threads, joined):
    library.may_return.clear()
    call = threads.submit(joined.send, 0, 16, 1, 0)
    wait_for(lambda: library.calls, "the send")
    abort = threads.submit(joined.abort)
    with pytest.raises(TimeoutError):
        abort.result(0.1)
    library.may_return.set()
    with pytest.raises(LinkError, match="aborted"):
        call.result(30)
    abort.result(30)
    joined.abort()
    assert library.calls == ["send", "sent", "abort"]


@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_releasing_an_id_greets_its_listener_and_hangs_up(family, host):
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with listener:
        listener.settimeout(30)
        address = struct.pack("=H", family) + struct.pack("!H", listener.getsockname()[1])
        if family == socket.AF_INET6:
            address += bytes(4)  # the flow label
        address += socket.inet_pton(family, host)
        nccl_id = (b"greeting" + address).ljust(ID_BYTES, b"\0")
        nccl_communicator.release_id(nccl_id)
        connection, _ = listener.accept()
        with connection:
            assert connection.recv(64, socket.MSG_WAITALL) == b"greeting\x01\0\0\0"
    nccl_communicator.release_id(nccl_id)  # a listener that has gone is no error


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A process that has not used NCCL, and the files that NCCL would read."""
    machine = SimpleNamespace(
        environ={}, system=tmp_path / "etc", user=tmp_path / ".nccl.conf", other=tmp_path / "other"
    )
    for module in nccl, nccl_conf:
        monkeypatch.setattr(module, "os", SimpleNamespace(**vars(os) | {"environ": machine.environ}))
    monkeypatch.setattr(nccl_conf, "SYSTEM_FILE", machine.system)
    monkeypatch.setattr(nccl_conf.pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path))
    monkeypatch.setattr(nccl, "_configured", threading.Event())
    monkeypatch.setattr(nccl.torch.cuda.nccl, "version", lambda: (2, 28, 9))
    return machine


def test_no_default_overrides_the_environment_or_a_file(machine):
    machine.environ["NCCL_RAS_ENABLE"] = "1"
    machine.system.write_text("NCCL_SOCKET_IFNAME==ib0\n#NCCL_NSOCKS_PERTHREAD=8\nNCCL_NVLS_ENABLE=2")
    machine.user.write_text("\nNCCL_SOCKET_NTHREADS=8\n")
    nccl.configure("127.0.0.1", shares_gpu=False)
    assert machine.environ == {"NCCL_RAS_ENABLE": "1", "NCCL_NSOCKS_PERTHREAD": "2"}


def test_the_environment_wins_over_the_users_file_and_that_over_the_systems(machine):
    machine.system.write_text("A=system\nB=system\nC=system\nC=again\n")
    machine.user.write_text("A=user\nB=user\n")
    machine.other.write_text("C=other\n")
    machine.environ["A"] = "environment"
    assert nccl_conf.current_settings() == {"A": "environment", "B": "user", "C": "system"}
    machine.environ["NCCL_CONF_FILE"] = str(machine.other)  # in place of the user's file
    assert nccl_conf.current_settings() == machine.environ | {"B": "system", "C": "other"}


@pytest.mark.parametrize(
    ("version", "ranks", "setting"),
    [((2, 28, 9), 1, "0"), ((2, 31, 2), 4, "0"), ((2, 31, 2), 8, None), ((2, 32, 3), 4, None)],
)
def test_nvls_is_off_for_the_process_only_if_links_need_that(machine, monkeypatch, version, ranks, setting):
    monkeypatch.setattr(nccl.torch.cuda.nccl, "version", lambda: version)
    nccl.configure("127.0.0.1", shares_gpu=False, ranks=ranks)
    assert machine.environ.get("NCCL_NVLS_ENABLE") == setting


def open_link(**changes):
    """The receiver's answer to an invitation. Both ends are this process, on two GPUs."""
    config = Mock(host="127.0.0.1", info=PeerInfo("m", gpu="0"), peer_info=PeerInfo("m", gpu="1"))
    fields = nccl.NcclSendEndpoint(config).invite([]) | changes
    return nccl.NcclReceiveEndpoint(config).answer(Open(link="link", transport="nccl", **fields))


def test_a_peer_of_another_version_is_refused_before_any_id_is_made(machine, library):
    with pytest.raises(LinkError, match=r"sender has NCCL 2\.27\.5 and the receiver has NCCL 2\.28\.9"):
        open_link(nccl_version="2.27.5")
    assert library.calls == []
    assert len(open_link()["nccl_id"]) == ID_BYTES


def test_the_ends_compare_settings_that_come_from_a_file(machine, library):
    machine.system.write_text("NCCL_BUFFSIZE=1024\n")
    with pytest.raises(LinkError, match="NCCL_BUFFSIZE is unset at the sender and 1024 at the receiver"):
        open_link(nccl_settings={"NCCL_BUFFSIZE": ""})
    assert library.calls == []
    assert open_link()
