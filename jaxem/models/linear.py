"""What PPCA, PCA and factor analysis share: the linear-Gaussian model."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import number, whole_number
from jaxem.core.batch import Batch
from jaxem.core.constraints import check, held, positive, real
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, Start, conform
from jaxem.core.posteriors import Normal
from jaxem.core.precision import cast_floats, wide
from jaxem.core.summary import Summary, summarise_traced
from jaxem.families import factors

ESTIMATED = ("mean", "loadings", "noise_variance")


class LinearGaussian(LatentVariableModel):
    """z ~ N(0, I) and x = μ + Wz + ε, with ε ~ N(0, Ψ). NaN cells are missing at random.

    Attributes:
        n_factors: The length of z. `n_components` is None, as it counts a discrete latent's values.
        is_spherical: Whether Ψ is one variance for all columns.
    """

    shift_invariant = True
    handles_missing = True
    is_spherical: bool

    def __init__(self, n_components: int, *, floor: float = factors.DEFAULT_FLOOR) -> None:
        self.n_factors: Any = whole_number("the number of components", n_components)
        self.floor = number("floor", floor, strict=True)
        self._spread: Any = np.ones(1)
        self._floors: Any = 0.0
        self._weight: Any = 1.0

    # EM

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """Random loadings on the data's scale, and little noise. `fit` has better starts."""
        summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
        shape = (len(summary.mean), self.count(*batch.centred.shape))
        loadings = jnp.sqrt(summary.variance)[:, None] * jax.random.normal(key, shape, wide())
        noise = summary.spread**2 / 10
        params = (summary.mean, loadings, noise.min() if self.is_spherical else noise)
        return self.adapt(summary).project(dict(zip(ESTIMATED, params, strict=True)))

    def e_step(self, params: Params, batch: Batch) -> Normal:
        """The Gaussian p(z | x), given each row's observed cells."""
        return factors.posterior(params, batch)

    def statistics(self, params: Params, batch: Batch, q: Normal) -> factors.Sums:
        """What a regression of each column on z needs."""
        return factors.sums(params, batch, q, batch.weights)

    def m_step(self, params: Params, stats: factors.Sums) -> Params:
        """μ and W by regression on z, and Ψ from the residuals."""
        new, squares, counts = factors.regress(params, stats)
        if self.is_spherical:
            squares, counts = squares.sum(), counts.sum()
        noise = factors.best_noise(squares, counts, params["noise_variance"])
        return self.project(new | {"noise_variance": noise})

    def maximise(self, params: Params, stats: factors.Sums) -> Params:
        """The M-step, with z's own mean and covariance fitted too."""
        return self._refreshed(factors.restandardised(self.m_step(params, stats), stats))

    def expected_log_joint(self, params: Params, batch: Batch, q: Normal) -> Float[Array, " row"]:
        """E_q[log N(z | 0, I) + log N(x | μ + Wz, Ψ)]."""
        return factors.expected_log_joint(params, batch, q)

    # Before the fit

    def count(self, n_rows: int, n_columns: int) -> int:
        """The number of factors to fit to data of this shape."""
        return self.n_factors

    def validate_for_fit(self, data: Dataset) -> None:
        """The data must vary, and have a row and a column for each component."""
        if data.labels is not None:
            self.start_from_labels(data.labels, data)
        most, wanted = min(len(data), data.n_columns), self.count(len(data), data.n_columns)
        if wanted > most:
            raise ValueError(
                f"{wanted} components need as many rows and columns, but the data is "
                f"{len(data)} by {data.n_columns}; ask for at most {most}"
            )
        factors.check_size(data, wanted)
        if not data.summary.variance.any():
            raise ValueError("every column is constant, so there is no variance to explain")

    def adapt(self, summary: Summary) -> Self:
        """Take the floor from the data's spread."""
        floors = factors.floors(summary, self.floor, self.is_spherical)
        return self.replace(_spread=summary.spread, _floors=floors, _weight=summary.weight)

    @abstractmethod
    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """A start from the data's second moments."""

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> Sequence[Start]:
        """None beyond the first."""
        return []

    def start_from(self, init: Any, data: Dataset) -> Start:
        """Parameters, of which any left out come from the default start."""
        if not isinstance(init, Mapping) or not init.keys() & set(ESTIMATED):
            raise TypeError(f"init must be an earlier fit, or a dictionary of {list(ESTIMATED)}")
        model = self
        if self.n_factors is None and np.ndim(init.get("loadings", ())) == 2:
            model = self.replace(n_factors=np.shape(init["loadings"])[1])
        template = model.first_start(data, np.random.default_rng(0)).params
        if unknown := sorted(init.keys() - self.conclude(template, 0.0).keys()):
            raise ValueError(f"init has {unknown}, but the parameters are {list(ESTIMATED)}")
        params = conform({name: init.get(name, template[name]) for name in ESTIMATED}, template)
        check(self.constraints_of(params), params, "init")
        return Start(params)

    def start_from_labels(self, labels: np.ndarray, data: Dataset) -> Start:
        """There is none."""
        raise TypeError(f"labels need a discrete latent variable, and {self!r} has none")

    def project(self, params: Params) -> Params:
        """θ with the noise at or above its floor."""
        noise = jnp.maximum(params["noise_variance"], self._floors)
        return self._refreshed(params | {"noise_variance": noise})

    def _refreshed(self, params: Params) -> Params:
        """Any derived entries follow θ as it moves, so that they have standard errors too."""
        if len(params) == len(ESTIMATED):
            return params
        return self.conclude(params, 0.0) | {name: params[name] for name in ESTIMATED}

    # For the engine

    def constraints_of(self, params: Params) -> Any:
        """The noise is positive. Whatever `conclude` derives has no freedom of its own."""
        return dict.fromkeys(params, held()) | {
            "mean": real(scale=self._spread),
            "loadings": real(scale=self._spread[:, None]),
            "noise_variance": positive(),
        }

    def width(self, params: Params, n_columns: int) -> int:
        """A row, its residual and its q."""
        return factors.width(*np.shape(params["loadings"]))

    def rounding(self, params: Params, batch: Batch) -> Any:
        """It grows with the ratio of signal to noise."""
        return factors.rounding(params, batch)

    # After the fit

    def n_params(self, params: Params) -> int:
        """μ, Ψ, and W up to a rotation."""
        n_columns, n_factors = np.shape(params["loadings"])
        return factors.count_parameters(n_columns, n_factors, np.size(params["noise_variance"]))

    def assign(self, params: Params, batch: Batch) -> Normal:
        """q(z), with a covariance for every row."""
        q = cast_floats(self.e_step(params, batch), batch.dtype)
        shape = (len(q.mean), *q.covariance.shape[1:])
        return q.replace(covariance=jnp.broadcast_to(q.covariance, shape))

    def transform(self, params: Params, batch: Batch) -> Float[Array, "row factor"]:
        """E[z | x], the factor scores."""
        return self.e_step(params, batch).mean.astype(batch.dtype)

    def inverse_transform(self, params: Params, z: np.ndarray) -> Float[np.ndarray, "row column"]:
        """The rows that these coordinates stand for."""
        directions = self.directions(params)
        if np.shape(z)[1:] != (len(directions),):
            raise ValueError(
                f"the fit has {len(directions)} components, but z has shape {np.shape(z)}; give "
                "one row of coordinates for each row to rebuild"
            )
        return z @ directions + params["mean"]

    def directions(self, params: Params) -> Float[np.ndarray, "factor column"]:
        """How far one unit of each coordinate moves a row."""
        return params["loadings"].T

    def impute(self, params: Params, batch: Batch) -> tuple[Array, Array]:
        """The mean and the variance of every cell, given its row's observed cells."""
        return factors.completions(params, self.e_step(params, batch))

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """x = μ + Wz + ε."""
        return factors.draw(key, params, n)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join([repr(self.n_factors), *self._options()])})"

    def _options(self) -> list[str]:
        is_usual = not isinstance(self.floor, float) or self.floor == factors.DEFAULT_FLOOR
        return [] if is_usual else [f"floor={self.floor!r}"]
