"""The mixture-of-experts example, on a short run."""

import pytest

from examples import mixture_of_experts


def test_compiled_training_reaches_the_losses_of_the_loop(capsys):
    ours, loop = mixture_of_experts.compare(experts=4, steps=20, rows=64, device="cpu")
    assert ours == pytest.approx(loop, rel=1e-4)
    assert ours[-1] < 0.6 * ours[0]
    assert f"{ours[-1]:.6f}" in capsys.readouterr().out
