"""The multivariate Gaussian."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxem.core.arguments import number, one_of
from jaxem.core.batch import Batch
from jaxem.core.constraints import positive, positive_definite, real
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed, count_fixed, keep_where, overlay, spread_out
from jaxem.core.linalg import diagonal, factorise, outer, symmetric
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families import covariance as covariances
from jaxem.families import degeneracy
from jaxem.families.missing import Completion, complete
from jaxem.families.prior import Prior

LOG_2PI = float(np.log(2 * np.pi))
DEFAULT_FLOOR = 1e-8


class Whitened(NamedTuple):
    """Rows in each component's own frame, z = L⁻¹(x - μ), where Σ = LLᵀ."""

    z: Float[Array, "component column row"]
    log_norm: Float[Array, "component #row"]
    completion: Completion | None


class Gaussian(Family):
    """N(x | μ, Σ).

    The parameters are "mean" and "covariance", or "mean" and "variance" (one per column) where the
    covariance is diagonal or spherical.

    Args:
        covariance: "full", "tied", "diag", "spherical", or one of mclust's fourteen codes.
        floor: The least variance in any direction, as a share of the data's squared spread.
        prior: A `Prior`, or True for the default one, to find the posterior mode.
    """

    shift_invariant = True
    handles_missing = True

    def __init__(
        self, covariance: str = "full", floor: float = DEFAULT_FLOOR, prior: Prior | bool = False
    ) -> None:
        choices = (*covariances.ALIASES, *covariances.CODES)
        self.covariance = one_of("covariance", covariance, choices)
        self.floor = number("floor", floor, strict=True)
        if not isinstance(prior, Prior | bool | None):
            raise TypeError(f"prior must be a Prior, True or False, not {prior!r}")
        self.prior = Prior() if prior is True else prior or None
        self._spread: Any = None
        self._floors: Any = None
        self._prior: Any = None
        self._codes: tuple[str, ...] = ()
        self._choice: Any = None

    @property
    def code(self) -> str:
        """The three letters for volume, shape and orientation."""
        return covariances.ALIASES.get(self.covariance, self.covariance)

    @property
    def is_diagonal(self) -> bool:
        """Whether the axes are the columns, so that a covariance is kept as its diagonal."""
        return self.code[2] == "I"

    @property
    def key(self) -> str:
        """The name of Σ among the parameters."""
        return "variance" if self.is_diagonal else "covariance"

    @property
    def constraints(self) -> Any:
        """The mean is real, on the data's scale, and Σ is positive."""
        mean = real(scale=1.0 if self._spread is None else self._spread)
        return {"mean": mean, self.key: positive() if self.is_diagonal else positive_definite()}

    # The density

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """log N(x | μ, Σ)."""
        one: Any = jnp.ones(1)
        batch = Batch(jnp.asarray(x)[None], jnp.zeros_like(x), one, one)
        return Gaussian.log_probs(self, jax.tree.map(lambda a: a[None], params), batch)[0, 0]

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """log N(x | μ, Σ) = -(‖z‖² + log |2πΣ|) / 2, over a row's observed cells."""
        z, log_norm, _ = self.whiten(params, batch)
        return (log_norm - 0.5 * (z * z).sum(axis=1)).T

    def whiten(self, params: Params, batch: Batch) -> Whitened:
        """The rows in each component's frame, with missing cells at their conditional means."""
        whitener = self._factors(params)[1]
        pivots = whitener if self.is_diagonal else diagonal(whitener)
        log_norms = (jnp.log(pivots) - LOG_2PI / 2).astype(wide())
        log_norm = log_norms.sum(axis=1, keepdims=True).astype(batch.dtype)
        gaps = batch.centred.T[None] - batch.shift(params["mean"])[:, :, None]
        completion = None
        if batch.missing:
            is_missing = ~batch.observed.T
            gaps = jnp.where(is_missing[None], 0, gaps)
            if self.is_diagonal:
                log_norm = log_norms.astype(batch.dtype) @ (~is_missing).astype(batch.dtype)
            else:
                # The precision matrix squares the condition number, so this is done wide.
                gaps = gaps.astype(whitener.dtype)
                completion = complete(whitener.mT @ whitener, gaps, is_missing, batch.missing)
                gaps = completion.gaps
                log_norm += (completion.log_det + LOG_2PI * is_missing.sum(axis=0)[None]) / 2
        whitener = whitener.astype(gaps.dtype)
        z = whitener[:, :, None] * gaps if self.is_diagonal else whitener @ gaps
        return Whitened(z.astype(batch.dtype), log_norm.astype(batch.dtype), completion)

    def _factors(self, params: Params) -> tuple[Array, Array]:
        """L and L⁻¹, or their diagonals."""
        if self.is_diagonal:
            return jnp.sqrt(params["variance"]), jax.lax.rsqrt(jnp.asarray(params["variance"]))
        return factorise(params["covariance"])

    def square(self, vectors: Array) -> Array:
        """vvᵀ, or its diagonal."""
        return vectors**2 if self.is_diagonal else outer(vectors)

    # The M-step

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Σ r, Σ r·z and Σ r·zzᵀ. In the component's own frame, none of them loses digits."""
        z, _, completion = self.whiten(params, batch)
        r = q.probs.T * batch.weights[None]
        rz = r[:, None] * z
        second = (rz * z).sum(axis=2) if self.is_diagonal else jnp.einsum("kib,kjb->kij", rz, z)
        if completion is not None:
            whitener = self._factors(params)[1]
            second += whitener @ completion.total_covariance(r) @ whitener.mT
        elif batch.missing:
            second += r @ (~batch.observed).astype(r.dtype)
        return Moments(r.sum(axis=1), (rz.sum(axis=2), second))

    def sample_moments(self, params: Params, stats: Moments) -> tuple[Array, Array]:
        """Each component's x̄ - μ, and its sample covariance about x̄, in the data's units."""
        count = jnp.where(stats.count > 0, stats.count, 1)
        first, second = jax.vmap(lambda n, total: (total[0] / n, total[1] / n))(count, stats.total)
        factor, second = self._factors(params)[0], second - self.square(first)
        if self.is_diagonal:
            return factor * first, factor**2 * second
        return jnp.einsum("kij,kj->ki", factor, first), symmetric(factor @ second @ factor.mT)

    def with_prior(self, params: Params, stats: Moments) -> tuple[Array, Array, Array]:
        """The same with the prior's pseudo-rows: x̄ - μ, the scatter about x̄, and x̄'s weight."""
        shift, sample = self.sample_moments(params, stats)
        prior, count = self.resolved_prior, stats.count
        pulled = count + prior.shrinkage
        apart = prior.mean[None] - params["mean"] - shift
        pull = (prior.shrinkage / pulled)[:, None]
        scatter = _times(count, sample + self.square(apart * jnp.sqrt(pull))) + prior.scale[None]
        return shift + pull * apart, scatter, pulled

    def m_steps(self, params: Params, stats: Moments, fixed: Fixed) -> Params:
        """μ = x̄, and Σ is the best in its family for the sample covariance about μ."""
        if self.prior is None:
            shift, sample = self.sample_moments(params, stats)
            count, leverage = stats.count, jnp.ones_like(stats.count)
        else:
            shift, scatter, pulled = self.with_prior(params, stats)
            count = stats.count + self._prior.dof + shift.shape[1] + 2
            sample, leverage = _times(1 / count, scatter), pulled / count
        mean = params["mean"] + shift
        if "mean" in fixed:
            best, mean = mean, self.nearest_mean(params, mean, fixed)
            sample += _times(leverage, self.square(mean - best))
        return {"mean": mean, self.key: self.best_covariances(params, sample, count, fixed)}

    def nearest_mean(self, params: Params, best: Array, fixed: Fixed) -> Array:
        """Given the fixed coordinates of a mean, the others follow by regression on them."""
        mean = overlay({"mean": best}, fixed)["mean"]
        if self.is_diagonal:
            return mean
        is_free = jnp.isnan(spread_out(fixed["mean"], best.shape))
        whitener = self._factors(params)[1]
        gaps = (mean - best)[:, :, None]

        def one(precision: Array, gaps: Array, is_free: Array) -> Array:
            return complete(precision[None], gaps[None], is_free[:, None], len(gaps)).gaps[0, :, 0]

        return jnp.where(is_free, best + jax.vmap(one)(whitener.mT @ whitener, gaps, is_free), mean)

    def best_covariances(self, params: Params, sample: Array, count: Array, fixed: Fixed) -> Array:
        """The best Σ in the family for these sample covariances, given the floor and `fixed`."""
        old = jnp.asarray(params[self.key])
        if self.key in fixed:
            is_fixed = ~jnp.isnan(spread_out(fixed[self.key], old.shape))
            count = jnp.where(is_fixed.reshape(len(old), -1).all(axis=1), 0, count)
        sample = keep_where(count == 0, old, sample)
        steps = [
            functools.partial(covariances.maximise, code) for code in self._codes or [self.code]
        ]
        arguments = (sample, count, old, self.floors(params))
        new = jax.lax.switch(self._choice, steps, *arguments) if steps[1:] else steps[0](*arguments)
        return overlay({self.key: new}, fixed)[self.key]

    def log_priors(self, params: Params) -> Any:
        """The normal-inverse-Wishart log density of every component, up to a constant."""
        if self.prior is None:
            return 0.0
        prior, whitener = self.resolved_prior, self._factors(params)[1]
        scatter = prior.scale[None] + prior.shrinkage * self.square(
            params["mean"] - prior.mean[None]
        )
        if self.is_diagonal:
            pivots, trace = whitener, (whitener**2 * scatter).sum()
        else:
            pivots, trace = diagonal(whitener), ((whitener @ scatter) * whitener).sum()
        return (prior.dof + pivots.shape[1] + 2) * jnp.log(pivots).sum() - trace / 2

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Always: `m_steps` honours fixed parameters itself."""
        return True

    # Scale

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Take the floor and the prior from the data's spread."""
        family = self.replace(_spread=summary.spread, _floors=self._floors_for(summary.spread**2))
        if self.prior is None:
            return family
        prior = self.prior.resolve(summary, n_components, family.floors(None), self.is_diagonal)
        return family.replace(_prior=prior)

    def widened(self, peers: Sequence[Family]) -> Self:
        """Choose the covariance family at run time, from those of the peers."""
        codes = {peer.code for peer in peers if isinstance(peer, Gaussian)}
        alike = tuple(sorted(code for code in codes if (code[2] == "I") == self.is_diagonal))
        choice = np.array(alike.index(self.code))
        return self.replace(covariance=alike[0], _codes=alike, _choice=choice)

    def floors(self, params: Params) -> Any:
        """The least variance of each column. Before `adapt`, θ's own scale stands in."""
        if self._floors is not None:
            return self._floors
        value = params[self.key]
        return self._floors_for((value if self.is_diagonal else diagonal(value)).max(axis=0))

    def _floors_for(self, squared: Any) -> Any:
        if covariances.has_one_scale(self.code):
            squared = 0 * squared + squared.min()
        return self.floor * squared

    @property
    def resolved_prior(self) -> Any:
        """The prior with its defaults taken from the data."""
        if self._prior is None:
            raise ValueError("a prior takes its scale from the data; use the fit's own model")
        return self._prior

    def initial(self, summary: Summary) -> Params:
        """The data's own mean and covariance."""
        floors = self.floors(None) + 1e-9 * summary.variance
        if self.is_diagonal:
            return {"mean": summary.mean, "variance": summary.variance + floors}
        ridge = floors[None] * np.eye(len(floors))
        return {"mean": summary.mean, "covariance": summary.covariance + ridge}

    def loosened(self, params: Params, fixed: Fixed) -> Params:
        """The floor already keeps every variance off its boundary."""
        return params

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """The nearest covariances that belong to the family and respect the floor."""
        params = overlay(params, fixed)
        return params | {self.key: self.best_covariances(params, params[self.key], weights, fixed)}

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """Rounding μ, L⁻¹ and Σ matters in proportion to how thin a component is."""
        eps, fine = jnp.finfo(batch.dtype).eps, jnp.finfo(jnp.result_type(params["mean"])).eps
        value, whitener = params[self.key], self._factors(params)[1]
        variance = value if self.is_diagonal else diagonal(value)
        precision = whitener**2 if self.is_diagonal else (whitener**2).sum(axis=1)
        slip = eps * jnp.abs(batch.shift(params["mean"])) + fine * jnp.abs(params["mean"])
        error = (precision * slip**2).sum(axis=1)
        if not self.is_diagonal:
            thinness = (precision * variance).sum(axis=1)
            floors = self.floors(params)[None]
            condition = (variance / floors).sum(axis=1) * (precision * floors).sum(axis=1)
            error += eps * jnp.sqrt(thinness) + eps**2 * thinness + fine * condition
        return 4 * (weights * error).sum()

    # After the fit

    def samples(
        self, key: PRNGKeyArray, params: Params, labels: Int[Array, " row"]
    ) -> Float[Array, "row column"]:
        """x = μ + Lz for a standard normal z."""
        factor, mean = self._factors(params)[0], jnp.asarray(params["mean"])
        z = jax.random.normal(key, (len(labels), mean.shape[1]), mean.dtype)
        if self.is_diagonal:
            return mean[labels] + factor[labels] * z

        def add_column(x: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
            return x + column[0][labels] * column[1][:, None], None

        return jax.lax.scan(add_column, mean[labels], (factor.transpose(2, 0, 1), z.T))[0]

    def completions(self, params: Params, batch: Batch) -> tuple[Array, Array]:
        """Each component's conditional mean and variance, as components by columns by rows."""
        completion = self.whiten(params, batch.replace(missing=batch.missing or 1)).completion
        mean = params["mean"][:, :, None]
        if completion is not None:
            return mean + completion.gaps, completion.variances()
        seen = batch.observed.T[None]
        return jnp.where(seen, batch.x.T[None], mean), jnp.where(
            seen, 0, params["variance"][..., None]
        )

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """The means' entries, and the family's volumes, shapes and orientations."""
        n_components, n_columns = np.shape(params["mean"])
        n_means = n_components * n_columns - count_fixed(real(), params["mean"], fixed.get("mean"))
        n_held = count_fixed(real(), params[self.key], fixed.get(self.key))
        if self.code == "VVI":
            return n_means + n_components * n_columns - n_held
        n_components -= n_held // np.size(params[self.key][0])
        return n_means + covariances.count_parameters(self.code, n_components, n_columns)

    def check_fixed(self, params: Params, fixed: Fixed) -> None:
        """Only independent variances can be fixed one at a time."""
        if self.key in fixed and self.code != "VVI":
            is_free = np.isnan(spread_out(fixed[self.key], np.shape(params[self.key])))
            if any(one.any() and not one.all() for one in is_free):
                raise ValueError(
                    f"fixed[{self.key!r}] must fix all of a component's entries, or none"
                )

    def validate(self, data: Dataset) -> None:
        """The prior must suit the number of columns."""
        if self.prior is not None:
            self.prior.validate(data.n_columns)

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components that have collapsed onto a few rows or onto tied values."""
        if self.prior is not None:
            return {}
        floors = np.asarray(self.floors(params))
        return degeneracy.gaussian_collapses(
            self.code, params["mean"], params[self.key], floors, rows, data
        )

    def notes(self, data: Dataset) -> list[str]:
        """Constant and collinear columns, by name."""
        return degeneracy.redundant_columns(data, self.floor, collinear=not self.is_diagonal)

    @property
    def has_prior(self) -> bool:
        """Whether a prior was given."""
        return self.prior is not None


def _times(factors: Float[Array, " component"], stack: Array) -> Array:
    return jax.vmap(jnp.multiply)(factors, stack)
