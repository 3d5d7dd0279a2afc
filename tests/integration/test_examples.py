"""Each example as a user runs it. One of them starts the fleet for the others."""

import os
import random
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from p2pkv.net.addresses import free_ports
from tests.support.cluster import ROOT, wait_for

pytest.importorskip("openai")

EXAMPLES = ROOT / "examples"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def output(name, *arguments):
    command = [EXAMPLES / name, *map(str, arguments)]
    if name.endswith(".py"):
        command.insert(0, sys.executable)
    return subprocess.check_output(command, env=ENVIRONMENT, text=True)


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/ready").status_code == 200


def test_the_clients_against_several_hosts(tiny):
    port, control_port = free_ports(2)
    subnet = f"127.{random.randint(1, 250)}.{random.randint(1, 250)}"  # the workers' ports are fixed
    url = f"http://{subnet}.1:{port}"
    environment = ENVIRONMENT | {
        "CUDA_VISIBLE_DEVICES": "",
        "P2PKV_CLUSTER_KEY": "a key for three hosts",
        "P2PKV_MODEL": str(tiny),
        "P2PKV_PROXY": f"{subnet}.1:{control_port}",
        "P2PKV_PORT": str(port),
        "P2PKV_NUM_BLOCKS": "256",
        "P2PKV_SHUTDOWN_DELAY": "0",
    }
    with ExitStack() as stack:
        hosts = []
        for number, role in enumerate(("proxy", "prefill", "decode"), 1):
            command = [EXAMPLES / "several_hosts.sh", role, f"{subnet}.{number}"]
            hosts.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(hosts[-1].terminate)
        wait_for(lambda: is_ready(url), "the fleet", timeout=200)

        assert re.search(r"\d+ tokens in, \d+ out", output("openai_client.py", url))
        scores = [float(line.split()[0]) for line in output("beams.py", url).splitlines()]
        assert len(scores) == 4
        assert scores == sorted(scores, reverse=True)
        assert re.fullmatch(r"City\(name=.*\)\n(positive|negative)\n", output("structured_output.py", url))
        report = output("load_test.sh", "--base-url", url, "--num-prompts", 3, "--request-rate", 10)
        assert re.search(r"Successful requests +3 .*Garbled canaries +0 ", report, re.DOTALL)
    assert [host.returncode for host in hosts] == [0, 0, 0]


def test_the_transfer_library():
    assert "tensor: True\nblocks: True" in output("transfer.py")
