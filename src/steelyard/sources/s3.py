"""Objects in S3, through Arrow's own client and its usual ways of finding credentials.

An address never holds credentials, so they cannot reach a message, a checkpoint or a worker by way of one.
"""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from steelyard.contracts.errors import SteelyardError, first_line

SCHEME = "s3://"
_SECRET = re.compile("AWS_.*(KEY|TOKEN|SECRET)")
_ADVICE = "Check the address, and the credentials, region and endpoint in the AWS_ variables or profile."


def locate(address: str) -> tuple[Any, str]:
    """The file system, and the path in it."""
    path = address[len(SCHEME) :]
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _client(path.partition("/")[0], settings, os.getpid()), path


@lru_cache(maxsize=8)
def _client(bucket: str, settings: object, process: int) -> Any:
    from pyarrow import fs

    return fs.FileSystem.from_uri(SCHEME + bucket)[0]


def check_address(pattern: str) -> None:
    bucket, _, key = pattern[len(SCHEME) :].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"\?.*=", key.rpartition("/")[2]):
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
    return SteelyardError(f"Cannot read {address}: {first_line(OSError(text))}. {_ADVICE}")


def stamp_of(info: Any) -> tuple[int, int]:
    # A listing gives finer times than a look at one object does.
    return info.size, info.mtime_ns // 10**9


def stamp(address: str) -> tuple[int, int] | None:
    system, path = locate(address)
    return stamp_of(info) if (info := system.get_file_info(path)).is_file else None


def find(pattern: str) -> tuple[dict[str, tuple[int, int]], str]:
    """The objects at or under whatever matches, with their stamps; and the folder before the first wildcard."""
    from pyarrow import fs

    system, path = locate(pattern.rstrip("/"))
    if (info := system.get_file_info(path)).is_file:
        return {path: stamp_of(info)}, path
    wildcard = None if info.type == fs.FileType.Directory else re.search(r"[*?\[]", path)
    root = path[: wildcard.start()].rpartition("/")[0] if wildcard else path
    listed = system.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
    wanted = path.split("/")[root.count("/") + 1 :]
    files = (one for one in listed if one.is_file and _matches(one.path[len(root) + 1 :].split("/"), wanted))
    return {one.path: stamp_of(one) for one in files}, root


def _matches(names: Sequence[str], wanted: Sequence[str]) -> bool:
    """A pattern that matches a folder matches all that is in it."""
    if not wanted or not names:
        return not wanted or wanted == ["**"]
    if wanted[0] == "**":
        return _matches(names, wanted[1:]) or _matches(names[1:], wanted)
    return fnmatchcase(names[0], wanted[0]) and _matches(names[1:], wanted[1:])
