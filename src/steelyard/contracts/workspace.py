"""The memory allowance, scratch folder and progress display of one call."""

import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from steelyard.contracts.errors import SteelyardError, first_line, quoted

DEFAULT_MEMORY = 10**9
LEAST_MEMORY = 10**6
# The interpreter, the libraries and the blocks in flight need about this much whatever is kept.
_OVERHEAD = 600 * 10**6
# Allocators round up and hold on to freed memory, so what is kept costs more than its size.
_USABLE = 0.75
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

Progress = Callable[[str, float | None], None]
"""Told what is being done, and the share of it that is finished, if known."""


def parse_memory(size: str | int) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([kmgt]i?)?b?", str(size).strip().lower())
    amount = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if amount < LEAST_MEMORY:
        raise SteelyardError(f"memory_limit must be a size such as '500MB' or '2GB', not {quoted(size)}.")
    return amount


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


class Workspace:
    """Closing it removes every scratch file."""

    def __init__(self, memory_limit: str | int | None = None, progress: Progress | None = None) -> None:
        self.stated_limit = None if memory_limit is None else parse_memory(memory_limit)
        self.memory_limit = self.stated_limit or DEFAULT_MEMORY
        self.progress: Progress = progress or (lambda label, share: None)
        self._spare = max(int(_USABLE * (self.memory_limit - _OVERHEAD)), self.memory_limit // 20)
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._files = 0

    def reserve(self, size: int) -> bool:
        """Ask to keep `size` bytes in memory. If refused, use a scratch file or read again."""
        with self._lock:
            granted = size <= self._spare
            self._spare -= size * granted
            return granted

    def charge(self, size: int) -> None:
        """Count memory that is needed whether or not there is room for it."""
        self.release(-size)

    def release(self, size: int) -> None:
        with self._lock:
            self._spare += size

    @contextmanager
    def scratch_file(self) -> Iterator[Path]:
        """A new path, to be written inside the `with` block, that only this user can read."""
        try:
            with self._lock:
                self._folder = self._folder or Path(tempfile.mkdtemp(prefix="steelyard-"))
                self._files += 1
                path = self._folder / str(self._files)
            yield path
        except OSError as error:
            raise SteelyardError(
                f"Cannot write a scratch file: {first_line(error)}. "
                "Point TMPDIR at a folder with more room, or raise memory_limit."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
