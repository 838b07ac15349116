"""Quantized tensors, buffers and programs that the second release stored open, and give the same results."""

import dataclasses
import io
from pathlib import Path

import pytest
import torch

import ops
from tests.support.optional import needs

from .v2_quantized import SCHEME, buffers, floats, plain, programs, relatives

FOLDER = Path(__file__).parent / "v2"

pytestmark = [pytest.mark.usefixtures("without_kernels"), pytest.mark.filterwarnings("ignore:.*not writable")]


def saved():
    return torch.load(FOLDER / "quantized.pt", weights_only=True)


def program(name):
    return torch.export.load(FOLDER / f"quantized-{name}.pt2")


def test_slices_and_copies_have_their_values():
    stored = saved()
    for qs in (stored["relatives"], relatives()):
        values = {name: ops.dequantize(q) for name, q in qs.items()}
        torch.testing.assert_close(values, stored["values"], rtol=0, atol=0)


def test_a_write_to_one_of_them_shows_only_in_a_view_of_whole_blocks():
    for written in saved()["values"]:
        stored = saved()
        qs = stored["relatives"]
        expected = stored["values"]
        expected["whole blocks"] = expected["source"][2:]
        ops.quantize_into(qs[written], expected[written].fill_(150), 0, 0)
        torch.testing.assert_close({name: ops.dequantize(q) for name, q in qs.items()}, expected, rtol=0, atol=0)


def test_the_state_of_buffers_and_a_pickled_module_of_them():
    stored = saved()
    for model in (buffers(), torch.load(FOLDER / "quantized-module.pt", weights_only=False)):
        torch.testing.assert_close([ops.dequantize(each.q) for each in model], stored["buffer values"], rtol=0, atol=0)
        model.to_empty(device="cpu").half().load_state_dict(stored["state"])
        torch.testing.assert_close([ops.dequantize(each.q) for each in model], stored["buffer values"], rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="together"):
            model.load_state_dict({"0.data": stored["state"]["0.data"]}, strict=False)


@pytest.mark.parametrize("name", ["read", "write-symmetric", "write-asymmetric", "attend"])
def test_exported_programs(name):
    module, inputs = programs()[name]
    for each in (program(name).module(), module):
        torch.testing.assert_close(plain(each(*inputs)), saved()["results"][name])


def test_a_program_that_states_no_flags_takes_any_also_after_another_save():
    torch.export.save(program("read"), file := io.BytesIO())
    read = torch.export.load(io.BytesIO(file.getvalue())).module()
    q = dataclasses.replace(ops.quantize(floats(), **SCHEME), read_only=True)
    assert torch.equal(read(q)[0], ops.dequantize(q))


def test_a_program_that_writes_symmetric_codes_refuses_an_asymmetric_tensor():
    with pytest.raises(ValueError, match="tree spec"):
        program("write-symmetric").module()(*programs()["write-asymmetric"][1])


def test_a_pickled_kv_cache_keeps_its_tokens():
    """It has a sliding window of 40 and a full layer, in asymmetric int8 with groups of 4."""
    needs("ops.adapters.transformers")
    cache = torch.load(FOLDER / "quantized-cache.pt", weights_only=False)
    states = torch.arange(2 * 70 * 8.0).sin().view(2, 1, 1, 70, 8)
    for layer, first in enumerate((31, 0)):
        assert (cache.get_seq_length(layer), cache.layers[layer].scheme) == (70, ("int8", 4, False))
        seen = torch.stack(cache.update(*states[..., :1, :], layer))
        torch.testing.assert_close(seen[..., :-1, :], states[..., first:, :], rtol=0, atol=2 / 255)
