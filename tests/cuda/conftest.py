import pytest
import torch

from tests.support import compiled
from tests.support.optional import needs

HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def run_on_cuda():
    """`run(check, *args)` calls `check(device, *args)` on the CUDA path: on any GPU, or else over the stand-in."""
    return compiled.run_on_default_settings if HAS_GPU else compiled.run_over_stand_in


@pytest.fixture
def with_transformers():
    needs("ops.adapters.transformers")


def pytest_itemcollected(item):
    if HAS_GPU and "run_on_cuda" in item.fixturenames:
        item.add_marker(pytest.mark.gpu)
    elif HAS_GPU:
        item.add_marker(pytest.mark.skip(reason="the stand-in needs a process without a GPU: CUDA_VISIBLE_DEVICES="))
