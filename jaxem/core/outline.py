"""Data that a model never sees whole: it is streamed, on devices, or spread over hosts."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxem.core.convert import Names
from jaxem.core.data import Dataset, Outline, summary_rows, union
from jaxem.core.reading import assemble, check_cells
from jaxem.core.sequences import join
from jaxem.core.source import Source, is_lazy

STAND_IN_CELLS = 2**22
_FEWEST_STAND_INS = 4096


def opened(
    model: Any, data: Any, names_of: Callable[[Any], Names], lengths: Any = None, **options: Any
) -> Dataset:
    """The user's data, left where it is, with its cells not yet checked.

    `names_of` gives the names under which to read it, from a frame or a first batch.
    """
    if isinstance(data, Iterator):
        raise TypeError(
            "an iterator can be read only once, and this needs several passes; pass a function "
            "that returns a fresh iterator, or fit with algorithm='online'"
        )
    if getattr(data, "is_fully_addressable", True) is False:
        raise ValueError("this array spans several processes; give each process its own rows")
    if is_lazy(data):
        data = Source(data, model, names_of)
        lengths = data.lengths or None if lengths is None else lengths
    data, lengths = join(model, data, lengths)
    names = data.names if isinstance(data, Source) else names_of(data)
    rows = assemble(data, lengths=lengths, names=names, **options)
    is_named = names and len(names) == rows.n_columns  # Rows that were read already keep theirs.
    return dataclasses.replace(rows, names=names) if is_named else rows


def inspected(data: Dataset, models: Sequence[Any]) -> Dataset:
    """The data once its cells have passed, and each model's `validate`. A stream goes in pieces."""
    if not data.is_streamed:
        data = check_cells(data)
        for model in models:
            model.validate(data)
        return data
    missing, largest = 0, 0.0
    for piece in data.pieces():
        piece = inspected(piece, models)
        missing, largest = max(missing, piece.missing), max(largest, piece.largest)
    return dataclasses.replace(data, missing=missing, largest=largest)


def stand_in_rows(data: Dataset, n_rows: int) -> np.ndarray:
    """This data's share of a fixed uniform sample, if it is part of `n_rows` in all."""
    size = max(STAND_IN_CELLS // data.n_columns, _FEWEST_STAND_INS)
    if n_rows <= size:
        return np.arange(len(data))
    return data.sample_rows(-(-size * len(data) // n_rows), np.random.default_rng(1))


def remember_samples(data: Dataset) -> None:
    """Have a stream keep both samples from its next pass."""
    if isinstance(data.x, Source):
        data.x.remember(union(stand_in_rows(data, len(data)), summary_rows(len(data))))


def outlined(data: Dataset) -> Dataset:
    """The data with the samples that starts and summaries are made from."""
    rows, stand_in = weighted_sample(data, len(data))
    figures = (len(data), data.total_weight, data.n_missing, data.is_streamed)

    def pick(values: Any) -> Any:
        return values[rows]

    return dataclasses.replace(data, outline=Outline(stand_in, data.typical, *figures, pick))


def weighted_sample(data: Dataset, n_rows: int) -> tuple[np.ndarray, Dataset]:
    """The stand-in's rows, and those rows weighted up to the data's total."""
    rows, sample = data.with_rare(stand_in_rows(data, n_rows))
    if len(rows) < len(data):
        weights = sample.counts * (data.total_weight / sample.total_weight)
        sample = dataclasses.replace(sample, weights=weights)
    return rows, sample
