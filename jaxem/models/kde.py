"""Kernel density estimation, as a mixture with one kernel fixed on each row."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.batch import Batch
from jaxem.core.constraints import check, held, positive, positive_definite
from jaxem.core.data import Dataset
from jaxem.core.linalg import diagonal, factorise
from jaxem.core.model import LatentVariableModel, Params, Start, conform
from jaxem.core.posteriors import Categorical
from jaxem.core.reading import read
from jaxem.core.summary import Summary
from jaxem.families import covariance as covariances
from jaxem.families.gaussian import DEFAULT_FLOOR
from jaxem.models import kde_rows, kde_sum
from jaxem.models.bandwidths import RULES, by_rule
from jaxem.models.kde_bounds import fold, ranges_for, read_ranges
from jaxem.models.kde_grid import Grid, on_grid
from jaxem.models.kernels import KERNELS

_CODES = {"spherical": "VII", "diag": "VVI", "full": "VVV"}
_GAUSSIAN = KERNELS["gaussian"]


class KDE(LatentVariableModel):
    """p(x) = Σⱼ wⱼ K(x - xⱼ), where the kernel's covariance H is fixed or learned by EM.

    The plain likelihood would drive H to zero, so training leaves each row's own kernel out, and so
    does `log_likelihood`; `log_prob` uses every kernel. EM always works with Gaussian kernels, and
    a kernel of another shape takes the H that they give.

    `params["bandwidth"]` is the kernel's standard deviation (one, or one per column), or for a
    full kernel H itself. The other parameters hold the kernels: "centres" and "weights", and where
    they apply "widths" (adaptive factors), "mirrors" (the bounds) and "own" (each row's kernel).

    Args:
        bandwidth: A fixed bandwidth in any of those three forms, or a rule of `jaxem.bandwidth`.
            None learns one.
        covariance: What to learn, or to take from a rule: "diag" (one per column), "spherical"
            (one for all) or "full".
        kernel: "gaussian", "epanechnikov", "tophat", "triangular", "biweight", "cosine" or
            "exponential".
        adaptive: Widen each kernel by (the density at its row)^-α. True is Abramson's α = 1/2.
        bounds: The support, as (low, high) for all columns or for each. None is an open end.
        max_rows: EM takes time N², so on more rows than this it runs on a sample of them.
    """

    shift_invariant = True
    holds_rows = True
    starts_from_all_rows = True

    def __init__(
        self,
        bandwidth: Any = None,
        covariance: str = "diag",
        *,
        kernel: str = "gaussian",
        adaptive: bool | float = False,
        bounds: Any = None,
        max_rows: int = 10_000,
    ) -> None:
        self.covariance = one_of("covariance", covariance, _CODES)
        self.bandwidth = bandwidth
        if isinstance(bandwidth, str):
            one_of("a bandwidth rule", bandwidth, RULES)
        elif bandwidth is not None:
            if not isinstance(bandwidth, jax.core.Tracer):
                self.bandwidth = _read_bandwidth(bandwidth)
            self.covariance = list(_CODES)[self.bandwidth.ndim]
        self.kernel = one_of("kernel", kernel, KERNELS)
        is_switch = isinstance(adaptive, bool | np.bool_)
        self.adaptive = float(adaptive) / 2 if is_switch else number("adaptive", adaptive)
        if self.adaptive > 1:
            raise ValueError(f"adaptive must be True, False or from 0 to 1, not {adaptive}")
        self.bounds: Any = None if bounds is None else read_ranges("bounds", bounds)
        self.max_rows = whole_number("max_rows", max_rows, 2)
        self.scored_apart = kernel != "gaussian" or bounds is not None
        self._is_closed = () if self.bounds is None else tuple(map(math.isfinite, self.bounds.flat))
        self._floor: Any = None

    @staticmethod
    def radius(kernel: str, n_columns: int) -> float:
        """A kernel's radius per unit of bandwidth. scikit-learn's `bandwidth` is this radius."""
        shape = KERNELS[one_of("kernel", kernel, KERNELS)]
        return shape.radius(whole_number("n_columns", n_columns))

    # EM

    def e_step(self, params: Params, batch: Batch) -> Categorical:
        """Which other row's kernel each row came from, and at a bound whether by reflection."""
        q, own = Categorical(self._leave_one_out(params, batch)), _own(params, batch)
        evidence = q.log_evidence + kde_sum.log_norm(_GAUSSIAN, params, batch, own)
        return q.replace(log_evidence=jnp.where(own < 0, 0, evidence))

    def statistics(self, params: Params, batch: Batch, q: Categorical) -> Any:
        """Σ r and Σ r·zzᵀ over pairs of rows, where z is their difference in bandwidths."""
        weights = jnp.where(_own(params, batch) < 0, 0, batch.weights)
        x, centres, scale = kde_sum.frame(params, self._with_images(params, batch))
        r = kde_sum.narrowed((q.probs * weights[:, None]).reshape(len(x), -1), params)
        if self.covariance == "full":
            z = x.T[:, :, None] - centres.T[:, None]
            return weights.sum(), jnp.einsum("ibn,jbn->ij", r[None] * z, z)

        def one_column(_: None, column: tuple[Array, Array, Array]) -> tuple[None, Array]:
            z = (column[0][:, None] - column[1][None]) * column[2]
            return None, (r * z * z).sum(axis=1).sum()

        return weights.sum(), jax.lax.scan(one_column, None, (x.T, centres.T, scale), unroll=4)[1]

    def m_step(self, params: Params, stats: Any) -> Params:
        """H = (1/N) Σᵢⱼ rᵢⱼ (xᵢ - xⱼ)(xᵢ - xⱼ)ᵀ."""
        if self.bandwidth is not None:
            return params
        count, second = stats
        if self.covariance == "full":
            factor = factorise(params["bandwidth"])[0]
            return self._floored(params, factor @ second @ factor.T / count)
        return self._floored(params, params["bandwidth"] ** 2 * second / count)

    def expected_log_joint(
        self, params: Params, batch: Batch, q: Categorical
    ) -> Float[Array, " row"]:
        """Σⱼ q(j)·log(wⱼ N(x | xⱼ, H)), with the weights renormalised without the row's own."""
        own = _own(params, batch)
        joint = q.expect(self._leave_one_out(params, batch))
        joint += kde_sum.log_norm(_GAUSSIAN, params, batch, own)
        # A row outside the objective must add nothing to the bound, whatever its q.
        return jnp.where(own < 0, -q.entropy(), joint)

    def _leave_one_out(self, params: Params, batch: Batch) -> Float[Array, "row source"]:
        images, own = self._with_images(params, batch), _own(params, batch)
        terms = kde_sum.log_kernels(_GAUSSIAN, params, images)
        return kde_sum.leave_out(terms, own.repeat(len(terms) // len(own))).reshape(len(own), -1)

    def _closed(self, n_columns: int) -> np.ndarray:
        """Whether each column has a bound below, and whether above."""
        return np.resize(self._is_closed, (n_columns, 2))

    def _bounded(self, params: Params) -> Params:
        """θ with its "bounds". θ itself must be finite, so its "mirrors" are 0 at an open end."""
        if self.bounds is None:
            return params
        open_ends = np.where(self._closed(len(params["mirrors"])), 0, [[-np.inf, np.inf]])
        return params | {"bounds": params["mirrors"] + open_ends}

    def _with_images(self, params: Params, batch: Batch) -> Batch:
        """Each row followed by its reflection in each bound. Farther images hardly move H."""
        if self.bounds is None:
            return batch
        x, bounds = jnp.asarray(batch.centred), batch.shift(params["mirrors"].T)
        closed = np.argwhere(self._closed(x.shape[1]))
        images = [x.at[:, j].set(2 * bounds[side, j] - x[:, j]) for j, side in closed]
        return batch.replace(centred=jnp.stack([x, *images], axis=1).reshape(-1, x.shape[1]))

    def _floored(self, params: Params, value: Array) -> Params:
        """θ with the best H for this scatter that is nowhere below the floor."""
        floor = self._floor
        if floor is None:
            floor = (
                DEFAULT_FLOOR * (diagonal(value) if self.covariance == "full" else value) + 1e-300
            )
        floor = floor.min() + 0 * floor if self.covariance == "spherical" else floor
        code, one = _CODES[self.covariance], jnp.ones(1, value.dtype)
        best = covariances.maximise(code, value[None], one, value[None], floor)[0]
        best = best if self.covariance == "full" else jnp.sqrt(best)
        return params | {"bandwidth": best[0] if self.covariance == "spherical" else best}

    # Starts

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """The kernels of a concrete batch, with a rule-of-thumb bandwidth."""
        data = read(np.asarray(batch.x), weights=np.asarray(batch.weights))
        return self.adapt(data.summary).first_start(data, np.random.default_rng(0)).params

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> list[Start]:
        """One start is enough."""
        return []

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """The given bandwidth, or to learn from, Scott's rule on the data's spread."""
        return Start(self._on_rows(data, learning=self.bandwidth is None))

    def start_from(self, init: Any, data: Dataset) -> Start:
        """A bandwidth to begin from. The kernels always come from the data."""
        params = self._on_rows(data, learning=self.bandwidth is None)
        if self.bandwidth is None:
            given = _read_bandwidth(init["bandwidth"] if isinstance(init, dict) else init)
            given = (
                np.full(data.n_columns, given)
                if self.covariance == "diag" and not given.ndim
                else given
            )
            params = params | {"bandwidth": conform(given, params["bandwidth"])}
        return Start(params)

    def project(self, params: Params) -> Params:
        """θ with the fixed bandwidth, or with one that respects the floor."""
        if isinstance(self.bandwidth, str):
            return params
        if self.bandwidth is not None:
            return params | {"bandwidth": jnp.asarray(self.bandwidth, params["centres"].dtype)}
        h, ones = params["bandwidth"], jnp.ones_like(params["centres"][0])
        return self._floored(params, h if self.covariance == "full" else h**2 * ones)

    def learning_rows(self, data: Dataset, rng: np.random.Generator) -> Dataset:
        """A sample, where there is a bandwidth to learn from more than `max_rows`."""
        if self.bandwidth is not None or len(data) <= self.max_rows:
            return data
        return kde_rows.learning_sample(data, self.max_rows, rng)

    def extended(self, params: Params, sample: Dataset, data: Dataset) -> Params:
        """A kernel on every row, with the sample's bandwidth narrowed to suit so many."""
        whole, counts = self._on_rows(data, learning=False), kde_rows.without_copies(data).counts
        h = kde_rows.rescaled(params["bandwidth"], params["weights"], counts, data.n_columns)
        floored = self.project({"bandwidth": h, "centres": whole["centres"][:1]})
        return whole | {"bandwidth": np.array(floored["bandwidth"])}

    def _on_rows(self, data: Dataset, learning: bool) -> Params:
        params = kde_rows.place_kernels(data, learning)
        params["bandwidth"] = np.array(self._first_bandwidth(data, len(params["weights"])))
        if self.bounds is not None:
            bounds = ranges_for("bounds", self.bounds, data)
            params["mirrors"] = np.where(np.isinf(bounds), 0, bounds)
        kde_sum.check_images(KERNELS[self.kernel], self._bounded(params))
        if self.adaptive:
            pilot = self._bounded(params)
            params["widths"] = kde_sum.adaptive_widths(self.kernel, pilot, self.adaptive)
            kde_sum.check_images(KERNELS[self.kernel], self._bounded(params))
        return params

    def _first_bandwidth(self, data: Dataset, n_kernels: int) -> Any:
        d, summary = data.n_columns, data.summary
        if self.bandwidth is None:
            h = np.maximum(summary.spread * n_kernels ** (-1 / (d + 4)), np.sqrt(self._floor))
        elif isinstance(self.bandwidth, str):
            h = by_rule(data, self.bandwidth)
        else:
            return self.bandwidth
        if self.covariance != "full":
            return h if self.covariance == "diag" else np.sqrt(np.mean(h**2))
        if self.bandwidth is None:
            return np.diag(h**2)
        # A rule's matrix has the data's correlations, and is no thinner than the floor.
        scaled = summary.residuals * (h / np.sqrt(summary.variance))
        return np.asarray(self._floored({}, jnp.asarray(scaled.T @ scaled))["bandwidth"])

    # What the engine and the fit ask

    def validate_for_fit(self, data: Dataset) -> None:
        """Bounds and a fixed bandwidth must suit the data; any other needs two distinct rows."""
        if self.bounds is not None:
            ranges_for("bounds", self.bounds, data)
        if self.bandwidth is None or isinstance(self.bandwidth, str):
            if data.count_distinct(enough=2) < 2:
                raise ValueError("learning a bandwidth needs 2 distinct rows; give a bandwidth")
        elif set(self.bandwidth.shape) - {data.n_columns}:
            raise ValueError(
                f"the bandwidth has shape {self.bandwidth.shape}, for {data.n_columns} columns"
            )

    def adapt(self, summary: Summary) -> Self:
        """Floor the bandwidth at half the rounding step, so that ties cannot collapse it."""
        return self.replace(_floor=(summary.step / 2) ** 2 + DEFAULT_FLOOR * summary.spread**2)

    def constraints_of(self, params: Params) -> Any:
        """Only a learned bandwidth is free."""
        free = positive_definite() if self.covariance == "full" else positive()
        return dict.fromkeys(params, held()) | {
            "bandwidth": free if self.bandwidth is None else held()
        }

    def width(self, params: Params, n_columns: int) -> int:
        """One number for each kernel, and in learning for each of its reflections."""
        if self.bandwidth is not None:
            return len(params["weights"])
        n_sources = len(params["weights"]) * (1 + int(self._closed(n_columns).sum()))
        return n_sources * (n_columns if self.covariance == "full" else 1)

    def rounding(self, params: Params, batch: Batch) -> Any:
        """Whitening rows before subtracting them loses digits far from the centre."""
        if self.covariance != "full":
            return 0.0
        h, centres = params["bandwidth"], kde_sum.frame(params, batch)[1]
        condition = ((factorise(h)[1] ** 2).sum(axis=0) * diagonal(h)).sum()
        reach = params["weights"] @ jnp.abs(centres).sum(axis=1)
        return jnp.finfo(batch.dtype).eps * reach + 16 * jnp.finfo(h.dtype).eps * condition

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """The log of the sum over every kernel, exact however far the row is from the data."""
        return kde_sum.log_density(KERNELS[self.kernel], self._bounded(params), batch)

    def scores(self, params: Params, batch: Batch) -> dict[str, Float[Array, " row"]]:
        """The leave-one-out likelihood with this kernel's own shape and every reflection."""
        own = _own(params, batch)
        terms = kde_sum.log_density(KERNELS[self.kernel], self._bounded(params), batch, own)
        return {"log_likelihood": jnp.where((own < 0) | (batch.weights == 0), 0, terms)}

    def assign(self, params: Params, batch: Batch) -> Categorical:
        """Which kernel each new row came from. None is left out."""
        return Categorical(kde_sum.log_terms(KERNELS[self.kernel], self._bounded(params), batch))

    def grid(self, params: Params, size: Any = None, limits: Any = None) -> Grid:
        """The density on a regular grid in 1 to 3 dimensions, in time that is linear in N.

        With a Gaussian kernel the error is at most 0.2%, 0.3% and 5% of the highest density in 1, 2
        and 3 dimensions. Only isolated spikes come near that, and small data is summed exactly.

        Args:
            params: θ.
            size: Points per axis, for all or for each. By default 1,024, 256 or 64.
            limits: (low, high) for all columns or for each. By default the kernels' whole range.
        """
        params = {name: np.asarray(value, np.float64) for name, value in params.items()}
        return on_grid(KERNELS[self.kernel], self._bounded(params), size, limits)

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """A random row of the data, plus the kernel's noise, folded inside any bounds."""
        first, second = jax.random.split(key)
        kernel, h = KERNELS[self.kernel], params["bandwidth"]
        rows = jax.random.choice(first, len(params["weights"]), (n,), p=params["weights"])
        x = jnp.asarray(params["centres"])[rows]
        z = kernel.draw(second, n, x.shape[1], x.dtype) * kernel.radius(x.shape[1])
        if "widths" in params:
            z *= jnp.asarray(params["widths"])[rows, None]
        x += z @ factorise(h)[0].T if self.covariance == "full" else z * jnp.reshape(h, (1, -1))
        return x if self.bounds is None else fold(x, self._bounded(params)["bounds"])

    def marginal(self, params: Params, columns: np.ndarray) -> tuple["KDE", Params]:
        """The same kernels on fewer columns. Only the Gaussian keeps its shape there."""
        if self.kernel != "gaussian":
            raise NotImplementedError(f"the {self.kernel} kernel's marginal has another shape")
        h = np.asarray(params["bandwidth"])
        kept = {"bandwidth": np.asarray(h[np.ix_(*[columns] * h.ndim)])}
        kept["centres"] = params["centres"][:, columns]
        bounds = None
        if self.bounds is not None:
            bounds = self._bounded(params)["bounds"][columns]
            kept["mirrors"] = params["mirrors"][columns]
        return KDE(kept["bandwidth"], adaptive=self.adaptive, bounds=bounds), params | kept

    def rows_of(self, params: Params) -> np.ndarray:
        """With nothing to learn, the centres are the rows."""
        return params["centres"]

    def notes(self, data: Dataset) -> list[str]:
        """Whether EM ran on a sample."""
        if self.bandwidth is not None or len(data) <= self.max_rows:
            return []
        return [
            f"the bandwidth was learned on at most {self.max_rows:,} rows and scaled to suit them "
            "all; the log-likelihood is an estimate from that sample"
        ]

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The bandwidth."""
        return {"bandwidth": params["bandwidth"]}

    def __repr__(self) -> str:
        is_given = not (self.bandwidth is None or isinstance(self.bandwidth, str))
        shown = {
            "bandwidth": np.asarray(self.bandwidth).tolist(),
            "covariance": None if is_given else self.covariance,
            "kernel": None if self.kernel == "gaussian" else self.kernel,
            "adaptive": float(self.adaptive) or None,
            "bounds": np.squeeze(self.bounds).tolist(),
        }
        arguments = ", ".join(f"{name}={v!r}" for name, v in shown.items() if v is not None)
        return f"{type(self).__name__}({arguments})"


def _own(params: Params, batch: Batch) -> Array:
    """Each row's own kernel; -1 for a row that is outside the objective."""
    own = jnp.asarray(params["own"])[batch.index] if "own" in params else batch.index
    return jnp.asarray(own, jnp.int32)


def _read_bandwidth(bandwidth: Any) -> np.ndarray:
    value = np.asarray(bandwidth)
    if value.dtype.kind not in "iuf":
        raise TypeError(
            f"bandwidth must be a number, one per column, a matrix or a rule: {bandwidth!r}"
        )
    value = value.astype(float)
    if value.ndim == 2 and value.shape[0] == value.shape[1]:
        check(positive_definite(), value, "a bandwidth matrix")
    elif value.ndim > 1 or not (np.isfinite(value) & (value > 0)).all():
        raise ValueError(
            f"bandwidth must be positive and finite, or a square matrix: {bandwidth!r}"
        )
    return value
