"""Factor analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxem.core.arguments import one_of
from jaxem.core.data import Dataset
from jaxem.core.model import Params, Start
from jaxem.families import factors
from jaxem.models.linear import LinearGaussian
from jaxem.models.rotation import arranged, quartimax, unrotated, varimax
from jaxem.models.spectrum import SPARE_AXES, Rows, leading_eigenpairs

ROTATIONS = {"varimax": varimax, "quartimax": quartimax}

# Beyond this many columns, the eigenvectors in a step of the profile cost more than EM's passes.
_MOST_PROFILED, _MOST_RESTARTED = 256, 64
_SAME_OPTIMUM = 1e-5
_MOST_SUBSPACE_STEPS, _SETTLED = 12, 1e-4


class FactorAnalysis(LinearGaussian):
    """x ~ N(μ, WWᵀ + Ψ) with a diagonal Ψ, fitted by EM. NaN cells are missing at random.

    The parameters are "mean" (D), "loadings" (D×q) and "noise_variance" (D), in the data's units.
    From them come "uniqueness", the share of each column's variance that is noise, and each
    factor's "explained_variance" and "explained_variance_ratio".

    Args:
        n_components: q, the number of factors.
        rotation: "varimax" or "quartimax", with Kaiser's normalisation; or None, which leaves
            WᵀΨ⁻¹W diagonal.
        floor: The least noise in each column, as a share of its squared spread.
    """

    is_spherical = False

    def __init__(
        self,
        n_components: int,
        *,
        rotation: str | None = None,
        floor: float = factors.DEFAULT_FLOOR,
    ) -> None:
        super().__init__(n_components, floor=floor)
        self.rotation = None if rotation is None else one_of("rotation", rotation, ROTATIONS)

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """Near an optimum for the correlations of the rows at hand."""
        sd = _deviations(data)
        rows = Rows(data, scale=sd)
        if data.n_columns <= _MOST_PROFILED:
            profile = _Profile(rows.covariance(), self.n_factors, self._floors / sd**2)
            return _start(rows.mean, sd, *profile.optimum(profile.usual_start())[1:])
        loadings, noise = _by_subspace(rows, self.n_factors, self._floors / sd**2, rng)
        return _start(rows.mean, sd, loadings, noise)

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> Sequence[Start]:
        """The best other optima that random values of Ψ lead to. Too many factors make several."""
        if data.n_columns > _MOST_RESTARTED:
            return []
        summary, sd = data.summary, _deviations(data)
        profile = _Profile(
            summary.covariance / np.outer(sd, sd), self.n_factors, self._floors / sd**2
        )
        found = [profile.optimum(profile.usual_start())]
        for _ in range(n):
            new = profile.optimum(rng.uniform(0.02, 1, data.n_columns))
            if all(abs(new[0] - old[0]) > _SAME_OPTIMUM for old in found):
                found.append(new)
        return [_start(summary.mean, sd, *optimum[1:]) for optimum in found[1:]]

    def conclude(self, params: Params, mean_evidence: Any) -> Params:
        """θ with its loadings rotated, ordered and signed, and the shares of variance."""
        noise = params["noise_variance"]
        loadings = unrotated(params["loadings"], noise)
        if self.rotation:
            rotated = ROTATIONS[self.rotation](loadings)
            loadings = arranged(loadings.__array_namespace__().asarray(rotated), noise)
        explained, variance = (loadings**2).sum(axis=0), (loadings**2).sum(axis=1) + noise
        return params | {
            "loadings": loadings,
            "uniqueness": noise / variance,
            "explained_variance": explained,
            "explained_variance_ratio": explained / variance.sum(),
        }

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The loadings, then the noise."""
        names = ("loadings", "uniqueness", "noise_variance", "mean")
        return {name: params[name] for name in names if name in params}

    def _options(self) -> list[str]:
        return [f"rotation={self.rotation!r}"] * bool(self.rotation) + super()._options()


