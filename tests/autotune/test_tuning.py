"""A stored config is right, and faster than the default by more than the noise."""

import contextlib
import itertools
import random
from math import inf, nan
from types import SimpleNamespace

import pytest
import torch

from autotune import agreement, store, tuning
from autotune.entries import Key

from .toys import FAST, MIDDLE, SLOW, Toy

DATA = torch.arange(100.0)


def failing(error):
    def compute(data, pause):
        if pause == 0:
            raise error
        return data + data

    return compute


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda data, pause: data + (pause == 0), "result 0 differs"),
        (lambda data, pause: data[: 50 if pause == 0 else 100], r"float32\[50\] where .*float32\[100\]"),
        (lambda data, pause: (data, None if pause == 0 else data), "None where"),
        (failing(ValueError("out of\nshared memory")), "ValueError: out of shared memory"),
    ],
)
def test_a_wrong_or_failing_candidate_is_dropped_untimed_and_reported(toy, folder, compute, cause):
    toy = Toy(compute=compute)
    with pytest.warns(UserWarning, match=f"dropped the config pause=0 of toy.llvmlite: .*{cause}") as caught:
        configs = [toy.config(DATA), toy.config(DATA)]
    assert (configs, toy.launched.count(FAST), len(caught)) == ([MIDDLE] * 2, 1, 1)
    assert list(store.read(store.files(folder)[0]).dropped) == ["pause=0"]


def test_a_candidate_that_leaves_elements_unwritten_is_dropped(toy):
    """In memory that the candidate before it has filled with the right values."""

    def compute(data, pause):
        result = torch.empty_like(data)
        return result if pause == 0 else result.copy_(data)

    toy = Toy(candidates=(SLOW, MIDDLE, FAST), compute=compute)
    with pytest.warns(UserWarning, match="dropped"):
        assert {toy.config(torch.randn(2**power))["pause"] for power in range(4, 18)} == {4}


def test_a_failing_default_raises_its_own_error(toy, folder):
    with pytest.raises(ZeroDivisionError):
        Toy(candidates=(FAST, SLOW), compute=failing(ZeroDivisionError()))(DATA)
    assert store.files(folder) == []


def test_running_out_of_memory_blames_no_candidate_and_stores_nothing(toy, folder):
    toy = Toy(compute=failing(torch.OutOfMemoryError("no room")))
    with pytest.warns(UserWarning, match="cannot tune toy.*no room"):
        assert torch.equal(toy(DATA), 2 * DATA)
    assert (toy.launches_of(DATA), store.files(folder)) == ([SLOW], [])


def test_tuning_leaves_tensors_and_random_state_alone(toy):
    data = torch.randn(100, requires_grad=True)
    before = data.detach().clone(), data._version, torch.get_rng_state().tolist(), random.getstate()
    Toy(compute=lambda data, pause: (data, data[1:], None)).config(data)
    assert torch.equal(data, before[0])
    assert (data._version, torch.get_rng_state().tolist(), random.getstate()) == before[1:]


def races(times, noise, count=300):
    """The winners of `count` races between candidates with these true times."""
    generator = random.Random(0)

    def sample(index):
        return times[index] * generator.lognormvariate(0, noise)

    return [tuning.race(range(len(times)), sample, *tuning._ROUNDS)[0] for _ in range(count)]


def test_luck_rarely_beats_the_default():
    assert races([1] * 8, noise=0.2).count(0) >= 0.96 * 300


def test_a_small_gain_does_not_beat_the_default():
    assert set(races([1, 0.98], noise=0)) == {0}


def test_a_clear_gain_beats_the_default():
    assert races([1, 1.2, 0.8, 1], noise=0.05).count(2) == 300


def test_drift_does_not_beat_the_default():
    clock = itertools.count()
    assert tuning.race(range(4), lambda index: 0.98 ** next(clock), *tuning._ROUNDS)[0] == 0


def test_a_gpu_is_timed_by_triton_on_the_tensors_own_device(toy, monkeypatch):
    current = []

    @contextlib.contextmanager
    def device(device):
        current.append(device)
        yield
        current.pop()

    def do_bench(function, warmup, rep, return_mode):
        assert current == [torch.device("cuda", 1)]
        return 0.5 + function.keywords["pause"]  # Milliseconds.

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr("triton.testing.do_bench", do_bench)
    key = Key("toy", "", "", "a GPU", "", {})
    on_gpu = SimpleNamespace(device=torch.device("cuda", 1))
    entry = tuning.tune(key, lambda data, pause: None, [SLOW, FAST], [on_gpu])
    assert (entry.config, entry.time_us, entry.default_time_us) == (FAST, 500, 8500)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_another_order_of_summation_agrees_and_a_lost_term_does_not(dtype, scale):
    terms = (torch.randn(300, 2000) * scale).to(dtype).to(torch.promote_types(dtype, torch.float32))
    forwards, backwards = (sum(order.unbind(1)).to(dtype) for order in (terms, terms.flip(1)))
    assert agreement.difference(forwards, backwards) is None
    assert agreement.difference(terms[:, 1:].sum(1).to(dtype), backwards)


@pytest.mark.parametrize(
    ("result", "expected", "dtype", "agree"),
    [
        ([nan, inf, -inf, 1], [nan, inf, -inf, 1 + 1e-6], torch.float32, True),
        ([nan, inf, 1], [nan, inf, 1.01], torch.float32, False),
        ([nan, 1], [1, 1], torch.float32, False),
        ([1, 1], [nan, 1], torch.float32, False),
        ([inf], [-inf], torch.float32, False),
        ([1e-20], [2e-20], torch.float32, False),
        ([3e38, 3e38, 0], [3e38, 3e38, 1e36], torch.float32, False),
        ([1 + 1e-8], [1], torch.float64, False),
        ([6e-8], [12e-8], torch.float16, True),
        ([2**60 + 1], [2**60], torch.int64, False),
        ([nan, 1], [nan, 1], torch.float8_e4m3fn, True),
        ([1.125], [1], torch.float8_e4m3fn, False),
        ([1], [0], torch.bool, False),
        ([], [], torch.float32, True),
        (nan, nan, torch.bfloat16, True),
    ],
)
def test_agreement(result, expected, dtype, agree):
    result, expected = (torch.tensor(values, dtype=dtype) for values in (result, expected))
    assert (agreement.difference((None, result), (None, expected)) is None) == agree


def test_a_difference_in_the_last_chunk_shows():
    expected = torch.ones(agreement._CHUNK + 1)
    assert agreement.difference(torch.cat([expected[1:], torch.zeros(1)]), expected)
