"""A KDE's exact density: the sum over every kernel."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.branching import worst
from jaxem.core.linalg import diagonal, factorise, squared_distances
from jaxem.core.model import Params
from jaxem.core.precision import wide
from jaxem.models.kde_bounds import image, tiles
from jaxem.models.kde_rows import draw_rows, rescaled
from jaxem.models.kernels import KERNELS, Kernel

MOST_IMAGES = 10_000

_NEGLIGIBLE = 1e-12
_PILOT_PAIRS, _FEWEST_PILOTS = 400_000_000, 1024


def frame(params: Params, batch: Batch) -> tuple[Array, Array, Any]:
    """Rows, centres, and the factors that turn their differences into bandwidths."""
    h = params["bandwidth"]
    if jnp.ndim(h) < 2:
        scale = jnp.ones(batch.centred.shape[1]) / h
        return batch.centred, batch.shift(params["centres"]), scale.astype(batch.dtype)
    x, centres = (
        (factorise(h)[1] @ points.T.astype(wide())).astype(batch.dtype).T
        for points in (batch.centred, params["centres"] - batch.origin[None])
    )
    return x, centres, None


def log_kernels(kernel: Kernel, params: Params, batch: Batch) -> Float[Array, "row kernel"]:
    """log(wⱼ·k(rⱼ/λⱼ)/λⱼᵈ), where λⱼ is a kernel's relative width."""
    r2 = narrowed(_r2(kernel, params, batch), params)
    return _log_heights(params, batch)[None] + kernel.log_profile(r2)


def narrowed(squares: Float[Array, "row kernel"], params: Params) -> Float[Array, "row kernel"]:
    """Squares divided by each kernel's λ²."""
    if "widths" not in params:
        return squares
    return squares * jnp.asarray(params["widths"] ** -2, squares.dtype)[None]


def leave_out(terms: Float[Array, "row kernel"], own: Any) -> Float[Array, "row kernel"]:
    """Log terms without each row's own kernel, if one is given."""
    if own is None:
        return terms
    is_own = own[:, None] == jnp.arange(terms.shape[1], dtype=jnp.int32)[None]
    return jnp.where(is_own, -jnp.inf, terms)


def log_norm(kernel: Kernel, params: Params, batch: Batch, own: Any = None) -> Array:
    """-log of a kernel's volume, less the log of the weight that is left without its own."""
    d, h = batch.centred.shape[1], params["bandwidth"]
    sd = diagonal(factorise(h)[0]) if jnp.ndim(h) == 2 else h * jnp.ones(d)
    value = -jnp.log(sd * kernel.radius(d)).sum() - kernel.log_volume(d)
    if own is not None:
        value -= jnp.log1p(-jnp.asarray(params["weights"])[own])
    return value.astype(batch.dtype)


def log_terms(kernel: Kernel, params: Params, batch: Batch) -> Float[Array, "row kernel"]:
    """`log_kernels`, with each kernel's reflections in any bounds added to it."""
    if "bounds" not in params:
        return log_kernels(kernel, params, batch)
    low, high = batch.shift(params["bounds"].T)[:, None]
    is_inside = ((batch.centred >= low) & (batch.centred <= high)).all(axis=1, keepdims=True)
    add_up = _sum_by_column if _is_a_product(kernel, params) else _sum_over_images
    return jnp.where(is_inside, add_up(kernel, params, batch), -jnp.inf)


def log_density(
    kernel: Kernel, params: Params, batch: Batch, own: Any = None
) -> Float[Array, " row"]:
    """The log density of each row, without its `own` kernel if that is given."""

    def in_logs() -> Array:
        return logsumexp(leave_out(log_terms(kernel, params, batch), own), axis=1)

    norm = log_norm(kernel, params, batch, own)
    if own is not None or "widths" in params or "bounds" in params:
        return in_logs() + norm
    weights = jnp.asarray(params["weights"], batch.dtype)
    total = kernel.profile(_r2(kernel, params, batch)) @ weights
    if kernel.is_compact:
        return jnp.log(total) + norm
    # Finding each row's largest term is a third of the work, and only far rows need it.
    is_near = total.min() > jnp.sqrt(jnp.finfo(batch.dtype).tiny)
    return lax.cond(worst(~is_near), in_logs, lambda: jnp.log(total)) + norm


def reach(kernel: Kernel, params: Params, level: float = _NEGLIGIBLE) -> Any:
    """How far along each column the widest kernel stays above `level` of its peak."""
    h, d = params["bandwidth"], params["centres"].shape[1]
    sd = diagonal(h) ** 0.5 if h.ndim == 2 else h * np.ones(d)
    widest = params["widths"].max() if "widths" in params else 1
    return sd * widest * kernel.radius(d) * kernel.cutoff(level)


