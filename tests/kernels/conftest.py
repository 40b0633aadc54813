import pytest
import torch


@pytest.fixture(scope="module", params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where the kernels run: in Triton's interpreter on the CPU, or with --gpu on CUDA."""
    if request.param == "cuda":
        if not request.config.getoption("--gpu"):
            pytest.skip("needs a CUDA device: make test-gpu")
        return torch.device("cuda:0")
    if request.config.getoption("--gpu"):
        pytest.skip("one process either interprets kernels or compiles them")
    from support import interpreter

    interpreter.prepare()
    return torch.device("cpu")
