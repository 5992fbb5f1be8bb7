"""Plain-text tables for summaries."""

from collections.abc import Sequence

import numpy as np

from jaxem.core.convert import Names
from jaxem.core.model import LatentVariableModel, Params

_MOST_ROWS = 20
_MOST_VALUES = 4


def count(n: float, noun: str) -> str:
    """A number and its noun, such as "1 row" or "1,096 rows"."""
    return f"{n:,.10g} {noun}{'' if n == 1 else 's'}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in (header, *rows)
    ]


def parameters(model: LatentVariableModel, params: Params, names: Names) -> list[str]:
    """A table with a row for each component, and a line for each other parameter."""
    k, lines, columns = model.n_components, [], {}
    for name, given in model.describe(params).items():
        value = np.asarray(given)
        if k is None or value.shape[:1] != (k,) or value.ndim > 2:
            text = np.array2string(value, threshold=20, formatter={"float_kind": "{:.5g}".format})
            lines.append(f"{name}: {text}".replace("\n", "\n" + " " * (len(name) + 2)))
        elif value.ndim == 1 or value.shape[1] == 1:
            columns[name] = _cells(value.reshape(-1))
        else:
            labels = names if names and len(names) == value.shape[1] else range(value.shape[1])
            for label, column in zip(list(labels)[:_MOST_VALUES], value.T, strict=False):
                columns[f"{name}[{label}]"] = _cells(column)
            if value.shape[1] > _MOST_VALUES:
                columns[f"(+{value.shape[1] - _MOST_VALUES} {name})"] = ["..."] * k
    if not columns:
        return lines
    rows = [[str(i), *cells] for i, cells in enumerate(zip(*columns.values(), strict=True))]
    more = [f"... and {k - _MOST_ROWS} more"] * (k > _MOST_ROWS)
    return [*table(["component", *columns], rows[:_MOST_ROWS]), *more, *lines]


def _cells(values: np.ndarray) -> list[str]:
    """Four digits, and more where a large offset would make the components look alike."""
    gap, size = np.ptp(values), np.abs(values).max()
    digits = 4 + (int(np.log10(size / gap)) if 0 < 1e-11 * size < gap < size else 0)
    return [f"{value:.{digits}g}" for value in values]
