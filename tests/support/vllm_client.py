"""vLLM's benchmark client. `VLLM_RS` names the standalone build, `vllm/vllm-rs` in the vllm wheel."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

needs_client = pytest.mark.skipif(
    "VLLM_RS" not in os.environ, reason="set VLLM_RS to vLLM's benchmark client"
)


def bench(cluster, tokenizer, requests, prompt, output, rate, ours=False):
    """Run vLLM's client, or with `ours` p2pkv's, and return the result file.

    The token totals are checked here, because vLLM's client counts a stream that was cut as a success.
    """
    client = [sys.executable, "-m", "p2pkv"] if ours else [os.environ["VLLM_RS"]]
    with tempfile.TemporaryDirectory() as folder:
        command = f"""bench serve --backend vllm --model base_model --tokenizer {tokenizer}
            --host 127.0.0.1 --port {cluster.port} --dataset-name random --ignore-eos --burstiness 100
            --random-input-len {prompt} --random-output-len {output}
            --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 90,95,99
            --seed {int(time.time())} --trust-remote-code --request-rate {rate} --num-prompts {requests}
            --disable-tqdm --save-result --result-dir {folder} --result-filename result.json"""
        subprocess.run([*client, *command.split()], check=True)
        result = json.loads(Path(folder, "result.json").read_bytes())
    assert result["completed"] == requests
    assert result["failed"] == 0
    assert result["total_output_tokens"] == requests * output
    # Its prompts are text, and a few tokenize to another length than was asked for.
    assert result["total_input_tokens"] == pytest.approx(requests * prompt, rel=0.01)
    return result
