"""Derivatives of `run`, against central differences of whole runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm, poisson

import jaxem
from jaxem import constraints

RNG = np.random.default_rng(0)
CENTRES = np.array([[0.0, 0.0], [3.0, 2.0]])
X = np.r_[RNG.normal(size=(40, 2)) @ [[1, 0.5], [0, 0.7]], RNG.normal(size=(24, 2)) + CENTRES[1]]
W = RNG.uniform(0.5, 2, len(X))
START = {"weights": np.full(2, 0.5), "mean": CENTRES, "covariance": np.array([np.eye(2)] * 2)}
START["covariance"] *= np.array([1.0, 2.0])
EXACT = {"tol": 0.0, "max_iter": 2000, "algorithm": "em"}
DEATHS = np.arange(10.0), np.array([162.0, 267, 271, 185, 111, 61, 27, 8, 3, 1])


class Normal(jaxem.Family):
    """No M-step, so it is numerical."""

    constraints = {"loc": constraints.real(), "scale": constraints.positive()}

    def __init__(self, pull=0.0):
        self.pull = pull

    def log_prob(self, params, x):
        return norm.logpdf(x, params["loc"], params["scale"]).sum()

    def log_prior(self, params):
        return -self.pull * params["loc"] ** 2


class Counts(jaxem.Family):
    constraints = {"rate": constraints.positive()}

    def log_prob(self, params, x):
        return poisson.logpmf(x, params["rate"]).sum()

    def m_step(self, params, stats):
        return {"rate": stats.total / stats.count}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def blend(result):
    """One number that depends on every parameter and on the objective."""
    values = ravel_pytree((result.params, result.objective / 50))[0]
    return values @ jnp.cos(jnp.arange(len(values), dtype=values.dtype))


def check(loss, *inputs, step=1e-5, tolerance=1e-6):
    """Compare each input's gradient with a central difference along a random direction."""
    both = jax.jit(jax.value_and_grad(lambda inputs: loss(*inputs)))
    inputs, rng = [np.asarray(a, float) for a in inputs], np.random.default_rng(1)
    gradients = both(inputs)[1]
    for i, gradient in enumerate(gradients):
        along = rng.normal(size=inputs[i].shape)
        up, down = (
            both([*inputs[:i], np.asarray(inputs[i] + h * along), *inputs[i + 1 :]])[0]
            for h in (step, -step)
        )
        expected = float(up - down) / (2 * step)
        assert abs(expected) > 1e-4
        assert np.vdot(gradient, along) == pytest.approx(expected, rel=tolerance), f"input {i}"
    return both


def test_data_weights_and_every_kind_of_hyperparameter():
    def loss(x, w, temperature, concentration, shrinkage, held):
        model = jaxem.GMM(
            2,
            prior=jaxem.Prior(shrinkage=shrinkage),
            temperature=temperature,
            concentration=concentration,
            fixed={"mean": jnp.full((2, 2), jnp.nan).at[0, 0].set(held)},
        )
        return blend(jaxem.run(model, START, x, weights=w, **EXACT))

    both = check(loss, X, W, 0.9, 2.0, 0.5, 0.1)

    # A row of weight 0 has the derivative that it has at a weight just above 0.
    def by_weight(weight):
        inputs = [X, np.r_[weight, W[1:]], *map(np.asarray, (0.9, 2.0, 0.5, 0.1))]
        return both(inputs)[1][1]

    np.testing.assert_allclose(by_weight(0.0), by_weight(1e-9), rtol=1e-6)


def test_an_m_step_with_an_inner_loop():
    start = {"weights": START["weights"], "mean": CENTRES, "variance": np.ones((2, 2))}
    check(lambda x: blend(jaxem.run(jaxem.GMM(2, "VEI"), start, x, **EXACT)), X)


def test_numerical_m_step():
    start = {"weights": START["weights"], "loc": CENTRES, "scale": np.ones((2, 2))}

    def loss(x, w, pull, held):
        fixed = {"scale": jnp.full((2, 2), jnp.nan).at[1, 0].set(held)}
        model = jaxem.Mixture(Normal(pull), 2, fixed=fixed)
        return blend(jaxem.run(model, start, x, weights=w, **EXACT))

    check(loss, X, W, 0.3, 1.2, step=1e-4, tolerance=1e-5)


def test_k_means_under_vmap_and_forwards():
    def centres(x, start):
        return jaxem.run(jaxem.KMeans(2), start, x).params["mean"]

    labels = np.linalg.norm(X[:, None] - centres(X, CENTRES), axis=2).argmin(axis=1)
    expected = (labels == 0) / (labels == 0).sum()
    by_data, by_start = jax.vmap(jax.grad(lambda *a: centres(*a)[0, 1], (0, 1)))(
        np.array([X, 1e6 * X]), np.array([CENTRES, 1e6 * CENTRES])
    )
    np.testing.assert_allclose(by_data[:, :, 1], [expected] * 2, atol=1e-12)
    assert not by_data[:, :, 0].any() and not by_start.any()
    shift = jax.jvp(lambda x: centres(x, CENTRES), (X,), (np.ones_like(X),))[1]
    np.testing.assert_allclose(shift, 1)


def test_slow_convergence_and_a_run_that_is_cut_off():
    start = {"weights": np.array([0.3, 0.7]), "rate": np.array([[1.0], [2.5]])}

    def loss(w, max_iter=10_000):
        options = EXACT | {"max_iter": max_iter}
        return blend(jaxem.run(jaxem.Mixture(Counts(), 2), start, DEATHS[0], weights=w, **options))

    check(loss, DEATHS[1], step=1e-4)
    assert np.isnan(jax.grad(loss)(DEATHS[1], 3)).all()


def test_an_empty_component_over_several_blocks():
    counts = np.r_[RNG.poisson(1, 5000), RNG.poisson(6, 5000)].astype(float)
    start = {"weights": np.array([0.5, 0.5, 0]), "rate": np.array([[1.0], [5], [3]])}

    def loss(w, temperature):
        model = jaxem.Mixture(Counts(), 3, temperature=temperature)
        return blend(jaxem.run(model, start, counts, weights=w, **EXACT))

    check(loss, np.ones(len(counts)), 0.9)


def test_memory_grows_with_neither_iterations_nor_rows_times_components():
    n_rows, k = 2**16, 64
    start = {"weights": np.ones(k) / k, "mean": np.zeros((k, 1)), "variance": np.ones((k, 1))}

    def loss(x):
        return blend(jaxem.run(jaxem.GMM(k, "diag"), start, x, max_iter=10_000))

    program = jax.jit(jax.grad(loss)).lower(np.zeros(n_rows)).compile()
    assert program.memory_analysis().temp_size_in_bytes < n_rows * k * 8 / 3
