"""The simplest candidate that cannot be told from the top one."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from steelyard.contracts.arrays import Floats
from steelyard.kernels.hashing import stream, uniforms
from steelyard.models.contract import critical_value
from steelyard.procedures.racing.entries import Entry
from steelyard.procedures.scoring.judging import degrees_of, error_of

_DRAWS, _CONTENDING = 2000, 3.5


@dataclass(frozen=True, eq=False)
class Choice:
    entries: list[Entry]
    """From the best down."""
    differences: Floats
    """The marks of each one's score less the top one's."""
    reaches: Floats
    """Half the width of each difference's interval."""
    chosen: int
    expected_loss: float

    @classmethod
    def among(cls, entries: list[Entry], sign: float, confidence: float) -> Choice:
        marks = np.array([entry.marks for entry in entries])
        differences = marks - marks[0]
        gaps, errors = np.abs(differences[:, 0]), error_of(differences)
        criticals = _critical_values(marks * sign, gaps <= _CONTENDING * errors, confidence)
        # A model with a few wild predictions differs from every other by a wide interval. That is no merit.
        steady = np.fmin(errors, np.sqrt(2) * error_of(marks[0]) or np.inf)
        firsts = {entry.candidate.rank: at for at, entry in reversed(list(enumerate(entries)))}
        level = [at for at in firsts.values() if not gaps[at] > criticals[at] * steady[at]]
        chosen = min(level, key=lambda at: (entries[at].candidate.rank, at))
        gap, error = gaps[chosen], errors[chosen]
        loss = gap
        if error > 0:
            loss = gap * special.ndtr(gap / error) + error * np.exp(-((gap / error) ** 2) / 2) / np.sqrt(2 * np.pi)
        return cls(entries, differences, criticals * errors, chosen, float(loss))

    @property
    def entry(self) -> Entry:
        return self.entries[self.chosen]


def _critical_values(marks: Floats, contending: np.ndarray, confidence: float) -> Floats:
    """The top one was picked for being on top, so each is compared with the luckiest of all that contend (Hsu, 1984).

    Their joint luck is drawn by random multipliers on the buckets, so near copies of one model count as one.
    """
    plain = float(critical_value(confidence, degrees_of(marks)))
    parts = marks[:, 1:] - marks[:, 1:].mean(1, keepdims=True)
    normals = special.ndtri(uniforms(stream("choice"), parts.shape[1] * _DRAWS)).reshape(-1, _DRAWS)
    luck, found = parts @ normals, np.full(len(marks), plain)
    for at in range(len(marks)):
        sizes = np.linalg.norm(parts[contending] - parts[at], axis=1)
        if (sizes > 0).sum() > 1:
            luckiest = ((luck[contending] - luck[at])[sizes > 0] / sizes[sizes > 0, None]).max(0)
            found[at] *= max(np.quantile(luckiest, confidence) / special.ndtri((1 + confidence) / 2), 1)
    return found
