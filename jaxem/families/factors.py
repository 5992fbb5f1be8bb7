"""EM's steps for one linear-Gaussian model: z ~ N(0, I) and x = μ + Wz + ε, with ε ~ N(0, Ψ).

θ holds "mean" (μ), "loadings" (W) and "noise_variance" (Ψ's diagonal, or one number for all of it).
Nothing here is D×D. The work is done in θ's precision and in units of the noise: y = Ψ^-½(x - μ)
and A = Ψ^-½W. A missing cell is left out of its row, so z is the only latent variable.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.linalg import diagonal, factorise, outer
from jaxem.core.model import Params
from jaxem.core.posteriors import Normal
from jaxem.core.precision import wide
from jaxem.core.summary import Summary

DEFAULT_FLOOR = 1e-8

_MOST_SUMS = 2**26
_LOG_2PI = math.log(2 * math.pi)


class Sums(NamedTuple):
    """Weighted sums of expectations, with z̃ = (z, 1) and the residual e = y - Az.

    Residuals about the current θ keep their digits, however small the noise is beside the signal.

    Attributes:
        latent: Σ z̃z̃ᵀ over all rows.
        design: Σ z̃z̃ᵀ over the rows in which each column is observed.
        cross: Σ e·z̃ for each column.
        squares: Σ e² for each column.
    """

    latent: Float[Array, "lifted lifted"]
    design: Float[Array, "#column lifted lifted"]
    cross: Float[Array, "column lifted"]
    squares: Float[Array, " column"]


class _Scaled(NamedTuple):
    """A batch and θ in units of the noise. `seen` is 1 at an observed cell; y is 0 elsewhere."""

    y: Float[Array, "row column"]
    seen: Float[Array, "#row column"]
    loadings: Float[Array, "column factor"]
    sd: Float[Array, " column"]

    def residuals(self, z: Float[Array, "row factor"]) -> Float[Array, "row column"]:
        """y - Az at the observed cells."""
        return self.y - self.seen * (z @ self.loadings.T)

    def information(self) -> Float[Array, "#row factor factor"]:
        """AᵀA over each row's observed cells."""
        if len(self.seen) == 1 or _is_bulky(self.loadings):
            return jax.lax.map(lambda s: (s[:, None] * self.loadings).T @ self.loadings, self.seen)
        return jnp.tensordot(self.seen, outer(self.loadings), 1)

    def log_joint(self, z: Float[Array, "row factor"]) -> Float[Array, " row"]:
        """log p(x, z), without the constant of z's prior."""
        squares = (self.residuals(z) ** 2).sum(axis=1) + (z**2).sum(axis=1)
        return -squares / 2 - self.seen @ (jnp.log(self.sd) + _LOG_2PI / 2)


def posterior(params: Params, batch: Batch) -> Normal:
    """q(z) = N(CAᵀy, C), where C = (I + AᵀA)⁻¹. The evidence is p(x, z) / q(z) at q's mean."""
    scaled = _scaled(params, batch)
    information = scaled.information()
    whitener = factorise(information + jnp.eye(information.shape[-1], dtype=wide())[None])[1]
    mean = _apply(whitener.mT, _apply(whitener, scaled.y @ scaled.loadings))
    evidence = scaled.log_joint(mean) + jnp.log(diagonal(whitener)).sum(axis=1)
    return Normal(mean, whitener.mT @ whitener, evidence.astype(batch.dtype))


def expected_log_joint(params: Params, batch: Batch, q: Normal) -> Float[Array, " row"]:
    """E_q[log p(x, z)] is its value at q's mean, less tr((I + AᵀA)·C) / 2."""
    scaled, mean = _scaled(params, batch), jnp.asarray(q.mean, wide())
    covariance = jnp.asarray(q.covariance, wide()).reshape(-1, mean.shape[1], mean.shape[1])
    trace = (scaled.information() * covariance).sum(axis=(1, 2)) + diagonal(covariance).sum(axis=1)
    return (scaled.log_joint(mean) - (trace + mean.shape[1] * _LOG_2PI) / 2).astype(batch.dtype)


