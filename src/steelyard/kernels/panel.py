"""Rows of X side by side, for products with many vectors at once, on the host or on a device."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.devices import HOST, Array, Device, namespace_of
from steelyard.kernels.matrix import Dense, Layout, Matrix, sparse_slots


@dataclass(frozen=True, eq=False)
class Panel:
    layout: Layout
    dense: Array
    """One column of X to a line. Products are in its precision."""
    codes: Codes
    values: Floats
    device: Device = HOST

    @classmethod
    def joined(cls, panels: list[Panel], device: Device) -> Panel:
        parts = [device.put(panel.dense) for panel in panels]
        codes, values = (np.concatenate([getattr(panel, name) for panel in panels], 1) for name in ("codes", "values"))
        return cls(panels[0].layout, namespace_of(parts[0]).concat(parts, axis=1), codes, values, device)

    def take(self, rows: Indices | slice) -> Panel:
        dense = self.dense[:, rows] if isinstance(rows, slice) else self.dense.take(rows, 1)
        codes, values = np.ascontiguousarray(self.codes[:, rows]), np.ascontiguousarray(self.values[:, rows])
        return replace(self, dense=dense, codes=codes, values=values)

    @cached_property
    def _slots(self) -> sparse.csr_array:
        return sparse_slots(self.codes, self.values, self.layout.width)

    def times(self, lines: Floats) -> Array:
        """lines @ X'."""
        leading = self.device.put(lines[:, : self.layout.dense])
        product = namespace_of(leading).astype(leading, self.dense.dtype, copy=False) @ self.dense
        return product + self.device.put((self._slots @ lines.T).T) if len(self.codes) else product

    def add_products(self, lines: Array, out: Floats) -> None:
        """out += lines @ X."""
        matching = namespace_of(lines).astype(lines, self.dense.dtype, copy=False)
        out[:, : self.layout.dense] += self.device.get(matching @ self.dense.T)
        if len(self.codes):
            out += (self._slots.T @ self.device.get(lines).T).T

    def matrix(self) -> Matrix:
        return Matrix(
            self.layout, Dense(self.device.get(self.dense).astype(float, copy=False)), self.codes, self.values
        )
