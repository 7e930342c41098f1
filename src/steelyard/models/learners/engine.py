"""What a borrowed library is given, and what it must give back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Protocol

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Floats
from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.models.learners.features import Array, Features
from steelyard.models.target import Target


class MissingExtra(SteelyardError):
    """No other rows would mend it."""


def borrowed(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise MissingExtra(
            f"{purpose} needs {module.partition('.')[0]} ({first_line(error)}): pip install 'steelyard[learners]'"
        ) from None


@dataclass(frozen=True, eq=False)
class Examples:
    blocks: Sequence[Array]
    y: Floats
    exposure: Floats
    weights: Floats

    @classmethod
    def joined(cls, parts: Sequence[Examples]) -> Examples:
        """The blocks are not copied, since they may be most of the memory."""
        lines = (
            np.concatenate([[], *(getattr(part, name) for part in parts)]) for name in ("y", "exposure", "weights")
        )
        return cls([block for part in parts for block in part.blocks if block.shape[0]], *lines)

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> Examples:
        return Examples([self.x[rows]], self.y[rows], self.exposure[rows], self.weights[rows])

    @property
    def x(self) -> Array:
        if len(self.blocks) == 1:
            return self.blocks[0]
        return sparse.vstack(self.blocks, "csr") if sparse.issparse(self.blocks[0]) else np.concatenate(self.blocks)

    @property
    def rates(self) -> tuple[Floats, Floats]:
        """Outcomes for each unit of exposure; and their weights, with a mean of one."""
        weights = self.weights * self.exposure
        return self.y / self.exposure, weights / weights.mean()


@dataclass(frozen=True, eq=False)
class Lesson:
    target: Target
    features: Features
    training: Examples
    held_out: Examples
    """Empty, unless the trainer asked for some."""
    seed: int
    progress: Callable[[float | None], None]
    """Raises if the work is to stop."""
    notes: list[str]
    """For the trainer to add to."""


class Engine(Protocol):
    """Something that has been trained."""

    library: ClassVar[str]

    def lines(self, x: Array, target: Target) -> Floats:
        """For an exposure of one."""

    def gains(self) -> Floats | None:
        """What the splits on each column gained, if it is made of trees."""

    @property
    def statistics(self) -> dict[str, float]: ...

    def to_record(self) -> dict[str, Any]: ...
