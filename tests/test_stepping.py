"""Stepping shows the engine's own iterations, and the bound behaves as the theory says."""

import itertools

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import jaxem
from jaxem import plot

START = {"mean": [[2.0], [3.0]], "covariance": [[[1.0]], [[1.0]]]}


def log_joint(params, x):
    sd = np.sqrt(params["covariance"][:, 0, 0])
    return np.log(params["weights"]) + stats.norm.logpdf(x[:, None], params["mean"][:, 0], sd)


@pytest.fixture(scope="module")
def x(faithful):
    return faithful[:, 0]


def test_each_half_step_matches_the_textbook(x):
    weights = np.random.default_rng(0).integers(0, 3, len(x))
    halves = list(jaxem.steps(jaxem.GMM(2), x, weights=weights, init=START, max_iter=4))
    assert "".join(half.kind for half in halves) == "EMEMEMEME"
    assert [half.iteration for half in halves] == [0, 1, 1, 2, 2, 3, 3, 4, 4]
    for half in halves:
        joint = log_joint(half.params, x)
        posterior = special.softmax(joint, axis=1)
        if half.kind == "E":
            q = posterior
        else:
            r = q * weights[:, None]
            np.testing.assert_allclose(half.params["mean"][:, 0], x @ r / r.sum(axis=0))
        np.testing.assert_allclose(half.q.probs[weights > 0], q[weights > 0], atol=1e-12)
        assert half.log_likelihood == pytest.approx(weights @ special.logsumexp(joint, axis=1))
        assert half.bound == pytest.approx(weights @ (q * joint + special.entr(q)).sum(axis=1))
        kl = weights @ special.rel_entr(q, posterior).sum(axis=1)
        assert half.gap == pytest.approx(kl, abs=1e-9)


def test_the_last_step_is_the_fit(x):
    halves = list(jaxem.steps(jaxem.GMM(2), x, init=START))
    fit = jaxem.fit(jaxem.GMM(2), x, init=START, algorithm="em")
    assert halves[-1].fit.converged and not halves[2].fit.converged
    np.testing.assert_array_equal(halves[-1].fit.history, fit.history)
    np.testing.assert_array_equal(halves[4].fit.history, fit.history[:3])
    np.testing.assert_array_equal([half.objective for half in halves[::2]], fit.history)
    jax.tree.map(np.testing.assert_array_equal, halves[-1].params, fit.params)


@pytest.mark.parametrize(
    "model",
    [
        jaxem.KMeans(3),
        jaxem.GMM(2, "diag", temperature=2.0, prior=True),
        pytest.param(jaxem.KDE(), marks=pytest.mark.slow),
        pytest.param(jaxem.Mixture(jaxem.families.StudentT(), 2), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_the_bound_climbs_and_an_e_step_closes_the_gap(model, faithful):
    halves = list(jaxem.steps(model, faithful, max_iter=3))
    assert halves[-1].bound > halves[0].bound
    assert (np.diff([half.bound for half in halves]) > -1e-8).all()
    for half in halves:
        assert half.bound + half.gap == pytest.approx(half.objective)
        assert half.gap > -1e-8 and (half.kind == "M" or half.gap < 1e-8)
        assert half.q.mode().shape == (len(faithful),)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "lengths"),
    [(jaxem.HMM(jaxem.families.Gaussian(), 2), [70, 202]), (jaxem.PPCA(1), None)],
)
def test_a_steps_own_parts_give_its_bound(model, lengths, faithful):
    x = faithful.copy()
    x[::7, 1] = np.nan
    first, half, _ = jaxem.steps(model, x, lengths=lengths, max_iter=1)
    terms = jaxem.elbo(model, half.params, x, half.q, lengths=lengths)
    assert first.bound < half.bound < half.objective
    assert (terms.value, terms.objective) == pytest.approx((half.bound, half.objective), rel=1e-10)
    if lengths:
        assert jaxem.elbo(model, half.params, [x[:70], x[70:]]).value == pytest.approx(
            half.objective
        )


@pytest.mark.slow
def test_a_stream_is_stepped_and_drawn_on_all_its_rows(monkeypatch):
    monkeypatch.setattr("jaxem.core.outline.STAND_IN_CELLS", 1000)
    x = np.random.default_rng(0).normal([2, 5], size=(40_000, 2)).ravel()

    def batches():
        return iter(np.array_split(x, 7))

    *_, half, last = jaxem.steps(jaxem.GMM(2), batches, init=[2.0, 3.0], max_iter=1)
    expected = special.logsumexp(log_joint(half.params, x), axis=1).sum()
    assert half.bound < half.objective == pytest.approx(expected) == last.bound
    assert half.q.probs.shape == (len(x), 2)
    ax = plot.fit(last.fit, batches, ax=Figure().subplots())
    heights, edges, _ = ax.patches[0].get_data()
    np.testing.assert_allclose(heights * np.diff(edges), np.histogram(x, edges)[0] / len(x))


def test_the_check_is_on(x):
    class Overshoots(jaxem.GMM):
        def m_step(self, params, stats):
            new = super().m_step(params, stats)
            return new | {"mean": params["mean"] + 10 * (new["mean"] - params["mean"])}

    halves = jaxem.steps(Overshoots(2), x, init=START)
    assert next(halves).kind == "E"
    with pytest.raises(jaxem.MonotonicityError, match="M-step is at fault"):
        next(halves)


def test_bad_input_is_refused_at_the_call_and_no_setting_leaks(x):
    with pytest.raises(ValueError, match="infinite in row 1"):
        jaxem.steps(jaxem.GMM(2), [1, np.inf, 3])
    before = jax.config.jax_enable_x64
    for _ in itertools.islice(jaxem.steps(jaxem.GMM(2), x, init=START), 3):
        assert jax.config.jax_enable_x64 == before
