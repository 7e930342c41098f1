"""A Fit as an archive, and back. docs/formats.md describes the record."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from steelyard.contracts.archive import damaged, read_archive, write_archive
from steelyard.design.columns import Coefficients
from steelyard.design.records import array
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Path as PenaltyPath
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.procedures.stopping.reading import Reading
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.results.fit import Account, Fit
from steelyard.results.penalised import PenalisedFit
from steelyard.solvers.inverse import Inverse, Sandwich, Square

_PREDICTORS = {kind.kind: kind for kind in (GLMPredictor,)}


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    basis, spread = fit._basis, fit._uncertainty
    record = {
        "model": fit._predictor.kind,
        "account": asdict(fit._account),
        "predictor": fit._predictor.to_record(),
        "coefficients": asdict(fit._coefficients),
        "working": fit._working,
        "basis": _square_to_record(basis),
        "inestimable": fit._inestimable,
        "uncertainty": spread and _uncertainty_to_record(spread),
    }
    if isinstance(fit, PenalisedFit):
        record["path"] = vars(fit._path) | {"coefficients": _square_to_record(fit._path.coefficients)}
    write_archive(record, path, fit._inputs)


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a model that `save` wrote. Loading never runs code from the file."""
    file = Path(path).expanduser().absolute()
    record = read_archive(file)
    try:
        fit = _from_record(record)
        fit.summary()
    except Exception as error:
        # Whatever a hand-edited record trips over, the cause is the file.
        raise damaged(file, error) from error
    return fit


def _from_record(record: dict[str, Any]) -> Fit:
    predictor = _PREDICTORS[record["model"]].from_record(record["predictor"])
    layout = predictor.design.columns.layout
    width = layout.width
    coefficients = Coefficients(**record["coefficients"])
    array(coefficients.columns, (len(coefficients.terms),), np.int64)
    reading = record["account"].get("reading")
    result = partial(PenalisedFit, _path=_path(record["path"], len(coefficients.names))) if "path" in record else Fit
    return result(
        Account(**record["account"] | {"reading": reading and Reading(**reading)}),
        predictor,
        coefficients,
        array(record["working"], (width,)),
        sparse.csr_array(_square(record["basis"], width)),
        _by_column(record["inestimable"]),
        None if record["uncertainty"] is None else _uncertainty(record["uncertainty"], layout),
    )


def _path(record: dict[str, Any], terms: int) -> PenaltyPath:
    steps = len(record["measures"]["penalty"])
    return PenaltyPath(
        {name: array(line, (steps,)) for name, line in record["measures"].items()},
        sparse.csr_array(_square(record["coefficients"], terms, steps)),
        array(record["scales"], (terms,)),
        range(steps)[record["chosen"]],
        str(record["criterion"]),
        str(record["how"]),
        None if record["frequencies"] is None else array(record["frequencies"], (terms,)),
    )


def _by_column(notes: dict[str, str]) -> dict[int, str]:
    return {int(column): note for column, note in notes.items()}


def _square_to_record(square: Square | None) -> object:
    if square is None or isinstance(square, np.ndarray):
        return square
    rows = sparse.csr_array(square)
    return {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}


def _square(record: Any, width: int, height: int | None = None) -> Square:
    if not isinstance(record, dict):
        return array(record, (width, width))
    square = sparse.csr_array((record["data"], record["indices"], record["indptr"]), (height or width, width), float)
    square.check_format(full_check=True)
    return square


def _uncertainty_to_record(uncertainty: Uncertainty) -> dict[str, Any]:
    def sandwich(covariance: Sandwich) -> dict[str, Any]:
        return {"meat": _square_to_record(covariance.meat), "scale": np.array(covariance.scale)}

    bread = uncertainty.covariance.bread
    return vars(uncertainty) | {
        "bread": {"root": bread.root, "tail": bread.tail},
        "covariance": sandwich(uncertainty.covariance),
        "cautious": [sandwich(covariance) for covariance in uncertainty.cautious],
    }


def _uncertainty(record: dict[str, Any], layout: Layout) -> Uncertainty:
    width, root = layout.width, record["bread"]["root"]
    bread = Inverse(layout, array(root, (width, root.shape[-1])), array(record["bread"]["tail"], (width,)))

    def sandwich(saved: dict[str, Any]) -> Sandwich:
        return Sandwich(bread, None if saved["meat"] is None else _square(saved["meat"], width), float(saved["scale"]))

    return Uncertainty(
        method=record["method"],
        covariance=sandwich(record["covariance"]),
        df=array(record["df"], (width,)),
        residual_df=float(record["residual_df"]),
        thin=array(record["thin"], (width,), bool),
        cautious=tuple(map(sandwich, record["cautious"])),
        withheld=_by_column(record["withheld"]),
        clusters=record["clusters"] and int(record["clusters"]),
    )
