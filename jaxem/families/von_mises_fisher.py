"""The von Mises-Fisher distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import Constraint, Shape, Values, positive
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed, overlay
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment
from jaxem.core.precision import wide
from jaxem.families.columnwise import as_stack, resolution, responsibilities
from jaxem.families.degeneracy import collapses
from jaxem.families.special import bessel, invert

_LENGTH_TOLERANCE = 1e-2


class sphere(Constraint):
    """A vector of length 1. The free coordinates are its stereographic projection."""

    description = "of length 1"
    is_elementwise = False

    def to_free(self, value: Values) -> Values:
        value = self._reflect(value)
        return value[..., 1:] / (1 + value[..., :1])

    def from_free(self, free: Values) -> Values:
        square = (free * free).sum(axis=-1, keepdims=True)
        return self._reflect(jnp.concatenate([1 - square, 2 * free], axis=-1) / (1 + square))

    def holds(self, value: np.ndarray) -> bool:
        return bool((abs(np.linalg.norm(value, axis=-1) - 1) < _LENGTH_TOLERANCE).all())

    def neutral(self, n_columns: int) -> np.ndarray:
        return np.eye(1, n_columns)[0]

    def n_free(self, shape: Shape) -> int:
        return super().n_free((*shape[:-1], shape[-1] - 1))

    @staticmethod
    def _reflect(value: Values) -> Values:
        """Move the projection's one singular point off the axes, where data often lies."""
        roots = np.sqrt(2 + np.arange(value.shape[-1]))
        normal = jnp.broadcast_to(roots / np.linalg.norm(roots), value.shape).astype(value.dtype)
        return value - 2 * normal * (normal * value).sum(axis=-1, keepdims=True)


class VonMisesFisher(Family):
    """Rows of length 1 about a "direction" μ, with a "concentration" κ.

    The density is with respect to the sphere's surface area.
    """

    constraints = {"direction": sphere(), "concentration": positive(())}

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """κ·μᵀx + ν·log κ - log Iᵥ(κ) - (ν + 1)·log 2π, where ν = D / 2 - 1."""
        return VonMisesFisher.log_probs(self, *as_stack(params, x))[0, 0]

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The same for each row and component, in the wide precision because μᵀx is near 1."""
        x, kappa = _unit(batch.x.astype(wide())), jnp.asarray(params["concentration"], wide())
        half = x.shape[1] / 2
        log_norm = -bessel(half - 1, kappa)[0] - half * np.log(2 * np.pi)
        cosines = _unit(jnp.asarray(params["direction"], wide())) @ x.T
        return (kappa[:, None] * (cosines - 1) + log_norm[:, None]).astype(batch.dtype).T

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Σ r and Σ r·x."""
        r = responsibilities(batch, q)
        return Moments(r.sum(axis=1), r @ _unit(batch.x.astype(r.dtype)))

    def m_step(self, params: Params, stats: Moments) -> Params:
        """μ ∝ x̄, and Iᵥ₊₁(κ) / Iᵥ(κ) = ‖x̄‖, solved from the guess of Banerjee et al. (2005)."""
        mean, n = stats.total / jnp.where(stats.count > 0, stats.count, 1), len(stats.total)
        is_spread = (mean * mean).sum() < resolution() ** 2
        mean = jnp.where(is_spread, resolution() * params["direction"], mean)
        kappa = invert(
            lambda kappa: bessel(n / 2 - 1, kappa)[1],
            lambda length: length * (n - length**2) / (1 - length**2),
            jnp.minimum(jnp.linalg.norm(mean), 1 - (n - 1) / (4 * _ceiling(n))),
        )
        return {"direction": _unit(mean), "concentration": jnp.minimum(kappa, _ceiling(n))}

    def is_closed_form(self, fixed: Fixed) -> bool:
        """The best μ does not depend on κ."""
        return "direction" not in fixed

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """κ is at most the ceiling."""
        kappa = jnp.minimum(params["concentration"], _ceiling(params["direction"].shape[1]))
        return overlay({"direction": _unit(params["direction"]), "concentration": kappa}, fixed)

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """w·μ plus a uniform perpendicular part, with w = μᵀx by Wood's (1994) rejection."""
        mu, kappa = _unit(params["direction"]), params["concentration"]
        m = len(mu) - 1
        b = m / (2 * kappa + jnp.sqrt(4 * kappa**2 + m**2))

        def propose(state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            key, first, second = jax.random.split(state[0], 3)
            z = jax.random.beta(first, m / 2, m / 2, dtype=mu.dtype)
            below = 1 - (1 - b) * z
            # 1 - w keeps its digits where w does not.
            gap = 2 * b * z / below
            log_ratio = kappa * (2 * b / (1 + b) - gap) + m * jnp.log((1 + b) / (2 * below))
            return key, gap, log_ratio < -jax.random.exponential(second, dtype=mu.dtype)

        key, other = jax.random.split(key)
        gap = jax.lax.while_loop(lambda state: state[2], propose, (key, b, jnp.bool_(True)))[1]
        normal = jax.random.normal(other, mu.shape, mu.dtype)
        return (1 - gap) * mu + jnp.sqrt(gap * (2 - gap)) * _unit(normal - (normal @ mu) * mu)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """κ magnifies the rounding of μᵀx, and the Bessel function has large terms."""
        kappa, n = params["concentration"], batch.x.shape[1]
        return 8 * resolution() * (weights * (kappa + (n + 50) * jnp.log(n + 50 + kappa))).sum()

    def width(self, n_columns: int) -> int:
        """The rows are shared among the components."""
        return max(n_columns // 2, 1)

    def validate(self, data: Dataset) -> None:
        """Every row must have length 1, to within what rounding its cells can do."""
        if data.n_columns < 2:
            raise ValueError(
                "VonMisesFisher needs at least 2 columns; give an angle as its cosine and sine"
            )

        def is_off(x: np.ndarray) -> np.ndarray:
            length = np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)
            return (abs(length - 1) > _LENGTH_TOLERANCE) & (abs(x) == abs(x).max(1, keepdims=True))

        if cell := data.locate(is_off):
            raise ValueError(
                f"row {cell[1]} does not have length 1 (its largest cell, in {cell[0]}, is "
                f"{cell[2]:g}), which VonMisesFisher needs; divide each row by its length"
            )

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components on a few rows or on one repeated row."""
        kappa = params["concentration"]
        is_tied = kappa > _ceiling(data.n_columns) / 2
        tied = {int(k): "has collapsed onto tied rows" for k in np.flatnonzero(is_tied)}
        return tied | collapses(1 / np.sqrt(1 + kappa)[:, None], rows, fewest=2)


def _unit(vectors: Array) -> Array:
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def _ceiling(n_columns: int) -> float:
    """The largest κ: beyond it, 1 - ‖x̄‖ = (D - 1) / 2κ has too few digits."""
    return (n_columns - 1) * resolution() ** -0.6
