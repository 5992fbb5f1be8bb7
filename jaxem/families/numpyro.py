"""Any NumPyro distribution as a family. NumPyro is imported only when one is asked for."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import constraints as ours
from jaxem.core.constraints import Constraint, Shape, Values
from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.model import Params
from jaxem.core.precision import cast_floats
from jaxem.core.summary import Summary
from jaxem.families.support import Support


def from_numpyro(
    distribution: Callable[..., Any], *, shapes: Mapping[str, Any] | None = None, **constants: Any
) -> Family:
    """A family whose density, constraints, support and sampler are NumPyro's.

    Every continuous argument is learned, and keeps its name. Of alternatives, such as `probs` and
    `logits`, the first is. A univariate distribution applies to each column, with missing cells
    allowed, and a multivariate one to the whole row.

    Args:
        distribution: The class, such as `numpyro.distributions.Gamma`.
        shapes: The shape that one distribution takes for an argument, where the number of columns
            does not tell, as for the `probs` of `Categorical`.
        constants: Arguments to hold at these values in all components.
    """
    if not (inspect.isclass(distribution) or inspect.isfunction(distribution)):
        raise TypeError(
            "from_numpyro takes the class, as in from_numpyro(dist.StudentT, df=4.0), not an "
            f"instance of {type(distribution).__name__}"
        )
    return NumPyroFamily(distribution, dict(shapes or {}), constants)


def _numpyro() -> Any:
    return importlib.import_module("numpyro.distributions")


class _Theirs:
    """A NumPyro object as a static attribute, equal to any other of the same description."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Theirs) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


class bijected(Constraint):
    """A NumPyro constraint, through NumPyro's own map from free coordinates."""

    def __init__(self, constraint: Any, shape: Shape | None) -> None:
        super().__init__(shape)
        self._theirs = _Theirs(constraint)
        self.description = f"in {constraint}"
        self.is_elementwise = constraint.event_dim == 0

    @property
    def _map(self) -> Any:
        return _numpyro().biject_to(self._theirs.value)

    def to_free(self, value: Values) -> Values:
        return self._map.inv(value)

    def from_free(self, free: Values) -> Values:
        return self._map(free)

    def holds(self, value: np.ndarray) -> bool:
        return bool(np.all(self._theirs.value(value)))

    def shape_for(self, n_columns: int) -> Shape:
        rank = max(self._theirs.value.event_dim, 1)
        return (n_columns,) * rank if self.shape is None else tuple(self.shape)

    def neutral(self, n_columns: int) -> np.ndarray:
        return _neutral(self._theirs, self.shape_for(n_columns))

    def n_free(self, shape: Shape) -> int:
        return int(np.prod(self._map.inverse_shape(tuple(shape))))


@functools.cache
def _neutral(constraint: _Theirs, shape: Shape) -> np.ndarray:
    transform = bijected(constraint.value, shape)._map
    with jax.ensure_compile_time_eval():
        return np.asarray(transform(jnp.zeros(transform.inverse_shape(shape))), np.float64)


