"""Summaries, built once from lines and tables, and shown as text or as HTML."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.names import Names, categories_of, has_names, seen_by

_MOST_ROWS = 20
_MOST_VALUES = 4
_MOST_NAMED_VALUES = 12
_WIDTH = 100

# A shape cannot tell columns from components or factors when there are as many, so names do.
_COLUMN_AXIS = {"components": -1} | dict.fromkeys(
    ("mean", "loadings", "uniqueness", "noise_variance", "bandwidth"), 0
)
_BY_COMPONENT = ("to",)


class Grid(NamedTuple):
    """A table of texts, with at most one row marked."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked: int | None = None


class Values(NamedTuple):
    """An array that fits no table, as lines that must stay aligned."""

    lines: Sequence[str]


class Alert(NamedTuple):
    """A line that the reader should not miss."""

    text: str


Block = str | Alert | Grid | Values


def count(n: float, noun: str) -> str:
    """A number and its noun, such as "1 row" or "1,096 rows"."""
    return f"{n:,.10g} {noun}{'' if n == 1 else 's'}"


# Showing


def as_text(blocks: Sequence[Block]) -> str:
    """For a terminal."""
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, Grid):
            lines += table(block.header, block.rows)
        elif isinstance(block, Values):
            lines += map(_printable, block.lines)
        else:
            lines.append(_printable(block.text if isinstance(block, Alert) else block))
    return "\n".join(lines)


def as_html(blocks: Sequence[Block]) -> str:
    """For a notebook. It sets no colour, so that it suits any theme."""
    parts = []
    for block in blocks:
        if isinstance(block, Grid):
            parts.append(f'<div style="overflow-x:auto">{_html_table(block)}</div>')
        elif isinstance(block, Values):
            parts.append("<pre>" + "\n".join(map(_escaped, block.lines)) + "</pre>")
        elif isinstance(block, Alert):
            parts.append(f"<p><strong>&#9888; {_escaped(block.text)}</strong></p>")
        else:
            parts.append(f"<p>{_escaped(block)}</p>")
    # The classes keep a notebook from typesetting what lies between two dollar signs.
    return f'<div class="jaxem tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first column aligned left and the others right, in panels if too wide."""
    columns = [[_printable(cell) for cell in cells] for cells in zip(header, *rows, strict=True)]
    first = [cell.ljust(max(map(len, columns[0]))) for cell in columns[0]]
    panels = [first]
    for cells in columns[1:]:
        width = 2 + max(map(len, cells))
        if panels[-1] is not first and len(panels[-1][0]) + width > _WIDTH + len(first[0]):
            panels.append(first)
        panels[-1] = [
            line + cell.rjust(width) for line, cell in zip(panels[-1], cells, strict=True)
        ]
    return [line.rstrip() for panel in panels for line in ("", *panel)][1:]


def _html_table(grid: Grid) -> str:
    def row(cells: Sequence[str], tag: str, style: str = "") -> str:
        first = f'<th style="text-align:left">{_escaped(cells[0])}</th>'
        rest = (f'<{tag} style="text-align:right">{_escaped(cell)}</{tag}>' for cell in cells[1:])
        return f"<tr{style}>{first}{''.join(rest)}</tr>"

    bold = ' style="font-weight:bold"'
    body = "".join(row(cells, "td", bold * (i == grid.marked)) for i, cells in enumerate(grid.rows))
    return f"<table><thead>{row(grid.header, 'th')}</thead><tbody>{body}</tbody></table>"


def _printable(text: str) -> str:
    """A name may hold a line break or a terminal's escape code, which must not act as one."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def _escaped(text: str) -> str:
    return html.escape(_printable(text))


# Parameters


def parameters(
    model: LatentVariableModel, params: Params, names: Names, n_columns: int
) -> list[Block]:
    """A table with a row for each component, or else for each column, and any other parameters."""
    k = model.n_components
    keys = [str(key) for key in (range(k) if k else names or range(n_columns))]
    columns: dict[str, list[str]] = {}
    others: list[Block] = []
    for name, given in model.describe(params).items():
        value, found = np.asarray(given), {}
        if k and value.shape[:1] == (k,):
            seen = None if name in _BY_COMPONENT else seen_by(model, name, names)
            found = dict(_columns(name, value, seen))
        elif not k and name in _COLUMN_AXIS and value.ndim:
            rows = np.moveaxis(value, _COLUMN_AXIS[name], 0)
            found = dict(_columns(name, rows, None)) if len(rows) == n_columns > 1 else {}
        columns |= found
        others += [] if found else [_values(name, value)]
    if not columns:
        return others
    grid = Grid(
        ["component" if k else "column", *columns], [*zip(keys, *columns.values(), strict=False)]
    )
    more = [f"... and {len(keys) - _MOST_ROWS:,} more"] * (len(keys) > _MOST_ROWS)
    return [grid, *more, *others]


def _values(name: str, value: np.ndarray) -> Values:
    first, *rest = np.array2string(
        value, threshold=20, formatter={"float_kind": "{:.5g}".format}
    ).split("\n")
    return Values([f"{name}: {first}", *(" " * (len(name) + 2) + line for line in rest)])


def _columns(name: str, value: np.ndarray, names: Names) -> Iterator[tuple[str, list[str]]]:
    """The table's columns for one parameter: its first few entries in each row."""
    is_named = value.shape[1:2] == (len(names or ()),) and has_names(names or ())
    axes: list[Sequence[Any]] = [range(size) for size in value.shape[1:]]
    places: Iterator[tuple[int, ...]] = itertools.product(*axes)
    n_entries, categories = value[0].size, categories_of(names)
    is_labelled = is_named and value.ndim == 3 and len(categories) == len(axes[0])
    if names and is_labelled:
        places = (at for at in places if at[1] < len(categories[names[at[0]]]))
        n_entries = sum(min(len(labels), len(axes[1])) for labels in categories.values())
    most = _MOST_NAMED_VALUES if is_named else _MOST_VALUES
    for at in itertools.islice(places, most):
        keys: list[Any] = [i for i, axis in zip(at, axes, strict=True) if len(axis) > 1]
        if names and is_named:
            column = names[at[0]]
            keys = [column, *keys[len(names) > 1 :]]
            keys = [f"{column}={categories[column][at[1]]}"] if is_labelled else keys
        yield f"{name}[{', '.join(map(str, keys))}]" if keys else name, _cells(value.T[at[::-1]])
    if n_entries > most:
        yield f"(+{n_entries - most} {name})", ["..."] * min(len(value), _MOST_ROWS)


def _cells(values: np.ndarray) -> list[str]:
    """Four digits, and more where a large offset would make the rows look alike."""
    values = np.asarray(values[:_MOST_ROWS], float)
    finite = values[np.isfinite(values)]
    gap, size = (np.ptp(finite), np.abs(finite).max()) if finite.size else (0, 0)
    digits = 4 + (int(np.log10(size / gap)) - 1 if 0 < 1e-11 * size < gap < size / 10 else 0)
    return [f"{value:.{digits}g}" for value in values]
