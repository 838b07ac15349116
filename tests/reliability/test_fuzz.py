import pytest

from tests.support.process import python


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "calls"),
    [
        ("portable", 1500),
        ("cpu", 400),
        ("triton", 200),
        slow("portable", 50_000),
        slow("cpu", 50_000),
        slow("triton", 5000),
    ],
)
def test_damaged_arguments_give_the_right_values_or_a_contract_error(backend, calls):
    done = python(
        "-m",
        "tests.reliability.fuzz",
        backend,
        calls,
        check=False,
        timeout=3600,
        TRITON_INTERPRET=1,
        CUDA_VISIBLE_DEVICES="",
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
