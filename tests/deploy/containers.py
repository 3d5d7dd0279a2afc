"""A stand-in for a container runtime. Each process gets its own address and host name, and DNS finds it."""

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
DNS_HEADER_BYTES = 12
DNS_TYPE_A = b"\0\1"
DNS_NO_ERROR = 0x8180
DNS_NXDOMAIN = 0x8183
API_KEY = "a key for clients"
AUTHORIZED = {"Authorization": f"Bearer {API_KEY}"}
# The variables that an image would set. Nothing else from the tests' own environment reaches a daemon.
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
    """Run the calling test again in new namespaces, where every port is free, and return True.

    In that inner run this returns False, and the test goes on to its body.
    """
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
    """Owns a process in its own network and host-name namespaces, which is connected to the bridge."""

    def __init__(self, name, address, command, environment, log):
        self.name = name
        self.address = address
        self._log = log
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
    """Owns the bridge, the containers and a DNS server. Only a test's inner run may create one.

    A name resolves to the running containers that have it. The DNS thread reads `_names`, so the test's
    thread replaces that dict instead of changing it.
    """

    def __init__(self, folder):
        self._folder = folder
        self._names = {}
        (folder / "resolv.conf").write_text(f"nameserver {GATEWAY}\n")
        bring_up = f"""
            ip link set lo up; ip link add name br0 type bridge
            ip address add {GATEWAY}/24 dev br0; ip link set br0 up
            mount --bind {folder}/resolv.conf /etc/resolv.conf
        """
        subprocess.run(["sh", "-ec", bring_up], check=True)
        self._dns = socket.socket(type=socket.SOCK_DGRAM)
        self._dns.bind((GATEWAY, 53))
        threading.Thread(target=self._serve_dns, daemon=True).start()

    @property
    def next_address(self):
        return f"10.88.0.{len(self._names) + 2}"

    def start(self, name, alias, command, environment):
        address = self.next_address
        container = Container(name, address, command, environment, self._folder / f"{address}.log")
        self._names = self._names | {container: (name, alias)}
        return container

    def _serve_dns(self):
        while True:
            query, client = self._dns.recvfrom(512)
            self._dns.sendto(self._dns_response(query), client)

    def _dns_response(self, query):
        # After the header comes the name, as labels that each begin with their length, and then a zero.
        labels = []
        offset = DNS_HEADER_BYTES
        while length := query[offset]:
            labels.append(query[offset + 1 : offset + 1 + length].decode())
            offset += 1 + length
        record_type = query[offset + 1 : offset + 3]
        question = query[DNS_HEADER_BYTES : offset + 5]

        addresses = [
            container.address
            for container, names in self._names.items()
            if ".".join(labels) in names and container.process.returncode is None
        ]
        records = []
        if record_type == DNS_TYPE_A:
            # A pointer to the question's name, the type, the class, the TTL and the address's length.
            record_header = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4)
            records = [record_header + socket.inet_aton(address) for address in addresses]
        flags = DNS_NO_ERROR if addresses else DNS_NXDOMAIN
        query_id = query[:2]
        return query_id + struct.pack("!5H", flags, 1, len(records), 0, 0) + question + b"".join(records)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for container in self._names:
            container.process.kill()
            container.process.wait()
            print(f"--- {container.name}\n{container.log[-4000:]}")
