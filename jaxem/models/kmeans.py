"""k-means: a mixture of equal spherical Gaussians, in the limit of zero temperature."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import held, real
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed, overlay, spread_out
from jaxem.core.model import Largest, Params, Search, Start
from jaxem.core.posteriors import Assignment, Categorical, PointMass
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families.gaussian import LOG_2PI
from jaxem.models import seeding
from jaxem.models.mixture import Mixture
from jaxem.models.nearest import all_distances, nearest, uses_product, with_ones

_FEW_CLUSTERS = 16
"""For so few, a product with the responsibilities costs less than adding rows by label."""

_MANY_CLUSTERS = range(48, 1025)
"""Above these, the table of distances between three times as many seeds grows too large."""


class Centroid(Family):
    """A Gaussian of unit variance, without its constant: log p = -‖x - μ‖² / 2.

    "variance" is the pooled variance within clusters. It plays no part in the objective, and turns
    the fitted centres into a density.
    """

    shift_invariant = True

    def __init__(self) -> None:
        self._centre: Any = np.zeros(1)
        self._spread: Any = 1.0
        self._sums_wide = True

    @property
    def constraints(self) -> Any:
        """Only the centres are free."""
        return {"mean": real(scale=self._spread), "variance": held(())}

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """-‖x - μ‖² / 2."""
        return -0.5 * ((x - params["mean"]) ** 2).sum()

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """-‖x - μₖ‖² / 2 for each row and centre."""
        return (-0.5 * all_distances(batch.centred, batch.shift(params["mean"]))).T

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Σ r, and Σ r·x about the data's centre.

        The sums do not depend on θ, so the centres stop changing exactly when the labels do.
        """
        n_columns, dtype = batch.centred.shape[1], wide() if self._sums_wide else batch.dtype
        x, w = batch.centred.astype(dtype), batch.weights.astype(dtype)
        if len(params["mean"]) <= min(n_columns, _FEW_CLUSTERS):
            r = q.probs.T.astype(dtype) * w[None]
            count, total = r.sum(axis=1), r @ x
        else:
            if n_columns < 4:  # Four numbers are one vector addition.
                rows = jnp.stack([*(x.T * w[None]), *[w] * (4 - n_columns)]).T
            else:
                rows = with_ones(x) * w[:, None]
            total = q.total(rows)
            count, total = total[:, n_columns], total[:, :n_columns]
        count, offset = count.astype(wide()), batch.origin - self._centre
        return Moments(count, total.astype(wide()) + count[:, None] * offset[None])

    def m_steps(self, params: Params, stats: Moments, fixed: Fixed) -> Params:
        """μ = Σ r·x / Σ r."""
        count = stats.count[:, None]
        mean = self._centre[None] + stats.total / jnp.where(count > 0, count, 1)
        return overlay(params | {"mean": jnp.where(count > 0, mean, params["mean"])}, fixed)

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Always: the coordinates of a centre are independent."""
        return True

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Remember the data's centre, and one scale for all columns.

        Sums in float32 are faster, but blur clusters that lie very far apart for their size.
        """
        spread = summary.spread.max()
        is_safe = summary.is_float32 and summary.variance.max() < (100 * spread) ** 2
        return self.replace(_centre=summary.centre, _spread=spread, _sums_wide=not is_safe)

    def initial(self, summary: Summary) -> Params:
        """The data's mean. The variance is not yet known."""
        return {"mean": summary.mean, "variance": np.ones(())}

    @property
    def least_variance(self) -> Any:
        """Keeps the density finite where every row is on a centre."""
        return 1e-24 * self._spread**2

    def width(self, n_columns: int) -> int:
        """One distance, and the work of finding the least."""
        return 2

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """The rounding of the centres, and the digits that the product formula cancels."""
        eps, mean = jnp.finfo(batch.dtype).eps, params["mean"]
        reach = (batch.shift(mean) ** 2).sum(axis=1).max()
        error = 1e3 * eps**2 * reach + jnp.finfo(mean.dtype).eps ** 2 * (mean**2).sum(axis=1).max()
        if uses_product(*mean.shape):
            error += 2 * eps * reach
        return error

    def samples(
        self, key: PRNGKeyArray, params: Params, labels: Int[Array, " row"]
    ) -> Float[Array, "row column"]:
        """A centre plus spherical noise."""
        mean, variance = (jnp.asarray(params[name])[labels] for name in ("mean", "variance"))
        return mean + jnp.sqrt(variance)[:, None] * jax.random.normal(key, mean.shape, mean.dtype)

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """The centres and one variance."""
        return super().n_params(params, fixed) + 1


