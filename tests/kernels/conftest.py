from importlib.util import find_spec

import pytest
import torch
from support.backends import use_interpreter, ways

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]  # It has no build for macOS.


@pytest.fixture(scope="module", params=ways("interpreted", "cuda"))
def device(request):
    """Where the kernels run: in Triton's interpreter on the CPU, or with --gpu on CUDA."""
    if request.param == "cuda":
        return torch.device("cuda:0")
    use_interpreter()
    return torch.device("cpu")
