"""One Baum-Welch iteration with Gaussian emissions, on one long sequence and on many short ones."""

import functools

import jax
import numpy as np

import jaxem
from benchmarks.iterations import SHORT, identities, per_iteration
from benchmarks.timing import installed, show

# Sequences, steps in each, columns, states, and the further iterations of the long fit.
SHAPES = [(1, 200_000, 4, 8, 8), (1000, 200, 4, 8, 8)]


def sticky(k, stay):
    return stay * np.eye(k) + (1 - stay) / k


def sequences(n, length, d, k):
    """Sticky states that overlap, as sequences by steps by columns."""
    rng = np.random.default_rng(0)
    run = np.cumsum(rng.random(n * length) < 0.1)
    states = rng.integers(k, size=run[-1] + 1)[run]
    x = rng.normal(size=(k, d))[states] + rng.normal(size=(n * length, d))
    return x.astype(np.float32).reshape(n, length, d)


def start(x, k):
    rows = x.reshape(-1, x.shape[2])
    return np.full(k, 1 / k), sticky(k, 0.5), rows[:: len(rows) // k][:k], identities(rows, k)


# Each contender fits for n iterations, and returns a function that gives its objective per row.


def jaxem_hmm(x, k, n):
    init = dict(zip(("initial", "transitions", "mean", "covariance"), start(x, k), strict=True))
    model, rows = jaxem.HMM(jaxem.families.Gaussian(), k), x.reshape(-1, x.shape[2])
    options = {"tol": 0, "max_iter": n, "algorithm": "em", "progress": False}
    fit = jaxem.fit(model, rows, lengths=[x.shape[1]] * len(x), init=init, **options)
    assert fit.n_iter == n
    return lambda: fit.log_likelihood / len(rows)


def hmmlearn_hmm(x, k, n):
    """With scaling, the faster of its two implementations. It works in float64."""
    from hmmlearn.hmm import GaussianHMM
    from threadpoolctl import threadpool_limits

    model = GaussianHMM(k, "full", n_iter=n, tol=-np.inf, init_params="", implementation="scaling")
    model.startprob_, model.transmat_, model.means_, model.covars_ = start(x, k)
    rows, lengths = x.reshape(-1, x.shape[2]), [x.shape[1]] * len(x)
    alone = threadpool_limits.wrap(limits=1)  # Threads make its many small solves far slower.
    alone(model.fit)(rows, lengths)
    return lambda: alone(model.score)(rows, lengths) / len(rows)


@functools.cache
def _dynamax(k, d, n):
    """Its `fit_em` compiles on every call, unless the call is itself under `jit`."""
    from dynamax.hidden_markov_model import GaussianHMM

    model = GaussianHMM(k, d)
    properties = model.initialize(jax.random.key(0))[1]
    return model, jax.jit(lambda p, x: model.fit_em(p, properties, x, num_iters=n, verbose=False))


def dynamax_hmm(x, k, n):
    model, fit = _dynamax(k, x.shape[2], n)
    names = ("initial_probs", "transition_matrix", "emission_means", "emission_covariances")
    given = {name: jax.numpy.asarray(a) for name, a in zip(names, start(x, k), strict=True)}
    params = jax.block_until_ready(fit(model.initialize(**given)[0], x))[0]
    score = jax.vmap(functools.partial(model.marginal_log_prob, params))
    return lambda: float(score(x).sum()) / x[..., 0].size


def hmm(gpu, shapes=SHAPES, repeats=2):
    contenders = {"jaxem": jaxem_hmm, "hmmlearn": hmmlearn_hmm, "dynamax": dynamax_hmm}
    for n, length, d, k, extra in shapes:
        print(
            f"Gaussian HMM, {n:,} x {length:,} steps x {d}, K = {k}, float32 "
            f"(ms; a long fit is {SHORT + extra} iterations)"
        )
        x, present = sequences(n, length, d, k), installed(contenders)
        fits = {name: functools.partial(fit, x, k) for name, fit in present.items()}
        show(per_iteration(fits, extra, repeats))
