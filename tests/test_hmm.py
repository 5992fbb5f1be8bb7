"""Hidden Markov models, through `fit`."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, count_compilations, steps
from jax.scipy.stats import laplace
from scipy import stats
from scipy.special import logsumexp

import jaxem
from jaxem import HMM, constraints
from jaxem.families import Categorical, Gaussian, Poisson

STICKY = np.array([[0.95, 0.05], [0.1, 0.9]])
START = {"initial": [0.6, 0.4], "transitions": STICKY, "mean": [0.0, 2.0], "variance": [1.0, 2.0]}
LENGTHS = [150, 1, 40, 2, 107]
MODEL = HMM(Gaussian("diag"), 2)


class Laplace(jaxem.Family):
    """Only a log-density, which knows nothing of NaN."""

    constraints = {"loc": constraints.real(), "scale": constraints.positive()}

    def log_prob(self, params, x):
        return laplace.logpdf(x, params["loc"], params["scale"]).sum()


class Normal(Laplace):
    def log_prob(self, params, x):
        return jax.scipy.stats.norm.logpdf(x, params["loc"], params["scale"]).sum()


def path(n, stay=0.95, seed=0):
    return np.cumsum(np.random.default_rng(seed).random(n) > stay) % 2


def series(n=300, gap=2.5, seed=0):
    z = path(n, seed=seed)
    return gap * z + np.random.default_rng(seed + 1).normal(size=n), z


def split(x, lengths=LENGTHS):
    return np.split(x, np.cumsum(lengths)[:-1])


def agreement(labels, z):
    return max(np.mean(labels == z), np.mean(labels != z))


def forward_backward(params, x):
    """log α, log β and the log emissions of one Gaussian sequence, by the textbook."""
    mean, sd = np.ravel(params["mean"]), np.sqrt(np.ravel(params["variance"]))
    emit = np.nan_to_num(stats.norm.logpdf(np.asarray(x, float)[:, None], mean, sd))
    with np.errstate(divide="ignore"):
        initial, moves = np.log(params["initial"]), np.log(params["transitions"])
    alpha, beta = np.tile(initial + emit[0], (len(x), 1)), np.zeros(emit.shape)
    for t in range(1, len(x)):
        alpha[t] = np.logaddexp.reduce(alpha[t - 1][:, None] + moves) + emit[t]
        beta[-t - 1] = np.logaddexp.reduce(moves + emit[-t] + beta[-t], axis=1)
    return alpha, beta, emit


def log_likelihood(params, sequences):
    return sum(logsumexp(forward_backward(params, x)[0][-1]) for x in sequences)


def baum_welch(params, sequences, weights):
    """One iteration."""
    first, moves, sums = 0, 0, 0
    for x, weight in zip(sequences, weights, strict=True):
        alpha, beta, emit = forward_backward(params, x)
        total = logsumexp(alpha[-1])
        gamma = weight * np.exp(alpha + beta - total)
        pairs = np.exp(alpha[:-1, :, None] + (emit + beta)[1:, None] - total)
        first, moves = first + gamma[0], moves + weight * pairs.sum(0) * params["transitions"]
        seen = ~np.isnan(x)
        sums = sums + np.vander(x[seen], 3, increasing=True).T @ gamma[seen]
    mean = sums[1] / sums[0]
    return {
        "initial": first / first.sum(),
        "transitions": moves / moves.sum(axis=1, keepdims=True),
        "mean": mean[:, None],
        "variance": (sums[2] / sums[0] - mean**2)[:, None],
    }


@pytest.fixture(scope="module")
def fitted():
    x, _ = series()
    return jaxem.fit(MODEL, x, lengths=LENGTHS, init=START), x


@pytest.mark.parametrize("k", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_earthquakes(references, load, k):
    known, x = references["earthquakes_hmm"]["states"][str(k)], load("earthquakes.csv")[:, -1]
    init = dict(known["start"])
    init["rate"] = init.pop("rates")
    fit = jaxem.fit(HMM(Poisson(), k), x, init=init, algorithm="em", tol=1e-14)
    np.testing.assert_allclose(fit.history[:3], known["loglik_after_0_1_2_iterations"], atol=1e-9)
    assert fit.log_likelihood == pytest.approx(known["loglik"], abs=1e-8)
    np.testing.assert_allclose(fit.params["rate"].ravel(), known["rates"], atol=1e-4)
    np.testing.assert_allclose(fit.params["transitions"], known["transitions"], atol=1e-5)
    assert fit.predict(x).tolist() == known["viterbi_path"]
    assert fit.n_params == k * k + k - 1
    assert jaxem.fit(HMM(Poisson(), k), x).log_likelihood == pytest.approx(
        known["loglik"], abs=1e-5
    )


def test_an_iteration_with_unequal_lengths_weights_and_missing_steps():
    x, weights = series()[0], [1, 3, 0.5, 2, 1]
    x[[0, 7, 8, 150, 299]] = np.nan
    fit = steps(MODEL, split(x), START, 1, weights=weights)
    assert_trees_close(fit.params, baum_welch(START, split(x), weights), rtol=1e-9)
    each = [log_likelihood(START, [one]) for one in split(x)]
    assert fit.history[0] == pytest.approx(np.dot(weights, each), rel=1e-12)


def test_filtering_smoothing_and_scores(fitted):
    fit, x = fitted
    alpha, beta, _ = map(
        np.vstack, zip(*(forward_backward(fit.params, s) for s in split(x)), strict=True)
    )
    for found, logs in ((fit.filter, alpha), (fit.posterior, alpha + beta)):
        expected = np.exp(logs - logsumexp(logs, axis=1, keepdims=True))
        np.testing.assert_allclose(found(x, lengths=LENGTHS), expected, atol=1e-10)
    total = log_likelihood(fit.params, split(x))
    assert fit.log_likelihood == pytest.approx(total, rel=1e-12)
    assert fit.log_prob(x, lengths=LENGTHS).sum() == pytest.approx(total, rel=1e-12)


def test_a_second_fit_compiles_nothing(fitted):
    with count_compilations() as found:
        jaxem.fit(HMM(Gaussian("diag"), 2), series(seed=5)[0], lengths=LENGTHS, init=START)
    assert not found


def test_a_forecast_is_the_density_after_missing_steps(fitted):
    fit, x = fitted
    later = np.r_[x[:297], np.nan, np.nan, 1.5]
    third = fit.forecast(x[:297], 3)[2]
    assert third.log_prob([1.5])[0] == pytest.approx(
        log_likelihood(fit.params, [later]) - log_likelihood(fit.params, [x[:297]])
    )


def test_samples_follow_the_chain(fitted):
    fit = fitted[0]
    x, z = fit.model.simulate(fit.params, 20_000, seed=0)
    moves = np.bincount(2 * z[:-1] + z[1:]).reshape(2, 2)
    np.testing.assert_allclose(moves / moves.sum(1)[:, None], fit.params["transitions"], atol=0.01)
    np.testing.assert_allclose([x[z == k].mean(0) for k in (0, 1)], fit.params["mean"], atol=0.05)


def test_viterbi_training_ends_at_the_estimate_from_its_own_path():
    x = series()[0]
    fit = jaxem.fit(MODEL.replace(temperature=0), x, lengths=LENGTHS, init=START)
    z = fit.predict(x, lengths=LENGTHS)
    moves = sum(np.bincount(2 * s[:-1] + s[1:], minlength=4) for s in split(z)).reshape(2, 2)
    np.testing.assert_allclose(fit.params["transitions"], moves / moves.sum(1)[:, None])
    np.testing.assert_allclose(fit.params["mean"].ravel(), [x[z == k].mean() for k in (0, 1)])
    assert fit.objective < fit.log_likelihood == pytest.approx(log_likelihood(fit.params, split(x)))


def test_known_states_inform_their_neighbours():
    x, z = series()
    labels = np.where(np.arange(300) % 10 == 0, z, -1)
    fit = jaxem.fit(MODEL, x, lengths=LENGTHS, labels=labels, n_init=2)
    assert np.mean(fit.predict(x, lengths=LENGTHS) == z) > 0.95
    assert fit.objective < log_likelihood(fit.params, split(x))
    whole = jaxem.fit(MODEL, x, lengths=LENGTHS, labels=z, n_init=1)
    np.testing.assert_allclose(whole.params["mean"].ravel(), [x[z == k].mean() for k in (0, 1)])


def test_overlapping_states_are_followed_to_the_optimum():
    x = series(gap=1.0)[0]
    truth = START | {"mean": [0.0, 1.0], "variance": [1.0, 1.0], "initial": [0.5, 0.5]}
    assert jaxem.fit(MODEL, x, lengths=LENGTHS).log_likelihood > log_likelihood(truth, split(x))


def test_states_that_differ_only_in_spread():
    z = path(300, 0.98, seed=2)
    x = (1 + 3 * z) * np.random.default_rng(0).normal(size=300)
    assert agreement(jaxem.fit(MODEL, x, lengths=LENGTHS).predict(x, lengths=LENGTHS), z) > 0.9


def test_a_state_that_is_never_left_keeps_a_valid_row():
    x = np.r_[np.random.default_rng(0).normal(size=299), 50]
    with pytest.warns(jaxem.DegenerateFitWarning, match="state 1 has collapsed"):
        fit = jaxem.fit(MODEL, x, lengths=LENGTHS, init=START | {"mean": [0.0, 49.0]})
    np.testing.assert_allclose(fit.params["transitions"].sum(axis=1), 1)
    assert np.flatnonzero(fit.predict(x, lengths=LENGTHS)).tolist() == [299]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 1e-6)])
def test_a_glitch_does_not_strand_a_one_way_chain(dtype, rtol):
    x = (np.repeat([0.0, 30.0], 10_000) + np.random.default_rng(0).normal(size=20_000)).astype(
        dtype
    )
    x[100] = 60
    init = {"initial": [1, 0], "transitions": np.array([[0.9999, 0.0001], [0, 1]])}
    init |= {"mean": [0.0, 30.0], "variance": [1.0, 1.0]}
    fit = steps(MODEL, x, init, 1)
    assert fit.history[0] == pytest.approx(log_likelihood(init, [x]), rel=rtol)
    assert fit.params["transitions"][1, 0] == fit.params["initial"][1] == 0
    assert fit.params["transitions"][0, 1] == pytest.approx(1e-4, rel=1e-4)
    assert fit.params["mean"][0, 0] == pytest.approx(x[:10_000].mean(dtype=float), abs=1e-6)
    assert fit.n_params == 5


@pytest.mark.slow
def test_a_million_steps_in_float32():
    x, z = series(10**6)
    fit = jaxem.fit(MODEL, x.astype(np.float32) + 1000)
    assert fit.converged
    np.testing.assert_allclose(np.sort(fit.params["mean"].ravel()), [1000, 1002.5], atol=0.01)
    np.testing.assert_allclose(np.diag(fit.params["transitions"]), 0.95, atol=0.002)
    assert agreement(fit.predict(x + 1000), z) > 0.97


@pytest.mark.slow
def test_a_long_sequence_loses_no_digits_to_its_float32_sums():
    x, model = series(10**6 + 7)[0].astype(np.float32), HMM(Gaussian(), 2)
    start = jaxem.fit(model, x[:2000], n_init=1).params
    narrow, exact = (
        jaxem.fit(model, x, init=start, max_iter=1, algorithm="em", dtype=dtype, warn=False).params
        for dtype in (np.float32, np.float64)
    )
    for name, tolerance in {"transitions": 1e-6, "mean": 1e-5, "covariance": 2e-5}.items():
        np.testing.assert_allclose(narrow[name], exact[name], rtol=0, atol=tolerance)


@pytest.mark.slow
def test_a_left_to_right_chain_is_found_and_keeps_its_zeros():
    rng = np.random.default_rng(0)
    z = [np.repeat([0, 1, 2, 3], rng.integers(5, 20, 4)) for _ in range(8)]
    x = [np.array([3.0, -2.0, 3.0, 0.5])[s] + 0.5 * rng.normal(size=len(s)) for s in z]
    allowed = np.eye(4, dtype=bool) | np.eye(4, k=1, dtype=bool)
    model = HMM(Gaussian("diag"), 4, allowed=allowed, fixed={"initial": [1, 0, 0, 0]})
    fit = jaxem.fit(model, x)
    assert np.mean(np.concatenate(fit.predict(x), axis=None) == np.concatenate(z)) > 0.99
    assert ((fit.params["transitions"] > 0) == allowed).all()
    assert fit.n_params == 3 + 8


@pytest.mark.slow
def test_a_log_density_with_missing_steps_reaches_the_closed_form():
    x = series()[0]
    x[::9] = np.nan
    exact = jaxem.fit(MODEL, x, lengths=LENGTHS, init=START)
    fit = jaxem.fit(HMM(Normal(), 2), x, lengths=LENGTHS, n_init=2)
    assert fit.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-5)
    with pytest.raises(ValueError, match="column 1 is NaN in row 2, and Laplace needs all"):
        jaxem.fit(HMM(Laplace(), 2), [[0, 1], [np.nan, np.nan], [2, np.nan], [3, 4]], lengths=[4])


@pytest.mark.slow
def test_gaussian_mixture_emissions_equal_a_chain_over_pairs():
    z, rng = path(300), np.random.default_rng(1)
    x = 5 * z + 10 * rng.integers(2, size=300) + rng.normal(size=300)
    fit = jaxem.fit(HMM(jaxem.GMM(2, "diag"), 2), x, lengths=LENGTHS)
    np.testing.assert_allclose(np.sort(fit.params["mean"][..., 0]).sum(0), [5, 25], atol=1)
    assert agreement(fit.predict(x, lengths=LENGTHS), z) > 0.98
    mixing = fit.params["mixing"].ravel()
    pairs = fit.params | {"initial": fit.params["initial"].repeat(2) * mixing}
    pairs["transitions"] = np.kron(fit.params["transitions"], np.ones((2, 2))) * mixing
    assert fit.log_likelihood == pytest.approx(log_likelihood(pairs, split(x)), rel=1e-12)
    assert fit.n_params == 3 + 2 + 8
    init = {name: fit.params[name] for name in ("initial", "transitions")}
    init["loc"] = fit.params["mean"] + 0.5
    numerical = jaxem.fit(HMM(jaxem.Mixture(Normal(), 2), 2), x, lengths=LENGTHS, init=init)
    assert numerical.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-4)


@pytest.mark.slow
def test_a_symbol_that_was_never_seen_has_no_path():
    x = np.random.default_rng(0).choice([0, 1, 3], size=300)
    fit = jaxem.fit(HMM(Categorical(4), 2), x, n_init=1, tol=1e-4)
    with pytest.raises(ValueError, match="row 1 has probability 0"):
        fit.predict([0, 2, 1])
    assert len(fit.predict([0, np.nan, 1])) == 3


@pytest.mark.slow
def test_check_model_passes_and_catches_a_wrong_count():
    class Backwards(HMM):
        def statistics(self, params, batch, q):
            counts = super().statistics(params, batch, q)
            return counts._replace(initial=q.probs[0] * batch.weights[0])

    x = series()[0]
    jaxem.testing.check_model(MODEL, x, lengths=LENGTHS)
    with pytest.raises(jaxem.testing.ModelCheckError) as caught:
        jaxem.testing.check_model(Backwards(Gaussian("diag"), 2), x, lengths=LENGTHS)
    assert "adds" in caught.value.failures


@pytest.mark.slow
def test_standard_errors_invert_the_hessian():
    x = series(120)[0]
    model = HMM(Gaussian("diag"), 2, fixed={"initial": [0.5, 0.5], "variance": 1.0})
    fit = jaxem.fit(model, x, init=START)
    errors = jaxem.standard_errors(fit, x)

    def value(u):
        moves = np.array([[1 - u[0], u[0]], [u[1], 1 - u[1]]])
        return log_likelihood(fit.params | {"transitions": moves, "mean": u[2:]}, [x])

    u, h = np.r_[fit.params["transitions"][[0, 1], [1, 0]], fit.params["mean"].ravel()], 1e-4
    hessian = [
        [
            value(u + a + b) - value(u + a - b) - value(u - a + b) + value(u - a - b)
            for a in h * np.eye(4)
        ]
        for b in h * np.eye(4)
    ]
    expected = np.sqrt(np.diag(np.linalg.inv(hessian)) * -4 * h**2)
    found = np.r_[errors["transitions"][:, 0], errors["mean"].ravel()]
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert not errors["initial"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed": np.ones((3, 3))}, "allowed must be a 2×2"),
        ({"allowed": [[1, 1], [0, 0]]}, "no move from state 1"),
        ({"allowed": np.eye(2), "fixed": {"transitions": STICKY}}, "allowed rules out"),
        ({"fixed": {"transitions": [[0.5, 0.5], [1.2, np.nan]]}}, "row 1 of fixed"),
        ({"fixed": {"initial": [1, 0, 0]}}, r"needs \(2,\)"),
    ],
)
def test_a_bad_chain_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        HMM(Poisson(), 2, **options)


def test_only_a_plain_mixture_is_an_emission():
    with pytest.raises(TypeError, match="cannot be a state's distribution"):
        HMM(jaxem.KMeans(2), 2)
    with pytest.raises(ValueError, match="to the outer model"):
        HMM(jaxem.GMM(2, temperature=2), 2)


@pytest.mark.slow
def test_more_states_than_symbols():
    fit = jaxem.fit(HMM(Categorical(2), 3), np.tile([0, 0, 1], 100))
    assert fit.log_likelihood == pytest.approx(0, abs=1e-6)


def test_a_missing_step_is_imputed_from_its_neighbours(fitted):
    fit, x = fitted[0], fitted[1].copy()
    x[20:23] = np.nan
    expected = fit.posterior(x, lengths=LENGTHS)[20:23] @ fit.params["mean"].ravel()
    np.testing.assert_allclose(fit.impute(x, lengths=LENGTHS)[20:23], expected)


@pytest.mark.slow
def test_robust_errors_go_by_whole_sequences():
    """Each sequence repeats one value, so its 8 rows say no more than one of them."""
    values = np.random.default_rng(0).normal(size=40)
    x = np.repeat(values, 8).reshape(40, 8, 1)
    fit = jaxem.fit(HMM(Gaussian("diag"), 1), x)
    for method, rtol in (("sandwich", 1e-6), ("bootstrap", 0.2)):
        errors = jaxem.standard_errors(fit, x, method=method, n_boot=100)
        np.testing.assert_allclose(errors["mean"], values.std() / np.sqrt(40), rtol=rtol)
    with pytest.raises(ValueError, match="needs at least 10, but the data has 5"):
        jaxem.standard_errors(jaxem.fit(fit.model, x[:5]), x[:5], method="bootstrap")
