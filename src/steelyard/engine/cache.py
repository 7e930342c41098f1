"""Prepared blocks kept between passes, as far as the memory limit allows."""

from typing import Any

from steelyard.contracts.plan import View
from steelyard.contracts.workspace import Workspace

# The rest is for the products of the blocks in flight.
_DEVICE_SHARE = 0.7


class BlockCache:
    """Holds parts of one view: the latest that asked to be kept. Plans do not return to old views."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._view: View[Any] | None = None
        self._parts: dict[int, list[Any]] = {}
        self._reserved = 0
        self._device_room = 0.0

    def blocks(self, view: View[Any], part: int) -> list[Any] | None:
        return self._parts.get(part) if view is self._view else None

    def shelf(self, view: View[Any], part: int) -> list[Any] | None:
        """A list to fill with the part's blocks during this pass, if there is room for them."""
        if view.row_bytes is None:
            return None
        if view is not self._view:
            self._workspace.release(self._reserved)
            self._view, self._parts, self._reserved = view, {}, 0
            self._device_room = _DEVICE_SHARE * self._workspace.device.free_bytes()
        size, on_device = (each * view.table.part_rows[part] for each in (view.row_bytes, view.device_bytes))
        if on_device > self._device_room or not self._workspace.reserve(size):
            return None
        self._device_room -= on_device
        self._reserved += size
        return self._parts.setdefault(part, [])
