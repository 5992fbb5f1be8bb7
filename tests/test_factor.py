"""Factor analysis and its mixture, against R's factanal and dense Gaussian algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, count_compilations, log_likelihood, same_partition
from jax.test_util import check_grads
from scipy.stats import ortho_group

import jaxem
from jaxem import FactorAnalysis, MixtureOfFactorAnalysers
from jaxem.families import factors
from jaxem.models.rotation import quartimax, varimax

LOADINGS = np.kron(np.eye(2), [[0.9], [0.7], [1.2]])


def scores(n=200, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2)) @ LOADINGS.T + rng.normal(size=(n, 6)) * np.linspace(0.4, 0.7, 6)
    return np.where(rng.random(x.shape) < missing, np.nan, x)


def planes(missing=0.0):
    """Two groups, each near a plane of its own."""
    x, z = scores(missing=missing), np.arange(200) % 2
    return np.where(z[:, None], 6 + np.roll(x, 1, axis=1), x), z


def as_gmm(params):
    """The same density with its covariances written out."""
    mean = np.atleast_2d(params["mean"])
    loadings = params["loadings"].reshape(*mean.shape, -1)
    noise = params["noise_variance"].reshape(len(mean), -1, 1) * np.eye(mean.shape[1])
    weights = params.get("weights", np.ones(1))
    return {"weights": weights, "mean": mean, "covariance": loadings @ loadings.mT + noise}


@pytest.mark.parametrize("k", [3, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_factanal_from_the_default_start_and_a_random_one(load, references, k):
    x, expected = load("holzinger_swineford.csv"), references["factor_analysis"]["factors"][str(k)]
    model = FactorAnalysis(k)
    for init in (None, model.init(jax.random.key(0), x)):
        fit = jaxem.fit(model, x, init=init)
        assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-6)
        assert fit.n_params == expected["n_params"]
        np.testing.assert_allclose(fit.params["uniqueness"], expected["uniquenesses"], atol=1e-4)
        standardised = fit.params["loadings"] / x.std(axis=0)[:, None]
        np.testing.assert_allclose(standardised, expected["loadings_standardised"], atol=1e-4)


def test_the_posterior_and_imputation_are_gaussian_conditionals():
    x = scores(missing=0.2)
    x[0] = np.nan
    fit = jaxem.fit(FactorAnalysis(2), x)
    assert fit.log_likelihood == pytest.approx(log_likelihood(as_gmm(fit.params), x), rel=1e-12)
    q, (filled, variance) = fit.posterior(x), fit.impute(x, return_variance=True)
    w, mean, sigma = fit.params["loadings"], fit.params["mean"], as_gmm(fit.params)["covariance"][0]
    for i, seen in enumerate(~np.isnan(x[:20])):
        precision, gap = np.linalg.inv(sigma[np.ix_(seen, seen)]), (x[i] - mean)[seen]
        np.testing.assert_allclose(q.mean[i], w[seen].T @ precision @ gap, atol=1e-12)
        covariance = np.eye(2) - w[seen].T @ precision @ w[seen]
        np.testing.assert_allclose(q.covariance[i], covariance, atol=1e-12)
        slopes = sigma[:, seen] @ precision
        np.testing.assert_allclose(filled[i], mean + slopes @ gap, atol=1e-12)
        np.testing.assert_allclose(variance[i], np.diag(sigma - slopes @ sigma[seen]), atol=1e-12)
    np.testing.assert_allclose(fit.inverse_transform(q.mean), mean + q.mean @ w.T)


def test_many_factors_take_rows_in_turn_with_the_same_result(monkeypatch):
    x = scores(missing=0.2)
    params = {"mean": np.zeros(6), "loadings": LOADINGS, "noise_variance": np.ones(6)}
    expected = jax.jit(lambda: FactorAnalysis(2).impute(params, x))()
    monkeypatch.setattr(factors, "_MOST_SUMS", 0)
    assert_trees_close(jax.jit(lambda: FactorAnalysis(2).impute(params, x))(), expected, atol=1e-5)


def test_units_and_offsets_change_nothing_and_compile_nothing():
    x, scale = scores(), np.logspace(-6, 6, 6)
    fit = jaxem.fit(FactorAnalysis(2, rotation="varimax"), x)
    with count_compilations() as compilations:
        other = jaxem.fit(FactorAnalysis(2, rotation="varimax"), (x + 1e6) * scale)
    assert not compilations
    loadings = other.params["loadings"] / scale[:, None]
    np.testing.assert_allclose(loadings, fit.params["loadings"], atol=1e-5)
    assert min(np.abs(loadings[:, ::step] - LOADINGS).max() for step in (1, -1)) < 0.2


@pytest.mark.slow
def test_weights_are_counts_and_float32_agrees():
    x, counts = scores(missing=0.2), np.arange(200) % 3
    repeated = jaxem.fit(FactorAnalysis(2), x.repeat(counts, axis=0), tol=1e-13)
    weighted = jaxem.fit(FactorAnalysis(2), x.astype(np.float32), weights=counts)
    assert_trees_close(weighted.params, repeated.params, atol=5e-3)
    assert weighted.transform(x).dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_columns_without_noise_converge_to_the_floor(missing):
    x = scores(missing=missing)
    x[:, 1], x[:, 2] = 2 * x[:, 0], 7.0
    fit = jaxem.fit(FactorAnalysis(2), x)
    assert fit.converged
    assert (fit.params["noise_variance"][:3] < 1e-6).all()
    assert (fit.params["noise_variance"][3:] > 0.1).all()


@pytest.mark.slow
def test_wide_data_reaches_scikit_learns_optimum():
    from sklearn.decomposition import FactorAnalysis as Peer

    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 400)) + rng.normal(size=(60, 400))
    peer, fit = Peer(2, tol=1e-7, svd_method="lapack").fit(x), jaxem.fit(FactorAnalysis(2), x)
    assert fit.log_likelihood == pytest.approx(peer.loglike_[-1], abs=1e-5)


@pytest.mark.parametrize(("rotate", "gamma"), [(varimax, 1), (quartimax, 0)])
@pytest.mark.parametrize("normalise", [True, False])
def test_no_nearby_or_random_rotation_is_simpler(rotate, gamma, normalise):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(8, 3))
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True) if normalise else 1

    def criterion(w):
        squares = (w / lengths) ** 2
        return (squares**2).sum() - gamma * (squares.sum(axis=0) ** 2).sum() / len(w)

    rotated = rotate(loadings, normalise=normalise)
    np.testing.assert_allclose(rotated @ rotated.T, loadings @ loadings.T, atol=1e-12)
    nearby = np.linalg.qr(np.eye(3) + 1e-4 * rng.normal(size=(50, 3, 3)))[0]
    for turn in [*nearby, *ortho_group.rvs(3, 200, random_state=0)]:
        assert criterion(rotated @ turn) <= criterion(rotated)


@pytest.mark.parametrize("rotate", [varimax, quartimax])
def test_a_rotation_has_the_derivative_of_its_optimum(rotate):
    with jax.enable_x64():
        check_grads(rotate, (np.random.default_rng(0).normal(size=(9, 3)),), 1, eps=1e-5)


@pytest.mark.slow
def test_the_objective_has_a_gradient_although_the_loadings_can_turn():
    x, model = scores(), jaxem.PPCA(2)
    fit = jaxem.fit(model, x)
    with jax.enable_x64():
        found = jax.grad(lambda w: jaxem.run(model, fit.params, x, weights=w).objective)(
            np.ones(len(x))
        )
    np.testing.assert_allclose(found, fit.log_prob(x), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("rotation", [None, "varimax"])
def test_run_has_the_derivative_of_the_optimum(rotation):
    x, model = scores(), FactorAnalysis(2, rotation=rotation)
    start, change = jaxem.fit(model, x).params, np.random.default_rng(0).normal(size=x.shape)

    def summary(x):
        params = jaxem.run(model, start, x, tol=1e-15).params
        return params["noise_variance"][0] + params["loadings"][1, 0]

    with jax.enable_x64():
        slope = (jax.grad(summary)(jnp.asarray(x)) * change).sum()
        expected = (summary(x + 1e-3 * change) - summary(x - 1e-3 * change)) / 2e-3
        assert float(slope) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize(
    ("noise", "missing", "n_noises"),
    [
        ("tied", 0.0, 6),
        pytest.param("diag", 0.1, 12, marks=pytest.mark.slow),
        pytest.param("spherical", 0.0, 2, marks=pytest.mark.slow),
    ],
)
def test_the_mixture_finds_the_groups_and_a_local_maximum(noise, missing, n_noises):
    x, z = planes(missing)
    fit = jaxem.fit(MixtureOfFactorAnalysers(2, 2, noise), x, n_init=1)
    params, rng = fit.params, np.random.default_rng(0)
    assert same_partition(fit.predict(x), z)
    assert fit.log_likelihood == pytest.approx(log_likelihood(as_gmm(params), x), rel=1e-12)
    assert (
        fit.n_params == 1 + 2 * (6 + 11) + n_noises == 35 + len(np.unique(params["noise_variance"]))
    )
    for name in ["mean", "loadings", "noise_variance"] * 4:
        shape = params[name].shape[noise == "tied" and name == "noise_variance" :]
        trial = params | {name: params[name] * (1 + 1e-3 * rng.normal(size=shape))}
        assert log_likelihood(as_gmm(trial), x) < fit.log_likelihood + 1e-6
    if missing:
        assert np.abs(fit.impute(x) - planes()[0]).max() < 4


@pytest.mark.slow
def test_a_component_on_a_plane_of_its_own_rows_is_reported():
    x, z = planes()
    x[z == 1] -= 6
    x[:3] += 50
    with pytest.warns(jaxem.DegenerateFitWarning, match="component 1 has collapsed onto 3 rows"):
        jaxem.fit(MixtureOfFactorAnalysers(2, 2, "spherical"), x, init=np.arange(200) < 3)


@pytest.mark.slow
def test_check_model():
    jaxem.testing.check_model(FactorAnalysis(2), scores(missing=0.2))
    jaxem.testing.check_model(MixtureOfFactorAnalysers(2, 2), planes()[0])


def test_bad_input():
    with pytest.raises(ValueError, match="rotation must be one of"):
        FactorAnalysis(2, rotation="promax")
    with pytest.raises(ValueError, match="noise must be one of"):
        MixtureOfFactorAnalysers(2, 2, "full")
    with pytest.raises(ValueError, match="7 factors need as many columns"):
        jaxem.fit(MixtureOfFactorAnalysers(2, 7), scores())
    with pytest.raises(ValueError, match="cannot fix or share"):
        jaxem.fit(MixtureOfFactorAnalysers(2, 2, fixed={"mean": 0.0}), scores())
