"""Seeded data and plain NumPy oracles."""

import contextlib
import os

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxem

THOROUGH = bool(os.environ.get("JAXEM_THOROUGH"))


def groups(gap=12.0, seed=0, n=272):
    """Two unit-variance groups in two columns. Old Faithful's shape shares its programs."""
    z = np.arange(n) % 2
    x = np.random.default_rng(seed).normal(size=(n, 2))
    x[:, 0] += gap * z
    return x, z


def same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def matrices(params):
    """The covariances as K×D×D, however they are kept."""
    if "covariance" in params:
        return params["covariance"]
    return np.stack([np.diag(v) for v in params["variance"]])


def log_joint(params, x):
    """log π + log N, over each row's observed cells."""
    out = np.tile(np.log(params["weights"]), (len(x), 1))
    seen = ~np.isnan(x)
    for pattern in np.unique(seen[seen.any(axis=1)], axis=0):
        rows = (seen == pattern).all(axis=1)
        for k, (mean, cov) in enumerate(zip(params["mean"], matrices(params), strict=True)):
            normal = multivariate_normal(mean[pattern], cov[np.ix_(pattern, pattern)])
            out[rows, k] += normal.logpdf(x[rows][:, pattern])
    return out


def log_likelihood(params, x):
    return logsumexp(log_joint(params, x), axis=1).sum()


def assert_trees_close(a, b, **tolerances):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, **tolerances), a, b)


def assert_local_maximum(objective, params, names, free=None, n_trials=20):
    """No small change of the named parameters, where `free` allows one, raises the objective."""
    rng, peak = np.random.default_rng(0), objective(params)
    for _ in range(n_trials):
        trial = dict(params)
        for name in names:
            change = 1e-4 * rng.normal(size=params[name].shape) * (free or {}).get(name, 1)
            if name == "covariance":
                change = change + change.swapaxes(1, 2)
            trial[name] = params[name] * (1 + change)
        trial["weights"] = trial["weights"] / trial["weights"].sum()
        assert objective(trial) <= peak + 1e-9


def steps(model, x, init, n, **options):
    """Exactly `n` iterations of plain EM."""
    with pytest.warns(jaxem.ConvergenceWarning):
        return jaxem.fit(model, x, init=init, tol=0, max_iter=n, algorithm="em", **options)


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compilations.append(event) if "backend_compile" in event else None
)


@contextlib.contextmanager
def count_compilations():
    """Yields a list that holds, afterwards, one entry for each program compiled meanwhile."""
    before, found = len(_compilations), []
    yield found
    found += _compilations[before:]
