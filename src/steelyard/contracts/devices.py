"""Where arrays live. Code for a device is written against the array API standard, of which NumPy is one case."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from array_api_compat import array_namespace

Array = Any
"""Of any library that follows the standard."""


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    put: Callable[[np.ndarray], Array]
    get: Callable[[Array], np.ndarray]
    free_bytes: Callable[[], int]
    release: Callable[[], None] = lambda: None
    """Give freed memory back, for other programs."""

    @property
    def is_host(self) -> bool:
        return self.name == "cpu"


HOST = Device("cpu", np.asarray, np.asarray, int)


def namespace_of(array: Array) -> Any:
    """The functions that work on it."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    return array_namespace(array)


def special_function(function: Callable[[np.ndarray], np.ndarray], array: Array) -> Array:
    """One of SciPy's, which the standard lacks. For an array on a device it is computed on the host."""
    if isinstance(array, np.ndarray | np.generic):
        return function(np.asarray(array))
    return namespace_of(array).asarray(function(np.from_dlpack(array, device="cpu")), device=array.device)
