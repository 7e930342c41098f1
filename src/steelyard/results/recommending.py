"""The result of a recommender."""

import os
import warnings
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Flags, Indices, Singles
from steelyard.contracts.errors import SteelyardError, counted, first_line, listed, quoted, require_whole
from steelyard.contracts.plan import View
from steelyard.design.expression import Expression
from steelyard.design.program import Program
from steelyard.design.rows import columns_of
from steelyard.design.syntax import require_columns
from steelyard.design.values import column_value
from steelyard.design.variables import as_labels
from steelyard.engine.driver import driving
from steelyard.kernels.factors import products
from steelyard.models.contract import Forecast
from steelyard.models.matrices.entries import Lists
from steelyard.models.matrices.ids import finder
from steelyard.models.matrices.ranking import best_columns
from steelyard.results.completion import CompletionFit
from steelyard.results.predicting import gathered
from steelyard.sources.opening import as_source
from steelyard.sources.schema import empty_frame

MOST_RECOMMENDED = 100_000
_USERS_AT_ONCE, _LINES_AT_ONCE, _LEAST_ENTRIES = 2000, 200_000, 5


def _is_several(given: Any) -> bool:
    return isinstance(given, Collection | pl.Series) and not isinstance(given, str | bytes)


@dataclass(frozen=True, eq=False, repr=False)
class RecommenderFit(CompletionFit):
    """It knows which items each user has seen, but not how they were rated."""

    @cached_property
    def _ids(self) -> list[pl.Series]:
        return [self._labels(0), self._labels(1)]

    def _find(self, side: int, given: Any) -> tuple[Codes, pl.Series]:
        """The places of one id or several, and the ids."""
        own = self._predictor.ids[side]
        try:
            ids = pl.Series("", list(given) if _is_several(given) else [given], strict=False)
        except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError) as error:
            raise SteelyardError(f"Cannot read that as ids of {quoted(own.name)}: {first_line(error)}.") from None
        if (name := own.expression.bare_column) and ids.dtype.is_temporal():
            schema = self._predictor.schema_for({name: ids.dtype})
            ids = self._predictor.trained_on.adapt(ids.to_frame(name), schema).to_series().alias("")
        labels = Program([as_labels(column_value("id", ids.dtype))], [own.name])(ids.to_frame("id"))[0]
        if labels.has_nulls():
            raise SteelyardError(f"An id of {quoted(own.name)} is missing.")
        places = finder(own, labels.dtype)(labels)
        # Known ids are given back as the model has them.
        return places, self._ids[side][places] if (places < own.width).all() else ids.alias(own.name)

    def _known(self, places: Codes, ids: pl.Series, what: str) -> Flags:
        known = places < self._predictor.ids[1].width
        if not known.all():
            unknown = f"The model has never seen {ids.name} {listed(map(quoted, ids.filter(~known)))}"
            if not known.any():
                raise SteelyardError(f"{unknown}.")
            warnings.warn(f"{unknown}, and leaves {counted(int((~known).sum()), 'item')} out of {what}.", stacklevel=4)
        return known

    def _among(self, items: Any, least: int) -> Flags:
        allowed = self._predictor.counts[1][:-1] >= require_whole("least", least, 0, 10**12)
        if items is None:
            return allowed
        places, ids = self._find(1, items)
        return allowed & np.isin(np.arange(len(allowed)), places[self._known(places, ids, "among=")])

    def _read_history(self, history: Any) -> tuple[Any, Any]:
        """Its items, and their values if it has any."""
        own = self._predictor
        if isinstance(history, Mapping) and not any(map(_is_several, history.values())):
            return list(history), list(history.values())
        if isinstance(history, list | tuple | Set | np.ndarray | pl.Series):
            return history, None
        if getattr(history, "ndim", 0) == 1:
            raise SteelyardError("history= takes a dict from each item to its value, a list of items, or a table.")
        source, (user, item) = as_source(history), (one.expression for one in own.ids)
        wanted: list[Expression] = [item, own.outcome.expression]
        wanted += [user] * set(user.columns).issubset(source.columns)
        require_columns(names := columns_of(wanted), source.columns, source.label)
        with driving() as driver:
            table = source.open(names, driver.workspace, own.trained_on.intent)
            rows = pl.concat(
                [empty_frame(table.schema), *driver.stream(View(table, names, lambda frame: frame), "Reading")]
            )
        items, values, *users = Program(
            [one.compile(table.schema).expr for one in wanted], [one.text for one in wanted]
        )(rows)
        if users and users[0].n_unique() > 1:
            raise SteelyardError(f"history= is of one user, but this has {users[0].n_unique():,}.")
        return items, values

    def _newcomer(self, history: Any) -> tuple[Singles, Lists]:
        own, (items, given) = self._predictor, self._read_history(history)
        if given is None and not own.implicit and len(items):
            raise SteelyardError("history= needs the ratings too: give a dict from each item to its rating.")
        places, ids = self._find(1, items)
        values = np.full(len(places), own.scale)
        if given is not None:
            values = pl.Series(given, strict=False).cast(pl.Float64, strict=False).to_numpy()
        if not (np.abs(values - own.shift) < 1e12 * own.scale).all() or (own.implicit and (values < 0).any()):
            raise SteelyardError(
                f"Each value in history= must be a number like the model's{', and not negative' * own.implicit}."
            )
        kept = self._known(places, ids, "the history") & ((values > 0) | (not own.implicit))
        if (rule := self._detail.repeats) == "error" and (repeated := ids.filter(ids.is_duplicated())).len():
            raise SteelyardError(f"history= has {ids.name} {quoted(repeated[0])} more than once.")
        entries = pl.DataFrame({"item": places, "value": values}).filter(kept).group_by("item", maintain_order=True)
        places, values = (one.to_numpy(writable=True) for one in getattr(entries, rule.replace("error", "last"))())
        line = own.line_for(places, values) if len(places) else own.factors.lines[0][-1:]
        return line, Lists(np.array([0, len(places)]), places)

    def recommend(
        self,
        user: Any = None,
        n: int = 10,
        *,
        history: Any = None,
        among: Any = None,
        least: int | None = None,
        interval: str | None = None,
        confidence: float | None = None,
        output: str | os.PathLike[str] | None = None,
    ) -> pl.DataFrame | Path:
        """The best `n` items that each user has not seen, best first. An unknown user is marked `cold`.

        Args:
            user: One id or several. Without it or `history`, every user.
            history: Of one new user: a dict from item to value, or a table with the model's columns; or for implicit
                feedback, a list of items.
            among: Choose only from these items.
            least: And only from those with at least so many entries. For ratings it is 5 by default, unless
                `among` is given or few items have so many.
            interval, confidence, output: As for `predict`.
        """
        own, n = self._predictor, require_whole("n", n, 1, MOST_RECOMMENDED)
        forecast = self._predictions(interval, confidence, "error", (), None).forecast
        allowed = self._among(among, (own.usual_least if among is None else 1) if least is None else least)
        if history is not None:
            if user is not None:
                raise SteelyardError("Give user= for someone whom the model knows, or history= for someone new.")
            found = self._best(*self._newcomer(history), n, allowed, forecast)[1]
            return gathered(found, iter(()), output, self._inputs)
        places, ids = (np.arange(own.ids[0].width), self._ids[0]) if user is None else self._find(0, user)

        def some(users: slice) -> pl.DataFrame:
            rows, found = self._best(
                own.factors.lines[0][places[users]], self._detail.lists.take(places[users]), n, allowed, forecast
            )
            return self._with_ids([ids[users][rows]], found)

        step = max(min(_USERS_AT_ONCE, _LINES_AT_ONCE // n), 1)
        with driving() as driver:
            tasks = [partial(some, slice(at, at + step)) for at in range(0, len(places), step)]
            return gathered(some(slice(0)), driver.results(tasks, "Recommending"), output, self._inputs)

    def _best(
        self, lines: Singles, seen: Lists, n: int, allowed: Flags, forecast: Forecast
    ) -> tuple[Indices, pl.DataFrame]:
        """Which of the lines each recommendation is for, and the recommendations."""
        own, items = self._predictor, self._predictor.factors.lines[1][:-1]
        best = best_columns(lines, items, seen, min(n, len(items)), allowed)
        (rows, ranks), columns = np.nonzero(best >= 0), best[best >= 0].astype(np.uint32)
        products(lines, items, rows.astype(np.uint32), columns, found := np.empty(len(rows)))
        counts = np.diff(seen.starts).astype(np.float32)[rows]
        frame = pl.DataFrame({"rank": ranks + 1, **own.forecasts(found, (counts, own.counts[1][columns]), forecast)})
        frame = frame.with_columns(pl.Series("cold", [None, "user"], pl.String)[(counts == 0).astype(np.uint32)])
        return rows, self._with_ids([self._ids[1][columns]], frame)

    def similar(self, item: Any, n: int = 10, *, among: Any = None, least: int | None = None) -> pl.DataFrame:
        """The `n` items whose factors make the smallest angle with this one's. `similarity` is its cosine.

        Args:
            among, least: As for `recommend`. Factors from a few entries point anywhere, so by default `least` is a
                tenth of this item's; and no less than 5, unless most items have fewer.
        """
        own, n = self._predictor, require_whole("n", n, 1, MOST_RECOMMENDED)
        if _is_several(item):
            raise SteelyardError("similar takes one item.")
        place, ids = self._find(1, item)
        self._known(place, ids, "")
        factors, counts = own.factors.factors[1][:-1], own.counts[1][:-1]
        lengths = np.linalg.norm(factors, axis=1)
        if not lengths[place[0]]:
            raise SteelyardError(f"The model has no factors for {ids.name} {quoted(ids[0])}, so nothing is like it.")
        usual = max(min(_LEAST_ENTRIES, int(np.median(counts))), int(counts[place[0]]) // 10)
        allowed = self._among(among, usual if least is None else least)
        units = np.divide(factors, np.where(lengths > 0, lengths, 1)[:, None], dtype=np.float32)
        best = best_columns(
            units[place], units, Lists(np.arange(2), place), min(n, len(units)), allowed & (lengths > 0)
        )[0]
        best = best[best >= 0]
        cosines = np.clip(units[best] @ units[place[0]], -1, 1).astype(float)
        return self._with_ids(
            [self._ids[1][best]], pl.DataFrame({"rank": np.arange(len(best)) + 1, "similarity": cosines})
        )
