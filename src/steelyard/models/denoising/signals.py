"""Families of symmetric matrices, each with convex sets that hold it (Chandrasekaran and Jordan, 2013).

A family is one matrix with its rows and columns permuted or their signs changed, so all its members are alike.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, permutations
from typing import Any

import numpy as np
from scipy import linalg

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, listed
from steelyard.solvers import projections

SETS = ("l1", "hypersimplex", "nuclear", "elliptope", "hull")
"""From the cheapest to the dearest."""
FAMILIES = {
    "cut": ("nuclear", "elliptope", "hull"),
    "sparse-pca": ("l1", "hypersimplex", "nuclear", "hull"),
    "ordering": ("l1", "hull"),
    "matching": ("hypersimplex", "hull"),
}
MOST_HULL_VALUES, MOST_ELLIPTOPE = 15_000_000, 500
Projection = Callable[[Floats], Floats]


def symmetric(matrix: Floats) -> Floats:
    return (matrix + matrix.T) / 2


def _matchings(left: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """As orders, in which neighbours are paired."""
    if not left:
        yield ()
    for at in range(1, len(left)):
        yield from ((left[0], left[at], *rest) for rest in _matchings(left[1:at] + left[at + 1 :]))


@dataclass(frozen=True)
class Signal:
    family: str
    size: int
    amplitude: float | None = None
    """The size of its largest entries. By default, such that its Frobenius norm is its number of rows."""
    block: int | None = None
    band: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.size < 2 or (self.family == "matching" and self.size % 2):
            raise SteelyardError(f"A {self.family} cannot be {self.size} x {self.size}.")
        if max(self.block or 0, len(self.band)) > self.size:
            raise SteelyardError(f"block= and band= must fit in a matrix of {self.size} rows.")

    @property
    def _block(self) -> int:
        return self.block or round(self.size**0.5)

    @cached_property
    def member(self) -> Floats:
        places = np.arange(self.size)
        pattern: Any
        match self.family:
            case "cut":
                pattern = np.ones((self.size, self.size))
            case "sparse-pca":
                pattern = np.outer(places < self._block, places < self._block) * 1.0
            case "matching":
                pattern = (places[:, None] ^ 1 == places) * 1.0
            case _:
                band = self.band or (1.0, 1.0)
                pattern = linalg.toeplitz(np.pad(band, (0, self.size - len(band))))
        if self.band:
            return pattern
        return pattern * (self.amplitude or self.size / np.linalg.norm(pattern))

    @property
    def vertices(self) -> int:
        size = self.size
        counts: dict[str, Callable[[], int]] = {
            "cut": lambda: 2 ** (size - 1),
            "sparse-pca": lambda: math.comb(size, self._block),
            "ordering": lambda: math.factorial(size) // 2,
            "matching": lambda: math.prod(range(1, size, 2)),
        }
        return counts[self.family]()

    def refusal(self, name: str) -> str | None:
        """Why a set cannot be used, found without making it."""
        own = FAMILIES[self.family]
        if name not in own:
            return f"The sets for a {self.family} are {listed(own)}."
        if name == "elliptope" and self.size > MOST_ELLIPTOPE:
            return f"The elliptope takes up to {MOST_ELLIPTOPE} rows. Use the nuclear ball."
        if name == "hull" and self.vertices * self._entries > MOST_HULL_VALUES:
            count = f"{self.vertices:,}" if self.vertices < 10**9 else f"about 1e{math.log10(self.vertices):.0f}"
            return (
                f"The hull of this {self.size} x {self.size} {self.family} has {count} "
                f"vertices, which are too many to list. Use {' or '.join(own[:-1])}."
            )
        return None

    @property
    def _entries(self) -> int:
        return self.size * (self.size + 1) // 2

    def seconds(self, name: str) -> float:
        """A rough guess at what one projection takes."""
        size = self.size
        if name == "hull":
            return 5e-4 + 1e-8 * self.vertices * self._entries
        return {"nuclear": 5e-5 + 1e-7 * size**2.1, "elliptope": 2e-4 + 2e-8 * size**3}.get(name, 5e-5 + 2e-7 * size**2)

    def projection(self, name: str) -> Projection:
        """Every set is taken among symmetric matrices, which costs nothing and halves the noise."""
        if refusal := self.refusal(name):
            raise SteelyardError(refusal)
        member, onto = self.member, projections
        make: dict[str, Callable[[], Projection]] = {
            "l1": lambda: partial(onto.onto_l1_ball, radius=np.abs(member).sum()),
            "hypersimplex": lambda: partial(onto.onto_hypersimplex, cap=member.max(), total=member.sum()),
            "nuclear": lambda: partial(onto.onto_nuclear_ball, radius=np.trace(member)),
            "elliptope": lambda: partial(onto.onto_elliptope, diagonal=member[0, 0]),
            "hull": self._hull,
        }
        project = make[name]()
        return lambda point: project(symmetric(point))

    def listed(self) -> Floats:
        """The upper triangle of every member, one to a line."""
        size, (rows, columns) = self.size, np.triu_indices(self.size)
        if self.family == "cut":
            signs = 1 - 2 * (np.arange(self.vertices)[:, None] >> np.arange(size) & 1).astype(np.int8)
            return self.member[0, 0] * (signs[:, rows] * signs[:, columns])
        if self.family == "sparse-pca":
            inside = np.zeros((self.vertices, size), bool)
            np.put_along_axis(inside, np.array(list(combinations(range(size), self._block))), True, 1)
            return self.member[0, 0] * (inside[:, rows] & inside[:, columns])
        whole = tuple(range(size))
        orders = (
            _matchings(whole) if self.family == "matching" else (one for one in permutations(whole) if one[0] < one[-1])
        )
        places = np.argsort(np.array(list(orders))).astype(np.int8)
        return self.member[places[:, rows], places[:, columns]]

    def _hull(self) -> Projection:
        upper = np.triu_indices(self.size)
        # An entry off the diagonal stands for two.
        weights, vertices = np.where(upper[0] == upper[1], 1, 2**0.5), self.listed()
        vertices *= weights

        def project(point: Floats) -> Floats:
            found = np.empty_like(point)
            found[upper] = found.T[upper] = projections.onto_hull(point[upper] * weights, vertices) / weights
            return found

        return project
