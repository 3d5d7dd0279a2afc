"""Real daemons on loopback, started as an operator would start them."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from p2pkv.cli.main import main
from p2pkv.net.addresses import free_ports
from tests.support import checkpoints, faults, forks

ROOT = Path(__file__).parents[2]

# (device, transport)
PATHS = [
    pytest.param(("cpu", "tcp"), id="cpu-tcp"),
    *(
        pytest.param(("cuda", name), id=f"gpu-{name}", marks=pytest.mark.gpu)
        for name in ("nccl", "cuda-ipc", "tcp")
    ),
]


def wait_for(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def at_once(call, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(call, cases))


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            flags += (
                [f"--{flag}" if each else f"--no-{flag}"] if isinstance(each, bool) else [f"--{flag}", each]
            )
    return [str(flag) for flag in flags]


def _command(arguments, fault, log, environment):
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for name in (fault or "").split():
        getattr(faults, name)()
    sys.argv = ["p2pkv", *arguments]
    main()


class Daemon:
    """`p2pkv ARGUMENTS...`, with some of `faults` planted in it."""

    def __init__(self, *arguments, fault=None, environment=()):
        self.args, self._log = list(map(str, arguments)), tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = forks.context.Process(
            target=_command, args=(self.args, fault, self._log.name, environment), daemon=True
        )
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=120):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    @property
    def log(self):
        return Path(self._log.name).read_text()


class Cluster:
    """Leaving the `with` block checks that every pool is idle, and ends the daemons."""

    def __init__(self, model, environment=(), **worker_flags):
        self.model, self.environment, (self.port, self.control_port) = model, environment, free_ports(2)
        self.worker_flags = {"device": "cpu", "dtype": "float32", "num_blocks": 512, "max_num_seqs": 32}
        self.worker_flags |= worker_flags
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, limits=httpx.Limits(max_connections=None))
        self.daemons, self.workers, self.proxy = [], [], None

    def start_proxy(self, **flags):
        flags |= {"port": self.port, "control_port": self.control_port}
        self.proxy = Daemon("proxy", self.model, *as_flags(flags), environment=self.environment)
        self.daemons.append(self.proxy)
        return self.proxy

    def start_worker(self, role, model=None, fault=None, environment=None, **flags):
        flags = {"proxy": f"127.0.0.1:{self.control_port}"} | self.worker_flags | flags
        flags = {name: value for name, value in flags.items() if value is not None}
        worker = Daemon(
            role,
            model or self.model,
            *as_flags(flags),
            fault=fault,
            environment=environment or self.environment,
        )
        self.daemons.append(worker)
        self.workers.append(worker)
        return worker

    def start(self, prefill=1, decode=1, colocated=0):
        for role in ["decode"] * decode + ["prefill"] * prefill + ["colocated"] * colocated:
            self.start_worker(role)
        self.start_proxy()
        return self.ready()

    def end(self, worker):
        worker.kill()
        worker.wait()
        self.workers.remove(worker)

    def operate(self, *arguments):
        """Run an operator's command to its end."""
        command = Daemon(
            *arguments, "--proxy", f"127.0.0.1:{self.control_port}", environment=self.environment
        )
        return command.wait(), command.log

    def metric(self, name, **labels):
        samples = (
            sample
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
        )
        return next(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def ready(self):
        def settled():
            for daemon in self.proxy, *self.workers:
                assert daemon.poll() is None, daemon.log
            with suppress(httpx.TransportError):
                workers = self.status()
                decodes = {worker["id"] for worker in workers if worker["role"] == "decode"}
                for link in (link for worker in workers for link in worker["links"]):
                    assert link["state"] != "failed" or len(self.daemons) > len(self.workers) + 1, link
                return {worker["pid"] for worker in workers} == {
                    worker.pid for worker in self.workers
                } and all(
                    {link["peer"] for link in worker["links"] if link["state"] == "open"} >= decodes
                    for worker in workers
                    if worker["role"] == "prefill"
                )

        wait_for(settled, "the fleet", timeout=200)
        return self

    def status(self, role=None):
        workers = self.http.get("/status").json()["workers"]
        return [worker for worker in workers if role in (None, worker["role"])]

    def of(self, daemon):
        return next(worker for worker in self.status() if worker["pid"] == daemon.pid)

    def idle(self):
        """Wait until nothing is held, and return counters that include all that was done."""
        held = ("running", "waiting", "blocks_in_use", "state_slots_in_use", "staging_bytes")
        time.sleep(0.6)  # two heartbeats, so that the status is not from before the last request
        wait_for(lambda: not any(worker[name] for worker in self.status() for name in held), "idle pools", 30)
        return self.status()

    def total(self, role, name):
        return sum(worker[name] for worker in self.idle() if worker["role"] == role)

    def body(self, prompt, **fields):
        return {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields

    def complete(self, prompt, **fields):
        response = self.http.post("/v1/completions", json=self.body(prompt, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def tokens(self, prompt, **fields):
        return self.complete(prompt, **fields)["choices"][0]["token_ids"]

    def events(self, body, route="/v1/completions"):
        """Each event of a stream as it comes, `[DONE]` as that string. Closing the iterator hangs up."""
        with self.http.stream("POST", route, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if (data := line.removeprefix("data: ")) != line:
                    yield data if data == "[DONE]" else json.loads(data)

    def streamed(self, prompt, **fields):
        """A stream's events, joined into the choices of an unstreamed reply."""
        *events, done = self.events(self.body(prompt, **fields))
        assert done == "[DONE]"
        choices = {}
        for event in events:
            assert "error" not in event, event
            (part,) = event["choices"]
            if earlier := choices.get(part["index"]):
                assert earlier["finish_reason"] is None
                part |= {name: earlier[name] + part[name] for name in ("text", "token_ids")}
                for name in part["logprobs"] or []:
                    part["logprobs"][name][:0] = earlier["logprobs"][name]
            choices[part["index"]] = part
        return [choices[index] for index in sorted(choices)]

    def assert_parity(self, prompts, max_tokens, **fields):
        """All prompts at once give transformers' greedy output, and decode computes none of them."""
        outputs = at_once(lambda prompt: self.tokens(prompt, max_tokens=max_tokens, **fields), prompts)
        ignore_eos = fields.get("ignore_eos", False)
        assert outputs == [
            checkpoints.greedy(self.model, prompt, max_tokens, ignore_eos) for prompt in prompts
        ]
        for worker in self.idle():
            assert worker["role"] != "decode" or worker["prompt_tokens_computed"] == 0
            assert worker["role"] != "decode" or worker["preemptions"] or worker["tokens_recomputed"] == 0

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        try:
            if error is None and self.proxy and self.proxy.poll() is None:
                self.idle()
        finally:
            for daemon in self.daemons:
                daemon.kill()
                daemon.wait()
                print(f"--- {' '.join(daemon.args[:2])}\n{daemon.log[-6000:]}")
            self.http.close()
