"""A product of families over the columns of a mixed table."""

import dataclasses
from collections import Counter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxem.core.arguments import whole_number
from jaxem.core.batch import Batch
from jaxem.core.chart import Responsibilities
from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.fixed import Fixed
from jaxem.core.model import Params
from jaxem.core.summary import Summary
from jaxem.families.composite import Composite, run_of
from jaxem.families.regression import Regression


class Product(Composite):
    """p(x | θ) = Πⱼ pⱼ(x[columnsⱼ] | θⱼ): parts that are independent within a component.

    Each argument is a family and the positions of its columns, and a keyword names the part:
    `Product(size=(Gaussian(), [0, 1]), visits=(Poisson(), 2))`. A part whose cells are all NaN
    drops out of that row. If only some are, the part's family must handle them.
    """

    handles_missing = True

    def __init__(self, *parts: tuple[Family, Any], **named: tuple[Family, Any]) -> None:
        pairs = [*parts, *named.values()]
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(
                    f"each part must be a family and its columns, as (Poisson(), [0, 1]): {pair!r}"
                )
        super().__init__([*[None] * len(parts), *named], [family for family, _ in pairs])
        if not all(part.is_exchangeable for part in self._parts):
            raise TypeError("a Union cannot be a part of a Product; put Products in the Union")
        if not all(part.constraints for part in self._parts):
            raise TypeError("every part of a Product needs parameters; drop the other columns")
        self._columns = tuple(positions("a part's columns", columns) for _, columns in pairs)
        self._centre: Any = None

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The sum of the parts' log-densities."""
        total: Any = 0
        for i, part, own in self._each(params):
            rows, seen = self._batch(i, batch)
            total += jnp.where(seen[None], part.log_probs(own, rows).T, 0)
        return total.T

    def view(self, i: int, batch: Batch, r: Responsibilities) -> tuple[Batch, Responsibilities]:
        """The part's columns, in the rows where it has any."""
        rows, seen = self._batch(i, batch)
        return rows, jnp.where(seen[None], r, 0)

    def _batch(self, i: int, batch: Batch) -> tuple[Batch, Bool[Array, " row"]]:
        columns = run_of(self._columns[i])
        x, origin = batch.centred[:, columns], batch.origin[columns]
        seen = ~jnp.isnan(x).all(axis=1) if batch.missing else jnp.ones(len(x), bool)
        if batch.missing:
            # Weight 0 does not mask NaN, so a row that was observed stands in.
            usual = origin + 1 if self._centre is None else self._centre[columns]
            usual = jnp.where(seen.any(), x[seen.argmax()], (usual - origin).astype(x.dtype))
            x = jnp.where(seen[:, None], x, usual[None])
        missing = min(batch.missing, x.shape[1] - 1) * self._parts[i].handles_missing
        return batch.replace(centred=x, origin=origin, missing=missing), seen

    def _summary(self, i: int, summary: Summary) -> Summary:
        columns, names = run_of(self._columns[i]), ("centre", "spread", "step", "mean", "residuals")
        return summary._replace(**{name: getattr(summary, name)[..., columns] for name in names})

    def _data(self, i: int, data: Dataset, summarised: bool = True) -> tuple[Dataset, Any]:
        """The part's columns under their own names, and the rows in which it has any."""
        names: Any = tuple(data.names[j] if data.names else j for j in self._columns[i])
        own = dataclasses.replace(data, x=data.x[:, run_of(self._columns[i])], names=names)
        kept: Any = slice(None)
        if data.missing:
            gaps = np.isnan(own.x).sum(axis=1)
            kept = np.flatnonzero(gaps < own.n_columns)
            own = dataclasses.replace(own.take(kept), missing=int(gaps[kept].max(initial=0)))
        if summarised:
            vars(own)["summary"] = self._summary(i, data.summary)
        return own, kept

    def validate(self, data: Dataset) -> None:
        """Every column must belong to one part, and suit it."""
        self._check_columns(data)
        for i, part in self._each():
            own = self._data(i, data, summarised=False)[0]
            if own.missing and not part.handles_missing and (cell := own.locate(np.isnan)):
                name = type(part).__name__
                raise ValueError(
                    f"{cell[0]} is NaN in row {cell[1]}, and {name} needs all of its cells or "
                    f"none; if its columns are independent, use Independent({name}())"
                )
            part.validate(own)

    def _check_columns(self, data: Dataset) -> None:
        check_range(sum(self._columns, ()), data)
        # A regression only conditions on its covariates, so another part may model them.
        pairs = zip(self._parts, self._columns, strict=True)
        times = Counter(j for p, c in pairs for j in (c[-1:] if isinstance(p, Regression) else c))
        if twice := sorted(j for j in times if times[j] > 1):
            raise ValueError(f"columns {twice} are in more than one part; give each to only one")
        if left := sorted(set(range(data.n_columns)).difference(*self._columns)):
            raise ValueError(f"columns {left} are in no part; add them to one, or drop them")

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Scale each part to its columns."""
        parts = (
            p.adapt(self._summary(i, summary), n_components) for i, p in enumerate(self._parts)
        )
        return self.replace(_parts=tuple(parts), _centre=summary.centre)

    def initial(self, summary: Summary) -> Params:
        """Each part's."""
        return self._merged(part.initial(self._summary(i, summary)) for i, part in self._each())

    def start(self, params: Params, data: Dataset, labels: np.ndarray, fixed: Fixed) -> Params:
        """Each part's, from the rows in which it has cells."""

        def one(i: int, part: Family, own: Params, held: Fixed) -> Params:
            if part.is_exact(held):
                return own
            rows, kept = self._data(i, data, summarised=False)
            return part.start(own, rows, labels[kept], held)

        return self._merged(one(*each) for each in self._each(params, fixed))

    def samples(
        self, key: PRNGKeyArray, params: Params, labels: Int[Array, " row"]
    ) -> Float[Array, "row column"]:
        """Each part fills its own columns."""
        drawn = [
            part.samples(jax.random.fold_in(key, i), own, labels)
            for i, part, own in self._each(params)
        ]
        return jnp.concatenate(drawn, axis=1, dtype=float)[:, np.argsort(sum(self._columns, ()))]

    def width(self, n_columns: int) -> int:
        """The sum of the parts'."""
        return sum(part.width(len(self._columns[i])) for i, part in self._each())

    def flaws_unless_fixed(
        self, params: Params, rows: np.ndarray, data: Dataset, fixed: Fixed
    ) -> dict[int, str]:
        """The first that any part finds in each component."""
        found: dict[int, str] = {}
        for i, part, own, held in self._each(params, fixed):
            seen = self._data(i, data)[0]
            counts = rows * (seen.total_weight / data.total_weight)
            found = part.flaws_unless_fixed(own, counts, seen, held) | found
        return found

    def notes(self, data: Dataset) -> list[str]:
        """The parts'."""
        return [note for i, part in self._each() for note in part.notes(self._data(i, data)[0])]

    def __repr__(self) -> str:
        pairs = zip(self._parts, self._columns, strict=True)
        return self._shown([f"({part!r}, {_brief(columns)})" for part, columns in pairs])


def positions(name: str, columns: Any) -> tuple[int, ...]:
    """One position or several, as a tuple."""
    listed = [columns] if np.ndim(columns) == 0 else list(columns)
    found = tuple(whole_number(f"each position in {name}", j, 0) for j in listed)
    if not found or len(set(found)) < len(found):
        raise ValueError(f"{name} must hold at least one position, and each once: {listed}")
    return found


def check_range(columns: tuple[int, ...], data: Dataset) -> None:
    """Raise a ValueError for a position beyond the data's last column."""
    if max(columns) >= data.n_columns:
        raise ValueError(
            f"there is no column {max(columns)}: the data's are 0 to {data.n_columns - 1}"
        )


def _brief(columns: tuple[int, ...]) -> str:
    run = run_of(columns)
    is_long = isinstance(run, slice) and len(columns) > 3
    return str(range(run.start, run.stop) if is_long else list(columns))
