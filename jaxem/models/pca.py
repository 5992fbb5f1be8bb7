"""Principal components: the probabilistic model, and the classical analysis that solves it."""

import numbers
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.linalg import eigh, outer
from jaxem.core.model import Params, Start
from jaxem.core.posteriors import Normal
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families import factors
from jaxem.models.linear import LinearGaussian
from jaxem.models.rotation import signs
from jaxem.models.spectrum import FAINTEST, NEGLIGIBLE, Each, Rows, Spectrum, count_for, decompose

_COARSE, _FINE = (float(np.finfo(dtype).eps) for dtype in (np.float32, np.float64))
_MOST_SCATTERED = 2048


class _Scatter(NamedTuple):
    """EM's sums, and Σ x̃x̃ᵀ for x̃ = (x - μ, 1), or a 1×1 zero if it is not kept."""

    sums: factors.Sums
    moments: Float[Array, "lifted lifted"]


class PPCA(LinearGaussian):
    """Probabilistic PCA (Tipping and Bishop, 1999): x ~ N(μ, WWᵀ + σ²I), fitted by EM.

    The parameters are "mean" (D), "loadings" (D×q, with orthogonal columns) and "noise_variance"
    (σ²). From them come "components" (q×D, orthonormal), "explained_variance" (divisor n - 1) and
    "explained_variance_ratio". NaN cells are treated as missing at random.

    Args:
        n_components: q, the length of the latent vector.
        floor: The least σ², as a share of the narrowest column's squared spread.
    """

    is_spherical = True

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """The closed form for the rows at hand, with any missing cells at their column's mean."""
        spectrum = decompose(Rows(data), self.count(len(data), data.n_columns))
        return Start(self.closed_form(spectrum))

    def closed_form(self, spectrum: Spectrum) -> Params:
        """σ² is the mean variance off the axes U, and W = U(Λ - σ²I)^½.

        With an axis for every column, the last serves as the noise, which is the same density.
        """
        mean, variances, axes, rest, _ = spectrum
        xp, n_left = axes.__array_namespace__(), len(mean) - len(axes)
        noise = xp.asarray(xp.maximum(rest / n_left if n_left else variances[-1], self._floors))
        loadings = axes.T * xp.sqrt(xp.maximum(variances - noise, 0))[None]
        return {"mean": mean, "loadings": loadings, "noise_variance": noise}

    def conclude(self, params: Params, mean_evidence: Any) -> Params:
        """θ turned to its principal axes, and the variance along them."""
        loadings, noise = params["loadings"], params["noise_variance"]
        axes, sizes, _ = loadings.__array_namespace__().linalg.svd(loadings, full_matrices=False)
        total = (sizes**2).sum() + len(loadings) * noise
        turned = params | {"loadings": axes * sizes[None]}
        return self._explained(turned, axes.T, sizes**2 + noise, total)

    def _explained(self, params: Params, axes: Any, variances: Any, total: Any) -> Params:
        flips, xp = signs(axes), axes.__array_namespace__()
        # Weights that total less than two rows are not counts, and n - 1 means nothing for them.
        divisor = xp.where(self._weight >= 2, self._weight - 1, self._weight)
        return params | {
            "loadings": params["loadings"] * flips[None],
            "components": axes * flips[:, None],
            "explained_variance": variances * (self._weight / divisor),
            "explained_variance_ratio": variances / total,
        }

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The variances, then the axes."""
        names = ("explained_variance", "explained_variance_ratio", "components", "noise_variance")
        return {name: params[name] for name in (*names, "mean") if name in params}


class PCA(PPCA):
    """Principal component analysis: by a direct decomposition, or by EM if cells are missing.

    The parameters are `PPCA`'s, as is the density, with "whitening" added: each component's
    1 / standard deviation, or 0 beyond the data's rank. `transform` projects onto the components.

    Args:
        n_components: How many to keep; or the share of the variance to keep, between 0 and 1; or
            None for all.
        whiten: Whether `transform` multiplies by "whitening", to give unit variances.
        floor: As for `PPCA`. It bears on the density, and on nothing else unless cells are missing.
    """

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        whiten: bool = False,
        floor: float = factors.DEFAULT_FLOOR,
    ) -> None:
        is_share = isinstance(n_components, numbers.Real) and not isinstance(
            n_components, numbers.Integral
        )
        wanted: Any = n_components
        if is_share and not 0 < wanted < 1:
            raise ValueError(
                f"n_components must be a whole number, or a share between 0 and 1, not {wanted!r}"
            )
        if not isinstance(whiten, bool | np.bool_):
            raise TypeError(f"whiten must be True or False, not {whiten!r}")
        is_counted = not is_share and wanted is not None
        super().__init__(wanted if is_counted else 1, floor=floor)
        self.n_factors = self.n_factors if is_counted else None
        self.share = float(wanted) if is_share else None
        self.whiten = bool(whiten)
        self._eps = _FINE

    @property
    def scored_apart(self) -> bool:
        """EM may fit more components than the share needs, and `conclude` then drops some."""
        return self.share is not None

    def count(self, n_rows: int, n_columns: int) -> int:
        """As many as were asked for, or else as many as there can be."""
        return self.n_factors or min(n_rows, n_columns)

    def validate_for_fit(self, data: Dataset) -> None:
        """How many components a share needs is not known yet."""
        is_unknown = self.share is not None and self.n_factors is None
        PPCA.validate_for_fit(self.replace(n_factors=1) if is_unknown else self, data)

    def adapt(self, summary: Summary) -> Self:
        """Note how finely the cells are rounded, which bears on the rank."""
        return super().adapt(summary).replace(_eps=_COARSE if summary.is_float32 else _FINE)

    def solve(self, data: Dataset, each: Each) -> tuple[Params, float] | None:
        """The eigenvectors of the covariance, unless cells are missing."""
        if data.missing:
            return None
        spectrum = decompose(Rows(data, each), self.share or self.count(len(data), data.n_columns))
        mean, variances, axes, _, columns = spectrum
        spectrum = spectrum.definite(variances <= _rounding(axes, mean, columns, _FINE))
        params = self.closed_form(spectrum)
        noise, n_left = params["noise_variance"], data.n_columns - len(variances)
        # -2·log L / n = log |2πΣ| + tr(Σ⁻¹S), where Σ and S share their eigenvectors.
        fitted = np.maximum(variances, noise)
        deviance = (np.log(2 * np.pi * fitted) + variances / fitted).sum()
        deviance += n_left * np.log(2 * np.pi * noise) + spectrum.rest / noise
        params = self._explained(params, spectrum.axes, variances, columns.sum())
        eps = _COARSE if data.x.dtype == np.float32 else _FINE
        params = _with_whitening(params, _rounding(spectrum.axes, mean, columns, eps))
        return params, -data.total_weight * float(deviance) / 2

    def statistics(self, params: Params, batch: Batch, q: Normal) -> Any:
        """`PPCA`'s, and the scatter about μ if the rows are complete and short enough."""
        sums = super().statistics(params, batch, q)
        if batch.missing or batch.centred.shape[1] > _MOST_SCATTERED:
            return _Scatter(sums, jnp.zeros((1, 1), wide()))
        gaps = batch.centred.astype(wide()) - (params["mean"] - batch.origin)[None]
        lifted = jnp.pad(gaps, [(0, 0), (0, 1)], constant_values=1)
        return _Scatter(sums, (batch.weights.astype(wide())[:, None] * lifted).T @ lifted)

    def m_step(self, params: Params, stats: Any) -> Params:
        """`PPCA`'s."""
        return super().m_step(params, stats.sums)

    def maximise(self, params: Params, stats: Any) -> Params:
        """The closed form, where the scatter has the rows and the digits for it; or EM's step.

        So PCA is exact in one pass where `solve` cannot read the rows, as on several hosts.
        """
        step = factors.restandardised(self.m_step(params, stats), stats.sums)
        if len(stats.moments) > 1:
            moments, k = stats.moments / stats.moments[-1, -1], step["loadings"].shape[1]
            shift = moments[-1, :-1]
            values, vectors = eigh(moments[:-1, :-1] - outer(shift))
            parts: Any = (values[::-1][:k], vectors.T[::-1][:k], values[:-k].sum(), None)
            best = self.closed_form(Spectrum(params["mean"] + shift, *parts))
            is_exact = best["noise_variance"] > FAINTEST * (values[-1] + shift @ shift)
            step |= {name: jnp.where(is_exact, best[name], step[name]) for name in best}
        return self._refreshed(step)

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """For a share, enough components to be sure of it: filling cells flattens the spectrum."""
        if self.share is None or self.n_factors:
            return super().first_start(data, rng)
        count = len(decompose(Rows(data), self.share).variances) + 1
        model = self.replace(n_factors=min(count, len(data), data.n_columns))
        model.validate_for_fit(data)
        return model.first_start(data, rng)

    def conclude(self, params: Params, mean_evidence: Any) -> Params:
        """`PPCA`'s, with only the components that the share needs."""
        params = super().conclude(params, mean_evidence)
        # Where shapes must be static, under `run`, the start sets the count.
        if self.share is not None and isinstance(params["components"], np.ndarray):
            ratios, loadings = params["explained_variance_ratio"], params["loadings"]
            kept, dropped = np.split(loadings, [count_for(self.share, ratios)], axis=1)
            if dropped.size:
                gained = (dropped**2).sum() / (len(kept) - kept.shape[1])
                kept = kept * np.sqrt(np.maximum(1 - gained / (kept**2).sum(axis=0), 0))
                noise = np.array(params["noise_variance"] + gained)
                smaller = params | {"loadings": kept, "noise_variance": noise}
                params = super().conclude(smaller, mean_evidence)
        columns = (params["loadings"] ** 2).sum(axis=1) + params["noise_variance"]
        least = _rounding(params["components"], params["mean"], columns, self._eps)
        return _with_whitening(params, least + 4 * self._floors)

    def transform(self, params: Params, batch: Batch) -> Float[Array, "row factor"]:
        """Each row's coordinates along the components, with missing cells imputed first."""
        gaps = batch.centred - batch.shift(params["mean"])[None]
        if batch.missing:
            expected = self.e_step(params, batch).mean @ params["loadings"].T
            gaps = jnp.where(batch.observed, gaps, expected.astype(batch.dtype))
        axes = params["components"] * (params["whitening"][:, None] if self.whiten else 1)
        return gaps @ axes.T.astype(batch.dtype)

    def directions(self, params: Params) -> Float[np.ndarray, "factor column"]:
        """The components, at the lengths that undo any whitening."""
        lengths = np.sqrt(params["explained_variance"])[:, None] if self.whiten else 1
        return lengths * params["components"]

    def __repr__(self) -> str:
        shown = [repr(n) for n in (self.n_factors, self.share) if n is not None]
        return f"PCA({', '.join(shown + ['whiten=True'] * self.whiten + self._options())})"


def _rounding(axes: Any, mean: Any, columns: Any, eps: Any) -> Any:
    """The variance along each axis that could be only rounding, in cells of precision `eps`."""
    return axes**2 @ (eps * (abs(mean) + 4 * columns**0.5)) ** 2 + NEGLIGIBLE * columns.sum()


def _with_whitening(params: Params, least: Any) -> Params:
    """Add each component's 1 / sd, or 0 where its variance is no more than `least`."""
    variances = params["explained_variance"]
    is_real, where = variances > least, variances.__array_namespace__().where
    return params | {"whitening": where(is_real, where(is_real, variances, 1) ** -0.5, 0)}