def sums(params: Params, batch: Batch, q: Normal, weights: Float[Array, " row"]) -> Sums:
    """The expected sufficient statistics, with these weights on the rows."""
    scaled, weights = _scaled(params, batch), jnp.asarray(weights, wide())
    mean, covariance = jnp.asarray(q.mean, wide()), jnp.asarray(q.covariance, wide())
    lifted, residuals = jnp.pad(mean, [(0, 0), (0, 1)], constant_values=1), scaled.residuals(mean)
    weighted = weights[:, None] * lifted
    shares = weights if len(covariance) > 1 else weights.sum(keepdims=True)
    spread = jnp.tensordot(shares, covariance, 1)[None]
    latent = weighted.T @ lifted + _padded(spread[0])
    design = latent[None]
    if batch.missing:
        counts = weights[:, None] * scaled.seen
        covariance = jnp.broadcast_to(covariance, (len(mean), *covariance.shape[1:]))
        spread = jnp.tensordot(counts, covariance, (0, 0))
        design = jnp.tensordot(counts, outer(lifted), (0, 0)) + _padded(spread)
    # z scatters about q's mean, which adds -AC to E[ezᵀ] and the diagonal of ACAᵀ to E[e²].
    pull = _apply(spread, scaled.loadings)
    cross = residuals.T @ weighted - jnp.pad(pull, [(0, 0), (0, 1)])
    squares = weights @ residuals**2 + (pull * scaled.loadings).sum(axis=1)
    return Sums(latent, design, cross, squares)


def regress(params: Params, stats: Sums) -> tuple[Params, Float[Array, " column"], Array]:
    """Regress each column on z̃.

    Returns:
        θ with the new μ and W; each column's residual sum of squares, in the data's units; and
        its count. A column that was never observed keeps its μ and W.
    """
    count, sd = stats.design[:, -1, -1], _noise_sd(params)
    whitener = factorise(_per_row(stats.design))[1]
    whitened = _apply(whitener, stats.cross / jnp.where(count > 0, count, 1)[:, None])
    change = sd[:, None] * _apply(whitener.mT, whitened)
    squares = sd**2 * (stats.squares - count * (whitened**2).sum(axis=1))
    new = {"mean": params["mean"] + change[:, -1], "loadings": params["loadings"] + change[:, :-1]}
    return params | new, squares, jnp.broadcast_to(count, sd.shape)


def best_noise(squares: Array, counts: Array, old: Array) -> Array:
    """The mean squared residual, or the old noise where there is no cell to tell."""
    return jnp.where(counts > 0, squares / jnp.where(counts > 0, counts, 1), old)


def restandardised(params: Params, stats: Sums) -> Params:
    """Parameter expansion (Liu, Rubin and Wu, 1998): fit z ~ N(m, LLᵀ) too, and fold it into θ.

    μ + Wm and WL give the same density with a standard z. This is EM for the larger model, so it
    is monotone, and it does not slow down as the noise shrinks, as plain EM does.
    """
    moments = _per_row(stats.latent[None])[0]
    mean, loadings = moments[:-1, -1], params["loadings"]
    factor = factorise(moments[:-1, :-1] - outer(mean))[0]
    return params | {"mean": params["mean"] + loadings @ mean, "loadings": loadings @ factor}


def completions(params: Params, q: Normal) -> tuple[Array, Array]:
    """The mean μ + Wm and the variance diag(WCWᵀ) + Ψ of every cell, were it missing."""
    loadings = jnp.asarray(params["loadings"], wide())
    mean = params["mean"][None] + q.mean @ loadings.T
    if len(q.covariance) == 1 or _is_bulky(loadings):
        variance = jax.lax.map(lambda c: (loadings @ c * loadings).sum(axis=1), q.covariance)
    else:
        variance = jnp.tensordot(q.covariance, outer(loadings), ((1, 2), (1, 2)))
    return mean, jnp.broadcast_to(variance + _noise_sd(params)[None] ** 2, mean.shape)


