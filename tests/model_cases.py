"""Every built-in model and family, with rows that suit it, for the tests of accelerators."""

import numpy as np
from family_cases import CASES

import jaxem
from jaxem import families
from jaxem.models.kernels import KERNELS

N = 240


def groups(n_columns=3, missing=False, n=N):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, n_columns)) + 4 * (np.arange(n)[:, None] // 20 % 2)
    x[:, 1:] += x[:, :1] / 2
    if missing:
        x[::7, 0] = np.nan
    return x


def suiting(name):
    """Rows in the support of one of `CASES`."""
    rng, x = np.random.default_rng(0), groups()
    counts = rng.poisson(np.exp(x[:, :2] / 4))
    rows = {
        "poisson": counts,
        "negative_binomial": counts**2,
        "bernoulli": x > 2,
        "binomial": np.minimum(counts, 10),
        "categorical": np.minimum(rng.poisson(1 + (x[:, :1] > 2), (N, 4)), [2, 1, 2, 2]),
        "multinomial": rng.multinomial(20, np.where(x[:, :1] > 2, [0.6, 0.3, 0.1], 1 / 3)),
        "beta": 1 / (1 + np.exp(1 - x / 2)),
        "student_t": x,
        "von_mises_fisher": x / np.linalg.norm(x, axis=1, keepdims=True),
        "linear_regression": x,
        "logistic_regression": np.column_stack([x[:, :2], rng.random(N) < 0.5]),
        "poisson_regression": np.column_stack([x[:, :2], counts[:, 0]]),
    }
    return rows.get(name, np.exp(x / 4)).astype(float)


def mixture(family):
    return jaxem.Mixture(family, None if isinstance(family, families.Union) else 2)


TABLE = np.column_stack([groups(2), suiting("poisson")[:, 0]])

MAIN = {
    "gmm": (jaxem.GMM(2), groups()),
    "kmeans_by_product": (jaxem.KMeans(8), groups(8)),
    "kde": (jaxem.KDE(), groups(2)),
}
OTHERS = {
    "gmm_wide": (jaxem.GMM(2), groups(40)),
    "gmm_missing": (jaxem.GMM(2), groups(missing=True)),
    "gmm_hard": (jaxem.GMM(2, "diag", temperature=0, prior=True), groups()),
    # Between them, these take every branch of the covariances' M-step.
    **{
        f"gmm_{code}": (jaxem.GMM(2, code), groups())
        for code in ("VEI", "EEE", "EVE", "VEE", "VEV")
    },
    "kmeans": (jaxem.KMeans(2), groups()),
    "kmeans_soft": (jaxem.KMeans(8, temperature=1), groups(8)),
    "hmm": (jaxem.HMM(families.Gaussian(), 2), groups()),
    "hmm_viterbi": (jaxem.HMM(jaxem.GMM(2, "diag"), 2, temperature=0), groups(missing=True)),
    "ppca": (jaxem.PPCA(2), groups(6)),
    "pca": (jaxem.PCA(2, whiten=True), groups(6, missing=True)),
    "factor_analysis": (jaxem.FactorAnalysis(2), groups(6)),
    "analysers": (jaxem.MixtureOfFactorAnalysers(2, 2), groups(6)),
    "histogram": (jaxem.Histogram(), groups(2)),
    "kde_full": (jaxem.KDE(covariance="full"), groups(8)),
    "kde_bounded": (jaxem.KDE(bounds=(-20, 20)), groups(1)),
    **{f"kde_{k}": (jaxem.KDE(kernel=k), groups(2)) for k in KERNELS if k != "gaussian"},
    "bayesian": (jaxem.BayesianGMM(2), groups()),
    "experts": (jaxem.MixtureOfExperts(families.LinearRegression(), 2), groups()),
    **{name: (mixture(case.family), suiting(name)) for name, case in CASES.items()},
    "independent": (mixture(families.Independent(families.Poisson())), suiting("poisson")),
    "product": (
        mixture(families.Product((families.Gaussian(), [0, 1]), (families.Poisson(), 2))),
        TABLE,
    ),
    "union": (
        mixture(
            families.Union(families.Gaussian(), families.Uniform(-20, 20), families.Constant(0.0))
        ),
        np.vstack([groups(), np.zeros((8, 3))]),
    ),
}
MODELS = MAIN | OTHERS
