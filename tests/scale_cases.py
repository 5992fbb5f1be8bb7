"""Models, data and starts on which every way of reaching the rows must agree."""

import jax
import numpy as np
from jax.scipy.stats import logistic

import jaxem


class Logistic(jaxem.Family):
    constraints = {"loc": jaxem.constraints.real(), "scale": jaxem.constraints.positive()}

    def log_prob(self, params, x):
        return logistic.logpdf(x, params["loc"], params["scale"]).sum()


N = 3001
LENGTHS = np.array([700, 1, 300, 500, 33, 467, 1000])
_rng = np.random.default_rng(0)
STATES = np.cumsum(_rng.random(N) < 0.05) % 3
X = 1e3 + _rng.normal(size=(N, 2)) + np.array([[0, 0], [3, 0], [0, 3]])[STATES]
_CENTRES = 1e3 + np.array([[0.5, -1], [2, 1], [-1, 2]])
_UNIT = np.tile(np.eye(2), (3, 1, 1))

CASES = {
    "gmm": (jaxem.GMM(3, prior=jaxem.Prior()), {"mean": _CENTRES, "covariance": _UNIT}),
    # The last centre starts with no rows, so it moves to the farthest row of all.
    "kmeans": (jaxem.KMeans(4), np.vstack([_CENTRES, [2e3, 2e3]])),
    "hmm": (jaxem.HMM(jaxem.families.Gaussian(), 3), {"mean": _CENTRES, "covariance": _UNIT}),
    "logistic": (jaxem.Mixture(Logistic(), 3), {"loc": _CENTRES, "scale": np.ones((3, 2))}),
}


def fitted(name, data=X, lengths=LENGTHS, **options):
    """Eight iterations from the case's start."""
    model, init = CASES[name]
    options = {"init": init, "tol": 0, "max_iter": 8, "algorithm": "em", "warn": False, **options}
    return jaxem.fit(model, data, lengths=lengths if model.sequential else None, **options)


def assert_same(found, expected):
    np.testing.assert_allclose(found.history, expected.history, rtol=1e-9)
    for ours, theirs in zip(*map(jax.tree.leaves, (found.params, expected.params)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
    assert found.n_observations == expected.n_observations
    assert found.n_missing == expected.n_missing


def in_batches(x, size=257):
    """A function of batches that all share one buffer."""

    def batches():
        buffer = np.empty((size, x.shape[1]), x.dtype)
        for start in range(0, len(x), size):
            rows = x[start : start + size]
            buffer[: len(rows)] = rows
            yield buffer[: len(rows)]

    return batches
