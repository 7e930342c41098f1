"""Divide-Factor-Combine (Mackey, Talwalkar and Jordan, 2015).

The longer side is dealt at random into blocks, each is solved as a task of its own, and their factors are combined.
Here the side that is divided is called the columns, as in the paper.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.plan import Plan, map_tasks, run_here, run_tasks
from steelyard.contracts.workspace import Workspace
from steelyard.kernels.hashing import permutation, stream
from steelyard.models.matrices.entries import Band, Entries
from steelyard.models.matrices.factors import Factors, balancing, random_lines
from steelyard.models.matrices.solver import Aim
from steelyard.models.matrices.tuning import Solved, Tuner, Wishes
from steelyard.summaries.partition import CodePartition, Store

METHODS = ("partition", "proj", "proj-ens", "rp", "rp-ens", "nys", "nys-ens")
_OVERSAMPLING, _POWERS = 5, 2
Pair = tuple[Floats, Floats]


def _orthonormal(columns: Floats) -> Floats:
    sizes, vectors = np.linalg.eigh(columns.T @ columns)
    kept = sizes > 1e-12 * sizes.max(initial=0)
    return columns @ (vectors[:, kept] / np.sqrt(sizes[kept]))


def _compressed(left: Floats, right: Floats, rank: int) -> Pair:
    """The best approximation of their product at this rank, balanced."""
    turns = balancing([left.T @ left, right.T @ right])
    return left @ turns[0][:, :rank], right @ turns[1][:, :rank]


@dataclass(frozen=True, eq=False)
class Blocks:
    """C, the blocks' estimates side by side in the columns' own order. It is never formed."""

    pairs: Sequence[Pair]
    places: Sequence[Indices]

    @property
    def rank(self) -> int:
        return int(np.ceil(np.median([left.shape[1] for left, _ in self.pairs])))

    @property
    def width(self) -> int:
        return sum(map(len, self.places))

    def times(self, columns: Floats) -> Floats:
        parts = [right.T @ columns[own] for (_, right), own in zip(self.pairs, self.places, strict=True)]
        return np.hstack([left for left, _ in self.pairs]) @ np.vstack(parts)

    def transposed_times(self, columns: Floats) -> Floats:
        found = np.empty((self.width, columns.shape[1]))
        for (left, right), own in zip(self.pairs, self.places, strict=True):
            found[own] = right @ (left.T @ columns)
        return found

    def partition(self) -> Pair:
        lefts = np.hstack([left for left, _ in self.pairs])
        rights, start = np.zeros((self.width, lefts.shape[1])), 0
        for (_, right), own in zip(self.pairs, self.places, strict=True):
            rights[own, start : (start := start + right.shape[1])] = right
        return lefts, rights

    def projected(self, bases: Sequence[Floats]) -> Pair:
        """The mean of C's projections on each."""
        together = np.hstack(bases)
        return together / len(bases), self.transposed_times(together)

    def random_basis(self, key: np.uint64) -> Floats:
        found = self.times(random_lines(key, self.width, self.rank + _OVERSAMPLING).astype(float))
        for _ in range(_POWERS):
            found = self.times(_orthonormal(self.transposed_times(_orthonormal(found))))
        return np.linalg.svd(found, full_matrices=False)[0][:, : self.rank]

    def nystroem(self, count: int, rows: Indices, solved: Pair) -> Pair:
        """The mean of C pinv(W) R over the first blocks, where R is the solved sample of rows."""
        each = [left @ np.linalg.lstsq(left[rows], solved[0])[0] for left, _ in self.pairs[:count]]
        return np.mean(each, 0), solved[1]

    def combined(self, method: str, key: np.uint64, sample: tuple[Indices, Pair] | None) -> Pair:
        count = len(self.pairs) if method.endswith("-ens") else 1
        if method == "partition":
            return _compressed(*(whole := self.partition()), whole[0].shape[1])
        if sample:
            return _compressed(*self.nystroem(count, *sample), sample[1][0].shape[1])
        if method.startswith("rp"):
            bases = [self.random_basis(stream(key, "projection", number)) for number in range(count)]
        else:
            bases = [_orthonormal(left) for left, _ in self.pairs[:count]]
        return _compressed(*self.projected(bases), self.rank if count > 1 else bases[0].shape[1])


