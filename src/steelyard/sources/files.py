"""From paths, globs and folders to a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from steelyard.contracts.errors import SteelyardError, first_line, listed, suggestion

FORMATS = {
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".txt": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    kind = FORMATS.get(Path(name.removesuffix(".gz")).suffix)
    return None if name.endswith(".gz") and kind in ("parquet", "arrow") else kind


@dataclass(frozen=True)
class File:
    """A file as it was when it was listed."""

    label: str
    path: Path
    format: str
    stamp: tuple[int, int, int]
    partition: dict[str, str | None] = field(default_factory=dict)
    """Values that `name=value` folders give to all its rows."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Blame a reader's failure on this file, and stop if it has been rewritten."""
        self._check_unchanged()
        try:
            yield
        except MemoryError:
            raise
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, OSError) as error:
            self._check_unchanged()
            raise SteelyardError(
                f"Cannot read {self.label}: {first_line(error)}. "
                f"It may be damaged, cut short, or not {_DESCRIPTIONS[self.format]}."
            ) from error
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if not self.path.exists() or _stamp(self.path) != self.stamp:
            raise SteelyardError(f"{self.label} changed while it was being read. Run again once it is complete.")


_DESCRIPTIONS = {
    "parquet": "a Parquet file",
    "arrow": "an Arrow IPC file",
    "csv": "UTF-8 text with a header and the same fields on every line",
    "jsonl": "one JSON object to a line",
}


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def list_files(patterns: Sequence[str]) -> list[File]:
    """Files in the order given; within a glob or folder, in natural order (2 before 10)."""
    if not patterns:
        raise SteelyardError("The list of files is empty.")
    try:
        return [_describe(path, root) for pattern in patterns for path, root in _expand(pattern)]
    except (OSError, ValueError) as error:
        where = getattr(error, "filename", None) or listed(patterns)
        raise SteelyardError(f"Cannot read {where}: {first_line(error)}.") from error


def _expand(pattern: str) -> Iterator[tuple[Path, Path]]:
    """Each file, with the folder below which `name=value` folders count as columns."""
    if "://" in pattern:
        raise SteelyardError(f"Only local files can be read, not {pattern.split('://')[0]}:// addresses.")
    path = Path(pattern).expanduser()
    if not pattern:
        raise SteelyardError("The file name is empty.")
    if path.exists():
        matches, root = [path], path
    elif wildcard := re.search(r"[*?\[]", str(path)):
        matches = _natural_order(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        root = Path(os.path.dirname(str(path)[: wildcard.start()]))  # noqa: PTH120
        matches = [match for match in matches if not _hidden(match, root)]
        if not matches:
            raise SteelyardError(f"No file matches {pattern}.")
    else:
        folder = path.parent
        near = [other.name for other in folder.iterdir() if format_of(other)] if folder.is_dir() else []
        raise SteelyardError(f"There is no file {pattern}. {suggestion(path.name, near) if near else ''}".strip())
    # `**` matches a folder and also the files in it.
    found = dict.fromkeys(file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
    if not found:
        raise SteelyardError(f"There are no data files in {pattern}.")
    return ((file, root) for file in found)


def _hidden(path: Path, root: Path) -> bool:
    """Writers leave markers such as _SUCCESS and folders such as _temporary."""
    *folders, name = path.relative_to(root).parts or [""]
    if any(folder.startswith(("_", ".")) and "=" not in folder for folder in folders):
        return True
    return name.startswith(".") or (name.startswith("_") and "=" not in name and not format_of(path))


def _walk(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    paths = [Path(at, name) for at, _, names in os.walk(folder, onerror=fail, followlinks=True) for name in names]
    if any(path.parent.name == "_delta_log" for path in paths):
        raise SteelyardError(f"{folder} is a Delta table, whose files include deleted rows. Use pl.scan_delta.")
    data = [path for path in paths if not _hidden(path, folder) and format_of(path)]
    # In a folder, a .txt file is a note far more often than a table.
    return _natural_order(path for path in data if path.suffix.lower() != ".txt")


def _natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def _describe(path: Path, root: Path) -> File:
    if not path.is_file():
        raise SteelyardError(f"{path} is not an ordinary file. Save the data to a file first.")
    kind = format_of(path)
    if kind is None:
        raise SteelyardError(
            f"Cannot tell the format of {path} from its name. Known endings: {', '.join(FORMATS)}; text may add .gz."
        )
    pairs = [folder.split("=", 1) for folder in path.relative_to(root).parts[:-1] if "=" in folder]
    partition = {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}
    return File(str(path), path.absolute(), kind, _stamp(path), partition)
