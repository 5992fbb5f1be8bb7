"""Choosing among models."""

import numpy as np
import pandas as pd
import pytest
from helpers import count_compilations, groups, log_likelihood

import jaxem
from jaxem.families.covariance import CODES

ONE_TO_THREE = [jaxem.GMM(k) for k in (1, 2, 3)]


@pytest.mark.parametrize(("name", "n_columns"), [("faithful", 2), ("iris", 4)])
def test_the_full_sweep_is_no_worse_than_mclust(name, n_columns, references, load):
    x, models = (
        load(f"{name}.csv", n_columns),
        [jaxem.GMM(k, c) for c in CODES for k in range(1, 10)],
    )
    with count_compilations() as found:
        selection = jaxem.select(models, x, progress=False)
    best, expected = selection.best, references["mclust_default"][name]
    assert len(found) <= 8
    assert best.converged and not best.degenerate
    assert best.bic <= -expected["bic"] + 1e-6
    assert len(str(selection).splitlines()) == 13
    for model, fit in zip(models, selection.fits, strict=True):
        assert (fit.model.n_components, fit.model.covariance) == (
            model.n_components,
            model.covariance,
        )
        if model.n_components == 1 or not fit.degenerate:
            assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, x))
    for code in CODES:
        two = selection.fits[9 * CODES.index(code) + 1]
        assert two.bic <= -expected["bic_table"][code][1] + 0.02


@pytest.mark.parametrize("criterion", ["bic", "icl", "cv"])
def test_each_criterion_finds_two_groups(criterion):
    selection = jaxem.select(ONE_TO_THREE, groups(gap=6.0, n=300)[0], criterion, n_init=4)
    assert selection.best.model.n_components == 2
    frame = selection.table.to_frame()
    assert frame.equals(pd.DataFrame(selection.table)) and frame[criterion].argmin() == 1


def test_aic_penalises_less_than_bic(faithful):
    chosen = [
        jaxem.select(ONE_TO_THREE, faithful, c).best.model.n_components for c in ("aic", "bic")
    ]
    assert chosen == [3, 2]


def test_cross_validation_deals_a_frequency_table_as_rows():
    x = np.round(4 * np.random.default_rng(0).normal(size=3000))
    values, counts = np.unique(x, return_counts=True)
    selection = jaxem.select([jaxem.GMM(1)], values, "cv", weights=counts)
    assert selection.table["cv"][0] == pytest.approx(selection.best.aic, abs=10)


def test_spikes_on_rounded_values_do_not_win():
    x = np.round(1.5 * np.random.default_rng(1).normal(size=600))
    selection = jaxem.select([jaxem.GMM(k) for k in (1, 2, 4, 6, 8, 50)], x, n_init=16)
    assert selection.best.model.n_components == 1
    assert selection.fits[-1] is None and np.isnan(selection.table["bic"][-1])


def test_the_elbow_is_at_the_true_number_of_clusters():
    x = groups(gap=0.0)[0] + np.array([[0, 0], [10, 0], [0, 25]])[np.arange(272) % 3]
    selection = jaxem.select([jaxem.KMeans(k) for k in (1, 2, 3, 4, 6)], x, "elbow", n_init=4)
    assert selection.best.model.n_clusters == 3
    with pytest.raises(ValueError, match="needs k-means"):
        jaxem.select(ONE_TO_THREE, x, "elbow", n_init=1)


def test_the_bootstrap_rejects_only_a_false_null():
    x = groups(gap=5.0, seed=1)[0]
    selection = jaxem.select(ONE_TO_THREE, x, "lrt", n_boot=19, progress=False)
    assert selection.best.model.n_components == 2
    assert selection.table["p_value"][1] == 1 / 20 < selection.table["p_value"][2]
    test = jaxem.likelihood_ratio_test(*ONE_TO_THREE[:2], x, n_boot=19, progress=False)
    gain = selection.fits[1].log_likelihood - selection.fits[0].log_likelihood
    assert test.statistic == pytest.approx(2 * gain, abs=0.01)
    # Under the null the statistic is a little larger than χ² with the 6 extra parameters.
    assert 5 < test.replicates.mean() < 20
