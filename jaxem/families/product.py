"""A product of families over the columns of a mixed table."""

import dataclasses
from collections import Counter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.chart import Responsibilities
from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.fixed import Fixed
from jaxem.core.gaps import with_stand_ins
from jaxem.core.model import Params
from jaxem.core.names import (
    Names,
    categories_of,
    choice,
    has_names,
    labelled_columns,
    named,
    positions,
    seen_by,
)
from jaxem.core.summary import Summary
from jaxem.families.composite import Composite, run_of
from jaxem.families.regression import Regression


class Product(Composite):
    """p(x | θ) = Πⱼ pⱼ(x[columnsⱼ] | θⱼ): parts that are independent within a component.

    Each argument is a family and its columns, by position or by name, and a keyword names the
    part: `Product(size=(Gaussian(), [0, 1]), visits=(Poisson(), "visits"))`. A part whose cells
    are all NaN drops out of that row. If only some are, the part's family must handle them.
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
        self._chosen = tuple(choice("a part's columns", columns) for _, columns in pairs)
        self._found: Any = None
        self._centre: Any = None

    @property
    def _columns(self) -> tuple[tuple[int, ...], ...]:
        return self._found or tuple(positions(columns, None) for columns in self._chosen)

    def _among(self, names: Names) -> Self:
        """This product with its named columns found. An array keeps the places that a frame had."""
        if not (names and has_names(names) and any(map(has_names, self._chosen))):
            return self
        return self.replace(_found=tuple(positions(columns, names) for columns in self._chosen))

    def _names_in(self, i: int, names: Names) -> Any:
        """The part's column names, for which positions in the whole data may stand in."""
        own: Any = (names[j] if names else j for j in self._columns[i])
        return named(own, categories_of(names))

    def categorical_columns(self, names: tuple[str, ...]) -> list[int]:
        """Those of the parts."""
        own, found = self._among(names), []
        check_range(sum(own._columns, ()), len(names))
        for i, part in own._each():
            claimed = labelled_columns(part, own._names_in(i, names))
            found += [(column, j in claimed) for j, column in enumerate(own._columns[i])]
        return sorted({j for j, _ in found} - {j for j, is_claimed in found if not is_claimed})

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
        own = batch.replace(centred=batch.centred[:, columns], origin=batch.origin[columns])
        centre = None if self._centre is None else self._centre[columns]
        return with_stand_ins(own, centre, self._parts[i].handles_missing)

    def _summary(self, i: int, summary: Summary) -> Summary:
        columns, names = run_of(self._columns[i]), ("centre", "spread", "step", "mean", "residuals")
        own = {name: getattr(summary, name)[..., columns] for name in names}
        return summary._replace(**own, names=self._names_in(i, summary.names))

    def _data(self, i: int, data: Dataset, summarised: bool = True) -> tuple[Dataset, Any]:
        """The part's columns under their own names, and the rows in which it has any."""
        names = self._names_in(i, data.names)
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
        product = self._among(data.names)
        product._check_columns(data)
        for i, part in self._each():
            own = product._data(i, data, summarised=False)[0]
            if own.missing and not part.handles_missing and (cell := own.locate(np.isnan)):
                name = type(part).__name__
                raise ValueError(
                    f"{cell[0]} is NaN in row {cell[1]}, and {name} needs all of its cells or "
                    f"none; if its columns are independent, use Independent({name}())"
                )
            part.validate(own)

    def _check_columns(self, data: Dataset) -> None:
        check_range(sum(self._columns, ()), data.n_columns)
        # A regression only conditions on its covariates, so another part may model them.
        pairs = zip(self._parts, self._columns, strict=True)
        times = Counter(j for p, c in pairs for j in (c[-1:] if isinstance(p, Regression) else c))
        names = data.names or range(data.n_columns)
        if twice := [names[j] for j in sorted(times) if times[j] > 1]:
            raise ValueError(f"columns {twice} are in more than one part; give each to only one")
        unused = set(range(data.n_columns)).difference(*self._columns)
        if left := [names[j] for j in sorted(unused)]:
            raise ValueError(f"columns {left} are in no part; add them to one, or drop them")

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Scale each part to its columns."""
        own = self._among(summary.names)
        parts = (p.adapt(own._summary(i, summary), n_components) for i, p in enumerate(own._parts))
        return own.replace(_parts=tuple(parts), _centre=summary.centre)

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

    def columns_of(self, parameter: str, names: Names) -> Names:
        """The names of the columns that a parameter's part sees."""
        for i, part in self._each():
            if parameter.startswith(prefix := self._prefix(i)):
                return seen_by(part, parameter.removeprefix(prefix), self._names_in(i, names))
        return None

    def __repr__(self) -> str:
        pairs = zip(self._parts, self._chosen, strict=True)
        return self._shown([f"({part!r}, {_brief(columns)})" for part, columns in pairs])


def check_range(columns: tuple[int, ...], n_columns: int) -> None:
    """Raise a ValueError for a position beyond the data's last column."""
    if max(columns) >= n_columns:
        raise ValueError(f"there is no column {max(columns)}: the data's are 0 to {n_columns - 1}")


def _brief(columns: tuple[Any, ...]) -> str:
    run = None if has_names(columns) else run_of(columns)
    if isinstance(run, slice) and len(columns) > 3:
        return str(range(run.start, run.stop))
    return str(list(columns))