class KMeans(Mixture):
    """Lloyd's algorithm, as hard EM. The objective is minus half the inertia.

    The centres are `params["mean"]`. `log_prob`, `sample` and the criteria treat the fit as a
    mixture with equal weights and the pooled variance within clusters.

    Args:
        n_clusters: K.
        temperature: Above 0, this is EM for a Gaussian mixture with equal weights and that
            variance, in the data's units.
        seeding: "varied", or only one of "k-means++", "random" (rows) and "hierarchical".
        fixed: `{"mean": centres}` holds centres in place. NaN leaves an entry free.
    """

    spaces = ("raw",)
    family: Centroid

    def __init__(
        self,
        n_clusters: int,
        *,
        temperature: float = 0.0,
        seeding: str = "varied",
        fixed: Fixed | None = None,
    ) -> None:
        if fixed and set(fixed) != {"mean"}:
            raise ValueError(f"k-means can fix only 'mean', not {sorted(fixed)}")
        super().__init__(
            Centroid(), n_clusters, temperature=temperature, seeding=seeding, fixed=fixed
        )

    @property
    def n_clusters(self) -> int:
        """K."""
        return self.n_components

    @property
    def scored_apart(self) -> bool:
        """The inertia is not a likelihood."""
        return True

    @property
    def evidence_is_negative(self) -> bool:
        """At zero temperature it is minus half a squared distance."""
        return self.hard

    def log_weights(self, params: Params) -> Float[Array, " component"]:
        """Equal weights add a constant, which is dropped."""
        return jnp.zeros(self.n_components)

    def e_step(self, params: Params, batch: Batch) -> Assignment:
        """Give each row to its nearest centre."""
        if not self.hard:
            return super().e_step(params, batch)
        distance, labels = nearest(batch.centred, batch.shift(params["mean"]))
        return PointMass(labels, -0.5 * distance, self.n_components)

    def maximise(self, params: Params, stats: Moments) -> Params | Search:
        """Move each centre to its mean, and an empty cluster's to the farthest row."""
        new, is_empty = self.m_step(params, stats), stats.count == 0
        if self.fixed:
            is_empty &= jnp.isnan(spread_out(self.fixed["mean"], new["mean"].shape)).all(axis=1)
        return _Relocation(new, is_empty) if self.hard else new

    def _weights(self, params: Params, counts: Array) -> Array:
        return jnp.full_like(counts, 1 / self.n_components)

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """Among varied seedings, the hierarchical one."""
        if self._merges:
            return self.starts(data, rng, 1)[0]
        return super().first_start(data, rng)

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> Sequence[Start]:
        """With many clusters only merged seeds, as the others nearly always miss some cluster."""
        model = self.replace(seeding="hierarchical") if self._merges else self
        return Mixture.starts(model, data, rng, n)

    @property
    def _merges(self) -> bool:
        return self.seeding == "varied" and self.n_components in _MANY_CLUSTERS

    @property
    def starts_on_sample(self) -> int | None:
        """Merged seeds cost more than the passes that follow them, and differ little in the end."""
        return 1 if self._merges else None

    def width(self, params: Params, n_columns: int) -> int:
        """The distances, or with few clusters the row itself."""
        return max(super().width(params, n_columns), 2 * n_columns)

    def search_rows(self, n_columns: int) -> int:
        """Each row tells of every coordinate of its centre, so more columns need no more rows."""
        return 32

    def start_from_labels(self, labels: np.ndarray, data: Dataset) -> Start:
        """Each group's mean."""
        points = seeding.embed(data, "raw")
        means = seeding.group_means(points, data.counts, labels, self.n_components)[0]
        return self.start_from_centres(means + data.summary.centre, data)

    def start_from_centres(self, centres: np.ndarray, data: Dataset) -> Start:
        """The centres themselves, except where they are fixed."""
        if self.fixed:
            held = spread_out(self.fixed["mean"], centres.shape)
            centres = np.where(np.isnan(held), centres, held)
        return Start(self.placeholder(data.summary) | {"mean": centres})

    def project(self, params: Params) -> Params:
        """Complete θ from the centres, which may be given alone."""
        mean = params["mean"] if isinstance(params, Mapping) else params
        zeros = jnp.zeros(self.n_components, mean.dtype)
        given = params if isinstance(params, Mapping) else {"mean": mean.reshape(len(zeros), -1)}
        return super().project({"weights": zeros, "variance": zeros + 1, **given})

    def conclude(self, params: Params, mean_evidence: Any) -> Params:
        """Set the variance: the temperature, or at zero the pooled variance within clusters."""
        pooled = -2 * mean_evidence / params["mean"].shape[1] + self.family.least_variance
        return params | {
            "variance": 0 * params["variance"] + (pooled if self.hard else self.temperature)
        }

    def constraints_of(self, params: Params) -> Any:
        """The weights are not free."""
        return super().constraints_of(params) | {"weights": held(())}

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """The density of the equal mixture with the pooled variance."""
        variance, n_columns = params["variance"][0], batch.centred.shape[1]
        constant = -n_columns / 2 * (LOG_2PI + jnp.log(variance)) - np.log(self.n_components)
        scores = self.log_joint(params, batch) * (1 / variance).astype(batch.dtype)
        return Categorical(scores).log_evidence + constant.astype(batch.dtype)

    def scores(self, params: Params, batch: Batch) -> dict[str, Array]:
        """The log-likelihood and the inertia."""
        inertia = nearest(batch.centred, batch.shift(params["mean"]))[0]
        return super().scores(params, batch) | {"inertia": inertia}

    def transform(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The distance to each centre."""
        return jnp.sqrt(-2 * self.log_joint(params, batch))

    def n_params(self, params: Params) -> int:
        """The weights do not count."""
        return self.family.n_params(params, self.fixed)

    def flaws(self, params: Params, data: Dataset, rows: np.ndarray | None = None) -> list[str]:
        """None: the inertia is bounded, and empty clusters are moved."""
        return []

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The centres."""
        return {"centre": params["mean"]}

    def __repr__(self) -> str:
        arguments = [str(self.n_components), *self._options(temperature=0.0)]
        return f"{type(self).__name__}({', '.join(arguments)})"


class _Relocation(Search):
    """Move each empty cluster to the row farthest from any centre. The inertia cannot rise."""

    def __init__(self, params: Params, is_empty: Array) -> None:
        self.params, self.is_empty, self.done = params, is_empty, ~is_empty.any()

    def statistics(self, model: KMeans, batch: Batch) -> Largest:
        distance = nearest(batch.centred, batch.shift(self.params["mean"]))[0]
        can_move = (batch.weights > 0) & (True if batch.labels is None else batch.labels < 0)
        distance = jnp.where(can_move, distance, -1)
        row = distance.argmax()
        return Largest(distance[row], batch.centred[row] + batch.origin)

    def advance(self, model: KMeans, stats: Largest) -> Self:
        k = self.is_empty.argmax()
        mean = self.params["mean"].at[k].set(stats.value.astype(self.params["mean"].dtype))
        return type(self)(self.params | {"mean": mean}, self.is_empty.at[k].set(False))
