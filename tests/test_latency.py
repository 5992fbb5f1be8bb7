"""The short cuts that save compiling and waiting leave every result as it was."""

import jax
import numpy as np
import pytest
from scipy.stats import norm

import jaxem
from jaxem.engine import groups


def test_a_write_to_the_parameters_reaches_the_next_call():
    params = {"weights": np.ones(1), "mean": np.zeros((1, 1)), "variance": np.ones((1, 1))}
    density = jaxem.Density(jaxem.GMM(1, "diag"), params, None, np.dtype(float), np.zeros(1))
    np.testing.assert_allclose(density.log_prob([1.0]), norm.logpdf(1))
    params["mean"][:] = 3
    np.testing.assert_allclose(density.log_prob([1.0]), norm.logpdf(1, 3))
    params["variance"] = np.full((1, 1), 4.0)
    np.testing.assert_allclose(density.log_prob([1.0]), norm.logpdf(1, 3, 2))


@pytest.mark.parametrize("n", [1, 3, 7, 12])
def test_groups_give_what_vmap_gives(n):
    def doubled_past(limit, value):
        return jax.lax.while_loop(lambda v: v < limit, lambda v: 2 * v, value), limit

    def grouped(limit, value):
        return groups.in_groups(doubled_past, groups._NUMBERS_IN_GROUP // 4, limit, value)

    def nested(function):
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(limits, values)

    limits, values = np.float32([10, 100]), np.arange(1, n + 1, dtype=np.float32)
    np.testing.assert_array_equal(nested(grouped), nested(doubled_past))


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64])
def test_a_few_rows_score_as_they_do_among_many(kind):
    centre = np.full(2, 1e6 + 0.03)
    params = {"weights": np.ones(1), "mean": centre[None], "variance": np.full((1, 2), 4.0)}
    density = jaxem.Density(jaxem.GMM(1, "diag"), params, None, np.dtype(np.float32), centre)
    x = (centre + np.random.default_rng(0).normal(size=(5000, 2))).astype(kind)
    expected = norm.logpdf(x.astype(float), centre, 2).sum(axis=1)
    for n in (1, 3, len(x)):
        np.testing.assert_allclose(density.log_prob(x[:n]), expected[:n], rtol=1e-6)
