"""What the `estimate` command does with its result."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from steelyard.cli.printing import print_json
from steelyard.contracts.errors import SteelyardError, counted, printable, require_choice
from steelyard.results.estimates import PLOTS, Estimates
from steelyard.sources.writing import check_output, write_frames
lazy from steelyard.report.plots import check_image


@dataclass(frozen=True)
class Delivery:
    as_json: bool
    contrasts: Sequence[tuple[str, str]]
    ratio: bool
    output: str | None
    plot: str | None
    plot_kind: str

    def check(self, inputs: Sequence[str | Path]) -> None:
        """Before any work is done."""
        require_choice("kind of plot", self.plot_kind, PLOTS)
        if self.ratio and not self.contrasts:
            raise SteelyardError("--ratio goes with --contrast A B.")
        if self.plot is None and self.plot_kind != PLOTS[0]:
            raise SteelyardError("--plot-kind goes with --plot FILE.")
        if self.output is not None:
            check_output(self.output, inputs)
        if self.plot is not None:
            check_image(self.plot, inputs)

    def __call__(self, result: Estimates, confidence: float, inputs: Sequence[str | Path]) -> None:
        table = result.table()
        several = table.columns.index("term") > 1
        pairs = [[next(csv.reader([name]), []) if several else name for name in pair] for pair in self.contrasts]
        contrasts = [result.contrast(a, b, ratio=self.ratio) for a, b in pairs]
        if self.plot is not None:
            result.plot(self.plot_kind, output=self.plot)
        if self.output is not None:
            write_frames(iter([table]), self.output, inputs)
        if self.as_json:
            print_json(
                {
                    "rows_used": result.rows_used,
                    "notes": result.notes,
                    "table": [] if self.output else table.to_dicts(),
                    "rows_dropped": result.rows_dropped,
                    "share_read": result.share_read,
                    "inference": result.inference,
                    "confidence": confidence,
                    "contrasts": [row for one in contrasts for row in one.table().to_dicts()],
                    "output": self.output,
                }
            )
            return
        written = [printable(f"Wrote {counted(table.height, 'row')} to {self.output}")] * bool(self.output)
        bodies = [one.summary().partition("\n\n")[2] for one in contrasts]
        print(result if self.output else result.summary(), *bodies, *written, sep="\n\n")