def _dealt(blocks: Codes, numbers: Codes, count: int, store: Store, band: Band) -> CodePartition:
    """A band of the side that is divided, as the other side's loose entries."""
    loose, dealt = band.transposed(), CodePartition(count, store)
    own, loose[1] = blocks[loose[1]], numbers[loose[1]]
    dealt.update((loose, own) if blocks.max() < count else (loose[:, own < count], own[own < count]))
    return dealt.flush()


def solve_block(
    dealt: CodePartition,
    number: int,
    counts: Sequence[np.ndarray],
    start: Factors,
    aim: Aim,
    wishes: Wishes,
    workspace: Workspace,
    key: np.uint64,
) -> Solved:
    entries = run_here(Entries.of(dealt.read(number), counts, workspace))
    solved = run_here(Tuner(entries, wishes, stream(key, "block", number)).solve(start, aim))
    entries.store.discard()
    return solved


@dataclass(frozen=True, eq=False)
class Divider:
    entries: Entries
    wishes: Wishes
    method: str
    count: int
    workspace: Workspace
    key: np.uint64

    def _share(self, side: int) -> float:
        """Of the whole matrix's penalty that suits a block, whose noise has smaller singular values."""
        roots = np.sqrt(self.entries.shape)
        return float((roots[1 - side] + roots[side] / np.sqrt(self.count)) / roots.sum())

    def _tasks(
        self, side: int, wanted: int, start: Factors, aim: Aim, store: Store
    ) -> Plan[tuple[list[Indices], list[partial[Solved]]]]:
        """For the first blocks of one side, each of which becomes the columns of a matrix. Biases stay as they are."""
        order = permutation(stream(self.key, "blocks", side), self.entries.shape[side])
        places = [np.sort(own) for own in np.array_split(order, self.count)]
        blocks, numbers = np.empty((2, len(order)), np.uint32)
        for number, own in enumerate(places):
            blocks[own], numbers[own] = number, np.arange(len(own))
        mine, other = self.entries.sides[side], self.entries.sides[1 - side]
        work = [partial(_dealt, blocks, numbers, wanted, store, band) for band in mine.bands]
        dealt, tasks = (yield from run_tasks(work, "Dividing the matrix")), []
        wishes = replace(self.wishes, penalties=[self._share(side) * penalty for penalty in self.wishes.penalties])
        for number, own in enumerate(places[:wanted]):
            biases, counts = (
                (start.biases[1 - side], start.biases[side][own]),
                (other.counts() / self.count, mine.counts()[own]),
            )
            begun = Factors.of([np.empty((len(one), 0)) for one in biases], biases, start.noise)
            fixed = replace(aim, variances=(0.0, 0.0))
            tasks.append(partial(solve_block, dealt, number, counts, begun, fixed, wishes, self.workspace, self.key))
        return places[:wanted], tasks

    def solve(self, start: Factors, aim: Aim) -> Plan[Solved]:
        if (
            self.count > min(self.entries.shape)
            if self.method.startswith("nys")
            else self.count > max(self.entries.shape)
        ):
            raise SteelyardError(
                f"A {' x '.join(map(str, self.entries.shape))} matrix is too small for {self.count} blocks."
            )
        side, store = int(self.entries.shape[1] >= self.entries.shape[0]), Store(self.workspace)
        places, tasks = yield from self._tasks(side, 1 if self.method == "nys" else self.count, start, aim, store)
        rows, more = (
            (yield from self._tasks(1 - side, 1, start, aim, store)) if self.method.startswith("nys") else ([], [])
        )
        solved = yield from map_tasks([*tasks, *more], "Solving the blocks")
        store.discard()
        found = []
        for each in ([one.factors for one in solved], [one.rehearsal for one in solved]):
            pairs = [
                (left.astype(float), right.astype(float))
                for left, right in (one.first(one.living).factors for one in each)
            ]
            sample = (rows[0], pairs.pop()[::-1]) if rows else None
            pair = Blocks(pairs, places).combined(self.method, self.key, sample)
            whole = replace(
                start.with_factors(pair[:: 1 if side else -1]), noise=float(np.median([one.noise for one in each]))
            )
            found.append(whole.first(whole.living))
        middle = sorted((one.aim for one in solved), key=lambda own: own.penalty)[len(solved) // 2]
        aim = replace(middle, rank=found[0].rank, penalty=middle.penalty / self._share(side), variances=aim.variances)
        return Solved(found[0], found[1], aim, all(one.converged for one in solved))
