"""The stack: a weighted mean of the best candidates of different kinds (Wolpert, 1992; Breiman, 1996).

Its weights are fitted to predictions of rows that the members did not train on; and for its score, each fifth of
those rows gets weights from the other four.
"""

import time

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Floats
from steelyard.procedures.racing.candidates import BASELINE, STACK, Candidate
from steelyard.procedures.racing.entries import Entry
from steelyard.procedures.racing.race import Racing
from steelyard.procedures.racing.training import Trial
from steelyard.procedures.scoring.judging import Judge

_MOST_MEMBERS, _FOLDS, _MOST_VALUES = 4, 5, 25_000
_STEPS, _SHARES = 8, (0.05, 0.2, 0.5)


def _weights(judge: Judge, lines: Floats, rows: np.ndarray) -> Floats:
    """Not negative, and adding up to one. From the first member alone, each step moves weight to wherever the
    deviance falls most; so a member that adds little gets exactly nothing, and need not be refitted."""
    rows = rows[:: -(-len(rows) * lines.shape[1] // _MOST_VALUES)]
    y, own, weights = judge.y[rows], lines[..., rows], None if judge.weights is None else judge.weights[rows]

    def loss(blend: Floats) -> float:
        return float(np.average(judge.target.deviance(y, blend), weights=weights))

    found, blend, members = np.eye(len(lines))[0], own[0], range(len(lines))
    least = loss(blend)
    for _ in range(_STEPS):
        value, at, share = min((loss(blend + s * (own[at] - blend)), at, s) for at in members for s in _SHARES)
        if not value < least * (1 - 1e-5):
            break
        least, blend, found = value, blend + share * (own[at] - blend), found + share * (np.eye(len(lines))[at] - found)
    return found


def add_stack(racing: Racing) -> pl.DataFrame | None:
    """Returns the members, with their weights and the correlations of their errors."""
    judge, started = racing.trainer.judge, time.monotonic()
    best = {entry.candidate.rung: entry for entry in reversed(racing.scored) if entry.lines is not None}
    members = [entry for entry in racing.scored if entry in best.values() and entry.name != BASELINE][:_MOST_MEMBERS]
    stack = Entry(Candidate(STACK, STACK, None), ended="not tried: it needs two kinds of model")
    racing.entries.append(stack)
    if len(members) < 2:
        return None
    lines, folds = np.array([judge.filled(np.asarray(entry.lines)) for entry in members]), judge.buckets % _FOLDS
    stack.lines = np.empty(lines.shape[1:])
    for fold in np.unique(folds):
        weights = _weights(judge, lines, np.flatnonzero(folds != fold))
        stack.lines[:, folds == fold] = np.tensordot(weights, lines[..., folds == fold], 1)
    weights = _weights(judge, lines, np.arange(len(folds)))
    stack.members = [(entry, float(weight)) for entry, weight in zip(members, weights, strict=True) if weight]
    stack.ended = "" if stack.members[1:] else f"nothing adds to {stack.members[0][0].name}"
    stack.spent = time.monotonic() - started
    if not stack.ended:
        lasts = [entry.trials[-1] for entry, _ in stack.members]
        seconds, predicting = (sum(getattr(last, name) for last in lasts) for name in ("seconds", "predicting"))
        stack.trials = [Trial(max(last.share for last in lasts), judge(stack.lines), seconds, predicting, 0)]
    with np.errstate(all="ignore"):
        correlations = np.corrcoef((judge.target.perfect(judge.y) - lines).reshape(len(members), -1))
    columns = {f"correlation[{entry.name}]": line for entry, line in zip(members, correlations, strict=True)}
    return pl.DataFrame({"member": [entry.name for entry in members], "weight": weights, **columns}, nan_to_null=True)
