"""Objects in S3, through Arrow's own client and its usual ways of finding credentials.

An address never holds credentials, so they cannot reach a message, a checkpoint or a worker by way of one.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

lazy from pyarrow import fs

from steelyard.contracts.errors import SteelyardError, first_line

Stamp = tuple[int, int]
SCHEME = "s3://"
_SECRET = re.compile("AWS_.*(KEY|TOKEN|SECRET)")
ADVICE = "Check the address, and the credentials, region and endpoint in the AWS_ variables or profile."


def locate(address: str) -> tuple[Any, str]:
    """The file system, and the path in it."""
    path = address[len(SCHEME) :]
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _client(path.partition("/")[0], settings, os.getpid()), path


@lru_cache(maxsize=8)
def _client(bucket: str, settings: object, process: int) -> Any:
    return fs.FileSystem.from_uri(SCHEME + bucket)[0]


def check_address(pattern: str) -> None:
    bucket, _, key = pattern[len(SCHEME) :].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"\?[^/]*=", key):
        raise SteelyardError(
            "An S3 address is s3://bucket/path, with no keys or options in it. Give those in the usual ways, such as "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )


def failure(address: str, error: BaseException) -> SteelyardError:
    """A server's complaint may quote the request."""
    text = str(error)
    for name, value in os.environ.items():
        if len(value) > 3 and _SECRET.match(name):
            text = text.replace(value, "...")
    text = re.sub(r"\b(AKIA|ASIA)[A-Z0-9]{12,}|<.*|(?<=://)[^/\s]*@", "...", text, flags=re.DOTALL)
    return SteelyardError(f"Cannot read {address}: {first_line(OSError(text))}. {ADVICE}")


def stamp_of(info: Any) -> Stamp:
    # A listing gives finer times than a look at one object does.
    return info.size, info.mtime_ns // 10**9


def stamp(address: str) -> Stamp | None:
    system, path = locate(address)
    return stamp_of(info) if (info := system.get_file_info(path)).is_file else None


@dataclass(frozen=True)
class Found:
    root: str
    """The folder before the first wildcard."""
    files: dict[str, Stamp]
    """Those that the pattern itself matches."""
    folders: dict[str, dict[str, Stamp]]
    """Those that it matches, with all that is in each."""


def find(pattern: str) -> Found:
    system, path = locate(pattern.rstrip("/"))

    def listing(folder: str, recursive: bool) -> list[Any]:
        return system.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=recursive))

    def matching(folder: str, wanted: list[str]) -> Iterator[Any]:
        """Level by level, so that a wildcard near the top does not list the whole bucket."""
        deep = wanted[0] == "**"
        for info in listing(folder, deep):
            if deep or len(wanted) == 1:
                yield from [info] * _matches(info.path[len(folder) + 1 :].split("/"), wanted)
            elif not info.is_file and fnmatchcase(info.base_name, wanted[0]):
                yield from matching(info.path, wanted[1:])

    info = fs.FileInfo(path, fs.FileType.Directory) if pattern.endswith("/") else system.get_file_info(path)
    literal = info.is_file or (info.type == fs.FileType.Directory and not pattern.endswith("/"))
    wildcard = None if literal else re.search(r"[*?\[]", path)
    root = path[: wildcard.start()].rpartition("/")[0] if wildcard else path
    matches = list(matching(root, path[len(root) + 1 :].split("/"))) if wildcard else [info]
    folders = (one.path for one in matches if one.type == fs.FileType.Directory)
    return Found(root, _stamps(matches), {folder: _stamps(listing(folder, True)) for folder in folders})


def _stamps(infos: Sequence[Any]) -> dict[str, Stamp]:
    return {info.path: stamp_of(info) for info in infos if info.is_file}


def _matches(names: Sequence[str], wanted: Sequence[str]) -> bool:
    if not wanted or not names:
        return not names and not wanted
    if wanted[0] == "**":
        return len(wanted) == 1 or _matches(names, wanted[1:]) or _matches(names[1:], wanted)
    return fnmatchcase(names[0], wanted[0]) and _matches(names[1:], wanted[1:])
