"""A streaming Householder QR, for columns too nearly dependent for a Gram matrix to resolve."""

from typing import Self

import numpy as np

from steelyard.contracts.arrays import Floats


class Triangle:
    """The R of all rows seen: R'R = X'WX, without X'WX ever being formed."""

    def __init__(self, width: int) -> None:
        self.r = np.zeros((width, width))

    def update(self, block: tuple[Floats, Floats]) -> None:
        columns, weights = block
        self._absorb((columns * np.sqrt(weights)).T)

    def merge(self, other: Self) -> None:
        self._absorb(other.r)

    def _absorb(self, rows: Floats) -> None:
        self.r = upper_triangle(np.concatenate([rows, self.r]))


def upper_triangle(matrix: Floats) -> Floats:
    return np.asarray(np.linalg.qr(matrix, mode="r"))
