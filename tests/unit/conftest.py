import pytest
import torch

from p2pkv.ops import reference


@pytest.fixture(params=["reference", "kernel"])
def backend(request):
    """Operations and their device. Without a GPU, the kernels run in Triton's interpreter."""
    torch.manual_seed(0)
    if request.param == "reference":
        return reference, "cpu"
    return pytest.importorskip("p2pkv.ops.kernels"), "cuda" if torch.cuda.is_available() else "cpu"
