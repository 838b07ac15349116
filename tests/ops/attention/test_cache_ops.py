"""`cache_write` and `cache_attention` in plain torch against float64, and what they do alike on all back ends."""

import pytest
import torch
from torch.testing import assert_close

import ops
from autotune.settings import outdate_launchers
from autotune.workload_files import read
from autotune.workloads import CLASSES
from ops import _kernels  # noqa: F401
from ops.attention import cache_attention, cache_write
from ops.quantized.formats import FORMATS
from tests.ops.quantized import reference
from tests.support.keys import keys_of

from .caches import Cache, assert_holds, rounded

STEPS = (1, 46, 1, 16, 17, 70, 3)  # Through the first block, and a write that passes all slots.
TOKENS = sum(STEPS)
SCHEMES = [(format, None, True) for format in FORMATS] + [("int4", 8, False), ("uint8", 5, True), ("uint2", 99, False)]
pytestmark = pytest.mark.usefixtures("without_kernels")


@pytest.fixture(params=["ints", "read on the host", "left to the device"])
def on_device(request, monkeypatch):
    """Whether positions are tensors. The third way is that of a GPU."""
    if request.param == "left to the device":
        for module in (cache_write, cache_attention):
            monkeypatch.setattr(module, "is_read_on_host", lambda tensor: False)
    outdate_launchers()
    yield request.param != "ints"
    outdate_launchers()


def tokens(count=TOKENS, features=(7, 41)):
    """One channel of the keys is large, and another far from zero."""
    keys, values = (torch.randn(2, count, 2, each).transpose(1, 2) for each in features)
    keys[..., 0] *= 200
    keys[..., 1] += 100
    return keys, values


def filled(keys, values, *scheme, steps=STEPS, live=None, **options):
    format, group_size, symmetric = scheme or ("int8", None, True)
    cache = Cache(keys, values, format, sum(steps) + 40, group_size, symmetric, **options)
    for step in zip(keys.split(steps, 2), values.split(steps, 2), strict=True):
        cache.write(*step, live)
    return cache


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_holds_the_nearest_codes(scheme):
    keys, values = tokens()
    assert_holds(filled(keys, values, *scheme).read(), *rounded(keys, values, *scheme))


def test_the_buffers_do_not_depend_on_how_the_tokens_came(on_device):
    keys, values = tokens()
    expected = filled(keys, values, steps=(TOKENS,))
    for steps in (STEPS, (1,) * TOKENS):
        cache = filled(keys, values, steps=steps, on_device=on_device)
        assert_close([cache.buffers, cache.read()], [expected.buffers, expected.read()], rtol=0, atol=0)


@pytest.mark.parametrize("dead", [1e30, torch.nan])
def test_a_dead_token_does_not_spoil_its_block(dead, on_device):
    keys, values = tokens()
    live = torch.arange(TOKENS) >= torch.tensor([[5], [40]])
    expected = rounded(keys, values, "int8", live=live)
    spoiled = keys.masked_fill(~live[:, None, :, None], dead)
    actual = filled(spoiled, values, live=live[:, :50], on_device=on_device).read()
    assert actual[0].isfinite().all()
    assert_holds([actual[0].where(live[:, None, :, None], expected[0][0]), actual[1]], *expected)


@pytest.mark.parametrize("format", ["int4", "float8_e4m3fn"])
def test_constant_runs_are_exact_and_a_nan_is_not_lost(format):
    keys = torch.full((1, 1, 80, 4), 3.0)
    values = torch.zeros(1, 1, 80, 4)
    keys[0, 0, 40, 1] = torch.inf
    values[0, 0, 7, 2] = torch.nan
    actual = filled(keys, values, format, None, True, steps=(80,)).read()
    keys[0, 0, 32:64, 1] = torch.nan
    values[0, 0, 7] = torch.nan
    assert_close(actual, [keys.double(), values.double()], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "scale": 0.001},
        {"softcap": 2.0, "sinks": torch.tensor([0.0, 3.0, -1.0, 9.0])},
        {"mask": torch.arange(700).view(2, 1, 1, 350) % 3 > 0},
        {"mask": torch.arange(350.0).sin(), "causal": True},
        {"mask": torch.tensor([[True], [False], [True]])},
    ],
    ids=lambda options: ", ".join(options),
)
def test_attention(options, on_device):
    cache = filled(*tokens(310), "int4", None, True, steps=(310,), on_device=on_device)
    query = torch.randn(2, 4, 3, 7) / 100
    own = {name: option[..., :310] if name == "mask" else option for name, option in options.items()}
    assert_close(cache.attend(query, **options), reference.attention(query, *cache.read(), **own).float())


