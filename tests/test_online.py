"""Online EM against a textbook implementation, and against batch EM on awkward data."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, count_compilations, log_joint, log_likelihood
from jax.scipy.stats import laplace
from scipy.special import softmax

import jaxem
from jaxem import Online
from jaxem.constraints import positive, real
from jaxem.core.reading import read
from jaxem.engine.online import FORGOTTEN
from jaxem.fitting import batches

SIZE = 256
CENTRES = np.array([[0.0, 0.0], [4.0, 1.0], [-1.0, 5.0]])
START = {
    "weights": np.full(3, 1 / 3),
    "mean": CENTRES + 1,
    "covariance": np.tile(3 * np.eye(2), (3, 1, 1)),
}


def draw(n, shares=(0.5, 0.3, 0.2), centres=CENTRES, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.choice(len(shares), n, p=shares)
    return centres[z] + rng.normal(size=(n, 2)) * (1 + z[:, None] / 4), z


def fed(model, x, size=SIZE, **options):
    online = Online(model, **{"warm_up": 0, **options})
    for start in range(0, len(x), size):
        online.update(x[start : start + size])
    return online


def textbook(params, x, decay, renew=False):
    """Cappé and Moulines, on raw moments. `renew` drops the batches that are all but forgotten."""
    old = young = [0, 0, 0]
    for k, rows in enumerate(x.reshape(-1, SIZE, 2), start=1):
        r, rate = softmax(log_joint(params, rows), axis=1) / SIZE, k**-decay
        new = [r.sum(axis=0), r.T @ rows, np.einsum("nk,ni,nj->kij", r, rows, rows)]
        keep = (1 - rate) / (np.sum(old[0]) or 1)
        old, young = (
            [keep * a + rate * b for a, b in zip(s, new, strict=True)] for s in (old, young)
        )
        if renew and (young[0] >= (1 - FORGOTTEN) * old[0]).all():
            old, young = young, [0, 0, 0]
        mean = old[1] / old[0][:, None]
        covariance = old[2] / old[0][:, None, None] - mean[:, :, None] * mean[:, None]
        params = {"weights": old[0] / old[0].sum(), "mean": mean, "covariance": covariance}
    return params


@pytest.mark.parametrize("decay", [0.6, 1.0])
def test_steps_are_the_textbooks(decay):
    x = draw(80 * SIZE)[0]
    early = fed(jaxem.GMM(3), x[: 5 * SIZE], init=START, decay=decay)
    assert_trees_close(early.params, textbook(START, x[: 5 * SIZE], decay), atol=1e-11)
    late = fed(jaxem.GMM(3), x, init=START, decay=decay).params
    assert_trees_close(late, textbook(START, x, decay, renew=True), atol=1e-10)
    assert_trees_close(late, textbook(START, x, decay), atol=0.03)


def test_kmeans_is_sculleys():
    x, centres, counts = draw(40 * SIZE)[0], CENTRES + 1, np.zeros(3)
    online = fed(jaxem.KMeans(3), x, init=centres.copy(), decay=1)
    for rows in x.reshape(-1, SIZE, 2):
        for row, k in zip(rows, ((rows[:, None] - centres) ** 2).sum(2).argmin(1), strict=True):
            counts[k] += 1
            centres[k] += (row - centres[k]) / counts[k]
    np.testing.assert_allclose(online.params["mean"], centres, atol=1e-12)
    inertia = ((x[:SIZE, None] - centres) ** 2).sum(axis=2).min(axis=1).sum()
    assert online.result(x[:SIZE]).inertia == pytest.approx(inertia)


def test_an_empty_cluster_keeps_its_centre_and_is_reported():
    x, centres = draw(SIZE)[0], np.array([[0, 0], [4, 1], [99, 99.0]])
    fit = fed(jaxem.KMeans(3), x, init=centres).result(x)
    assert fit.flaws == ("component 2 is empty",) and (fit.params["mean"][2] == 99).all()


def test_a_result_says_what_it_is():
    x = draw(9 * SIZE)[0]
    fit = fed(jaxem.GMM(3), x[SIZE:], init=START).result(x[:SIZE])
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, x[:SIZE]), rel=1e-12)
    assert fit.history[0] == pytest.approx(log_likelihood(START, x[SIZE : 2 * SIZE]), rel=1e-12)
    assert (fit.n_iter, len(fit.history), fit.n_observations) == (8, 9, SIZE)
    assert "not monotone" in str(fit) and not (fit.converged or fit.monotone)


def test_a_pickle_goes_on_alike_and_compiles_nothing():
    x = draw(12 * SIZE)[0]
    online = fed(jaxem.GMM(3), x[SIZE:], init=START)
    saved = pickle.dumps(online)
    assert len(saved) < x[:SIZE].nbytes
    with count_compilations() as compiled:
        a, b = (o.update(x[:SIZE]).params for o in (online, pickle.loads(saved)))
    assert not compiled
    assert_trees_close(a, b, rtol=0)


def test_weights_are_counts():
    x, weights = draw(4 * SIZE)[0].reshape(4, SIZE, 2), np.tile([0, 2], SIZE // 2)
    a, b = (Online(jaxem.GMM(3), init=START, warm_up=0) for _ in range(2))
    for rows in x:
        a.update(rows, weights=weights)
        b.update(np.repeat(rows, weights, axis=0))
    assert_trees_close(a.params, b.params, atol=1e-11)


def test_a_component_outlasts_a_long_absence():
    x, z = draw(120 * SIZE, (0.5, 0.4, 0.1), CENTRES * 6)
    without = x[z < 2][: 100 * SIZE]
    online = fed(jaxem.GMM(3), np.vstack([x[:SIZE], without]), init=START | {"mean": CENTRES * 6})
    assert 0 < online.params["weights"][2] < 1e-4
    for rows in x[SIZE : 20 * SIZE].reshape(-1, SIZE, 2):
        online.update(rows)
    assert online.params["weights"][2] > 0.05
    np.testing.assert_allclose(online.params["covariance"][2], 2.25 * np.eye(2), atol=0.5)


def test_float32_keeps_the_variance_of_a_cluster_far_from_its_start():
    x = (draw(60 * SIZE, centres=CENTRES * 3000)[0] + 1e4).astype(np.float32)
    start = START | {"mean": CENTRES * 3300 + 1e4, "covariance": START["covariance"] * 1e6}
    covariance = fed(jaxem.GMM(3), x, init=start).params["covariance"]
    np.testing.assert_allclose(covariance[:, 0, 0], [1, 1.25**2, 1.5**2], rtol=0.1)


def test_a_prior_weighs_against_all_the_data():
    x, z = draw(16 * SIZE, centres=CENTRES * 10)
    model, start = jaxem.GMM(3, concentration=1001), START | {"mean": CENTRES * 10}
    for options, n in [({}, len(x)), ({"n_observations": 1e5}, 1e5)]:
        expected = (np.bincount(z) / len(x) * n + 1000) / (n + 3000)
        found = fed(model, x, init=start, decay=1, **options).params["weights"]
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_the_warm_up_waits_for_every_component():
    x, z = draw(SIZE, centres=CENTRES * 30)
    online = Online(jaxem.GMM(3), init=START | {"mean": CENTRES * 30}, warm_up=8)
    buffer = np.empty((1, 2))
    for row in x[np.argsort(z, kind="stable")]:
        buffer[0] = row
        online.update(buffer)
    np.testing.assert_allclose(online.params["weights"], np.bincount(z) / len(x))


def test_a_bad_batch_changes_nothing():
    x = draw(SIZE)[0]
    online = fed(jaxem.GMM(3), x, init=START)
    before = pickle.dumps(online)
    for batch, options, message in [
        (x[0], {}, r"2 columns, but these rows have 1.*\[row\]"),
        (x * [1, np.inf], {}, "infinite in row 0"),
        (x, {"labels": np.full(SIZE, 3)}, "components are 0 to 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            online.update(batch, **options)
    assert pickle.dumps(online) == before


class Laplace(jaxem.Family):
    constraints = {"loc": real(), "scale": positive()}

    def log_prob(self, params, x):
        return laplace.logpdf(x, params["loc"], params["scale"]).sum()


class Uniform(jaxem.LatentVariableModel):
    """On (0, θ). The statistic is the largest row."""

    def init(self, key, batch):
        return batch.x.max()

    def e_step(self, params, batch):
        return jaxem.Categorical(jnp.where(batch.x <= params, -jnp.log(params), -jnp.inf))

    def statistics(self, params, batch, q):
        return jaxem.Largest(batch.x.max(), None)

    def m_step(self, params, stats):
        return stats.key

    def expected_log_joint(self, params, batch, q):
        return self.e_step(params, batch).log_evidence


def test_what_cannot_be_right_is_refused():
    for model in (jaxem.KDE(), jaxem.Histogram()):
        with pytest.raises(ValueError, match=f"{type(model).__name__} needs every row"):
            Online(model)
    with pytest.raises(ValueError, match="Uniform has one that merges by maximum"):
        fed(Uniform(), np.arange(1.0, 9), init=np.array(9.0))
    with pytest.raises(ValueError, match="decay"):
        Online(jaxem.GMM(2), decay=0.5)
    with pytest.raises(ValueError, match="call update"):
        Online(jaxem.GMM(2)).result([1.0])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["missing", "student_t", "log_density", "bayesian"])
def test_a_poor_start_reaches_the_batch_optimum(case):
    """In each, `statistics` does more with θ than centre on it."""
    x, rng = draw(200 * SIZE, centres=2 * CENTRES)[0], np.random.default_rng(1)
    model = {
        "missing": jaxem.GMM(3),
        "student_t": jaxem.Mixture(jaxem.families.StudentT(), 3),
        "log_density": jaxem.Mixture(Laplace(), 3),
        "bayesian": jaxem.BayesianGMM(3),
    }[case]
    if case == "missing":
        x[:, 1] = np.where(rng.random(len(x)) < 0.3, np.nan, x[:, 1] + x[:, 0])
    if case == "student_t":
        x = 2 * CENTRES[np.arange(len(x)) % 3] + rng.standard_t(4, x.shape)
    start = jaxem.fit(model, x[:SIZE], init=2 * CENTRES, tol=1e-3)
    best = jaxem.fit(model, x, init=start, tol=1e-6).log_likelihood
    assert best - start.log_prob(x).sum() > 0.02 * len(x)
    assert best - fed(model, x, init=start).result(x).log_likelihood < 0.005 * len(x)


def test_dealing_gives_every_row_once_and_every_batch_its_share():
    n = 10_007
    data = read(np.column_stack([np.arange(n) < 1000, np.arange(n) % 2]))
    dealt = list(batches.dealt(data, 1001, np.random.default_rng(0)))
    assert np.array_equal(np.sort(np.concatenate([b.index for b in dealt])), np.arange(n))
    assert all(b.x[:, 0].sum() == 100 and 400 < b.x[:, 1].sum() < 600 for b in dealt)


def test_dealing_keeps_sequences_whole():
    lengths = np.random.default_rng(0).integers(1, 30, 50)
    data = read(np.repeat(np.arange(50), lengths), lengths=lengths)
    dealt = batches.joined(list(batches.dealt(data, 100, np.random.default_rng(0))))
    order = dealt.x[dealt.ends - 1, 0]
    assert sorted(order) == list(range(50)) != list(order)
    assert np.array_equal(dealt.x[:, 0], np.repeat(order, lengths[order]))


def test_frames_are_matched_by_name():
    pd = pytest.importorskip("pandas")
    x = draw(2 * SIZE)[0]
    frame = pd.DataFrame(x, columns=["a", "b"])
    online = Online(jaxem.GMM(3), init=START, warm_up=0).update(frame[:SIZE])
    online.update(frame[SIZE:][["b", "a"]])
    assert_trees_close(online.params, fed(jaxem.GMM(3), x, init=START).params, rtol=0)
    assert online.density.names == ("a", "b")


def test_a_reservoir_is_uniform_and_loses_no_row():
    x = np.arange(50_000.0)[:, None]
    reservoir = batches.Reservoir(x[:2000], 2000, np.random.default_rng(0))
    passed = [reservoir.exchange(part) for part in np.split(x[2000:], 6)]
    assert np.array_equal(np.sort(np.vstack([*passed, reservoir.rows]), axis=0), x)
    counts = np.bincount(reservoir.rows[:, 0].astype(int) // 10_000)
    np.testing.assert_allclose(counts, 400, atol=60)
