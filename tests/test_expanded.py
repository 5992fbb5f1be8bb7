"""The Gaussian's expanded kernel gives the centred one's answers, or stands aside."""

import numpy as np
import pytest
from helpers import assert_trees_close, groups, log_likelihood, steps

import jaxem
from jaxem.engine import driver, iteration
from jaxem.families.expanded import Expanded


@pytest.fixture
def kernels(monkeypatch):
    """Treat all data as large, and list for each step whether it was expanded."""
    used, step = [], iteration.step

    def spy(model, *rest):
        used.append(isinstance(model.family, Expanded))
        return step(model, *rest)

    monkeypatch.setattr(driver, "_WORTH_THREADS", 0)
    monkeypatch.setattr(iteration, "step", spy)
    return used


@pytest.mark.parametrize(
    "model",
    [
        jaxem.GMM(2),
        pytest.param(jaxem.GMM(2, "diag", prior=True), marks=pytest.mark.slow),
        pytest.param(jaxem.HMM(jaxem.families.Gaussian(), 2), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_it_takes_the_same_steps(model, kernels, monkeypatch):
    x, weights = 1e4 + groups(gap=2.0)[0] @ [[1, 0.5], [0, 2]], np.arange(272) % 3
    weights = None if model.sequential else weights
    found = steps(model, x, {"mean": x[:2]}, 6, weights=weights)
    assert kernels == [True] * 7
    monkeypatch.setattr(driver, "_WORTH_THREADS", np.inf)
    expected = steps(model, x, {"mean": x[:2]}, 6, weights=weights)
    assert_trees_close(found.params, expected.params, rtol=1e-9)
    np.testing.assert_allclose(found.history, expected.history, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("gap", "size"), [(16, 1), (16, 1e-3), (3000, 1)])
def test_float32_keeps_its_digits_for_far_and_thin_components(gap, size, kernels):
    noise, z = groups(gap=0, n=4096)
    x = (size * noise + gap * z[:, None] * [1, 0]).astype(np.float32)
    init = {"mean": [[0, 0], [gap, 0]], "covariance": np.tile(np.eye(2), (2, 1, 1))}
    fit = jaxem.fit(jaxem.GMM(2, floor=1e-12), x, init=init, max_iter=1, warn=False)
    exact = x.astype(float)
    variances = [exact[z == k].var(axis=0) for k in range(2)]
    np.testing.assert_allclose(fit.params["covariance"].diagonal(0, 1, 2), variances, rtol=1e-3)
    # Centring moves a row by up to eps·gap. Expanding would lose eps·(gap / size)² in each.
    slack = 0.02 if size == 1 else len(x) * 2.0**-23 * gap / size / 4
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, exact), abs=slack)
    assert kernels == {(16, 1): [1, 1], (16, 1e-3): [1, 0, 0], (3000, 1): [0, 0]}[gap, size]
