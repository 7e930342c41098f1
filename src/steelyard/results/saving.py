"""A Fit as an archive, and back. docs/formats.md describes the record."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from steelyard.contracts.archive import damaged, read_archive, write_archive
from steelyard.design.columns import Coefficients
from steelyard.design.records import array, matrix_from_record, matrix_to_record
from steelyard.kernels.matrix import Layout
from steelyard.models.learners.engine import MissingExtra
from steelyard.models.predictors import predictor_from_record
from steelyard.procedures.explaining.insight import Insight
from steelyard.procedures.stopping.reading import Reading
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.results.fit import Account, Fit
from steelyard.results.kinds import RESULTS, result_class
from steelyard.solvers.inverse import Inverse, Sandwich


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    basis, spread = fit._basis, fit._uncertainty
    record = {
        "model": fit._predictor.kind,
        "account": asdict(fit._account),
        "predictor": fit._predictor.to_record(),
        "coefficients": vars(fit._coefficients),
        "working": fit._working,
        "basis": matrix_to_record(basis),
        "inestimable": fit._inestimable,
        "uncertainty": spread and _uncertainty_to_record(spread),
    }
    if fit._detail:
        record[fit._detail.kind] = fit._detail.to_record()
    if fit._insight:
        record["insight"] = fit._insight.to_record()
    write_archive(record, path, fit._inputs)


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a model that `save` wrote. Loading never runs code from the file."""
    file = Path(path).expanduser().absolute()
    record = read_archive(file)
    try:
        fit = _from_record(record)
        fit.summary()
    except MissingExtra:
        raise
    except Exception as error:
        # Whatever a hand-edited record trips over, the cause is the file.
        raise damaged(file, error) from error
    return fit


def _from_record(record: dict[str, Any]) -> Fit:
    predictor = predictor_from_record(record["model"], record["predictor"])
    layout = predictor.layout
    width = len(record["working"]) if record["uncertainty"] is None else layout.width
    coefficients = Coefficients(**record["coefficients"])
    array(coefficients.columns, (len(coefficients.terms),), np.int64)
    reading = record["account"].get("reading")
    details = (one.from_record(record[one.kind], predictor, coefficients) for one in RESULTS if one.kind in record)
    detail = next(details, None)
    return result_class(detail)(
        Account(**record["account"] | {"reading": reading and Reading(**reading)}),
        predictor,
        coefficients,
        array(record["working"], (width,)),
        sparse.csr_array(matrix_from_record(record["basis"], (width, width))),
        _by_column(record["inestimable"]),
        None if record["uncertainty"] is None else _uncertainty(record["uncertainty"], layout),
        detail,
        _insight=Insight.from_record(record["insight"]) if "insight" in record else None,
    )


def _by_column(notes: dict[str, str]) -> dict[int, str]:
    return {int(column): note for column, note in notes.items()}


def _uncertainty_to_record(uncertainty: Uncertainty) -> dict[str, Any]:
    def sandwich(covariance: Sandwich) -> dict[str, Any]:
        return {"meat": matrix_to_record(covariance.meat), "scale": np.array(covariance.scale)}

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
        meat = None if saved["meat"] is None else matrix_from_record(saved["meat"], (width, width))
        return Sandwich(bread, meat, float(saved["scale"]))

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
