"""Nothing that the last release offered has gone away. Additions are welcome."""

from pathlib import Path

import pytest
import yaml

from tests.released import observe
from tests.support.cluster import Daemon

FOLDER = Path(__file__).parent
SURFACE = yaml.safe_load((FOLDER / "surface.yaml").read_bytes())
REQUESTS = yaml.safe_load((FOLDER / "requests.yaml").read_bytes())


@pytest.fixture(scope="module")
def cluster(tiny):
    with observe.fleet(tiny) as cluster:
        yield cluster


def missing(released, present):
    gone = [name for name in released if name not in present]
    for name in released.keys() & present.keys():
        gone += [f"{name}: {trait}" for trait in released[name] if trait not in present[name]]
    return gone


@pytest.mark.parametrize("look", observe.WITHOUT_DAEMONS)
def test_the_commands_and_libraries_keep_what_was_released(look):
    assert missing(SURFACE[look.__name__], look()) == []


@pytest.mark.parametrize("look", observe.WITH_DAEMONS)
def test_the_daemons_keep_what_was_released(cluster, look):
    assert missing(SURFACE[look.__name__], look(cluster)) == []


@pytest.mark.parametrize(
    ("path", "base", "cases"),
    [
        ("/v1/completions", {"prompt": "hi"}, REQUESTS["both routes"] + REQUESTS["/v1/completions"]),
        ("/v1/chat/completions", observe.CHAT, REQUESTS["both routes"] + REQUESTS["/v1/chat/completions"]),
        ("/tokenize", {}, REQUESTS["/tokenize"]),
    ],
    ids=["completions", "chat", "tokenize"],
)
def test_requests_that_the_release_served_are_served(cluster, path, base, cases):
    for fields in cases:
        body = base | {"model": str(cluster.model), "max_tokens": 2, "seed": 0} | fields
        response = cluster.http.post(path, json=body)
        assert response.status_code == 200, (fields, response.text)
        assert '"error":' not in response.text, (fields, response.text)


def test_the_cluster_key_is_still_read_from_its_variable(cluster):
    address = f"127.0.0.1:{cluster.control_port}"
    command = Daemon("status", "--proxy", address, environment={"P2PKV_CLUSTER_KEY": "short"})
    assert command.wait() == 1
    assert "16 characters" in command.log


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda peer, note=b"", priority=0: None, True),
        (lambda peer="b", note=b"", *, priority=0: None, True),
        (lambda peer, priority=0, note=b"": None, False),
        (lambda peer, note=b"", *, priority: None, False),
        (lambda peer, note: None, False),
        (lambda peer, *, note=b"": None, False),
        (lambda target, note=b"": None, False),
        (lambda peer, note=None: None, False),
    ],
)
def test_a_signature_may_grow_but_not_break_a_call(changed, is_compatible):
    released = {"send": observe.signature_traits(lambda peer, note=b"": None)}
    gone = missing(released, {"send": observe.signature_traits(changed)})
    assert (gone == []) == is_compatible
