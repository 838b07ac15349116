import pytest
import torch

import ops


@pytest.fixture(params=["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()])
def where(request):
    """An example's device. The CPU's kernels have tests of their own, and `portable` has nothing to compile."""
    with ops.use_backend("portable" if request.param == "cpu" else "auto"):
        yield request.param