def check_images(kernel: Kernel, params: Params) -> None:
    """Refuse bounds that multiply the work of a sum beyond use."""
    if "bounds" not in params:
        return
    counts = tiles(params["bounds"], reach(kernel, params), np)[1].tolist()
    if (max(counts) if _is_a_product(kernel, params) else math.prod(counts)) > MOST_IMAGES:
        raise ValueError(
            f"these bounds reflect each kernel too often: the limit is {MOST_IMAGES:,} times; "
            "narrow the bandwidth, bound fewer columns, or use the Gaussian kernel without a full "
            "covariance"
        )


def adaptive_widths(name: str, params: Params, sensitivity: float) -> Float[np.ndarray, " kernel"]:
    """Abramson's λⱼ = (pilot(xⱼ) / its geometric mean)^-α, where the pilot has one width.

    On large data the pilot is a smoother estimate from a sample, which each row joins in turn.
    """
    centres, weights = params["centres"], params["weights"]
    n, d = centres.shape
    size = max(_PILOT_PAIRS // n, _FEWEST_PILOTS)
    rows, shares = draw_rows(weights, size, np.random.default_rng(0))
    pilot = params | {"centres": centres[rows], "weights": shares}
    pilot["bandwidth"] = rescaled(params["bandwidth"], weights, shares, d)
    joining = shares.min() * ~np.isin(np.arange(n), rows)
    log_pilot = np.asarray(_log_pilot(name, pilot, centres, np.median(centres[rows], 0), joining))
    return np.exp(-sensitivity * (log_pilot - weights @ log_pilot))


@functools.partial(jax.jit, static_argnums=0)
def _log_pilot(name: str, params: Params, x: Array, origin: Array, joining: Array) -> Array:
    def one_block(rows: tuple[Array, Array]) -> Array:
        batch = Batch(rows[0] - origin[None], origin, rows[1], jnp.zeros(32, jnp.int32))
        joined = jnp.log(rows[1]) + log_norm(KERNELS[name], params, batch)
        return jnp.logaddexp(log_density(KERNELS[name], params, batch), joined)

    rows = (jnp.arange(len(x) + -len(x) % 32) % len(x)).reshape(-1, 32)
    return lax.map(one_block, (x[rows], joining[rows])).reshape(-1)[: len(x)]


def _r2(kernel: Kernel, params: Params, batch: Batch) -> Float[Array, "row kernel"]:
    radius = kernel.radius(batch.centred.shape[1])
    return squared_distances(*frame(params, batch)) * radius**-2


def _log_heights(params: Params, batch: Batch) -> Float[Array, " kernel"]:
    heights = jnp.log(params["weights"])
    if "widths" in params:
        heights -= batch.centred.shape[1] * jnp.log(params["widths"])
    return heights.astype(batch.dtype)


def _is_a_product(kernel: Kernel, params: Params) -> bool:
    return kernel is KERNELS["gaussian"] and jnp.ndim(params["bandwidth"]) < 2


def _sum_over_images(kernel: Kernel, params: Params, batch: Batch) -> Float[Array, "row kernel"]:
    """Go through every combination of the columns' tiles."""
    first, counts = tiles(params["bounds"], reach(kernel, params))
    low, high = batch.shift(params["bounds"].T)[:, None]

    def add_image(i: Array, total: Array) -> Array:
        tile = first + i // (jnp.cumprod(counts) // counts) % counts
        images = batch.replace(centred=image(batch.centred, tile[None], low, high))
        return jnp.logaddexp(total, log_kernels(kernel, params, images))

    nothing = jnp.full_like(batch.centred[:, :1], -jnp.inf).repeat(len(params["weights"]), axis=1)
    return lax.fori_loop(0, counts.prod(), add_image, nothing)


def _sum_by_column(kernel: Kernel, params: Params, batch: Batch) -> Float[Array, "row kernel"]:
    """A kernel that is a product over columns can sum each column's images apart."""
    x, centres, scale = frame(params, batch)

    def add_column(terms: Array, column: tuple[Array, ...]) -> tuple[Array, None]:
        values, places, factor, first, count, low, high = column

        def in_tile(tile: Array) -> Array:
            z = (image(values, tile, low, high)[:, None] - places[None]) * factor
            return kernel.log_profile(narrowed(z * z, params))

        def add_tile(tile: Array, total: Array) -> Array:
            return jnp.logaddexp(total, in_tile(tile))

        return terms + lax.fori_loop(first + 1, first + count, add_tile, in_tile(first)), None

    bounds = params["bounds"]
    columns = (x.T, centres.T, scale, *tiles(bounds, reach(kernel, params)), *batch.shift(bounds.T))
    heights = jnp.zeros_like(x[:, :1]) + _log_heights(params, batch)[None]
    return lax.scan(add_column, heights, columns)[0]
