"""The samples on which starts compete."""

import numpy as np
import pytest

from jaxem.core.reading import read
from jaxem.fitting import subsample


def test_a_sample_of_sequences_holds_a_short_regime_that_is_badly_explained():
    rng, n = np.random.default_rng(0), 200_000
    data, evidence = read(np.arange(n), lengths=[n - 50, 50]), -rng.exponential(size=n)
    evidence[31_000:31_200] -= 20
    chances = subsample.importance(data, np.zeros(n, int), evidence)
    for sample in subsample.by_priority(data, chances, 4096, 2, rng):
        assert np.isin(np.arange(31_040, 31_168), sample.x).all()
        assert sample.total_weight == pytest.approx(n, rel=0.3)
        for run in np.split(np.arange(len(sample)), sample.ends[:-1]):
            assert (np.diff(sample.x[run, 0]) == 1).all()
            assert np.ptp(sample.weights[run]) == 0
