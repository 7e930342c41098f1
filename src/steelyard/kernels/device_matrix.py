"""A Matrix whose dense columns are on a device. Vectors and results stay on the host, so nothing else need know."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steelyard.contracts.arrays import Codes, Floats, Indices
from steelyard.contracts.devices import Array, Device, namespace_of
from steelyard.kernels import loops
from steelyard.kernels.matrix import Dense, Matrix, Window

_INDICATORS_AT_ONCE = 1 << 24


class DeviceDense(Dense):
    def __init__(self, lines: Array, device: Device) -> None:
        self.lines, self.device, self.rows = lines, device, lines.shape[1]
        self.xp = namespace_of(lines)

    def reach(self) -> Floats:
        if not self.rows:
            return np.zeros(self.lines.shape[0])
        return self.device.get(self.xp.max(self.xp.abs(self.lines), axis=1))

    def array(self, rows: Indices | None = None) -> Floats:
        return self.device.get(self.lines if rows is None else self.xp.take(self.lines, self.device.put(rows), axis=1))

    def by_code(self, codes: Codes, weights: Floats) -> tuple[Codes, Floats]:
        """The codes that occur, and the weighted sum of the rows with each.

        The standard has no scatter. A product with indicators is quick on a GPU, and adds in a fixed order.
        """
        xp, put, (present, places) = self.xp, self.device.put, np.unique(codes, return_inverse=True)
        order = np.argsort(places, kind="stable")
        scaled = xp.take(self.lines * put(weights), put(order), axis=1)
        places, sums = places[order], np.zeros((len(present), self.lines.shape[0]))
        # Sorted rows meet few codes at a time, however many there are.
        step = max(_INDICATORS_AT_ONCE // max(len(present), 1), int(_INDICATORS_AT_ONCE**0.5))
        for start in range(0, self.rows, step):
            own = places[start : start + step]
            indicators = put(np.arange(own[0], own[-1] + 1)[:, None]) == put(own)
            product = xp.astype(indicators, xp.float64) @ scaled[:, start : start + len(own)].T
            sums[own[0] : own[-1] + 1] += self.device.get(product)
        return present, sums


@dataclass(frozen=True, eq=False)
class DeviceMatrix(Matrix):
    dense: DeviceDense

    @cached_property
    def _slots(self) -> Matrix:
        """The same with zeros for the dense columns."""
        return Matrix(self.layout, Dense(np.zeros((1, len(self)))), self.codes, self.values)

    def times(self, vector: Floats) -> Floats:
        device = self.dense.device
        product = np.array(device.get(device.put(vector[: self.layout.dense]) @ self.dense.lines))
        loops.add_lookups(self.codes, self.values, vector, product)
        return product

    def transposed_times(self, vector: Floats) -> Floats:
        device, product = self.dense.device, self._slots.transposed_times(vector)
        product[: self.layout.dense] = device.get(self.dense.lines @ device.put(vector))
        return product

    def add_gram(self, weights: Floats, lower: Floats, diagonal: Floats) -> None:
        device, lines, width = self.dense.device, self.dense.lines, self.layout.dense
        square = device.get((lines * device.put(weights)) @ lines.T)
        lower[:width, :width] += square
        diagonal[:width] += square.diagonal()
        if len(self.codes):
            slots, no_square = self._slots, np.zeros((0, 0))
            loops.add_gram(*slots.dense.located, self.codes, self.values, weights, (no_square, lower, diagonal))
        for slot, codes in enumerate(self.codes):
            present, sums = self.dense.by_code(codes, self._in_slot(slot, weights))
            lower[present, :width] += sums

    def add_group_sums(self, weights: Floats, groups: Codes, out: Floats) -> None:
        self._slots.add_group_sums(weights, groups, out)
        present, sums = self.dense.by_code(groups, weights)
        out[present, : self.layout.dense] += sums

    def own_products(self, square: Window) -> Matrix:
        device, width = self.dense.device, self.layout.dense
        dense = device.put(square.left[:width, :width]) @ self.dense.lines
        for slot, codes in enumerate(self.codes):
            looked_up = self._columns(square.top[:width], codes)
            dense = dense + (looked_up * device.put(self.values[slot]) if len(self.values) else looked_up)
        values = self._dense_lookups(square)
        loops.add_slot_lookups(self.codes, self.values, square.left, square.top, square.diagonal, values)
        return Matrix(self.layout, Dense(device.get(dense)), self.codes, values)

    def _dense_forms(self, square: Window) -> tuple[Floats, Floats]:
        xp, device, lines, width = self.dense.xp, self.dense.device, self.dense.lines, self.layout.dense
        forms = xp.sum((device.put(square.left[:width, :width]) @ lines) * lines, axis=0)
        return np.array(device.get(forms)), self._dense_lookups(square)

    def _columns(self, table: Floats, codes: Codes) -> Array:
        device = self.dense.device
        return self.dense.xp.take(device.put(table), device.put(codes.astype(np.int64)), axis=1)

    def _dense_lookups(self, square: Window) -> Floats:
        products, table = np.zeros(self.codes.shape), square.left[:, : self.layout.dense].T
        for codes, line in zip(self.codes, products, strict=True):
            line[:] = self.dense.device.get(self.dense.xp.sum(self._columns(table, codes) * self.dense.lines, axis=0))
        return products


def on_device(x: Matrix, device: Device) -> Matrix:
    if device.is_host:
        return x
    return DeviceMatrix(x.layout, DeviceDense(device.put(x.dense.array()), device), x.codes, x.values)
