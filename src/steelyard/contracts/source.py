"""What every kind of input looks like to the rest of the library."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from steelyard.contracts.errors import SteelyardError
from steelyard.contracts.excerpt import Bounds, Excerpt, Extent, Unsampleable
from steelyard.contracts.workspace import Workspace

Schema = Mapping[str, pl.DataType]
Condition = Callable[[pl.DataFrame], pl.Series]

POSITION = "__steelyard_position__"
"""A column that any table supplies on request: each row's 64-bit place in the unfiltered source."""


def column(name: str) -> pl.Expr:
    """`pl.col`, except that a name is never taken for a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{re.escape(name)}$")
    return pl.col(name)


class Table(Protocol):
    """An opened source: typed columns in numbered parts that can be read again, in any order."""

    @property
    def schema(self) -> Schema:
        """An Enum here declares an order. In frames, all text is String."""

    @property
    def part_rows(self) -> Sequence[int]:
        """Rows in each part, before any filter."""

    @property
    def grain(self) -> int:
        """The most rows that are stored together, and so may have to be decoded together."""

    def read(
        self, part: int, columns: Sequence[str], *, threads: bool = False, long: bool = False
    ) -> Iterator[pl.DataFrame]:
        """The part's rows in order, in frames of bounded size. With `threads`, decode in parallel."""

    def where(self, condition: Condition, columns: Sequence[str], text: str) -> Table:
        """The rows for which `condition`, which looks at `columns` and is written `text`, is true."""

    def alone(self, part: int) -> Table:
        """One part, whose rows keep their positions, for a worker."""

    def fingerprint(self) -> str:
        """The same in any process for the same data, and different once it changes."""


@dataclass(frozen=True)
class Intent:
    """What a caller knows of some columns, for sources that must guess types from text; and which rows it wants."""

    text: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()
    """May be typed only if no two spellings become one value, as 3.1 and 3.10 would."""
    excerpt: Excerpt | None = None
    """The rows that are wanted, if not all. It is given only to a source that has an extent."""

    def __or__(self, other: Intent) -> Intent:
        return Intent(self.text | other.text, self.labels | other.labels)


NO_INTENT = Intent()


class Source(ABC):
    """Data that has been named but not read."""

    @property
    @abstractmethod
    def label(self) -> str:
        """What messages call it."""

    @property
    @abstractmethod
    def columns(self) -> Sequence[str]:
        """The column names, in order."""

    @property
    def known_columns(self) -> Sequence[str]:
        """Those that can be named at once, where naming all would mean a look at every file."""
        return self.columns

    def extent(self, patient: Callable[[], bool]) -> Extent:
        """As good a one as can be had for as long as the caller is patient."""
        raise Unsampleable(f"No fair sample of {self.label} can be read. Give the files themselves, or a frame.")

    def bounds(self, name: str) -> Bounds | None:
        """For a source whose extent is in rows. None if they cannot be had without reading the column."""
        return None

    @property
    def paths(self) -> Sequence[str]:
        """The files behind it, which no output may overwrite."""
        return ()

    @abstractmethod
    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        """Make these columns readable for as long as the workspace lives."""


class Derived(Source):
    """A source made from another, and the same as it except where a subclass says."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def label(self) -> str:
        return self._source.label

    @property
    def columns(self) -> Sequence[str]:
        return self._source.columns

    @property
    def paths(self) -> Sequence[str]:
        return self._source.paths

    @property
    def known_columns(self) -> Sequence[str]:
        return self._source.known_columns

    def extent(self, patient: Callable[[], bool]) -> Extent:
        return self._source.extent(patient)

    def bounds(self, name: str) -> Bounds | None:
        return self._source.bounds(name)

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        return self._source.open(columns, workspace, intent)


class Glanced(Derived):
    """With only the columns that are known so far."""

    @property
    def columns(self) -> Sequence[str]:
        return self._source.known_columns


def at_a_glance[T](source: Source, parse: Callable[[Source], T]) -> T:
    """Checks text against the known columns, and looks for more only if those will not do."""
    try:
        return parse(Glanced(source))
    except SteelyardError:
        return parse(source)
