"""A Fit as an archive, and back. docs/formats.md describes the record."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from steelyard.design.columns import Coefficients
from steelyard.design.records import array
from steelyard.models.glm.predictor import GLMPredictor
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.results.archive import damaged, read_archive, write_archive
from steelyard.results.fit import Account, Fit

_PREDICTORS = {kind.kind: kind for kind in (GLMPredictor,)}


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    basis, spread = fit._basis, fit._uncertainty
    record = {
        "model": fit._predictor.kind,
        "account": asdict(fit._account),
        "predictor": fit._predictor.to_record(),
        "coefficients": asdict(fit._coefficients),
        "working": fit._working,
        "basis": {"data": basis.data, "indices": basis.indices, "indptr": basis.indptr},
        "inestimable": fit._inestimable,
        "uncertainty": spread and vars(spread),
    }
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
    width = predictor.design.columns.layout.width
    stored = record["basis"]
    basis = sparse.csr_array((stored["data"], stored["indices"], stored["indptr"]), shape=(width, width))
    basis.check_format(full_check=True)
    coefficients = Coefficients(**record["coefficients"])
    array(coefficients.columns, (len(coefficients.terms),), np.int64)
    return Fit(
        Account(**record["account"]),
        predictor,
        coefficients,
        array(record["working"], (width,)),
        basis,
        _by_column(record["inestimable"]),
        record["uncertainty"] and _uncertainty(record["uncertainty"], width),
    )


def _by_column(notes: dict[str, str]) -> dict[int, str]:
    return {int(column): note for column, note in notes.items()}


def _uncertainty(record: dict[str, Any], width: int) -> Uncertainty:
    return Uncertainty(
        method=record["method"],
        covariance=array(record["covariance"], (width, width)),
        df=array(record["df"], (width,)),
        residual_df=float(record["residual_df"]),
        thin=array(record["thin"], (width,), bool),
        cautious=tuple(array(covariance, (width, width)) for covariance in record["cautious"]),
        withheld=_by_column(record["withheld"]),
        clusters=record["clusters"] and int(record["clusters"]),
    )
