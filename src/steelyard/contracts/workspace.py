"""The memory allowance, scratch folder and progress display of one call."""

import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from steelyard.contracts.devices import HOST, Device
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

    def __init__(
        self, memory_limit: str | int | None = None, progress: Progress | None = None, device: Device = HOST
    ) -> None:
        self.device = device
        self.shared = False
        """Whether other processes work for the call, so that what they need is better in a file than in memory."""
        self.stated_limit = None if memory_limit is None else parse_memory(memory_limit)
        self.memory_limit = self.stated_limit or DEFAULT_MEMORY
        self.progress: Progress = progress or (lambda label, share: None)
        self._spare = max(int(_USABLE * (self.memory_limit - _OVERHEAD)), self.memory_limit // 20)
        self._lock = threading.Lock()
        self._folder: Path | None = None

    @property
    def spare(self) -> int:
        """What may still be kept in memory."""
        return max(self._spare, 0)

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
        with _scratch_errors():
            yield self._scratch_folder() / secrets.token_hex(12)

    def _scratch_folder(self) -> Path:
        with self._lock:
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="steelyard-")).absolute()
            return self._folder

    def __reduce__(self) -> tuple[Any, ...]:
        with _scratch_errors():
            return _Borrowed, (self.memory_limit, self._scratch_folder())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


class _Borrowed(Workspace):
    """A worker's. It keeps nothing in memory between tasks, and writes into the caller's scratch folder."""

    def __init__(self, memory_limit: int, folder: Path) -> None:
        super().__init__(memory_limit)
        self._folder = folder

    def reserve(self, size: int) -> bool:
        return False

    def _scratch_folder(self) -> Path:
        return check_scratch(super()._scratch_folder())


def check_scratch(path: Path) -> Path:
    if not os.access(path, os.R_OK):
        raise SteelyardError(
            f"The scratch path {path} is out of reach. This call sets rows aside there: with an executor, point "
            "TMPDIR at a folder that every worker shares, as the same user."
        )
    return path


@contextmanager
def _scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteelyardError(
            f"Cannot write a scratch file: {first_line(error)}. "
            "Point TMPDIR at a folder with more room, or raise memory_limit."
        ) from error
