"""A request, packed once for any number of workers.

An answer refers to whatever came in the parcel by its place there. So only what a worker found travels back, and
the caller meets its own objects again, just as it would with threads.
"""

import io
import pickle
import secrets
from functools import cached_property
from typing import Any

import cloudpickle

from steelyard.contracts.errors import SteelyardError, first_line
from steelyard.engine.versions import versions
from steelyard.sources.table import PieceTable


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, PieceTable):
            # Each task brings its own part.
            return PieceTable, (value.schema, ())
        return super().reducer_override(value)


class Parcel:
    """What travels. Without a payload it stands for one that the worker may have seen."""

    def __init__(self, key: str, sender: str, payload: bytes | None) -> None:
        self.key, self.sender, self.payload = key, sender, payload

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.key, self.sender, self.payload)

    @cached_property
    def opened(self) -> Contents:
        assert self.payload is not None
        if self.sender != versions():
            raise SteelyardError(f"A worker has {versions()}, but the caller has {self.sender}. Install the same.")
        unpickler = pickle.Unpickler(io.BytesIO(self.payload))  # noqa: S301
        try:
            return Contents(unpickler.load(), unpickler.memo.copy())
        except (ImportError, AttributeError) as error:
            raise SteelyardError(
                f"A worker cannot load the function: {first_line(error)}. Install what it needs on every worker."
            ) from error


class Contents:
    """The request, and every object in it by number."""

    def __init__(self, request: Any, objects: dict[int, Any]) -> None:
        self.request, self._objects = request, objects
        self._numbers = {id(value): number for number, value in objects.items()}

    def dump(self, answer: Any) -> bytes:
        numbers = self._numbers

        class Referring(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return numbers.get(id(value))

        file = io.BytesIO()
        Referring(file, pickle.HIGHEST_PROTOCOL).dump(answer)
        return file.getvalue()

    def load(self, answer: bytes) -> Any:
        objects = self._objects

        class Resolving(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return objects[number]

        return Resolving(io.BytesIO(answer)).load()


def pack(request: Any) -> tuple[Parcel, Contents]:
    file = io.BytesIO()
    packer = _Packer(file, pickle.HIGHEST_PROTOCOL)
    try:
        packer.dump(request)
    except (pickle.PicklingError, TypeError) as error:
        raise SteelyardError(
            f"Cannot send the work to the executor: {first_line(error)}. A function may not hold locks, open files "
            "or connections; leave executor= out to run it in threads."
        ) from error
    parcel = Parcel(secrets.token_hex(16), versions(), file.getvalue())
    return parcel, Contents(request, dict(packer.memo.copy().values()))
