"""The M-step for Gaussian covariances, in the fourteen families of Celeux and Govaert (1995).

Write Σₖ = λₖ Dₖ Aₖ Dₖᵀ: a volume, a shape and an orientation. A code's three letters say, in that
order, whether each is Equal across components, Variable, or the Identity. Given each component's
sample covariance Sₖ and count nₖ, the M-step minimises

    Σₖ nₖ (log |Σₖ| + tr Σₖ⁻¹Sₖ)

by finding axes (the orientation) and then the variances along them (volume and shape). It works
in units of the floor, so that every variance must be at least 1. That bound is part of the
problem: clipping afterwards would leave a family whose components share a volume or a shape.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxem.core.branching import worst
from jaxem.core.linalg import Matrices, diagonal, eigh, factorise, outer, symmetric

CODES = (
    *("EII", "VII", "EEI", "VEI", "EVI", "VVI"),
    *("EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
)
ALIASES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}

Variances = Float[Array, "component column"]
Counts = Float[Array, " component"]

_MOST_ROUNDS = 100


def has_one_scale(code: str) -> bool:
    """Whether rescaling a single column leaves the family, so that one floor must serve all."""
    return code in ("EII", "VII", "EVE", "VVE", "EEV", "VEV")


def count_parameters(code: str, n_components: int, n_columns: int) -> int:
    """The number of free parameters in all the covariances."""
    copies = {"I": 0, "E": min(n_components, 1), "V": n_components}
    sizes = (1, n_columns - 1, n_columns * (n_columns - 1) // 2)
    return sum(copies[letter] * size for letter, size in zip(code, sizes, strict=True))


def maximise(code: str, sample: Array, count: Counts, old: Array, floor: Array) -> Array:
    """The best covariances in the family whose variances are nowhere below the floor.

    For a code that ends in I, covariances are given and returned as their diagonals. Where there
    is no closed form, the search begins at `old`, so it never does worse. A component with a count
    of 0 takes no part, and must be given its old covariance as its sample.
    """
    unit = floor if code[2] == "I" else outer(jnp.sqrt(floor))
    share = count / jnp.maximum(count.sum(), jnp.finfo(count.dtype).tiny)
    return _maximise(code, sample / unit, share, old / unit) * unit


def _maximise(code: str, sample: Array, share: Counts, old: Array) -> Array:
    if code == "VVV":
        return _floored(sample)
    if code == "EEE":
        return jnp.broadcast_to(_floored(_pool(share, sample)), sample.shape)
    if code[2] == "I":
        return _sizes_on_fixed_axes(code, sample, share, old)
    if code[2] == "V":
        along, axes = eigh(sample)
        return _compose(axes, _sizes_on_fixed_axes(code, along, share, diagonal(old)))

    def turn_and_size(state: tuple[Array, Variances]) -> tuple[Any, Array]:
        axes, variances = state
        if code == "VEE":
            axes = eigh(_pool(share / variances.mean(axis=1), sample))[1]
            along = _along(axes, sample)
        else:
            axes, along = _rotate(axes, sample, share[:, None] / variances)
        variances = _sizes(code, along, share, variances)
        return (axes, variances), _cost(along, share, variances)

    # Matrices with common axes commute, so any generic blend of them has those axes too.
    blend = share * jnp.asarray(np.sqrt(2 + np.arange(len(share))), share.dtype)
    axes = eigh(_pool(blend / diagonal(old).sum(axis=1), old))[1]
    return _compose(*_alternate(turn_and_size, (axes, jnp.maximum(_along(axes, old), 1))))


def _sizes_on_fixed_axes(code: str, along: Variances, share: Counts, old: Variances) -> Variances:
    if code[:2] != "VE":
        return _sizes(code, along, share, old)

    def size(variances: Variances) -> tuple[Variances, Array]:
        variances = _sizes(code, along, share, variances)
        return variances, _cost(along, share, variances)

    return _alternate(size, old)


def _sizes(code: str, along: Variances, share: Counts, old: Variances) -> Variances:
    """The best variances, given the sample's variances `along` the axes."""
    volume, shape = code[0], code[1]
    along = jnp.maximum(along, 1e-6)
    if (volume, shape) == ("V", "E"):
        return _equal_shapes(along, share, old.mean(axis=1))
    if (volume, shape) == ("E", "V"):
        return _equal_volumes(along, share)
    best = along.mean(axis=1, keepdims=True) if shape == "I" else along
    best = _pool(share, best) if volume == "E" else best
    return jnp.broadcast_to(jnp.maximum(best, 1), along.shape)


def _equal_shapes(along: Variances, share: Counts, volume: Counts) -> Variances:
    """Variances vₖ·aⱼ: the best shape for the old volumes, then the best volumes for that shape."""
    least = jnp.where(share > 0, volume, volume.max()).min()
    shape = jnp.maximum(_pool(share / volume, along), 1 / least)
    volume = jnp.maximum((along / shape).mean(axis=1), 1 / shape.min())
    return volume[:, None] * shape


