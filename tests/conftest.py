import os
import signal

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")  # so that a helper's failure shows the values

from tests.support import checkpoints  # noqa: E402

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # the kernels' logic is then tested on the CPU

# A shell starts a background job with SIGINT ignored. Commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """torch would keep a test's memory for this process, and other processes' tests share the GPU."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama-3.1-style checkpoint with a tokenizer. Do not change its files."""
    return checkpoints.make("llama", tmp_path_factory.mktemp("tiny"))
