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
        slow("portable", 10_000),
        slow("cpu", 10_000),
        slow("triton", 2000),
    ],
)
def test_damaged_arguments_give_a_result_or_a_contract_error(backend, calls):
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
