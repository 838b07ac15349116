"""The mixture-of-experts example, on a short run."""

import pytest

import ops
from tests.support.optional import needs


def test_the_one_argument_keeps_the_losses(capsys):
    needs("transformers")
    from examples import mixture_of_experts

    with ops.use_backend("portable"):
        losses = mixture_of_experts.compare(experts=5, steps=6, sequences=2, device="cpu")
    assert losses["fanout"] == pytest.approx(losses["eager"], rel=1e-4)
    assert losses["fanout"][-1] < 0.9 * losses["fanout"][0]
    assert f"{losses['fanout'][-1]:.5f}" in capsys.readouterr().out
