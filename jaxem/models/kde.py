"""Kernel density estimation, as a mixture with one Gaussian fixed on each row."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import one_of
from jaxem.core.batch import Batch
from jaxem.core.constraints import check, held, positive, positive_definite
from jaxem.core.data import Dataset, read
from jaxem.core.linalg import diagonal, factorise, squared_distances
from jaxem.core.model import LatentVariableModel, Params, Start, conform
from jaxem.core.posteriors import Categorical
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families import covariance as covariances
from jaxem.families.gaussian import DEFAULT_FLOOR, LOG_2PI
from jaxem.models.kernels import place_kernels

_CODES = {"spherical": "VII", "diag": "VVI", "full": "VVV"}


class KDE(LatentVariableModel):
    """p(x) = Σⱼ wⱼ N(x | xⱼ, H), with H fixed or learned by EM.

    The plain likelihood would drive H to zero, so training leaves each row's own kernel out. The
    objective and `log_likelihood` are that leave-one-out likelihood; `log_prob` uses every kernel.

    `params["bandwidth"]` is the kernel's standard deviation (one, or one per column), or for a
    full kernel its covariance matrix H. The other parameters hold the kernels: "centres",
    "weights", and "own", which gives each row's kernel.

    Args:
        bandwidth: A fixed bandwidth, in any of those three forms. None learns one.
        covariance: What to learn: "diag" (one per column), "spherical" (one for all) or "full".
    """

    shift_invariant = True
    holds_rows = True

    def __init__(self, bandwidth: Any = None, covariance: str = "diag") -> None:
        self.covariance = one_of("covariance", covariance, _CODES)
        self.bandwidth = bandwidth
        if bandwidth is not None:
            if not isinstance(bandwidth, jax.core.Tracer):
                self.bandwidth = _read_bandwidth(bandwidth)
            self.covariance = list(_CODES)[self.bandwidth.ndim]
        self._floor: Any = None

    # EM

    def e_step(self, params: Params, batch: Batch) -> Categorical:
        """Which other row's kernel each row came from."""
        q = Categorical(self._leave_one_out(params, batch))
        evidence = q.log_evidence + self._log_norm(params, batch)
        return q.replace(log_evidence=jnp.where(_own(params, batch) < 0, 0, evidence))

    def statistics(self, params: Params, batch: Batch, q: Categorical) -> Any:
        """Σ r and Σ r·zzᵀ over pairs of rows, where z is their difference in bandwidths."""
        weights = jnp.where(_own(params, batch) < 0, 0, batch.weights)
        r = q.probs * weights[:, None]
        x, centres, scale = self._frame(params, batch)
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
        joint = q.expect(self._leave_one_out(params, batch)) + self._log_norm(params, batch)
        # A row outside the objective must add nothing to the bound, whatever its q.
        return jnp.where(_own(params, batch) < 0, -q.entropy(), joint)

    def _log_kernels(self, params: Params, batch: Batch) -> Float[Array, "row kernel"]:
        x, centres, scale = self._frame(params, batch)
        log_weights = jnp.log(params["weights"]).astype(batch.dtype)
        return log_weights[None] - 0.5 * squared_distances(x, centres, scale)

    def _leave_one_out(self, params: Params, batch: Batch) -> Float[Array, "row kernel"]:
        kernels = jnp.arange(len(params["weights"]), dtype=jnp.int32)
        is_own = _own(params, batch)[:, None] == kernels[None]
        return jnp.where(is_own, -jnp.inf, self._log_kernels(params, batch))

    def _log_norm(self, params: Params, batch: Batch, leave_out: bool = True) -> Array:
        """-log |2πH| / 2, less the log of the weight that is left."""
        n_columns, h = batch.centred.shape[1], params["bandwidth"]
        sd = diagonal(factorise(h)[0]) if self.covariance == "full" else h * jnp.ones(n_columns)
        value = -(jnp.log(sd) + LOG_2PI / 2).sum()
        if leave_out:
            value -= jnp.log1p(-jnp.asarray(params["weights"])[_own(params, batch)])
        return value.astype(batch.dtype)

    def _frame(self, params: Params, batch: Batch) -> tuple[Array, Array, Any]:
        """Rows, centres, and the factors that turn their differences into bandwidths."""
        if self.covariance != "full":
            scale = jnp.ones(batch.centred.shape[1]) / params["bandwidth"]
            return batch.centred, batch.shift(params["centres"]), scale.astype(batch.dtype)
        whitener = factorise(params["bandwidth"])[1]
        x, centres = (
            (whitener @ points.T.astype(wide())).astype(batch.dtype).T
            for points in (batch.centred, params["centres"] - batch.origin[None])
        )
        return x, centres, None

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
        """Scott's rule on the data's spread."""
        params, bandwidth = place_kernels(data, learning=self.bandwidth is None), self.bandwidth
        if bandwidth is None:
            h = data.summary.spread * len(params["weights"]) ** (-1 / (data.n_columns + 4))
            h = np.maximum(h, np.sqrt(self._floor))
            bandwidth = {"spherical": np.sqrt(np.mean(h**2)), "diag": h, "full": np.diag(h**2)}
            bandwidth = bandwidth[self.covariance]
        return Start(params | {"bandwidth": np.array(bandwidth)})

    def start_from(self, init: Any, data: Dataset) -> Start:
        """A bandwidth to begin from. The kernels always come from the data."""
        params = self.first_start(data, np.random.default_rng(0)).params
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
        if self.bandwidth is not None:
            return params | {"bandwidth": jnp.asarray(self.bandwidth, params["centres"].dtype)}
        h, ones = params["bandwidth"], jnp.ones_like(params["centres"][0])
        return self._floored(params, h if self.covariance == "full" else h**2 * ones)

    # What the engine and the fit ask

    def validate_for_fit(self, data: Dataset) -> None:
        """A fixed bandwidth must suit the columns, and a learned one needs two distinct rows."""
        if self.bandwidth is None:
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
        """One number for each kernel."""
        is_wide = self.covariance == "full" and self.bandwidth is None
        return len(params["weights"]) * (n_columns if is_wide else 1)

    def rounding(self, params: Params, batch: Batch) -> Any:
        """Whitening rows before subtracting them loses digits far from the centre."""
        if self.covariance != "full":
            return 0.0
        h, centres = params["bandwidth"], self._frame(params, batch)[1]
        condition = ((factorise(h)[1] ** 2).sum(axis=0) * diagonal(h)).sum()
        reach = params["weights"] @ jnp.abs(centres).sum(axis=1)
        return jnp.finfo(batch.dtype).eps * reach + 16 * jnp.finfo(h.dtype).eps * condition

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """The log of the sum over every kernel, exact however far the row is from the data."""
        kernels = jnp.exp(-0.5 * squared_distances(*self._frame(params, batch)))
        total = kernels @ jnp.asarray(params["weights"], batch.dtype)
        # Finding each row's largest term is a third of the work, and only far rows need it.
        evidence = jax.lax.cond(
            total.min() > jnp.sqrt(jnp.finfo(batch.dtype).tiny),
            lambda: jnp.log(total),
            lambda: Categorical(self._log_kernels(params, batch)).log_evidence,
        )
        return evidence + self._log_norm(params, batch, leave_out=False)

    def assign(self, params: Params, batch: Batch) -> Categorical:
        """Which kernel each new row came from. None is left out."""
        return Categorical(self._log_kernels(params, batch))

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """A random row of the data, plus the kernel's noise."""
        first, second = jax.random.split(key)
        centres = jax.random.choice(
            first, jnp.asarray(params["centres"]), (n,), p=params["weights"]
        )
        z, h = jax.random.normal(second, centres.shape, centres.dtype), params["bandwidth"]
        return centres + (
            z @ factorise(h)[0].T if self.covariance == "full" else z * jnp.reshape(h, (1, -1))
        )

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The bandwidth."""
        return {"bandwidth": params["bandwidth"]}

    def __repr__(self) -> str:
        if self.bandwidth is None:
            return f"{type(self).__name__}(covariance={self.covariance!r})"
        return f"{type(self).__name__}(bandwidth={np.asarray(self.bandwidth).tolist()})"


def _own(params: Params, batch: Batch) -> Array:
    """Each row's own kernel; -1 for a row that is outside the objective."""
    return jnp.asarray(params["own"])[batch.index].astype(jnp.int32)


def _read_bandwidth(bandwidth: Any) -> np.ndarray:
    value = np.asarray(bandwidth)
    if value.dtype.kind not in "iuf":
        raise TypeError(f"bandwidth must be a number, one per column, or a matrix: {bandwidth!r}")
    value = value.astype(float)
    if value.ndim == 2 and value.shape[0] == value.shape[1]:
        check(positive_definite(), value, "a bandwidth matrix")
    elif value.ndim > 1 or not (np.isfinite(value) & (value > 0)).all():
        raise ValueError(
            f"bandwidth must be positive and finite, or a square matrix: {bandwidth!r}"
        )
    return value
