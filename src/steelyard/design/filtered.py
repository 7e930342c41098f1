"""A source cut down by `where=`."""

from collections.abc import Sequence
from dataclasses import replace

from steelyard.contracts.errors import SteelyardError, quoted
from steelyard.contracts.excerpt import Bounds
from steelyard.contracts.source import NO_INTENT, Derived, Intent, Source, Table, at_a_glance
from steelyard.contracts.workspace import Workspace
from steelyard.design.expression import Expression
from steelyard.design.program import Program


class Filtered(Derived):
    """Rows for which the condition is null are left out, as in SQL."""

    def __init__(self, source: Source, where: str) -> None:
        if not isinstance(where, str):
            raise SteelyardError('where= takes text, such as "fare > 0".')
        super().__init__(source)
        self._condition = at_a_glance(source, lambda seen: Expression.parse(where, set(seen.columns), seen.label))

    @property
    def label(self) -> str:
        return f"{self._source.label} where {quoted(self._condition.text)}"

    def bounds(self, name: str) -> Bounds | None:
        bounds = self._source.bounds(name)
        return bounds and replace(bounds, filtered=True)

    def open(self, columns: Sequence[str], workspace: Workspace, intent: Intent = NO_INTENT) -> Table:
        condition = self._condition
        table = self._source.open(list(dict.fromkeys([*columns, *condition.columns])), workspace, intent)
        value = condition.compile(table.schema)
        if value.kind not in ("boolean", "null"):
            raise SteelyardError(f"where= needs a condition such as 'fare > 0', not {quoted(condition.text)}.")
        program = Program([value.as_boolean()], [condition.text])
        return table.where(lambda frame: program(frame)[0], condition.columns, condition.text)
