"""The options that say how error bars are to be made, checked against each other."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from steelyard.contracts.errors import SteelyardError, listed, require_choice, require_whole
from steelyard.models.contract import INFERENCES, RESAMPLING

INTERVALS = ("t", "percentile", "basic", "bca")
MOST_REPLICATES = 1_000_000
MOST_SUBSETS = 1000

_TAKEN_BY = {
    "gamma": ("blb", "subsampling", "m-out-of-n"),
    "subsets": ("blb",),
    "replicates": ("buckets", *RESAMPLING),
    "draws": ("blb", "bootstrap"),
    "interval": RESAMPLING,
    "block_length": ("blb", "bootstrap"),
}


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the method."""

    inference: str = "auto"
    confidence: float = 0.95
    seed: int = 0
    gamma: float | None = None
    subsets: int | None = None
    replicates: int | None = None
    draws: str | None = None
    interval: str | None = None
    block_length: float | None = None
    diagnostic: bool = False

    @classmethod
    def checked(
        cls, inference: str, confidence: object, seed: object, resamples: bool = False, **given: Any
    ) -> Options:
        """`resamples` says that "auto" will choose between BLB and the bootstrap."""
        require_choice("inference", inference, INFERENCES)
        diagnostic = given.pop("diagnostic", None)
        given = {name: value for name, value in given.items() if value is not None}
        for name in given:
            if ("blb" if resamples and inference == "auto" else inference) not in _TAKEN_BY[name]:
                raise SteelyardError(
                    f"{name}= goes with inference={listed(map(repr, _TAKEN_BY[name]))}, not {inference!r}."
                )
        if "gamma" in given and not (isinstance(given["gamma"], Real) and 0 < float(given["gamma"]) <= 1):
            raise SteelyardError(f"gamma must be above 0 and at most 1, such as 0.7, not {given['gamma']!r}.")
        if "block_length" in given and not (
            isinstance(given["block_length"], Real) and 1 <= float(given["block_length"]) < 1e15
        ):
            raise SteelyardError(
                f"block_length counts time points, and must be at least 1, not {given['block_length']!r}."
            )
        for name, least, most in (("subsets", 1, MOST_SUBSETS), ("replicates", 10, MOST_REPLICATES)):
            if name in given:
                given[name] = require_whole(name, given[name], least, most)
        for name, choices in (("draws", ("multinomial", "poisson")), ("interval", INTERVALS)):
            if name in given:
                given[name] = str(given[name]).lower()
                require_choice(name, given[name], choices)
        if given.get("interval") == "bca" and inference != "bootstrap":
            raise SteelyardError("interval='bca' goes with inference='bootstrap'.")
        if diagnostic not in (None, True, False):
            raise SteelyardError(f"diagnostic must be True or False, not {diagnostic!r}.")
        diagnostic = inference in ("auto", "blb") if diagnostic is None else diagnostic
        return cls(
            inference,
            check_confidence(confidence),
            require_whole("seed", seed, 0, 2**64 - 1),
            diagnostic=diagnostic,
            **given,
        )


def check_confidence(confidence: object) -> float:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise SteelyardError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence!r}.")
    return float(confidence)
