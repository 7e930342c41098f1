"""From paths, globs and folders to a list of files. There may be a great many, so paths are kept as text."""

import glob
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from steelyard.contracts.errors import SteelyardError, first_line, suggestion
from steelyard.sources import s3
from steelyard.sources.files import FORMATS, File, format_of, local_stamps

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_DIGITS = re.compile(r"\d+")


def list_files(patterns: Sequence[str]) -> list[File]:
    """Files in the order given; within a glob or folder, in natural order (2 before 10)."""
    if not patterns:
        raise SteelyardError("The list of files is empty.")
    return [file for pattern in patterns for file in _expand(pattern)]


def _expand(pattern: str) -> list[File]:
    if not pattern:
        raise SteelyardError("The file name is empty.")
    if pattern.startswith(s3.SCHEME):
        s3.check_address(pattern)
        try:
            return _objects(pattern)
        except (OSError, pa.ArrowException) as error:
            raise s3.failure(pattern, error) from None
    if "://" in pattern:
        raise SteelyardError(f"Only local files and s3:// can be read, not {pattern.split('://')[0]}:// addresses.")
    try:
        return _local_files(pattern)
    except (OSError, ValueError) as error:
        raise SteelyardError(
            f"Cannot read {getattr(error, 'filename', None) or pattern}: {first_line(error)}."
        ) from error


def _objects(pattern: str) -> list[File]:
    found = s3.find(pattern)
    root, stamps = found.root, found.files | {path: at for own in found.folders.values() for path, at in own.items()}
    paths = _chosen([*found.files, *found.folders], root, found.folders.__contains__, found.folders.__getitem__)
    if not paths:
        raise SteelyardError(f"There are no data files at {pattern}. {s3.ADVICE}")
    return [
        File(s3.SCHEME + path, s3.SCHEME + path, _format(path), stamps[path], None, _partition(path, root))
        for path in paths
    ]


def _local_files(pattern: str) -> list[File]:
    path = Path(pattern).expanduser()
    if path.exists():
        matches, root = [str(path)], str(path)
    elif wildcard := re.search(r"[*?\[]", str(path)):
        root = os.path.dirname(str(path)[: wildcard.start()])
        if not (matches := [match.rstrip(os.sep) for match in glob.glob(str(path), recursive=True)]):
            raise SteelyardError(f"No file matches {pattern}.")
    else:
        folder = path.parent
        near = [other.name for other in folder.iterdir() if format_of(other.name)] if folder.is_dir() else []
        raise SteelyardError(f"There is no file {pattern}. {suggestion(path.name, near) if near else ''}".strip())
    if not (found := _chosen(matches, root, os.path.isdir, _walk)):
        raise SteelyardError(f"There are no data files in {pattern}.")
    here = str(Path.cwd()) if not path.is_absolute() else ""
    return [_describe(file, root, here) for file in found]


def _chosen(
    matches: Sequence[str], root: str, is_folder: Callable[[str], bool], within: Callable[[str], Collection[str]]
) -> list[str]:
    """Files that match, whatever their names; and the data files in folders that do. `**` matches some twice."""
    shown = (match for match in _natural_order(matches) if not _hidden(match, root))
    found = (file for one in shown for file in (_data_among(within(one), one) if is_folder(one) else [one]))
    return list(dict.fromkeys(found))


def _below(path: str, root: str) -> list[str]:
    """The names on the way from the folder below which `name=value` folders count as columns."""
    return path[len(root) :].replace(os.sep, "/").lstrip("/").split("/")


def _hidden(path: str, root: str) -> bool:
    """Writers leave markers such as _SUCCESS and folders such as _temporary."""
    *folders, name = _below(path, root)
    if any(folder.startswith(("_", ".")) and "=" not in folder for folder in folders):
        return True
    return name.startswith(".") or (name.startswith("_") and "=" not in name and not format_of(name))


def _walk(folder: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    walked = os.walk(folder, onerror=fail, followlinks=True)
    return [os.path.join(at, name) for at, _, names in walked for name in names]


def _data_among(paths: Collection[str], folder: str) -> list[str]:
    if any("_delta_log" in path and _below(path, folder)[-2:-1] == ["_delta_log"] for path in paths):
        raise SteelyardError(f"{folder} is a Delta table, whose files include deleted rows. Use pl.scan_delta.")
    data = (path for path in paths if not _hidden(path, folder) and format_of(path))
    # In a folder, a .txt file is a note far more often than a table.
    return _natural_order(path for path in data if not path.lower().endswith(".txt"))


def _natural_order(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: _DIGITS.sub(lambda digits: digits[0].zfill(20), path))


def _format(path: str) -> str:
    if (kind := format_of(path)) is None:
        raise SteelyardError(
            f"Cannot tell the format of {path} from its name. Known endings: {', '.join(FORMATS)}; text may add .gz."
        )
    return kind


def _partition(path: str, root: str) -> dict[str, str | None]:
    pairs = [folder.split("=", 1) for folder in _below(path, root)[:-1] if "=" in folder]
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _describe(path: str, root: str, here: str) -> File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise SteelyardError(f"{path} is not an ordinary file. Save the data to a file first.")
    return File(path, os.path.join(here, path), _format(path), *local_stamps(status), _partition(path, root))
