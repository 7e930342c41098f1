"""One file of versioned JSON and arrays: a ZIP, with nothing in it that can run."""

import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.contracts.output import atomic_write

FORMAT = "steelyard"
VERSION = 1
_MANIFEST = "model.json"
_ARRAY = "$array"


def write_archive(
    record: dict[str, Any], path: str | os.PathLike[str], inputs: Iterable[str | Path] = (), mode: int | None = None
) -> None:
    arrays: list[np.ndarray] = []

    def refer(value: object) -> object:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"cannot save a {type(value).__name__}")
        arrays.append(value)
        return {_ARRAY: f"{len(arrays) - 1}.npy"}

    manifest = json.dumps({"format": FORMAT, "version": VERSION, **record}, default=refer, allow_nan=False)
    with atomic_write(path, inputs, mode) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(path: Path, kind: str = "model") -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            # Members are stored, never compressed, so nothing can unpack to more than the file's size.
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                raise ValueError("its contents are larger than the file")
            unread = set(archive.namelist())

            def resolve(found: dict[str, Any]) -> object:
                if found.keys() != {_ARRAY}:
                    return found
                unread.remove(found[_ARRAY])
                with archive.open(found[_ARRAY]) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                    # Reading to the end makes the ZIP check its checksum.
                    member.read()
                    return array

            record = json.loads(archive.read(_MANIFEST), object_hook=resolve)
            if record["format"] != FORMAT or not isinstance(record["version"], int):
                raise ValueError("its format is another")
    except FileNotFoundError:
        raise SteelyardError(f"There is no file {path}.") from None
    except Exception as error:
        raise damaged(path, error, kind) from error
    if record["version"] > VERSION:
        raise SteelyardError(
            f"{path} has format version {record['version']}, from a newer steelyard. Upgrade to open it."
        )
    return record


def damaged(path: Path, error: Exception, kind: str = "model") -> SteelyardError:
    return SteelyardError(f"{path} is damaged, or is not a saved steelyard {kind}: {first_line(error)}.")