@pytest.mark.parametrize("span", [1, 20, 70])
def test_a_window_slides_through_a_ring_of_blocks(span, on_device):
    keys, values = tokens()
    whole = filled(keys, values)
    values[:, :, : TOKENS - span] = torch.nan
    cache = filled(keys, values, blocks=2, on_device=on_device)
    query = torch.randn(2, 2, 1, 7) / 100
    mask = torch.randn(TOKENS + 40)
    start = 0 if on_device else TOKENS - span
    expected = reference.attention(query, *whole.read(TOKENS - span), mask[TOKENS - span : TOKENS])
    assert_close(cache.attend(query, mask[start:], span, start), expected.float())


def test_a_write_beyond_the_limit_changes_nothing(on_device):
    keys, values = tokens(70)
    cache = Cache(keys, values, "int8", 47, on_device=on_device).write(keys[:, :, :30], values[:, :, :30])
    before = [part.clone() for part in cache.buffers]
    with pytest.raises(RuntimeError, match="cache is full" if on_device else "are no cache of 70 tokens"):
        cache.write(keys[:, :, 30:], values[:, :, 30:])
    assert_close(list(cache.buffers), before, rtol=0, atol=0)


def test_bad_operands_are_named():
    keys, values = tokens()
    cache = filled(keys, values)
    query = torch.randn(2, 2, 1, 7)
    for call, message in (
        (lambda: cache.write(keys[:1, :, :1], values[:, :, :1]), r"keys has shape \[1, 2, 1, 7\], expected \[2,"),
        (lambda: cache.write(keys[:, :, :1], values[:, :, :2]), "values has shape"),
        (lambda: cache.write(keys[:, :, :1].long(), values[:, :, :1]), "keys has dtype"),
        (lambda: cache.write(keys[:, :, :1], values[:, :, :1], torch.ones(3, 9).bool()), "live has shape"),
        (lambda: cache.attend(torch.randn(2, 3, 1, 7)), "query has shape"),
        (lambda: cache.attend(query, torch.ones(TOKENS - 1)), "a column for each position"),
        (lambda: cache.attend(query, torch.ones(TOKENS), mask_start=1), "a column for each position"),
        (lambda: cache.attend(query, torch.ones(3, TOKENS)), "one that broadcasts"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    cache.buffers = cache.buffers._replace(value_codes=cache.buffers.value_codes[:, :, 1:])
    with pytest.raises(RuntimeError, match="value_codes has shape"):
        cache.attend(query)


def test_recorded_lines_reach_the_same_keys(tmp_path, monkeypatch):
    def calls():
        filled(*tokens(features=(16, 32)), "int4", 16, False, steps=(TOKENS,)).attend(torch.randn(2, 4, 2, 16))

    monkeypatch.setenv("FANOUT_RECORD", str(tmp_path / "calls.jsonl"))
    with ops.use_backend("cpu"):
        recorded = keys_of(calls)
        monkeypatch.delenv("FANOUT_RECORD")
        lines = read([tmp_path / "calls.jsonl"], most_bytes=2**30)
        assert [type(line.workload) for line in lines] == [CLASSES["cache_write"], CLASSES["cache_attention"]]
        assert set().union(*(keys_of(line.workload.run, torch.device("cpu")) for line in lines)) == recorded
    with pytest.raises(ValueError, match="query has shape"):
        CLASSES["cache_attention"](format="int8", kv_heads=2, tokens=9, key_features=4, heads=3)
