"""Each built-in family with two components, and SciPy's log density for one of them."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from jaxem import families


class Case(NamedTuple):
    family: Any
    truth: dict
    oracle: Any

    def component(self, k):
        return {name: value[k] for name, value in self.truth.items()}

    @property
    def params(self):
        return {"weights": np.array([0.4, 0.6]), **self.truth}


def case(family, oracle, **truth):
    return Case(family, {name: np.array(value, float) for name, value in truth.items()}, oracle)


def by_cell(log_density):
    """A row's log density from its cells', leaving out those that are missing."""
    return lambda p, x: np.where(np.isnan(x), 0, log_density(p, x)).sum(axis=1)


def by_response(log_density):
    def oracle(p, x):
        eta = p["coefficients"][0] + x[:, :-1] @ p["coefficients"][1:]
        return np.where(np.isnan(x[:, -1]), 0, log_density(p, eta, x[:, -1]))

    return oracle


def categorical(p, x):
    return np.log(p["probs"][np.arange(x.shape[1]), np.nan_to_num(x).astype(int)])


def negative_binomial(p, x):
    is_limit = p["dispersion"] == 0
    alpha = np.where(is_limit, 1, p["dispersion"])
    general = stats.nbinom.logpmf(x, 1 / alpha, 1 / (1 + p["mean"] * alpha))
    return np.where(is_limit, stats.poisson.logpmf(x, p["mean"]), general)


def student_t(p, x):
    result, patterns = np.zeros(len(x)), ~np.isnan(x)
    for seen in np.unique(patterns[patterns.any(axis=1)], axis=0):
        rows = (patterns == seen).all(axis=1)
        marginal = stats.multivariate_t(p["mean"][seen], p["scale"][np.ix_(seen, seen)], p["df"])
        result[rows] = marginal.logpdf(x[np.ix_(rows, seen)])
    return result


def von_mises_fisher(p, x):
    return stats.vonmises_fisher(p["direction"], float(p["concentration"])).logpdf(x)


CASES = {
    "poisson": case(
        families.Poisson(),
        by_cell(lambda p, x: stats.poisson.logpmf(x, p["rate"])),
        rate=[[1, 20], [6, 9]],
    ),
    "negative_binomial": case(
        families.NegativeBinomial(),
        by_cell(negative_binomial),
        mean=[[2, 60], [30, 4]],
        dispersion=[[0.5, 0.1], [0.2, 1.0]],
    ),
    "bernoulli": case(
        families.Bernoulli(),
        by_cell(lambda p, x: stats.bernoulli.logpmf(x, p["probs"])),
        probs=[[0.9, 0.8, 0.1, 0.7, 0.9], [0.1, 0.3, 0.8, 0.2, 0.2]],
    ),
    "binomial": case(
        families.Binomial([10, 40]),
        by_cell(lambda p, x: stats.binom.logpmf(x, [10, 40], p["probs"])),
        probs=[[0.2, 0.7], [0.6, 0.4]],
    ),
    "categorical": case(
        families.Categorical([3, 2, 3, 3]),
        by_cell(categorical),
        probs=[
            [[0.8, 0.1, 0.1], [0.9, 0.1, 0], [0.1, 0.7, 0.2], [0.1, 0.1, 0.8]],
            [[0.1, 0.2, 0.7], [0.2, 0.8, 0], [0.7, 0.1, 0.2], [0.5, 0.4, 0.1]],
        ],
    ),
    "multinomial": case(
        families.Multinomial(20),
        lambda p, x: stats.multinomial.logpmf(x, x.sum(axis=1), p["probs"]),
        probs=[[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]],
    ),
    "exponential": case(
        families.Exponential(),
        by_cell(lambda p, x: stats.expon.logpdf(x, scale=1 / p["rate"])),
        rate=[[10, 0.1], [0.5, 3]],
    ),
    "gamma": case(
        families.Gamma(),
        by_cell(lambda p, x: stats.gamma.logpdf(x, p["shape"], scale=1 / p["rate"])),
        shape=[[0.4, 30], [9, 2]],
        rate=[[1, 3], [2, 1]],
    ),
    "beta": case(
        families.Beta(),
        by_cell(lambda p, x: stats.beta.logpdf(x, p["a"], p["b"])),
        a=[[0.5, 30], [9, 2]],
        b=[[4, 8], [3, 5]],
    ),
    "log_normal": case(
        families.LogNormal(),
        by_cell(lambda p, x: stats.lognorm.logpdf(x, p["sigma"], scale=np.exp(p["mu"]))),
        mu=[[-1, 5], [2, 3]],
        sigma=[[1, 0.2], [0.5, 0.8]],
    ),
    "student_t": case(
        families.StudentT(),
        student_t,
        mean=[[-4, 1], [5, 8]],
        scale=[[[1, 0.6], [0.6, 2]], [[2, -1], [-1, 1.5]]],
        df=[2.5, 5],
    ),
    "von_mises_fisher": case(
        families.VonMisesFisher(),
        von_mises_fisher,
        direction=[[0, 0, -1], [0.6, 0, 0.8]],
        concentration=[4, 50],
    ),
    "linear_regression": case(
        families.LinearRegression(),
        by_response(lambda p, eta, y: stats.norm.logpdf(y, eta, p["sigma"])),
        coefficients=[[1, 2, -1], [-2, 0.5, 3]],
        sigma=[0.3, 1],
    ),
    "logistic_regression": case(
        families.LogisticRegression(),
        by_response(lambda p, eta, y: special.log_expit(np.where(y == 1, eta, -eta))),
        coefficients=[[1, 2, -1], [-1, -0.5, 1.5]],
    ),
    "poisson_regression": case(
        families.PoissonRegression(),
        by_response(lambda p, eta, y: stats.poisson.logpmf(y, np.exp(eta))),
        coefficients=[[3, 0.5, -0.3], [0.5, -0.5, 0.6]],
    ),
}
