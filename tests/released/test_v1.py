"""What a user stored with the first release, which wrote the files in `v1/`, opens and gives the same results."""

import pickle
from pathlib import Path

import pytest
import torch

import ops

from .v1_calls import EveryOp, inputs

FOLDER = Path(__file__).parent / "v1"


@pytest.fixture(scope="module")
def saved():
    return torch.load(FOLDER / "tensors.pt", weights_only=True)


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_an_exported_program_that_calls_every_op(saved):
    loaded = torch.export.load(FOLDER / "every-op.pt2").module()
    for program in (loaded, EveryOp()):
        torch.testing.assert_close(list(program(*inputs())), saved["results"])


def test_quantized_tensors(saved):
    for format, q in saved["qtensors"].items():
        again = ops.quantize(inputs()[0][:, :5], format, block_shape=(2, 3), symmetric=format.startswith("float"))
        assert torch.equal(ops.dequantize(q), saved["values"][format])
        assert torch.equal(again.data.view(torch.uint8), q.data.view(torch.uint8))


def test_a_pickled_route_names_a_class_that_is_still_there():
    assert pickle.loads(b"cops.branching.api\nRoute\n.") is ops.Route
