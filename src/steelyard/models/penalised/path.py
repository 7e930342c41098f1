"""What a penalised or stepwise fit keeps of the models that it chose among."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.design.columns import Coefficients
from steelyard.design.records import array, matrix_from_record, matrix_to_record


@dataclass(frozen=True, eq=False)
class Path:
    measures: Mapping[str, Floats]
    """The first says where each model is on the path: its "penalty", or its "step"."""
    coefficients: sparse.csr_array
    """One line a model, and one column for each of the user's coefficients."""
    scales: Floats
    """The standard deviation of each of those columns."""
    chosen: int
    criterion: str
    """The measure that chose it."""
    how: str
    frequencies: Floats | None

    kind: ClassVar[str] = "path"

    @property
    def axis(self) -> str:
        return next(iter(self.measures))

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {"coefficients": matrix_to_record(self.coefficients)}

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: object, coefficients: Coefficients) -> Path:
        steps, terms = len(record["measures"]["df"]), len(coefficients.names)
        return cls(
            {name: array(line, (steps,)) for name, line in record["measures"].items()},
            sparse.csr_array(matrix_from_record(record["coefficients"], (steps, terms))),
            array(record["scales"], (terms,)),
            range(steps)[record["chosen"]],
            str(record["criterion"]),
            str(record["how"]),
            None if record["frequencies"] is None else array(record["frequencies"], (terms,)),
        )
