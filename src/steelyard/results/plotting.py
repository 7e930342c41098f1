"""Which numbers each plot of `Estimates` shows."""

from collections.abc import Sequence

import numpy as np

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError
from steelyard.procedures.findings import Findings, Term, Trace
from steelyard.procedures.limits import bucket_draws
from steelyard.report import plots

_REPLICATES = 2000


def _marks(term: Term) -> Floats:
    return np.array([term.measures.estimate, term.measures.lower, term.measures.upper])


def intervals(title: str, terms: Sequence[Term], groups: Sequence[int], labels: Sequence[str]) -> plots.Figure:
    """Without groups, many terms share one panel. A few get one each, since their scales differ."""
    if len(groups) == 1 and len(terms) > plots.MOST_PANELS // 2:
        shown = terms[: plots.MOST_LINES]
        title += f" (the first {len(shown)} of {len(terms):,} terms)" * (len(shown) < len(terms))
        marks = np.array([_marks(term)[:, groups[0]] for term in shown]).T
        return plots.intervals(title, [term.name for term in shown], {labels[0]: marks})
    return plots.intervals(title, labels, {term.name: _marks(term)[:, groups] for term in terms})


def _trace(findings: Findings, group: int) -> Trace | None:
    return findings.traces[group] if findings.traces else None


def replicates(title: str, findings: Findings, terms: Sequence[Term], group: int) -> plots.Figure:
    """Those that were drawn; or else resamples of the buckets, drawn now."""
    trace, panels = _trace(findings, group), {}
    for term in terms:
        measures, sketch = term.measures, term.measures.sketch[group].astype(float)
        if trace and term.name in trace.terms:
            roots = trace.roots[:, trace.terms.index(term.name)]
        elif np.isfinite(measures.error[group]) and (length := np.linalg.norm(sketch)) > 0:
            sketch = np.bincount(np.arange(len(sketch)) % _REPLICATES, sketch)
            roots = bucket_draws(len(sketch), _REPLICATES, 0) @ sketch * measures.error[group] / length
        else:
            continue
        panels[term.name] = (measures.estimate[group] + roots, _marks(term)[:, group])
    if not panels:
        raise SteelyardError(
            "There are no replicates to plot: the interval was withheld, or needs none, or the groups are too many. "
            "Use inference='bootstrap' or 'blb', with at most 100 groups."
        )
    return plots.replicates(title, panels)


def convergence(title: str, findings: Findings, terms: Sequence[Term], group: int) -> plots.Figure:
    trace = _trace(findings, group)
    names = [term.name for term in terms if trace and term.name in trace.terms]
    if trace is None or not names:
        raise SteelyardError(
            "Convergence can be plotted only where rows were resampled. Use inference='blb' or 'bootstrap', with at "
            "most 100 groups."
        )
    return plots.convergence(title, trace.seconds, {name: trace.errors[:, trace.terms.index(name)] for name in names})
