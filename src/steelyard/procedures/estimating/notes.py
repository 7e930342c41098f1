"""What a reader should know of a whole result."""

from steelyard.contracts.errors import listed
from steelyard.contracts.source import Schema
from steelyard.design.values import unit_note
from steelyard.models.statistics.statistic import Statistics
from steelyard.procedures.estimating.observations import Account


def dropped_rows(statistics: Statistics, account: Account) -> tuple[dict[str, int], list[str]]:
    """By cause, where all the statistics drop the same rows; and otherwise in a note for each."""
    names: dict[str, list[str]] = {}
    for statistic, dropped in zip(statistics.statistics, account.dropped, strict=True):
        causes = listed(f"{count:,} that {cause}" for cause, count in dropped.items())
        names.setdefault(causes, []).append(statistic.name)
    if len(names) == 1 and account.dropped[0].total() == account.unused:
        return dict(account.dropped[0]), []
    notes = [f"Rows left out of {listed(own)}: {causes}" for causes, own in names.items() if causes]
    return {"are left out of every statistic": account.unused} if account.unused else {}, notes


def units_of_time(statistics: Statistics, schema: Schema) -> list[str]:
    expressions = (argument.expression for argument in statistics.arguments if not argument.counted)
    return [note for one in expressions if (note := unit_note(one.text, one.compile(schema)))]


def lone_strata(account: Account, unit: str) -> list[str]:
    lone = int((account.shares.units == 1).sum())
    return [f"Strata with only one {unit}: {lone:,}. They widen the intervals; merge them with others."] * bool(lone)
