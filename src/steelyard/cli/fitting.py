"""What the `fit` command makes of its options, and does with its result."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

import steelyard as sy
from steelyard.cli.models import LEARNERS, MODELS
from steelyard.cli.printing import print_json
from steelyard.contracts.errors import SteelyardError, quoted, require_choice
from steelyard.contracts.output import check_destination
from steelyard.results.fit import Fit
lazy from steelyard.report.plots import check_image


def _options_of(model: str) -> set[str]:
    return {field.name for field in fields(getattr(sy, MODELS[model]))}


def _option(text: str) -> tuple[str, Any]:
    """A value that is not JSON is text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise SteelyardError(f"--options takes NAME=VALUE, such as num_leaves=15, not {quoted(text)}.")
    try:
        return name.strip(), json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name.strip(), value


def take_model(formula: str, options: dict[str, Any], others: Collection[str]) -> Any:
    """Takes the model's options out of `options`. `others` are those that only some models have."""
    name = options.pop("model").lower().replace("_", "-")
    require_choice("model", name, [*list(MODELS)[:-1], *LEARNERS])
    if name in LEARNERS:
        options["learner"], options["options"], name = name, dict(map(_option, options["options"])), "learner"
    own = _options_of(name)
    given = {option: value for option in {*own, *others} if (value := options.pop(option, None)) not in (None, (), {})}
    if strays := sorted(given.keys() - own):
        takers = " or ".join(model for model in MODELS if strays[0] in _options_of(model)).replace(
            "learner", "boosting"
        )
        raise SteelyardError(f"--{strays[0].replace('_', '-')} goes with --model {takers}.")
    return getattr(sy, MODELS[name])(formula, **given)


@dataclass(frozen=True)
class Delivery:
    as_json: bool
    exp: bool
    tests: Sequence[str]
    save: str | None
    plot: str | None
    plot_kind: str | None

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Delivery:
        return cls(*map(options.pop, ("as_json", "exp", "test", "save", "plot", "plot_kind")))

    def check(self, inputs: Sequence[str], model: Any = None) -> None:
        """Before any work is done."""
        if self.save is not None:
            check_destination(self.save, inputs)
        if model and self.tests and not model.capabilities.intervals:
            raise SteelyardError(f"--test needs error bars, and {type(model).__name__} gives none.")
        if self.plot_kind is not None and self.plot is None:
            raise SteelyardError("--plot-kind goes with --plot FILE.")
        if model and self.plot_kind is not None:
            require_choice("kind of plot", self.plot_kind, model.capabilities.plots)
        if self.plot is not None:
            check_image(self.plot, inputs)

    def __call__(self, result: Fit) -> None:
        tests = [result.test(hypothesis) for hypothesis in self.tests]
        if self.save is not None:
            result.save(self.save)
        if self.plot is not None:
            result.plot(self.plot_kind, output=self.plot)
        if not self.as_json:
            print(result.summary(self.exp), *tests, sep="\n\n")
            return
        print_json(
            {
                "rows_used": result.rows_used,
                "notes": result.notes,
                "table": result.table(self.exp).to_dicts(),
                "rows_dropped": result.rows_dropped,
                "share_read": result.share_read,
                "inference": result.inference,
                "confidence": result._level(None),
                "references": result.references,
                "statistics": result.statistics,
                "tests": [one.table().row(0, named=True) for one in tests],
                **{name: table.to_dicts() for name, table in result._more_tables().items()},
            }
        )
