"""What the `fit` command makes of its options, and does with its result."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import steelyard as sy
from steelyard.cli.printing import print_json
from steelyard.contracts.errors import SteelyardError, require_choice
from steelyard.contracts.output import check_destination
from steelyard.results.fit import Fit
from steelyard.results.penalised import PLOTS, PenalisedFit

_MODELS = {"glm": "GLM", "lasso": "Lasso"}


def take_model(formula: str, options: dict[str, Any], others: Sequence[str]) -> Any:
    """Takes the model's options out of `options`. `others` are those that only some models have."""
    name = options.pop("model").lower()
    require_choice("model", name, _MODELS)
    kind = getattr(sy, _MODELS[name])
    own = {field.name for field in fields(kind)}
    given = {option: value for option in {*own, *others} if (value := options.pop(option, None)) not in (None, ())}
    if strays := sorted(given.keys() - own):
        raise SteelyardError(f"--{strays[0]} goes with --model lasso.")
    return kind(formula, **given)


@dataclass(frozen=True)
class Delivery:
    as_json: bool
    exp: bool
    tests: Sequence[str]
    save: str | None
    plot: str | None
    plot_kind: str

    def check(self, model: Any, inputs: Sequence[str]) -> None:
        """Before any work is done."""
        require_choice("kind of plot", self.plot_kind, PLOTS)
        if self.save is not None:
            check_destination(self.save, inputs)
        if self.tests and not model.capabilities.intervals:
            raise SteelyardError(f"--test needs error bars, and {type(model).__name__} gives none.")
        if self.plot is None and self.plot_kind != PLOTS[0]:
            raise SteelyardError("--plot-kind goes with --plot FILE.")
        if self.plot is not None:
            from steelyard.report.plots import check_image

            if not getattr(model, "chooses", False):
                raise SteelyardError("--plot goes with --model lasso, and more than one penalty.")
            check_image(self.plot, inputs)

    def __call__(self, result: Fit, confidence: float) -> None:
        tests, more = [result.test(hypothesis) for hypothesis in self.tests], {}
        if self.save is not None:
            result.save(self.save)
        if isinstance(result, PenalisedFit):
            more = {"path": result.path().to_dicts(), "frequencies": []}
            if result.has_frequencies:
                more["frequencies"] = result.frequencies().to_dicts()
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
                "confidence": confidence,
                "references": result.references,
                "statistics": result.statistics,
                "tests": [one.table().row(0, named=True) for one in tests],
                **more,
            }
        )
