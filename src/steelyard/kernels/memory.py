"""Telling the allocators what to keep."""

import ctypes
import platform

import numpy as np
import pyarrow as pa


def keep_freed_memory() -> None:
    """glibc returns freed memory to the system, and faults it in again for the next block, unless it has
    seen a larger block freed. This shows it one."""
    np.empty(31 << 20, np.uint8)


def return_freed_memory() -> None:
    """Between the stages of a long call. Otherwise each allocator would keep its own peak, and they would add up."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
