"""The errors of one estimate from two causes: which rows were read, and which clusters the data holds.

Their variances are added. That counts each row's own noise twice, and so errs on the wide side.
"""

from dataclasses import replace

import numpy as np

from steelyard.procedures.findings import Findings, Term
from steelyard.procedures.uncertainty import Uncertainty
from steelyard.solvers.inverse import Sandwich


def pooled_uncertainty(sampling: Uncertainty, clusters: Uncertainty) -> Uncertainty:
    covariances = (sampling.covariance, clusters.covariance)
    meats = [covariance.scale * covariance.meat for covariance in covariances if covariance.meat is not None]
    bread = sampling.covariance.bread
    if not meats:
        # Replicas, whose deviations are the root.
        bread = replace(bread, root=np.hstack([bread.root, clusters.covariance.bread.root]))
    return replace(
        sampling,
        covariance=Sandwich(bread, meats[0] + meats[1] if len(meats) == 2 else None),
        df=np.minimum(sampling.df, clusters.df),
        withheld={**sampling.withheld, **clusters.withheld},
        clusters=min(sampling.clusters or 0, clusters.clusters or 0) or None,
    )


def pooled_findings(sampling: Findings, clusters: Findings | None) -> Findings:
    if clusters is None:
        unknown = np.full(len(sampling.terms[0].measures.rows), np.nan) if sampling.terms else np.empty(0)
        terms = [replace(term, measures=replace(term.measures, clusters=unknown)) for term in sampling.terms]
        return replace(sampling, terms=terms, traces=())
    terms = [_pooled_term(*pair) for pair in zip(sampling.terms, clusters.terms, strict=True)]
    return replace(clusters, terms=terms, traces=())


def _pooled_term(sampling: Term, clusters: Term) -> Term:
    one, two = sampling.measures, clusters.measures
    estimate, error = one.estimate, np.hypot(one.error, two.error)
    lower = estimate - np.hypot(estimate - one.lower, estimate - two.lower)
    upper = estimate + np.hypot(one.upper - estimate, two.upper - estimate)
    if not sampling.signed:
        lower, upper = (
            np.maximum(lower, 0),
            np.where(np.maximum(one.upper, two.upper) <= 1, np.minimum(upper, 1), upper),
        )
    sketch = np.hstack([some.sketch * (some.error / error)[:, None] for some in (one, two)]).astype(np.float32)
    note = np.where(two.note.astype(bool), two.note, one.note)
    df = np.fmin(one.df, two.df)
    return replace(
        clusters, measures=replace(two, error=error, lower=lower, upper=upper, df=df, note=note, sketch=sketch)
    )
