"""`load`: from a file to a `Fit`, importing and running nothing that the file names."""

import dataclasses
import os
from typing import Any

import numpy as np

from jaxem.core import archive
from jaxem.core.model import LatentVariableModel
from jaxem.core.names import listed, named
from jaxem.core.reading import read
from jaxem.engine.loop import check_model_type
from jaxem.engine.verdict import Status
from jaxem.fitting import saving
from jaxem.fitting.density import Density
from jaxem.fitting.job import evaluate
from jaxem.fitting.result import Deferred, Fit, Record
from jaxem.storage.decoding import Decoder, Unavailable
from jaxem.storage.matching import Template
from jaxem.storage.migrations import upgrade

_RESULTS = {"Fit": Fit, "Density": Density}
_NONSENSE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


def load(
    path: archive.PathLike,
    model: LatentVariableModel | None = None,
    *,
    max_bytes: int = archive.MAX_BYTES,
) -> Any:
    """Read the `Fit` or `Density` that `save` wrote, in this release or any earlier one.

    Args:
        path: The file.
        model: The model that was fitted. It is needed if any of its classes or functions is not
            jaxem's own, as the file holds no code. What it learned from the data is in the file.
        max_bytes: The largest file to read; 8 GiB by default.

    Raises:
        ValueError: The file is truncated, corrupt, foreign, too large or from a newer release, or
            `model` is missing or is not the one that was saved.
    """
    if model is not None:
        check_model_type(model)
    found, name = archive.read(path, saving.KIND, saving.VERSION, max_bytes), os.fspath(path)
    try:
        upgrade(found, saving.VERSION)
        result, template, witness = _rebuild(found, model)
    except Unavailable as error:
        raise _unavailable(name, found, error, model) from None
    except _NONSENSE as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise archive.damaged(path, fault) from None
    if template and (why := next(template.differences(result.model), None)):
        raise _mismatch(name, why)
    if template and witness and (why := _disagreement(result, **witness)):
        raise _mismatch(name, why)
    return result


def _rebuild(found: archive.Archive, model: Any) -> tuple[Density, Template | None, Any]:
    """The result, the caller's model as a template, and the witness to the user's code."""
    nodes, decoder = dict(found.content["fields"]), Decoder(found.arrays, lambda name: None)
    coded = {name: nodes.pop(name) for name in ("model", "params")}
    fields = {name: decoder.decode(node, (name,)) for name, node in nodes.items()}
    witness, categories = fields.pop("witness", None), fields.pop("categories")
    fields["names"] = fields["names"] and named(fields["names"], categories)
    fields["dtype"] = np.dtype({"float32": np.float32, "float64": np.float64}[fields["dtype"]])
    (n_columns,) = fields["origin"].shape
    if fields["names"] is not None and len(fields["names"]) != n_columns:
        raise ValueError(f"it has {len(fields['names'])} names for {n_columns} columns")
    template = None if model is None else Template(model, n_columns, fields["names"])
    if template:
        decoder = Decoder(found.arrays, template.find)
    fields["model"] = decoder.decode(coded["model"], ("model",), template and template.model)
    fields["params"] = decoder.decode(coded["params"], ("params",))
    check_model_type(fields["model"])
    kind = _RESULTS[found.content["class"]]
    if kind is Fit:
        fields["status"], fields["_source"] = Status[fields["status"]], _source(fields)
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise Unavailable(min(unknown), ("a field",), is_built_in=True)
    return kind(**fields), template, witness and {key: witness[key] for key in ("rows", "log_prob")}


def _source(fields: dict[str, Any]) -> Record | Deferred:
    if "rows" not in fields:
        return Record(fields.pop("history"), dict(fields.pop("totals")))
    rows = fields.pop("rows")
    data = read(rows.pop("x"), dtype=fields["dtype"])
    return Deferred(evaluate, dataclasses.replace(data, names=fields["names"], **rows))


def _disagreement(result: Density, rows: np.ndarray, log_prob: np.ndarray) -> str | None:
    """Names and settings can match while the code does not."""
    now, slack = result._log_prob_of_codes(rows), np.finfo(result.dtype).eps ** 0.5
    is_same = np.isclose(now, log_prob, 4 * slack, 4 * slack, equal_nan=True)
    row = int(is_same.argmin())
    if is_same[row]:
        return None
    return f"its code gives a test row the log density {now[row]:.8g}, not {log_prob[row]:.8g}"


def _unavailable(name: str, found: archive.Archive, error: Unavailable, model: Any) -> ValueError:
    own = saving.needs_code(list(found.content["fields"].values()))
    if error.is_built_in and not own:
        return archive.ArchiveError(
            f"{name!r} is from a newer jaxem, or is not jaxem's: {error}, which this release does "
            "not know; upgrade it"
        )
    if model is not None:
        return _mismatch(name, f"{error}, which this model does not have there")
    return ValueError(
        f"{name!r} was fitted with code that is not jaxem's, {listed(own)!s:.300}, and a file "
        "holds no code; pass the same model, as in load(path, model=Mixture(MyFamily(), 2))"
    )


def _mismatch(name: str, why: str) -> ValueError:
    return ValueError(f"model= is not the model in {name!r}: {why}; pass the one that was fitted")
