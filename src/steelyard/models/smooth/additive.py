"""A GLM with smooth terms. After each pass their penalties are chosen anew, from that pass's sums (Gu, 1992)."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats, Indices
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.contracts.plan import Plan
from steelyard.design.columns import Coefficients, Columns
from steelyard.design.records import array
from steelyard.design.rows import Encoder
from steelyard.models.contract import Solution
from steelyard.models.glm.evaluation import Evaluation, Probe
from steelyard.models.glm.families import Binomial
from steelyard.models.glm.recipe import GLMRecipe
from steelyard.models.glm.search import Search
from steelyard.models.glm.steps import Iterate, iterate_at
from steelyard.solvers.factorisation import Factorisation
from steelyard.solvers.smoothing import Ridges, least_plausible

MOST_PENALISED = 4000
# A ridge of this share of each column's sum of squares keeps apart the columns that the rows do not.
_LEAST_RIDGE, _FIRST_RIDGE = 1e-9, 1e-6
_TOLERANCE = 1e-5
_MOST_CHOICES = 30
_NEARLY_ALL = 0.9


@dataclass(frozen=True, eq=False)
class Curve:
    """One smooth term; or where it is crossed with a factor, its part for one level."""

    name: str
    term: str
    variable: int
    columns: Indices
    edf: float
    contrasts: Floats
    """The few mixes of its coefficients that hold its fit, and that a test is made of (Wood, 2013)."""


@dataclass(frozen=True, eq=False)
class Curves:
    curves: list[Curve]

    kind: ClassVar[str] = "curves"

    def to_record(self) -> dict[str, Any]:
        return {"curves": [vars(curve) for curve in self.curves]}

    @classmethod
    def from_record(cls, record: dict[str, Any], predictor: Any, coefficients: Coefficients) -> Curves:
        curves = [Curve(**saved) for saved in record["curves"]]
        for curve in curves:
            width = predictor.design.columns.variables[curve.variable].width
            if not 0 <= array(curve.columns, (width,), np.int64).min() <= curve.columns.max() < predictor.layout.width:
                raise ValueError("a curve has the wrong columns")
        return cls(curves)


def _bases(columns: Columns) -> list[tuple[int, Indices]]:
    """Each curve's variable, and its stored columns in order."""
    found: dict[object, list[int]] = {}
    for one in columns.dense + columns.slots:
        curved = [index for index, _ in one.numbers if columns.variables[index].curve]
        smooth = [index for index in curved if columns.variables[index].costs]
        if smooth and len(curved) > 1:
            names = listed(quoted(columns.variables[index].name) for index in curved)
            raise SteelyardError(f"A smooth cannot be crossed with another curve, as in {names}. Use rff(x, z).")
        for cell in range(prod(columns.shape(one)) * bool(smooth)):
            key = (smooth[0], tuple(index for index, _ in one.numbers), one.factors, cell)
            found.setdefault(key, []).append(columns.starts[one] + cell)
    return [(key[0], np.array(own)) for key, own in found.items()]  # type: ignore[index]


