import pytest
import torch

from p2pkv.ops import reference

ON_GPU = [pytest.mark.gpu] if torch.cuda.is_available() else []


@pytest.fixture(params=["reference", pytest.param("kernel", marks=ON_GPU)])
def backend(request):
    """Operations and their device. Without a GPU, the kernels run in Triton's interpreter."""
    torch.manual_seed(0)
    if request.param == "reference":
        return reference, "cpu"
    return pytest.importorskip("p2pkv.ops.kernels"), "cuda" if ON_GPU else "cpu"