def _equal_volumes(along: Variances, share: Counts) -> Variances:
    """Variances max(tₖ·alongₖⱼ, 1) with one log determinant c, where Σₖ shareₖ / tₖ = 1.

    If the m largest are above the floor, log tₖ = (c - their logarithms' sum) / m, and the true m
    is the one that makes this least. log Σ share / t is convex and falling in c, so Newton's
    method climbs to the root, and takes one step if the floor does not bind.
    """
    sums = jnp.cumsum(-jnp.sort(-jnp.log(along), axis=1), axis=1)
    n_free = jnp.arange(1, along.shape[1] + 1, dtype=along.dtype)

    def log_t(c: Array) -> Counts:
        return ((c - sums) / n_free).min(axis=1)

    def newton(c: Array) -> tuple[Array, Array]:
        excess, slope = jax.jvp(lambda c: jnp.log(share @ jnp.exp(-log_t(c))), (c,), (c * 0 + 1,))
        c = jnp.maximum(c - excess / slope, 0)
        return c, -c

    # Start at the root without the floor, which lies to the left of the root with it.
    unfloored = n_free[-1] * jnp.log(share @ jnp.exp(sums[:, -1] / n_free[-1]))
    c = _alternate(newton, jnp.maximum(unfloored, 0))
    return jnp.maximum(along * jnp.exp(log_t(c))[:, None], 1)


def _rotate(axes: Array, sample: Matrices, pull: Variances) -> tuple[Array, Variances]:
    """One sweep of plane rotations, each minimising Σₖⱼ pullₖⱼ·alongₖⱼ exactly (after Flury).

    Turning axes i and j by φ changes that sum by a·cos 2φ + b·sin 2φ. In round r, axis i pairs
    with axis r - i, so the pairs of a round are disjoint and turn together.
    """
    size = len(axes)
    own = jnp.arange(size)

    def turn(r: Array, state: tuple[Array, Matrices]) -> tuple[Array, Matrices]:
        axes, inner = state
        other = (r - own) % size
        paired = own[:, None] == other[None, :]
        difference, along = pull - pull[:, other], diagonal(inner)
        a = (difference * (along - along[:, other])).sum(axis=0) / 2
        b = (difference * jnp.where(paired, inner, 0).sum(axis=2)).sum(axis=0)
        is_flat = (a == 0) & (b == 0)
        angle = jnp.arctan2(-b, jnp.where(is_flat, 1, -a)) / 2
        angle = jnp.where(own < other, angle, -angle[other])
        rotation = jnp.diag(jnp.cos(angle)) + jnp.where(paired, jnp.sin(angle), 0)
        return axes @ rotation, rotation.T @ inner @ rotation

    axes, inner = lax.fori_loop(0, size, turn, (axes, axes.T @ sample @ axes))
    return axes, diagonal(inner)


def _alternate(improve: Any, state: Any) -> Any:
    """Repeat `improve`, which returns a state and its cost, until the cost barely falls."""
    dtype = jax.tree.leaves(state)[0].dtype

    def goes_on(carry: tuple[Any, ...]) -> Array:
        _, cost, fall, fallen, n = carry
        worthwhile = jnp.maximum(1e-3 * fallen, 4 * jnp.finfo(dtype).eps * jnp.abs(cost))
        return (n < 2) | ((fall > worthwhile) & (n < _MOST_ROUNDS))

    def once(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, before, _, fallen, n = carry
        state, cost = improve(state)
        fall = jnp.where(n == 0, 0, before - cost)
        return state, cost, fall, fallen + fall, n + 1

    zero = jnp.zeros((), dtype)
    return lax.while_loop(goes_on, once, (state, zero, zero, zero, 0))[0]


def _floored(sample: Matrices) -> Matrices:
    """Each matrix with its eigenvalues raised to 1, and exactly unchanged if none is low."""
    shifted = sample - jnp.eye(sample.shape[-1], dtype=sample.dtype) - _precision_limit(sample)
    is_clear = jnp.isfinite(diagonal(factorise(lax.stop_gradient(shifted))[0])).all(axis=-1)

    def raise_low() -> Matrices:
        along, axes = eigh(sample)
        return jnp.where(is_clear[..., None, None], sample, _compose(axes, jnp.maximum(along, 1)))

    return lax.cond(worst(~is_clear.all()), raise_low, lambda: sample)


def _compose(axes: Array, variances: Array) -> Matrices:
    """D diag(variances) Dᵀ, kept positive definite where rounding alone could make it not so."""
    matrices = symmetric((axes * variances[..., None, :]) @ axes.mT)
    return matrices + _precision_limit(matrices)


def _precision_limit(matrices: Matrices) -> Matrices:
    size = matrices.shape[-1]
    return 2 * size * jnp.finfo(matrices.dtype).eps * matrices * jnp.eye(size, dtype=matrices.dtype)


def _along(axes: Array, matrices: Matrices) -> Variances:
    return ((matrices @ axes) * axes).sum(axis=1)


def _cost(along: Variances, share: Counts, variances: Variances) -> Array:
    return share @ (jnp.log(variances) + along / variances).sum(axis=1)


_pool = functools.partial(jnp.tensordot, axes=1)
