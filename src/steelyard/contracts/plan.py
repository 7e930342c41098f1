"""How a method asks for data without reading any.

A *plan* is a generator. It yields a request, is sent the merged summary, and in the end returns its
result. Plans nest with `yield from`, and `together` lets several share each read. The driver in
`engine` is the only code that answers requests.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import polars as pl

from steelyard.contracts.source import Table


class Mergeable(Protocol):
    def merge(self, other: Self, /) -> None:
        """Absorb the summary of the rows that follow. A new summary is neutral."""


class Summary[Seen](Mergeable, Protocol):
    def update(self, block: Seen, /) -> None:
        """Absorb a block, which may be empty, and which must not be altered."""


@dataclass(frozen=True, eq=False)
class View[Block]:
    """The columns to read, and how a frame of them becomes a block."""

    table: Table
    columns: tuple[str, ...]
    prepare: Callable[[pl.DataFrame], Block]
    row_bytes: int | None = None
    """Size of a prepared row. Giving it lets the driver keep blocks between passes."""
    light: bool = False
    """Whether so little is done with each row that frames may as well be long."""
    at_hand: bool = False
    """Whether its rows are so few, and already in memory, that sending them to workers would be a waste."""
    device_bytes: int = 0
    """What a prepared row takes on the device, besides `row_bytes`."""


@dataclass(frozen=True)
class Pass:
    """Show every block of a view to new summaries, and merge them in row order."""

    view: View[Any]
    summary: Callable[[], Summary[Any]]
    label: str
    in_turn: bool = False
    """Whether one summary must see every block, in order, and so is never merged."""


@dataclass(frozen=True)
class Peek:
    """Find a block from near the start of a view that has rows. The answer is None if there is none."""

    view: View[Any]


@dataclass(frozen=True)
class Tasks:
    """Run functions that read nothing from the source, and merge their results in order."""

    work: Sequence[Callable[[], Any]]
    label: str
    task_bytes: int = 0
    """What one needs, so that no more run at once than the memory limit allows."""
    at_hand: bool = False
    """Whether they are so short that sending them to workers would be a waste."""


type Plan[T] = Generator[Pass | Peek | Tasks, Any, T]


def summarise[S: Summary[Any]](view: View[Any], summary: Callable[[], S], label: str) -> Plan[S]:
    return (yield Pass(view, summary, label))


def summarise_in_turn(view: View[Any], learner: Callable[[], Any], label: str) -> Plan[Any]:
    return (yield Pass(view, learner, label, in_turn=True))


def peek[Block](view: View[Block]) -> Plan[Block | None]:
    return (yield Peek(view))


def run_tasks[M: Mergeable](work: Sequence[Callable[[], M]], label: str) -> Plan[M]:
    return (yield Tasks(work, label))


class _Results[T](list[T]):
    def merge(self, other: Self) -> None:
        self.extend(other)


def _listed[T](task: Callable[[], T]) -> _Results[T]:
    return _Results([task()])


def map_tasks[T](
    work: Sequence[Callable[[], T]], label: str, task_bytes: int = 0, at_hand: bool = False
) -> Plan[list[T]]:
    """Every task's result, in order."""
    return (yield Tasks([partial(_listed, task) for task in work], label, task_bytes, at_hand)) if work else []


def feed_tasks[M: Mergeable](consumer: M, work: Sequence[Callable[[], Any]], label: str) -> Plan[M]:
    """Merge the tasks' results into `consumer`, in order."""
    return (yield Tasks([lambda: consumer, *work], label))


def run_plan[T](plan: Plan[T], respond: Callable[[Pass | Peek | Tasks], Any]) -> T:
    answer = None
    while True:
        try:
            request = plan.send(answer)
        except StopIteration as finished:
            return finished.value
        # Summaries can be large: let go of the last before gathering the next.
        answer = None
        answer = respond(request)


def run_here[T](plan: Plan[T]) -> T:
    """The result of a plan that has its data at hand. Its passes and tasks run one by one in this thread."""
    kept: dict[View[Any], list[Any]] = {}

    def respond(request: Pass | Peek | Tasks) -> Any:
        if not isinstance(request, Tasks):
            view, parts = request.view, range(len(request.view.table.part_rows))
            blocks = (view.prepare(frame) for part in parts for frame in view.table.read(part, view.columns))
            if isinstance(request, Peek):
                return next(filter(len, blocks), None)
            if view.row_bytes and view not in kept:
                kept[view] = list(blocks)
            summary = request.summary()
            for block in kept.get(view, blocks):
                summary.update(block)
            return summary
        merged = request.work[0]()
        for task in request.work[1:]:
            merged.merge(task())
        return merged

    return run_plan(plan, respond)


class _Mapped:
    def __init__(self, convert: Callable[[Any], Iterable[Any]], new: Callable[[], Summary[Any]]) -> None:
        self._convert = convert
        self.inner = new()

    def update(self, block: Any) -> None:
        for piece in self._convert(block):
            self.inner.update(piece)

    def merge(self, other: Self) -> None:
        self.inner.merge(other.inner)


def summarise_as[Block, S: Summary[Any]](
    view: View[Block], convert: Callable[[Block], Any], summary: Callable[[], S], label: str
) -> Plan[S]:
    """A pass whose summary sees converted blocks. Unlike a new view, it can use the blocks already kept."""
    return summarise_pieces(view, lambda block: [convert(block)], summary, label)


def summarise_pieces[Block, S: Summary[Any]](
    view: View[Block], convert: Callable[[Block], Iterable[Any]], summary: Callable[[], S], label: str
) -> Plan[S]:
    """As `summarise_as`, where a block becomes any number of others."""
    return (yield Pass(view, lambda: _Mapped(convert, summary), label)).inner


class _Bundle:
    """Several passes over one table, served from the same frames; or over one view, from the same blocks."""

    def __init__(self, passes: Sequence[Pass], prepared: bool) -> None:
        self._views = [None if prepared else request.view for request in passes]
        self.members = [request.summary() for request in passes]

    def update(self, block: Any) -> None:
        for view, member in zip(self._views, self.members, strict=True):
            member.update(block if view is None else view.prepare(block))

    def merge(self, other: Self) -> None:
        for mine, theirs in zip(self.members, other.members, strict=True):
            mine.merge(theirs)


def together(plans: Sequence[Plan[Any]]) -> Plan[list[Any]]:
    """Run plans in step, so that their passes over the same table cost one read."""
    results: list[Any] = [None] * len(plans)
    answers: dict[int, Any] = dict.fromkeys(range(len(plans)))
    while answers:
        requests = {}
        for index, answer in answers.items():
            try:
                requests[index] = plans[index].send(answer)
            except StopIteration as finished:
                results[index] = finished.value
        answers = {}
        by_table: dict[Table, dict[int, Pass]] = {}
        for index, request in requests.items():
            if isinstance(request, Pass):
                by_table.setdefault(request.view.table, {})[index] = request
            else:
                answers[index] = yield request
        for passes in by_table.values():
            answers.update(zip(passes, (yield from _share_read(list(passes.values()))), strict=True))
    return results


def _share_read(passes: list[Pass]) -> Plan[list[Any]]:
    if len(passes) == 1:
        return [(yield passes[0])]
    view = passes[0].view
    if not (same := all(request.view is view for request in passes)):
        columns = tuple(dict.fromkeys(name for request in passes for name in request.view.columns))
        view = View(view.table, columns, lambda frame: frame)
    bundle = yield from summarise(view, lambda: _Bundle(passes, same), passes[0].label)
    return bundle.members
