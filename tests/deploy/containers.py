"""Stands in for a container runtime: processes with an address and a host name each, and a name server."""

import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support import checkpoints
from tests.support.cluster import ROOT, wait_for

GATEWAY = "10.88.0.1"
API_KEY = "a key for clients"
AUTHORIZED = {"Authorization": f"Bearer {API_KEY}"}
# What an image would bring. Nothing else of the tests' own environment reaches a daemon.
IMAGE = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYTHONPATH": f"{ROOT}:{ROOT / 'proxy'}",
    "OMP_NUM_THREADS": "1",
}


def tool(name):
    path = shutil.which(name)
    assert path, f"the deployment tests need {name} on PATH; see docs/deployment.md"
    return path


def ran_isolated(request):
    """Run the test again in namespaces of its own, where any port is free. False in that second run."""
    if "IN_NAMESPACE" in os.environ:
        return False
    isolate = [tool("unshare"), "-rn", "--pid", "--kill-child", "--mount-proc"]
    command = [*isolate, sys.executable, "-m", "pytest", "-q", "-m", "deploy", request.node.nodeid]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"IN_NAMESPACE": "1"}, check=True)
    return True


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url).status_code == 200
    return False


def assert_serves(url, model):
    prompt = [5, 6, 7, 8]
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    assert httpx.post(f"{url}/v1/completions", json=body).status_code == 401
    response = httpx.post(f"{url}/v1/completions", json=body, headers=AUTHORIZED, timeout=60)
    assert response.status_code == 200, response.text
    assert response.json()["choices"][0]["token_ids"] == checkpoints.greedy(model, prompt, 8, True)


def roles(url):
    workers = httpx.get(f"{url}/status", headers=AUTHORIZED).json()["workers"]
    return sorted(worker["role"] for worker in workers)


class Container:
    def __init__(self, name, address, command, environment, log):
        self.name, self.address, self._log = name, address, log
        link = f"veth{address.rpartition('.')[2]}"
        plug_in = f"""
            ip link add eth0 type veth peer name {link} netns {os.getpid()}
            nsenter -n -t {os.getpid()} ip link set {link} master br0 up
            ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up
            hostname {name}
            exec "$@"
        """
        self._environment = IMAGE | environment
        with log.open("w") as file:
            self.process = subprocess.Popen(
                ["unshare", "-nu", "sh", "-ec", plug_in, "sh", *command],
                env=self._environment,
                stdout=file,
                stderr=file,
            )

    @property
    def log(self):
        return self._log.read_text()

    def run(self, *command):
        enter = ["nsenter", "-n", "-u", "-t", str(self.process.pid)]
        return subprocess.run([*enter, *command], env=self._environment, capture_output=True, text=True)

    def wait_until(self, condition, what):
        def holds():
            assert self.process.poll() is None, self.log
            return condition()

        wait_for(holds, f"{what} of {self.name}", timeout=150)

    def stop(self, grace_s):
        self.process.terminate()
        assert self.process.wait(grace_s) == 0, self.log


class Network:
    """Only for a test that `ran_isolated`. A name resolves to the running containers that have it."""

    def __init__(self, folder):
        self._folder, self._names = folder, {}
        (folder / "resolv.conf").write_text(f"nameserver {GATEWAY}\n")
        bring_up = f"""
            ip link set lo up; ip link add name br0 type bridge
            ip address add {GATEWAY}/24 dev br0; ip link set br0 up
            mount --bind {folder}/resolv.conf /etc/resolv.conf
        """
        subprocess.run(["sh", "-ec", bring_up], check=True)
        self._dns = socket.socket(type=socket.SOCK_DGRAM)
        self._dns.bind((GATEWAY, 53))
        threading.Thread(target=self._resolve, daemon=True).start()

    @property
    def next_address(self):
        return f"10.88.0.{len(self._names) + 2}"

    def start(self, name, alias, command, environment):
        address = self.next_address
        container = Container(name, address, command, environment, self._folder / f"{address}.log")
        self._names = self._names | {container: (name, alias)}
        return container

    def _resolve(self):
        while True:
            query, client = self._dns.recvfrom(512)
            labels, at = [], 12
            while size := query[at]:
                labels.append(query[at + 1 : at + 1 + size].decode())
                at += 1 + size
            found = [
                container.address
                for container, names in self._names.items()
                if ".".join(labels) in names and container.process.returncode is None
            ]
            wants_ipv4 = query[at + 1 : at + 3] == b"\0\1"
            records = [
                struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
                for address in found * wants_ipv4
            ]
            header = struct.pack("!5H", 0x8180 if found else 0x8183, 1, len(records), 0, 0)  # or NXDOMAIN
            self._dns.sendto(query[:2] + header + query[12 : at + 5] + b"".join(records), client)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for container in self._names:
            container.process.kill()
            container.process.wait()
            print(f"--- {container.name}\n{container.log[-4000:]}")
