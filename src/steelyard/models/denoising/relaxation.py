"""What a denoising fit keeps, and the choice of its set."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
import polars as pl
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.source import Schema
from steelyard.design.columns import Coefficients
from steelyard.design.inputs import Inputs
from steelyard.design.records import array
from steelyard.design.variables import Variable
from steelyard.kernels.matrix import Layout
from steelyard.models.contract import Forecast, Predictor, Spread
from steelyard.models.denoising.complexity import LEAST_DRAWS, Complexity, complexity
from steelyard.models.denoising.signals import FAMILIES, Projection, Signal, symmetric

# With no risk or time limit to go by, a set is tried if one projection should take no longer than this.
_USUAL_SECONDS = 0.3
# Where reading has used up a time limit, so little more is hardly noticed.
_LEAST_SECONDS, _UNLIKELY = 0.2, 1e-5


class NoPredictor:
    kind: ClassVar[str] = "denoiser"
    trained_on, layout = Inputs({}, {}), Layout(0)
    variables: Sequence[Variable] = ()
    intervals: tuple[str, ...] = ()

    @property
    def target(self) -> NoReturn:
        raise SteelyardError("A denoiser estimates one matrix, and predicts nothing. See its .matrix() or its table.")

    def inputs(self, forecast: Forecast) -> Sequence[str]:
        return self.target

    def prepare(
        self, schema: Schema, forecast: Forecast, spread: Spread | None
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        return self.target

    def to_record(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> NoPredictor:
        return cls()


@dataclass(frozen=True, eq=False)
class Relaxation:
    kind: ClassVar[str] = "relaxation"
    signal: Signal | None
    onto: str
    mean: Floats
    risk: float | None
    seed: int

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {"signal": self.signal and asdict(self.signal)}

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: Predictor, coefficients: Coefficients) -> Relaxation:
        signal, rows = record["signal"], len(record["mean"])
        signal = signal and Signal(**signal | {"size": rows, "band": tuple(signal["band"])})
        mean = array(record["mean"], (rows, len(coefficients.names) // rows))
        return cls(signal, str(record["onto"]), mean, record["risk"], int(record["seed"]))


@dataclass(frozen=True, eq=False)
class Choice:
    name: str
    project: Projection
    complexity: Complexity | None
    notes: list[str]


def choose(
    signal: Signal, only: str | None, enough: Callable[[Complexity], bool] | None, deadline: float, seed: int
) -> Choice:
    """The cheapest set that is enough; or else the one of least complexity, among those that there is time for."""
    tried, notes = list[tuple[float, Choice]](), list[str]()
    deadline = max(deadline, time.monotonic() + _LEAST_SECONDS)
    for name in [only] if only else FAMILIES[signal.family]:
        if not only and signal.refusal(name):
            continue
        room = (deadline - time.monotonic()) / (LEAST_DRAWS + 2) if enough or deadline < math.inf else _USUAL_SECONDS
        if tried and signal.seconds(name) > room:
            notes.append(
                f"The {name} was not tried for lack of time, at about {signal.seconds(name):.2g} s a projection."
            )
            continue
        project = signal.projection(name)
        if deadline < math.inf and signal.seconds(name) > room:
            return Choice(name, project, None, ["The time limit left no room to find the risk."])
        # Half of the time is left for the next set.
        found = complexity(project, signal.member, seed, (deadline + time.monotonic()) / 2)
        tried.append((found.value, Choice(name, project, found, notes)))
        if enough and enough(found):
            return tried[-1][1]
    return min(tried, key=lambda one: one[0])[1]


def misfit(signal: Signal, mean: Floats, estimate: Floats, variance: float, freedom: float) -> str | None:
    """Why the mean cannot be a member's plus noise, if it cannot. `freedom` is that of the noise's `variance`."""
    mean, cells, size = symmetric(mean), signal.size * (signal.size + 1) / 2, float(np.square(signal.member).sum())
    found, rounding = float(np.square(mean).sum()) - cells * variance, 1e-9 * size
    spread = math.sqrt(4 * size * variance + 2 * cells * variance**2 * (1 + cells / freedom))
    if abs(found - size) > -1.2 * special.stdtrit(freedom, _UNLIKELY) * spread + rounding:
        return f"the rows' signal is about {math.sqrt(max(found, 0) / size):.3g} times as large as was assumed"
    if np.square(mean - estimate).sum() > cells * variance * special.fdtri(cells, freedom, 1 - _UNLIKELY) + rounding:
        return f"the mean is further from every {signal.family} than its noise explains"
    return None
