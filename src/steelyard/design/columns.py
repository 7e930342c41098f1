"""Which columns a list of terms has, where they are stored, and what they are called.

Storage is *wide*: a factor gets a column for every level, reference included. Which columns get a
coefficient is decided later, once it is known which levels have usable rows.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from math import prod

import numpy as np

from steelyard.contracts.arrays import Flags, Indices
from steelyard.contracts.errors import SteelyardError, listed, quoted
from steelyard.design.formula import Term
from steelyard.design.variables import Variable
from steelyard.kernels.matrix import Layout

# Sums in every thread, their factorisation, and the meat.
_COPIES_AT_ONCE = 10


@dataclass(frozen=True)
class Product:
    """One dense column if it has no factors; otherwise one slot, with a column for each cell."""

    numbers: tuple[tuple[int, int], ...]
    """Pairs of a numeric variable and one of its columns."""
    factors: tuple[int, ...]
    reduced: frozenset[int] = frozenset()
    """The factors whose reference level is left out."""


@dataclass(frozen=True)
class Coefficients:
    """The coefficients as users see them, in the order of the formula."""

    names: list[str]
    terms: list[str]
    columns: Indices
    references: dict[str, str]
    empty: list[str]
    """Interaction cells that have no rows, and so no coefficient."""


def find_term(text: str, terms: Sequence[str]) -> str | None:
    """Whatever its spacing and order; and `area` also finds `C(area)` or `bs(area, df=4)`, if alone."""

    def parts(term: str) -> list[str]:
        return sorted("".join(term.split()).replace("`", "").split(":"))

    def bare(term: str) -> list[str]:
        return sorted(re.sub(r"^(?:C|bs|poly|s|text|hash)\(([^,()]*)[,)].*", r"\1", part) for part in parts(term))

    found = [term for term in terms if parts(term) == parts(text)] or [t for t in terms if bare(t) == parts(text)]
    return text if text in terms else found[0] if len(found) == 1 else None


def _codings(terms: Sequence[Term], is_factor: Sequence[bool]) -> list[list[dict[int, bool]]]:
    """For each term, groups of factors (True where reduced) that span just what earlier terms do not.

    This is the rule of patsy and formulaic, so the coefficients are the ones that statsmodels gives.
    """
    spanned: set[tuple[frozenset[int], frozenset[int]]] = set()
    codings = []
    for term in terms:
        numbers = frozenset(index for index in term if not is_factor[index])
        factors = [index for index in term if is_factor[index]]
        groups: list[dict[int, bool]] = []
        for subset in (s for size in range(len(factors) + 1) for s in combinations(factors, size)):
            if (numbers, frozenset(subset)) not in spanned:
                spanned.add((numbers, frozenset(subset)))
                _absorb(groups, dict.fromkeys(subset, True))
        codings.append(groups)
    return codings


def _absorb(groups: list[dict[int, bool]], new: dict[int, bool]) -> None:
    """A group and the same group with one more reduced factor are together that factor in full."""
    for group in groups:
        extra = new.keys() - group.keys()
        if len(extra) == 1 and group.items() <= new.items() and new[min(extra)]:
            groups.remove(group)
            _absorb(groups, {**new, min(extra): False})
            return
    groups.append(new)


@dataclass(frozen=True)
class Columns:
    variables: tuple[Variable, ...]
    terms: tuple[Term, ...]

    @cached_property
    def _groups(self) -> list[tuple[Term, dict[int, bool]]]:
        terms = [term for term in self.terms if not any(self.variables[index].hashed for index in term)]
        codings = _codings(terms, [variable.levels is not None for variable in self.variables])
        return [(term, group) for term, groups in zip(terms, codings, strict=True) for group in groups]

    @cached_property
    def hashed(self) -> dict[int, slice]:
        """The stored columns of each such variable."""
        found, start = {}, self.layout.starts[-1]
        for index, variable in enumerate(self.variables):
            if variable.hashed:
                found[index] = slice(start, start := start + variable.width)
        return found

    @property
    def runs(self) -> dict[int, slice]:
        """The same, and also of each factor that has a slot to itself."""
        alone = {one.factors[0]: self.starts[one] for one in self.slots if len(one.factors) == 1 and not one.numbers}
        found = {index: slice(start, start + self.variables[index].width) for index, start in sorted(alone.items())}
        return found | self.hashed

    def _products(self, term: Term, group: dict[int, bool]) -> Iterator[Product]:
        numeric = sorted(index for index in term if not self.variables[index].levels)
        reduced = frozenset(index for index in group if group[index])
        for choice in product(*(range(self.variables[index].width) for index in numeric)):
            yield Product(tuple(zip(numeric, choice, strict=True)), tuple(sorted(group)), reduced)

    @cached_property
    def widths(self) -> dict[str, int]:
        """Stored columns of each term that is not hashed, found without listing them."""
        widths: dict[str, int] = {}
        for term, group in self._groups:
            used = (index for index in term if index in group or not self.variables[index].levels)
            name = self.term_name(term)
            widths[name] = widths.get(name, 0) + prod(self.variables[index].width for index in used)
        return widths

    @cached_property
    def _all(self) -> list[Product]:
        return [one for term, group in self._groups for one in self._products(term, group)]

    @cached_property
    def dense(self) -> list[Product]:
        """The first is always the constant, with or without an intercept."""
        return [Product((), ()), *(one for one in self._all if one.numbers and not one.factors)]

    @cached_property
    def slots(self) -> list[Product]:
        """The largest comes last, where it costs least."""
        return sorted((one for one in self._all if one.factors), key=lambda one: prod(self.shape(one)))

    def shape(self, slot: Product) -> tuple[int, ...]:
        return tuple(self.variables[index].width for index in slot.factors)

    @cached_property
    def layout(self) -> Layout:
        words = sum(variable.width for variable in self.variables if variable.hashed)
        return Layout(len(self.dense), tuple(prod(self.shape(slot)) for slot in self.slots), words)

    @property
    def bytes_needed(self) -> int:
        """Roughly, for the matrices of a fit."""
        return _COPIES_AT_ONCE * 8 * self.layout.width * self.layout.corner

    @cached_property
    def starts(self) -> dict[Product, int]:
        starts = [*range(self.layout.dense), *self.layout.starts[:-1]]
        return dict(zip([*self.dense, *self.slots], starts, strict=True))

    @cached_property
    def indicators(self) -> Flags:
        """The stored columns that mark a level or a cell with a one."""
        plain = [False, *(not slot.numbers for slot in self.slots)]
        return np.repeat([*plain, False], [self.layout.dense, *self.layout.slots, self.layout.sparse])

    @cached_property
    def has_constant(self) -> bool:
        """Whether the columns can add up to a constant, through an intercept or a whole factor."""
        return any(all(self.variables[index].levels for index in term) for term in self.terms)

    def anchor(self, one: Product) -> Product | None:
        """The indicator columns that absorb a shift in this product's numbers, if the model has them."""
        if not one.numbers or not self.has_constant:
            return None
        return self._anchors.get(one.factors)

    @cached_property
    def _anchors(self) -> dict[tuple[int, ...], Product]:
        return {one.factors: one for one in [self.dense[0], *self.slots] if not one.numbers}

    def term_name(self, term: Term) -> str:
        return ":".join(self.variables[index].name for index in term) or "Intercept"

    def level_rows(self, occupied: Flags) -> dict[int, Flags]:
        """For each factor, which of its levels have rows, given which stored columns do."""
        found: dict[int, Flags] = {}
        for slot in self.slots:
            shape = self.shape(slot)
            cells = occupied[self.starts[slot] : self.starts[slot] + prod(shape)].reshape(shape)
            for axis, index in enumerate(slot.factors):
                found[index] = np.moveaxis(cells, axis, 0).reshape(shape[axis], -1).sum(1) > 0
        return found

    def coefficients(self, occupied: Flags) -> Coefficients:
        present = {index: np.flatnonzero(flags).tolist() for index, flags in self.level_rows(occupied).items()}
        references = {index: _reference(self.variables[index], levels) for index, levels in present.items()}
        names, terms, columns, empty = [], [], [], []
        for term, group in self._groups:
            used = [index for index in term if index in group or not self.variables[index].levels]
            choices = [
                [level for level in present[index] if not group[index] or level != references[index]]
                if index in group
                else range(self.variables[index].width)
                for index in used
            ]
            # The first variable changes fastest.
            for backwards in product(*reversed(choices)):
                choice = dict(zip(used, reversed(backwards), strict=True))
                name = ":".join(_label(self.variables[i], choice[i], group.get(i)) for i in used) or "Intercept"
                column = self._column(choice, group)
                if not occupied[column]:
                    empty.append(name)
                    continue
                names.append(name)
                terms.append(self.term_name(term))
                columns.append(column)
        for index, own in self.hashed.items():
            variable, seen = self.variables[index], np.flatnonzero(occupied[own])
            name, words = variable.name, variable.labels
            names += [f"{name}[{words[at]}]" for at in seen.tolist()]
            terms += [name] * len(seen)
            columns += (own.start + seen).tolist()
        shown = sorted({index for _, group in self._groups for index in group if group[index]})
        labels = {self.variables[i].name: _level_text(self.variables[i], references[i]) for i in shown}
        return Coefficients(names, terms, np.array(columns, np.int64), labels, empty)

    def _column(self, choice: dict[int, int], group: dict[int, bool]) -> int:
        numbers = tuple(sorted(pair for pair in choice.items() if pair[0] not in group))
        one = Product(numbers, tuple(sorted(group)), frozenset(index for index in group if group[index]))
        cell = 0
        for index in one.factors:
            cell = cell * self.variables[index].width + choice[index]
        return self.starts[one] + cell


def _level_text(variable: Variable, place: int) -> str:
    assert variable.levels
    return str(variable.levels.values[place])


def _label(variable: Variable, place: int, reduced: bool | None) -> str:
    if variable.levels:
        return f"{variable.name}[{'T.' if reduced else ''}{_level_text(variable, place)}]"
    return f"{variable.name}[{place + 1}]" if variable.curve else variable.name


def _reference(variable: Variable, present: list[int]) -> int:
    if variable.reference is None:
        return present[0]
    assert variable.levels
    for place in present:
        level = variable.levels.values[place]
        if level == variable.reference or str(level) == str(variable.reference):
            return place
    raise SteelyardError(
        f"The reference level in {quoted(variable.name, 200)} has no usable rows. "
        f"Choose from {listed((quoted(_level_text(variable, place)) for place in present), 12)}."
    )
