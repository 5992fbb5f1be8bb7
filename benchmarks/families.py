"""Families written as log-densities alone, against the built-in ones with exact M-steps."""

import functools

import numpy as np
from jax.scipy.stats import norm, poisson

import jaxem
from benchmarks.timing import blobs, ms, race
from jaxem.constraints import positive, real

N_ROWS = 100_000


class Counts(jaxem.Family):
    constraints = {"rate": positive()}

    def log_prob(self, params, x):
        return poisson.logpmf(x, params["rate"]).sum()


class Normal(jaxem.Family):
    constraints = {"loc": real(), "scale": positive()}

    def log_prob(self, params, x):
        return norm.logpdf(x, params["loc"], params["scale"]).sum()


def cases(n):
    rng = np.random.default_rng(0)
    for d, k in ((1, 2), (4, 3)):
        rates = np.array([rng.permutation(3.0 ** np.arange(1, k + 1)) for _ in range(d)]).T
        x = rng.poisson(rates[rng.integers(k, size=n)]).astype(float)
        yield "Poisson", x, k, Counts(), jaxem.families.Poisson()
        x = blobs(n, d, k, separation=12 if d == 1 else 1.5, dtype=np.float64)
        yield "Gaussian", x, k, Normal(), jaxem.families.Gaussian("diag")


def families(gpu):
    for name, x, k, density, built_in in cases(10 * N_ROWS if gpu else N_ROWS):
        print(f"Default {name} mixture, {len(x):,} x {x.shape[1]}, K = {k}, float64 (ms)")
        calls = {
            label: functools.partial(jaxem.fit, jaxem.Mixture(family, k), x, progress=False)
            for label, family in (("log-density", density), ("built-in", built_in))
        }
        times = race(calls, 3)
        for label, (cold, warm, fit) in times.items():
            figures = f"warm {ms(warm):<10g}cold {ms(cold):<10g}passes {fit.n_passes:<6}"
            print(f"  {label:<20}{figures}log-likelihood {fit.log_likelihood:.5f}")
        (_, slow, ours), (_, fast, exact) = times.values()
        gap = abs(ours.log_likelihood - exact.log_likelihood)
        ends = [jaxem.fit(f.model, x, init=f, tol=1e-11).log_likelihood for f in (ours, exact)]
        apart = f"{gap:.1e} apart, and {np.ptp(ends):.1e} at tol=1e-11"
        print(f"  => {slow / fast:.1f}x the built-in's time, {apart}", flush=True)
