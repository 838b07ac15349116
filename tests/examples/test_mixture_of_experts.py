"""The mixture-of-experts example, on a short run."""

import pytest

from tests.support.optional import needs


def test_the_one_argument_keeps_the_losses(where, capsys):
    losses = needs("examples.mixture_of_experts").compare(experts=5, steps=6, sequences=2, device=where)
    assert losses["fanout"] == pytest.approx(losses["eager"], rel=1e-4)
    assert losses["fanout"][-1] < 0.9 * losses["fanout"][0]
    assert f"{losses['fanout'][-1]:.5f}" in capsys.readouterr().out
