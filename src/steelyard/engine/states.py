"""A summary as plain data, and back, with no code of its own.

What a summary has learned is whatever sets it apart from a new one. So it is described against a new one, and
restored into a new one. A description names no function and makes no object but arrays, frames and containers.
"""

import io
from collections import Counter
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import polars as pl

from steelyard.summaries.partition import Store

_NOTHING = object()


class Mismatch(Exception):
    """The summary cannot be described, or the description is of another kind of summary."""


def describe(value: Any, new: Any = _NOTHING) -> Any:
    """As JSON values and arrays."""
    if isinstance(value, Store):
        raise Mismatch("its rows are in scratch files")
    if isinstance(value, np.generic):
        return {"scalar": np.array(value)}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return {"float": value.hex()}
    if value is new or (isinstance(value, FunctionType | MethodType) and type(new) is type(value)):
        return {"given": type(value).__name__}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    if isinstance(value, pl.Series):
        return {"series": describe(value.to_frame())}
    if isinstance(value, pl.DataFrame):
        return {"frame": np.frombuffer(value.write_ipc(None).getbuffer(), np.uint8)}
    if type(value) in (list, tuple):
        return {type(value).__name__: [describe(item, _item(new, at)) for at, item in enumerate(value)]}
    if type(value) in (dict, Counter):
        pairs = [[describe(key), describe(item, _item(new, key))] for key, item in value.items()]
        return {type(value).__name__: pairs}
    if type(value) is type(new) and hasattr(value, "__dict__"):
        return {"object": [type(value).__qualname__, describe(vars(value), vars(new))]}
    raise Mismatch(f"it holds a {type(value).__name__}")


def restore(description: Any, new: Any = _NOTHING) -> Any:
    """`new` is used up."""
    if not isinstance(description, dict):
        return description
    ((kind, content),) = description.items()
    match kind:
        case "scalar":
            return content[()]
        case "float":
            return float.fromhex(content)
        case "given" if content == type(new).__name__:
            return new
        case "series":
            return restore(content).to_series()
        case "frame":
            return pl.read_ipc(io.BytesIO(content.tobytes()))
        case "list" | "tuple":
            items = [restore(item, _item(new, at)) for at, item in enumerate(content)]
            return items if kind == "list" else tuple(items)
        case "dict" | "Counter":
            entries = {(own := restore(key)): restore(item, _item(new, own)) for key, item in content}
            return entries if kind == "dict" else Counter(entries)
        case "object" if content[0] == type(new).__qualname__:
            vars(new).update(restore(content[1], vars(new)))
            return new
    raise Mismatch(f"it holds another {kind}")


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key, _NOTHING)
    return container[key] if isinstance(container, list | tuple) and key < len(container) else _NOTHING
