"""Files appear whole or not at all."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from steelyard.contracts.errors import SteelyardError, first_line

PARTIAL_FILES = ".steelyard-*.partial"


def check_local(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    if "://" in (text := os.fsdecode(path)):
        raise SteelyardError(f"Only local files can be written, not {text.split('://')[0]}:// addresses.")
    return path


def check_destination(path: str | os.PathLike[str], inputs: Iterable[str | Path] = ()) -> Path:
    """Refuse a hopeless or harmful destination before any work is done."""
    target = Path(os.path.realpath(Path(check_local(path)).expanduser()))
    if not target.parent.is_dir():
        raise SteelyardError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists():
        if not target.is_file():
            raise SteelyardError(f"Cannot write {path}: it is not an ordinary file. Give a file name.")
        if any(Path(source).exists() and target.samefile(source) for source in inputs):
            raise SteelyardError(f"Cannot write {path}: it is one of the inputs. Choose another name.")
    return target


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], inputs: Iterable[str | Path] = (), mode: int | None = None
) -> Iterator[BinaryIO]:
    target = check_destination(path, inputs)
    partial = target.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(6)))
    try:
        with partial.open("xb") as file:
            if mode or target.exists():
                partial.chmod(mode or target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise SteelyardError(f"Cannot write {path}: {first_line(error)}.") from error
    finally:
        if partial.exists():
            partial.unlink()