def draw(key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
    """`n` rows x = μ + Wz + ε."""
    loadings, (first, second) = jnp.asarray(params["loadings"], wide()), jax.random.split(key)
    z = jax.random.normal(first, (n, loadings.shape[1]), wide())
    noise = _noise_sd(params)[None] * jax.random.normal(second, (n, len(loadings)), wide())
    return params["mean"][None] + z @ loadings.T + noise


def rounding(params: Params, batch: Batch) -> Array:
    """The error in a row's evidence, which grows with the ratio of signal to noise."""
    scaled, eps = _scaled(params, batch), jnp.finfo(wide()).eps
    signal = (scaled.loadings**2).sum()
    slip = ((eps * jnp.asarray(params["mean"], wide()) / scaled.sd) ** 2).sum()
    # Missing cells can leave I + AᵀA ill-conditioned even where A's columns are orthogonal.
    return 4 * (eps * (signal if batch.missing else jnp.sqrt(signal)) + eps**2 * signal + slip)


def floors(summary: Summary, floor: Any, is_spherical: bool) -> Any:
    """The least noise: a share of the squared spread, and more than rounding leaves in y - Az."""
    least, variance = floor * summary.spread**2, summary.variance
    if is_spherical:
        least, variance = least.min(), variance.sum()
    return least + float(jnp.finfo(wide()).eps) ** 1.5 * variance


def check_size(data: Dataset, n_factors: int) -> None:
    """Refuse a fit whose statistics cannot be held: missing cells need a q×q matrix per column."""
    if data.missing and n_factors > (most := math.isqrt(_MOST_SUMS // data.n_columns)):
        raise ValueError(
            f"with missing cells, {data.n_columns:,} columns leave room for {most} components, not "
            f"{n_factors}; ask for fewer, or fill the cells"
        )


def count_parameters(n_columns: int, n_factors: int, n_noises: int, n_models: int = 1) -> int:
    """Ψ, and each model's μ and W up to a rotation; at most as many as free covariances have."""
    in_loadings = n_columns * n_factors - n_factors * (n_factors - 1) // 2
    most = n_models * n_columns * (n_columns + 1) // 2
    return n_models * n_columns + min(n_models * in_loadings + n_noises, most)


def width(n_columns: int, n_factors: int) -> int:
    """Numbers per row. Long rows count for less, as each block also adds D×q sums to the total."""
    return min(2 * n_columns, max(2048, n_columns // 16)) + 4 * n_factors + min(n_factors, 16) ** 2


def _is_bulky(loadings: Array) -> bool:
    """Whether a q×q matrix for every column is too much to hold for the sake of one product."""
    return loadings.size * loadings.shape[1] > _MOST_SUMS // 4


def _scaled(params: Params, batch: Batch) -> _Scaled:
    sd, centre = _noise_sd(params), jnp.asarray(params["mean"], wide()) - batch.origin
    x, seen = jnp.asarray(batch.centred, wide()), jnp.ones((1, len(sd)), wide())
    if batch.missing:
        x, seen = jnp.where(batch.observed, x, centre[None]), batch.observed.astype(wide())
    loadings = jnp.asarray(params["loadings"], wide()) / sd[:, None]
    return _Scaled((x - centre[None]) * (1 / sd)[None], seen, loadings, sd)


def _noise_sd(params: Params) -> Float[Array, " column"]:
    sd = jnp.sqrt(jnp.asarray(params["noise_variance"], wide()))
    return jnp.broadcast_to(sd, jnp.shape(params["mean"]))


def _apply(matrices: Float[Array, "#n a b"], vectors: Float[Array, "n b"]) -> Float[Array, "n a"]:
    """Each vector times its own matrix, or times the only one."""
    if len(matrices) == 1:
        return vectors @ matrices[0].T
    return (matrices * vectors[:, None]).sum(axis=2)


def _padded(matrices: Array) -> Array:
    """Covariances of z as covariances of z̃."""
    return jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + [(0, 1), (0, 1)])


def _per_row(totals: Float[Array, "n lifted lifted"]) -> Float[Array, "n lifted lifted"]:
    """Σ z̃z̃ᵀ over its count. With no rows it is the prior's moment, I."""
    count, prior = totals[:, -1:, -1:], jnp.eye(totals.shape[-1], dtype=totals.dtype)[None]
    return jnp.where(count > 0, totals / jnp.where(count > 0, count, 1), prior)
