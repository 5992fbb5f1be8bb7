"""The short cuts that save compiling and waiting leave every result as it was."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close
from scipy.stats import kstest, norm

import jaxem
from jaxem.core.branching import worst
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


def test_a_rare_branch_stays_a_branch_under_vmap():
    def rare(flag):
        return jax.lax.cond(worst(flag), lambda: 1, lambda: 0)

    nested, flags = jax.vmap(jax.vmap(rare)), np.zeros((2, 3), bool)
    assert " cond[" in str(jax.make_jaxpr(nested)(flags))
    assert not nested(flags).any()
    flags[1, 2] = True
    assert nested(flags).all()


def test_one_fit_on_its_floor_changes_no_other_under_vmap():
    x = np.random.default_rng(0).normal(size=(3, 50, 2))
    x[1, :, 1] = 2 * x[1, :, 0]
    start = {"weights": np.ones(1), "mean": np.zeros((1, 2)), "covariance": np.eye(2)[None]}

    def fitted(rows):
        return jaxem.run(jaxem.GMM(1), start, rows).params["covariance"][0]

    with jax.enable_x64():
        found = np.array(jax.vmap(fitted)(x))
    assert np.linalg.eigvalsh(found[1])[0] > 1e-10
    assert_trees_close(list(found[::2]), [np.cov(rows.T, ddof=0) for rows in x[::2]], rtol=1e-12)


def test_the_pieces_of_a_large_sample_are_independent():
    covariance = np.array([[4.0, 1.0], [1.0, 1.0]])
    params = {"weights": np.ones(1), "mean": np.ones((1, 2)), "covariance": covariance[None]}
    density = jaxem.Density(jaxem.GMM(1), params, None, np.dtype(float), np.zeros(2))
    x = density.sample(50_001, seed=0)
    assert x.shape == (50_001, 2) and len(np.unique(x)) == x.size
    np.testing.assert_array_equal(x, density.sample(50_001, seed=0))
    z = np.linalg.solve(np.linalg.cholesky(covariance), (x - 1).T)
    assert kstest(z.ravel(), "norm").pvalue > 0.01 and abs(np.corrcoef(z)[0, 1]) < 0.02
    assert density.sample(0).shape == (0, 2)


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64])
def test_a_few_rows_score_as_they_do_among_many(kind):
    centre = np.full(2, 1e6 + 0.03)
    params = {"weights": np.ones(1), "mean": centre[None], "variance": np.full((1, 2), 4.0)}
    density = jaxem.Density(jaxem.GMM(1, "diag"), params, None, np.dtype(np.float32), centre)
    x = (centre + np.random.default_rng(0).normal(size=(5000, 2))).astype(kind)
    expected = norm.logpdf(x.astype(float), centre, 2).sum(axis=1)
    for n in (1, 3, len(x)):
        np.testing.assert_allclose(density.log_prob(x[:n]), expected[:n], rtol=1e-6)
