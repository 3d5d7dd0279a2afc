"""Processes for tests, forked from a server that has done the imports. That saves seconds per daemon."""

import multiprocessing
import os

from p2pkv.cli.process import ENVIRONMENT

# A daemon sets these before its imports. Here the fork server does the imports, so it needs them first.
for variable, value in ENVIRONMENT.items():
    os.environ.setdefault(variable, value)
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
