"""Processes for tests, forked from one that has done the imports. That saves seconds on each daemon."""

import multiprocessing
import os

from p2pkv.cli.process import ENVIRONMENT

os.environ.update(ENVIRONMENT | dict(os.environ))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # an import that asks for a GPU must not start CUDA

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "p2pkv.cli.main",
        "p2pkv.worker.daemon",
        "p2pkv_proxy.app.server",
        "transformers.models.llama.configuration_llama",
        "tests.support.nodes",
    ]
)