class Smoothed(Search):
    """Every evaluation has the penalty added, and a constant that keeps the objective level when that changes."""

    def run(self, sample: Encoder | None) -> Plan[Iterate]:
        columns = self.encoder.design.columns
        self._bases = _bases(columns)
        self._costs, self._groups = np.zeros(columns.layout.width), np.zeros(columns.layout.width, np.int64)
        for group, (variable, own) in enumerate(self._bases):
            self._costs[own], self._groups[own] = columns.variables[variable].costs, group
        if np.count_nonzero(self._costs) > MOST_PENALISED:
            raise SteelyardError(f"Smooth terms may have {MOST_PENALISED:,} columns in all. Lower k, or merge levels.")
        self._ridge, self._level, self._dispersion = np.zeros(len(self._costs)), 0.0, 1.0
        self._logs: Floats | None = None
        final = yield from super().run(sample)
        final.evaluation.deviance -= self._level + float(self._ridge @ final.moved(1.0).coefficients ** 2)
        return final

    def tolerance(self) -> float:
        return _TOLERANCE

    def _unpenalised(self) -> int:
        # With a few rows to spare, from which to judge the roughness.
        return int(np.count_nonzero(self._costs[self.coefficients.columns] == 0)) + 3

    def _needs_rotation(self, evaluation: Evaluation) -> bool:
        return False

    def _evaluate(self, probe: Probe) -> Plan[Evaluation]:
        return super()._evaluate(replace(probe, last=True))

    def _complete(self, evaluation: Evaluation) -> None:
        if self._logs is None and evaluation.gram:
            self._ridge = _FIRST_RIDGE * evaluation.gram.diagonal * (self._costs > 0)
        evaluation.penalise(self._ridge)
        evaluation.deviance += self._level

    def begin(self, start: Any = None) -> Plan[Iterate]:
        return self._rechosen((yield from super().begin(start)))

    def _advance(self, point: Iterate, fraction: float, last: bool) -> Plan[Iterate]:
        trial = yield from super()._advance(point, fraction, last)
        settled = point.state.family.is_linear or self.passes > _MOST_CHOICES
        return trial if settled or not trial.value <= point.value + point.slack else self._rechosen(trial)

    def _rechosen(self, point: Iterate) -> Iterate:
        evaluation, family, before = point.evaluation, point.state.family, point.evaluation.deviance
        assert evaluation.gram
        evaluation.penalise(-self._ridge)
        gram, own = evaluation.gram, np.flatnonzero(self.active & (self._costs > 0))
        # The working least-squares problem, about the fit without its penalised columns.
        back = point.state.coefficients * (self._costs > 0)
        downhill = evaluation.gradient + gram.times(back)
        squares = evaluation.deviance - self._level if family.is_linear else evaluation.pearson
        others = Factorisation(gram, self.active & (self._costs == 0))
        lines, rest = gram.times(_units(len(back), own)), others.solve(downhill)
        floor = _LEAST_RIDGE * gram.diagonal[own] + 1e-15 * gram.diagonal[0]
        ridges = Ridges(
            lines[own] - lines.T @ others.solve(lines) + np.diag(floor),
            downhill[own] - lines.T @ rest,
            float(squares + back @ (evaluation.gradient + downhill) - downhill @ rest),
            self._costs[own],
            np.unique(self._groups[own], return_inverse=True)[1],
        )
        census, spare = self.census, max(self.census.rows - others.rank, 1)
        free = family.estimates_dispersion or "precision_weights" in self.encoder.roles
        least = 1e-14 * abs(squares) / spare + 1e-300 if free else census.population / census.rows
        most = least if isinstance(family, Binomial) and not free else np.inf
        try:
            self._logs, self._dispersion = ridges.best(lambda total: min(max(total / spare, least), most), self._logs)
        except np.linalg.LinAlgError:
            # The rows' information has fallen to rounding error.
            raise SteelyardError(
                "The terms predict the outcome perfectly, so no smoothness can be chosen. Remove the one at fault."
            ) from None
        self._ridge = np.zeros(len(back))
        self._ridge[own] = np.exp(self._logs)[ridges.groups] * ridges.costs + floor
        evaluation.penalise(self._ridge)
        self._level += before - evaluation.deviance
        evaluation.deviance = before
        renewed = iterate_at(evaluation, Factorisation(gram, self.active), self._reach)
        return replace(renewed, conclusive=point.conclusive, change=max(renewed.change, min(point.change, 0.1)))

    def freedom(self, final: Iterate) -> float:
        return super().freedom(final) - float(self._ridge @ final.factors.inverse.window.diagonal)

    def finished(self, recipe: GLMRecipe, solution: Solution) -> Solution:
        """The curves take the place of their coefficients.

        Intervals allow for the bias that smoothing would bring to a curve as rough as the rows leave plausible. One
        that is estimated to be straight would otherwise be taken to be so for certain.
        """
        whole, factors, columns = solution.coefficients, solution.curvature.factors, self.encoder.design.columns
        named = {column: pair for column, *pair in zip(whole.columns.tolist(), whole.names, whole.terms, strict=True)}
        curves, notes, bias = [], list(solution.notes), self._dispersion * self._ridge
        for index, own in (basis for basis in self._bases if basis[1][0] in named):
            (name, term), variable, units = named[own[0]], columns.variables[index], _units(len(self._ridge), own)
            inverse, ridge = factors.solve(units)[own], self._ridge[own]
            kept = np.diag(factors.free[own]) - inverse * ridge
            if (rough := (ridge > 0) & factors.free[own]).any():
                block, point = inverse[np.ix_(rough, rough)], solution.estimates[own[rough]]
                bias[own] /= least_plausible(block, ridge[rough], point, self._dispersion)
            # Directions in order of the variance that they give to the fitted curve.
            sizes, vectors = np.linalg.eigh(inverse)
            root = vectors * np.sqrt(np.maximum(sizes, 0))
            order = np.linalg.eigh(root.T @ (square := factors.gram.times(units)[own] - np.diag(ridge)) @ root)[1]
            count = max(int(np.ceil(np.trace(2 * kept - kept @ kept) - 0.05)), 1)
            contrasts = (square @ root @ order[:, ::-1][:, :count]).T
            name = name.replace(f"{variable.name}[1]", variable.name, 1)
            curves.append(Curve(name, term, index, own, float(np.trace(kept)), np.ascontiguousarray(contrasts)))
            if curves[-1].edf > _NEARLY_ALL * len(own):
                notes.append(
                    f"{name} uses nearly all its {len(own)} columns, and may need more. Give it a larger size."
                )
        plain = np.flatnonzero(~np.isin(whole.columns, np.concatenate([own for _, own in self._bases])))
        names, terms = ([line[at] for at in plain] for line in (whole.names, whole.terms))
        return replace(
            solution,
            coefficients=replace(whole, names=names, terms=terms, columns=whole.columns[plain]),
            detail=Curves(curves),
            extra_meat=sparse.diags_array(bias, format="csr"),
            refit=None,
            notes=notes,
        )


def _units(width: int, columns: Indices) -> Floats:
    return (np.arange(width)[:, None] == columns) * 1.0
