"""Real vLLM servers and the real vllm-router on loopback, from the environment that VLLM_VENV names."""

import json
import os
import signal
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from p2pkv.net.addresses import free_ports
from tests.support.cluster import ROOT, wait_for

VENV = os.environ.get("VLLM_VENV")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32
BLOCK_BYTES = BLOCK_SIZE * 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, head size, float32

ENVIRONMENT = {
    "P2PKV_CLUSTER_KEY": "a key for these tests alone",
    "PYTHONPATH": str(ROOT),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


class Server:
    """One server or router in its own process group, with a client for it."""

    def __init__(self, log_path, program, *arguments):
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._log_path = log_path
        command = [Path(VENV, "bin", program), *arguments, "--host", "127.0.0.1", "--port", port]
        # The kernel tests switch Triton's interpreter on for the whole test process.
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        with log_path.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=inherited | ENVIRONMENT,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def log(self):
        return self._log_path.read_text()

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log()[-5000:]
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health").is_success

        wait_for(ready, f"{self._log_path.stem} to start", timeout=600)

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.process.wait()

    def post(self, prompt, timeout=120, **fields):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 8, "temperature": 0} | fields
        return httpx.post(f"{self.url}/v1/completions", json=body, timeout=timeout)

    def complete(self, prompt, **fields):
        """Each choice's token ids."""
        response = self.post(prompt, return_token_ids=True, **fields)
        assert response.status_code == 200, response.text
        return [choice["token_ids"] for choice in response.json()["choices"]]

    def prefill(self, prompt, **fields):
        """Send the request that a router sends to prefill. Returns the `kv_transfer_params` for decode."""
        params = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}
        response = self.post(prompt, max_tokens=1, kv_transfer_params=params, **fields)
        assert response.status_code == 200, response.text
        return response.json()["kv_transfer_params"]

    def metrics(self):
        """Each metric's value by its name, or by `name/label` if it has an `outcome` or `source` label."""
        values = Counter()
        for family in text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=60).text):
            for sample in family.samples:
                label = sample.labels.get("outcome") or sample.labels.get("source")
                values[f"{sample.name}/{label}" if label else sample.name] += sample.value
        return values

    def is_idle(self):
        metrics = self.metrics()
        gauges = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")
        assert all(gauge in metrics for gauge in gauges)
        return not any(metrics[gauge] for gauge in gauges)


def start_vllm(log_path, *flags, **transfer_config):
    # `vllm serve` fails in the vllm-cpu build, because it looks for a distribution named vllm.
    arguments = ["-m", "vllm.entrypoints.launchers.api_server.entry", "--model", MODEL, "--enforce-eager"]
    arguments += ["--dtype", "float32", "--block-size", BLOCK_SIZE, "--max-model-len", 1024]
    arguments += ["--max-num-batched-tokens", 256, "--max-num-seqs", 16, *flags]
    if transfer_config:
        connector = {"kv_connector": "P2pkvConnector", "kv_connector_module_path": "p2pkv.integrations.vllm"}
        arguments += ["--kv-transfer-config", json.dumps(connector | transfer_config)]
    return Server(log_path, "python", *arguments)


def start_router(log_path, prefill, decode):
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", *free_ports(1)]
    servers = ["--prefill", prefill.url, "--decode", decode.url]
    return Server(
        log_path, "vllm-router", "--vllm-pd-disaggregation", *servers, *metrics, "--disable-retries"
    )