class NumPyroFamily(Family):
    """What `from_numpyro` returns."""

    def __init__(self, distribution: Any, shapes: dict[str, Any], constants: Params) -> None:
        self._make, name = distribution, distribution.__name__
        numbers = {k: v for k, v in constants.items() if isinstance(v, float) or np.ndim(v)}
        self._numbers = {
            k: v if isinstance(v, jax.Array) else np.asarray(v) for k, v in numbers.items()
        }
        self._settings = tuple((k, v) for k, v in constants.items() if k not in numbers)
        learned, support = _inspect(distribution, constants)
        if (rank := support.event_dim) > 1:
            raise TypeError(f"{name} describes matrices, but a row is a vector")
        self.handles_missing = self._is_univariate = rank == 0
        if unknown := sorted(shapes.keys() - learned.keys()):
            raise ValueError(f"shapes has {unknown}, but {name} learns {list(learned)}")
        self._shapes = tuple((k, tuple(np.atleast_1d(v).tolist())) for k, v in shapes.items())
        for key, constraint in learned.items():
            if self._is_univariate and constraint.event_dim and key not in shapes:
                raise ValueError(f"{name} needs the length of {key}; pass shapes={{{key!r}: ...}}")
        self._learned = tuple((k, _Theirs(c)) for k, c in learned.items())

    @property
    def constraints(self) -> Any:
        """jaxem's own constraint where it has the same one, and otherwise NumPyro's."""
        return {key: self._constraint(key, theirs.value) for key, theirs in self._learned}

    def _constraint(self, key: str, constraint: Any, n_columns: int | None = None) -> Constraint:
        theirs, shape = _numpyro().constraints, dict(self._shapes).get(key)
        if not self._is_univariate and constraint.event_dim == 0:
            shape = shape or ()
        elif self._is_univariate and shape and n_columns:
            shape = (n_columns, *shape)
        same = (
            (theirs.real, ours.real),
            (theirs.real_vector, ours.real),
            (theirs.positive, ours.positive),
            (theirs.nonnegative, ours.positive),
            (theirs.greater_than_eq(0.0), ours.positive),
            (theirs.independent(theirs.positive, 1), ours.positive),
            (theirs.open_interval(0.0, 1.0), ours.unit_interval),
            (theirs.unit_interval, ours.unit_interval),
            (theirs.simplex, ours.simplex),
            (theirs.positive_definite, ours.positive_definite),
        )
        kind = next((kind for known, kind in same if repr(constraint) == repr(known)), None)
        return kind(shape) if kind else bijected(constraint, shape)

    def distribution(self, params: Params) -> Any:
        """The NumPyro distribution of one component, or of a stack of them."""
        constants = cast_floats(self._numbers, jnp.result_type(*params.values(), float))
        return self._make(**params, **constants, **dict(self._settings), validate_args=False)

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """NumPyro's log density, summed over the observed cells."""
        distribution, x = self.distribution(params), jnp.asarray(x)
        if not self._is_univariate:
            return distribution.log_prob(x).astype(x.dtype)
        cells = jnp.where(jnp.isnan(x), distribution.support.feasible_like(x), x)
        cells = cells.astype(int) if self._shapes and distribution.support.is_discrete else cells
        return jnp.where(jnp.isnan(x), 0, distribution.log_prob(cells)).sum().astype(x.dtype)

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One row from NumPyro's sampler."""
        return (
            self.distribution(params).sample(key).astype(jnp.result_type(*params.values(), float))
        )

    def initial(self, summary: Summary) -> Params:
        """Neutral values, with a location and a scale on the real line moved to the data's."""
        params = self._neutral(len(summary.centre))
        if "loc" in params and repr(self._make_support(params)).startswith("Real"):
            deviation = (summary.variance + 1e-6 * summary.spread**2) ** 0.5
            diagonal = deviation[None] * np.eye(len(deviation))
            guesses = {"loc": summary.mean, "scale": deviation, "scale_tril": diagonal}
            guesses["covariance_matrix"] = diagonal**2
            params |= {k: v for k, v in guesses.items() if np.shape(params.get(k)) == v.shape}
        return params

    def validate(self, data: Dataset) -> None:
        """The rows must lie in NumPyro's support, which must not move with what is learned."""
        params = self._neutral(data.n_columns)
        support, name = self._make_support(params), self._make.__name__
        for key, value in params.items():
            moved = self._make_support(params | {key: value / 2 + 0.125})
            if not all(map(np.array_equal, jax.tree.leaves(support), jax.tree.leaves(moved))):
                raise ValueError(
                    f"the support of {name} depends on {key}, which gradients cannot learn; hold "
                    f"it, as in from_numpyro({name}, {key}=...)"
                )
        cells = getattr(support, "base_constraint", support)

        def holds(x: np.ndarray) -> np.ndarray:
            return np.reshape(cells(x.astype(np.result_type(x, np.float32))), (len(x), -1))

        what = "values" if cells.event_dim == 0 else "each row as a whole"
        Support(f"{what} in {cells}", holds, 0.0).check(name, data)

    def _neutral(self, n_columns: int) -> Params:
        each = {k: self._constraint(k, c.value, n_columns) for k, c in self._learned}
        return {key: constraint.neutral(n_columns) for key, constraint in each.items()}

    def _make_support(self, params: Params) -> Any:
        return self.distribution(params).support

    def __repr__(self) -> str:
        held = [f"{k}={v}" for k, v in (*self._numbers.items(), *self._settings)]
        return f"from_numpyro({', '.join([self._make.__name__, *held])})"


def _inspect(make: Any, constants: Params) -> tuple[dict[str, Any], Any]:
    """The constraint of each argument to learn, and the support."""
    name = make.__name__
    if inspect.isclass(make) and not issubclass(make, _numpyro().Distribution):
        raise TypeError(f"from_numpyro needs a NumPyro distribution, and {name} is not one")
    defaults = {k: p.default for k, p in inspect.signature(make).parameters.items()}
    defaults.pop("validate_args", None)
    if unknown := sorted(constants.keys() - defaults.keys()):
        raise TypeError(f"{name} has no argument {unknown[0]!r}; it takes {list(defaults)}")
    required = [k for k, default in defaults.items() if default is inspect.Parameter.empty]
    source, known = make, getattr(make, "arg_constraints", None)
    if not isinstance(known, Mapping):
        # A function such as Bernoulli or TruncatedNormal picks a class, so ask what it returns.
        needed = [k for k in (*required, "probs", "gate") if k in defaults]
        source = part = make(**(dict.fromkeys(needed, np.full(2, 0.5)) | constants))
        known = {}
        while part is not None:
            known, part = part.arg_constraints | known, getattr(part, "base_dist", None)
    alternatives = [k for k in defaults if defaults[k] is None and k in known]
    spare = alternatives[0 if constants.keys() & alternatives else 1 :]
    stated = {k: c for k, c in known.items() if not _numpyro().constraints.is_dependent(c)}
    learned = {}
    for key in (k for k in defaults if k not in constants and k not in spare):
        if key in stated and not stated[key].is_discrete:
            learned[key] = stated[key]
        elif key in required or key in known.keys() - stated.keys():
            raise TypeError(
                f"{key} of {name} cannot be learned; hold it, as in from_numpyro({name}, {key}=...)"
            )
    for key in constants.keys() & stated.keys():
        value, constraint = constants[key], stated[key]
        is_known = not isinstance(value, jax.core.Tracer | None)
        is_known &= np.ndim(value) >= constraint.event_dim
        if is_known and not np.all(constraint(np.asarray(value))):
            raise ValueError(f"{key} of {name} must be in {constraint}, not {value}")
    if not learned:
        raise ValueError(f"every argument of {name} is held, so there is nothing to learn")
    return learned, source.support