class _Profile:
    """The likelihood of a correlation matrix R as a function of Ψ alone (Jöreskog, 1967).

    EM crawls where a uniqueness tends to 0, and a quasi-Newton method in log Ψ does not.
    """

    def __init__(self, correlation: np.ndarray, n_factors: int, floors: np.ndarray) -> None:
        self.correlation, self.n_factors = correlation, n_factors
        self.bounds = np.log([floors, np.maximum(correlation.diagonal(), floors)])

    def usual_start(self) -> Float[np.ndarray, " column"]:
        """A little under the share of each column that the others do not predict."""
        size = len(self.correlation)
        precision = np.linalg.inv(self.correlation + 1e-3 * np.eye(size))
        return (1 - self.n_factors / (2 * size)) / precision.diagonal()

    def loadings(self, noise: np.ndarray) -> tuple[np.ndarray, Float[np.ndarray, "column factor"]]:
        """The leading eigenvalues Λ of Ψ^-½RΨ^-½, and the best Ψ^-½W, which is U(Λ - I)^½."""
        scaled = self.correlation / np.sqrt(np.outer(noise, noise))
        values, vectors = leading_eigenpairs(scaled, self.n_factors)
        values = np.maximum(values, 1)
        return values, vectors.T * np.sqrt(values - 1)

    def deviance(self, log_noise: np.ndarray) -> tuple[float, np.ndarray]:
        """log |Σ| + tr(Σ⁻¹R) at the best W, and its gradient, diag(Σ - R) / Ψ."""
        values, loadings = self.loadings(noise := np.exp(log_noise))
        ratios = self.correlation.diagonal() / noise
        deviance = (log_noise + ratios).sum() + (np.log(values) - values + 1).sum()
        return deviance, 1 + (loadings**2).sum(axis=1) - ratios

    def optimum(self, noise: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The deviance, W and Ψ at the optimum that this Ψ leads to."""
        from scipy.optimize import minimize

        found = minimize(
            self.deviance,
            np.clip(np.log(noise), *self.bounds),
            method="L-BFGS-B",
            jac=True,
            bounds=self.bounds.T,
            options={"ftol": 1e-14, "gtol": 1e-8, "maxfun": 500, "maxcor": 20},
        )
        noise = np.exp(found.x)
        return found.fun, np.sqrt(noise)[:, None] * self.loadings(noise)[1], noise


def _by_subspace(
    rows: Rows, n_factors: int, floors: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """W and Ψ for many columns: power steps on Ψ^-½RΨ^-½, each followed by Ψ = diag(R - WWᵀ)."""
    rows.centre()
    rows.hold()
    noise = np.maximum(rows.columns, floors)
    span = rng.normal(size=(min(n_factors + SPARE_AXES, len(noise)), len(noise)))
    for _ in range(_MOST_SUBSPACE_STEPS):
        sd, before = np.sqrt(noise), noise
        basis = np.linalg.qr((span / sd).T)[0].T / sd
        images = rows.times_covariance(basis)
        values, turn = leading_eigenpairs(basis @ images.T, len(basis))
        span, values = turn @ images, np.maximum(values[:n_factors], 1)
        # EM cannot revive a factor that is exactly 0.
        loadings = span[:n_factors].T * np.sqrt(np.maximum(values - 1, 1e-3)) / values
        noise = np.maximum(rows.columns - (loadings**2).sum(axis=1), floors)
        if np.abs(noise / before - 1).max() < _SETTLED:
            break
    return loadings, noise


def _deviations(data: Dataset) -> np.ndarray:
    """Each column's standard deviation. A constant column has its borrowed spread."""
    variance = data.summary.variance
    return np.where(variance > 0, np.sqrt(variance), data.summary.spread)


def _start(mean: np.ndarray, sd: np.ndarray, loadings: np.ndarray, noise: np.ndarray) -> Start:
    """θ in the data's units, from W and Ψ for standardised columns."""
    params = {"mean": mean, "loadings": sd[:, None] * loadings, "noise_variance": sd**2 * noise}
    return Start(params)
