"""Real daemons on loopback, started as an operator would start them."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from p2pkv.cli.main import main
from p2pkv.net.addresses import free_ports
from tests.support import checkpoints, faults, forks

ROOT = Path(__file__).parents[2]

# The (device, transport) pairs that KV can travel over, as test parameters.
PATHS = [
    pytest.param(("cpu", "tcp"), id="cpu-tcp"),
    *(
        pytest.param(("cuda", name), id=f"gpu-{name}", marks=pytest.mark.gpu)
        for name in ("nccl", "cuda-ipc", "tcp")
    ),
]


def wait_for(condition, what, timeout=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def ended(process):
    """Whether a psutil process has exited, even if its parent has not reaped it yet."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def at_once(call, cases):
    """Call the function on every case concurrently, and return the results in order."""
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(call, cases))


def as_flags(settings):
    """Turn {"num_blocks": 64} into ["--num-blocks", "64"]. A list repeats its flag."""
    flags = []
    for name, setting in settings.items():
        flag = name.replace("_", "-")
        values = setting if isinstance(setting, list) else [setting]
        for value in values:
            if value is True:
                flags.append(f"--{flag}")
            elif value is False:
                flags.append(f"--no-{flag}")
            else:
                flags += [f"--{flag}", str(value)]
    return flags


def _run_command(arguments, fault, log_path, environment):
    os.environ.update(environment)
    with open(log_path, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for name in (fault or "").split():
        getattr(faults, name)()
    sys.argv = ["p2pkv", *arguments]
    main()


class Daemon:
    """Owns a process that runs `p2pkv ARGUMENTS...`, and the file that takes its stdout and stderr.

    `fault` names functions of `faults`, separated by spaces. They run in the process before the command.
    """

    def __init__(self, *arguments, fault=None, environment=()):
        self.args = [str(argument) for argument in arguments]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = forks.context.Process(
            target=_run_command, args=(self.args, fault, self._log.name, environment), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid

    def kill(self):
        self._process.kill()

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
    """Owns a proxy and its workers. Leaving the `with` block checks that every pool is idle, and kills them.

    Any thread may send requests. Only the test's own thread may start or end daemons.
    """

    def __init__(self, model, environment=(), **worker_flags):
        self.model = model
        self.environment = environment
        self.port, self.control_port = free_ports(2)
        self.worker_flags = {"device": "cpu", "dtype": "float32", "num_blocks": 512, "max_num_seqs": 32}
        self.worker_flags |= worker_flags
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, limits=httpx.Limits(max_connections=None))
        self.daemons = []  # all that were ever started
        self.workers = []  # those that should be in the fleet now
        self.proxy = None

    def start_proxy(self, fault=None, **flags):
        flags |= {"port": self.port, "control_port": self.control_port}
        self.proxy = Daemon("proxy", self.model, *as_flags(flags), fault=fault, environment=self.environment)
        self.daemons.append(self.proxy)
        return self.proxy

    def start_worker(self, role, model=None, fault=None, environment=None, **flags):
        """A flag that is set to None is left out, so that the worker uses its own default."""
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
        """Kill a worker, and stop expecting it in the fleet."""
        worker.kill()
        worker.wait()
        self.workers.remove(worker)

    def operate(self, *arguments):
        """Run a command such as `status` or `drain`, and return its exit status and its output."""
        command = Daemon(
            *arguments, "--proxy", f"127.0.0.1:{self.control_port}", environment=self.environment
        )
        return command.wait(), command.log

    def metric(self, name, **labels):
        """The value of the proxy's first sample that has this name and these labels."""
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
        """Wait until exactly `workers` are registered, and all their standing links are open."""
        wait_for(self._is_ready, "the fleet", timeout=200)
        return self

    def _is_ready(self):
        for daemon in self.proxy, *self.workers:
            assert daemon.poll() is None, daemon.log
        try:
            statuses = self.status()
        except httpx.TransportError:
            return False
        has_lost_a_daemon = len(self.daemons) > len(self.workers) + 1  # only that may explain a failed link
        for status in statuses:
            for link in status["links"]:
                assert link["state"] != "failed" or has_lost_a_daemon, link
        if {status["pid"] for status in statuses} != {worker.pid for worker in self.workers}:
            return False
        for status in statuses:
            linked_ids = {link["peer"] for link in status["links"] if link["state"] == "open"}
            if not linked_ids.issuperset(status["standing_links"]):
                return False
        return True

    def status(self, role=None):
        workers = self.http.get("/status").json()["workers"]
        return [worker for worker in workers if role in (None, worker["role"])]

    def status_of(self, daemon):
        """This worker's entry in /status."""
        return next(worker for worker in self.status() if worker["pid"] == daemon.pid)

    def idle(self):
        """Wait until no worker holds a request or a block. Return /status, whose counters are then final."""
        held = (
            "running",
            "waiting",
            "blocks_in_use",
            "window_blocks_in_use",
            "state_slots_in_use",
            "staging_bytes",
        )
        time.sleep(0.6)  # two heartbeats, so that the status is not from before the last request
        wait_for(lambda: not any(worker[name] for worker in self.status() for name in held), "idle pools", 30)
        return self.status()

    def total(self, role, name):
        """The sum of a counter over a role's workers, once they are idle."""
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
        """Yield a stream's parsed events, and then the string "[DONE]". Closing the iterator disconnects."""
        with self.http.stream("POST", route, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: "):
                    data = line.removeprefix("data: ")
                    yield data if data == "[DONE]" else json.loads(data)

    def streamed(self, prompt, **fields):
        """A stream's events, joined into the choices of an unstreamed reply."""
        *events, done = self.events(self.body(prompt, **fields))
        assert done == "[DONE]"
        choices = {}
        for event in events:
            assert "error" not in event, event
            (choice,) = event["choices"]
            earlier = choices.get(choice["index"])
            if earlier:
                assert earlier["finish_reason"] is None
                for name in "text", "token_ids":
                    choice[name] = earlier[name] + choice[name]
                for name in choice["logprobs"] or []:
                    choice["logprobs"][name] = earlier["logprobs"][name] + choice["logprobs"][name]
            choices[choice["index"]] = choice
        return [choices[index] for index in sorted(choices)]

    def assert_parity(self, prompts, max_tokens, **fields):
        """Send all prompts at once. Each must give transformers' greedy output, with no prefill on decode."""
        outputs = at_once(lambda prompt: self.tokens(prompt, max_tokens=max_tokens, **fields), prompts)
        ignore_eos = fields.get("ignore_eos", False)
        for prompt, output in zip(prompts, outputs, strict=True):
            checkpoints.assert_greedy(self.model, prompt, output, max_tokens, ignore_eos)
        for worker in self.idle():
            if worker["role"] == "decode":
                assert worker["prompt_tokens_computed"] == 0
                assert worker["preemptions"] or worker["tokens_recomputed"] == 0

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
