"""`sy.Completion` and `sy.Recommender`: their options, checked."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from steelyard.contracts.errors import SteelyardError, require_choice, require_positive, require_whole
from steelyard.contracts.source import Source
from steelyard.design.rows import Roles, parse_roles
from steelyard.design.variables import Variable
from steelyard.models.contract import Capabilities
from steelyard.models.matrices.alternating import Alternating
from steelyard.models.matrices.dividing import METHODS
from steelyard.models.matrices.nuclear import Nuclear
from steelyard.models.matrices.reading import REPEATS
from steelyard.models.matrices.recipe import CAPABILITIES, MatrixRecipe
from steelyard.models.matrices.solver import Solver
from steelyard.models.matrices.tuning import Wishes

MOST_RANK, MOST_BLOCKS, _BLOCKS = 254, 100, 10
_SOLVERS: dict[str, type[Solver]] = {"als": Alternating, "nuclear": Nuclear}


@dataclass(frozen=True)
class _LowRank:
    value: str
    _: KW_ONLY
    rank: int | None = None
    penalty: float | Sequence[float] | None = None
    biases: bool | None = None
    solver: str | None = None
    robust: bool = False
    threshold: float | None = None
    duplicates: str | None = None
    divide: str | None = None
    blocks: int | None = None
    tolerance: float = 1e-3

    capabilities: ClassVar[Capabilities] = CAPABILITIES

    def _wishes(self, implicit: bool, emphasis: float | None) -> Wishes:
        solver = self.solver or ("nuclear" if self.robust else "als")
        require_choice("solver", solver, _SOLVERS)
        if self.robust and solver != "nuclear":
            raise SteelyardError("robust=True needs solver='nuclear'.")
        if implicit and (solver != "als" or self.divide):
            raise SteelyardError("Implicit feedback is fitted whole, by solver='als'. It takes no robust= or divide=.")
        if self.biases and (self.robust or implicit):
            raise SteelyardError("A robust or implicit fit has no biases: its factors take them in.")
        for option, needs, met in (
            (self.threshold, "threshold= goes with robust=True.", self.robust),
            (emphasis, "emphasis= goes with implicit=True.", implicit),
            (self.blocks, "blocks= goes with divide=.", self.divide),
        ):
            if option is not None and not met:
                raise SteelyardError(needs)
        several = hasattr(self.penalty, "__len__") and not isinstance(self.penalty, str)
        penalties = () if self.penalty is None else self.penalty if several else [self.penalty]
        return Wishes(
            _SOLVERS[solver],
            None if self.rank is None else require_whole("rank", self.rank, int(implicit), MOST_RANK),
            sorted({require_positive("penalty", one) for one in penalties}),  # type: ignore[union-attr]
            implicit,
            None if emphasis is None else require_positive("emphasis", emphasis),
            bool(self.robust),
            None if self.threshold is None else require_positive("threshold", self.threshold),
            require_positive("tolerance", self.tolerance),
        )

    def _recipe(self, source: Source, ids: dict[str, str | None], wishes: Wishes) -> MatrixRecipe:
        if None in ids.values():
            raise SteelyardError(f"{type(self).__name__} needs {'= and '.join(ids)}=, the columns that hold the ids.")
        if not isinstance(self.value, str) or "~" in self.value[1:].split("`")[0]:
            raise SteelyardError(f"{type(self).__name__} takes the column of values first, such as 'rating'.")
        value, *parsed = parse_roles({"value": self.value, **ids}, source).values()
        rows, columns = (Variable(one.text.strip("`"), one) for one in parsed)
        if rows.identity == columns.identity:
            raise SteelyardError(f"{'= and '.join(ids)}= must be different columns.")
        repeats = self.duplicates or ("sum" if wishes.implicit else "mean")
        require_choice("rule for duplicates", repeats, REPEATS)
        if self.divide is not None:
            require_choice("way to divide", self.divide, METHODS)
        blocks = _BLOCKS if self.blocks is None else require_whole("blocks", self.blocks, 2, MOST_BLOCKS)
        biases = not (wishes.robust or wishes.implicit) if self.biases is None else bool(self.biases)
        return MatrixRecipe(value, (rows, columns), "user" in ids, wishes, biases, repeats, self.divide, blocks, {})


@dataclass(frozen=True, kw_only=True)
class Completion(_LowRank):
    """A low-rank matrix, from a table with one row for each entry that is known.

    It minimises half the sum of squared errors, plus the penalty times the nuclear norm, at no more than some rank.

    Args:
        value: The column or expression that holds the entries.
        row, column: Those that hold their ids, of any type.
        rank, penalty: By default, chosen on held-out entries. Several penalties may be given to choose among.
        biases: Whether it has a mean, and a shrunken bias for each row and column. It does unless it is robust.
        solver: "als" for alternating least squares, or "nuclear" for accelerated proximal gradient.
        robust: Allow for sparse outliers of any size.
        threshold: For that, the error beyond which only the size counts. By default, the median.
        duplicates: For rows with the same ids: "mean" (the default), "sum", "last" or "error".
        divide: Solve `blocks` parts apart, 10 by default, and combine them by "proj-ens", "proj", "rp", "rp-ens",
            "nys", "nys-ens" or "partition".
        tolerance: It ends once a step gains no more than this share of the loss.

    >>> import steelyard as sy
    >>> cells = [(i, j) for i in range(1, 41) for j in range(1, 41) if (i, j) != (30, 20)]
    >>> table = {"i": [i for i, _ in cells], "j": [j for _, j in cells]}
    >>> fit = sy.fit(sy.Completion("i * j", row="i", column="j", biases=False), table)
    >>> round(fit.predict({"i": [30], "j": [20]})["prediction"][0])
    600
    """

    row: str | None = None
    column: str | None = None

    def recipe(self, source: Source, roles: Roles) -> MatrixRecipe:
        return self._recipe(source, {"row": self.row, "column": self.column}, self._wishes(False, None))


@dataclass(frozen=True, kw_only=True)
class Recommender(_LowRank):
    """A completion of users' ratings of items, which can recommend. It takes the options of `sy.Completion`.

    Args:
        value: The ratings; or for implicit feedback, any counts or amounts, or "1".
        user, item: The columns that hold their ids, of any type.
        implicit: A row then says that the user likes the item, and no row is weak evidence that they do not
            (Hu, Koren and Volinsky, 2008). Duplicates are added up.
        emphasis: For that, how much more a typical row weighs than none. By default, chosen on held-out entries.
    """

    user: str | None = None
    item: str | None = None
    implicit: bool = False
    emphasis: float | None = None

    def recipe(self, source: Source, roles: Roles) -> MatrixRecipe:
        ids = {"user": self.user, "item": self.item}
        return self._recipe(source, ids, self._wishes(bool(self.implicit), self.emphasis))
