"""How kernels are compiled: serial, free of the GIL, and cached on disk where that is possible."""

import sys
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core import event

# Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_kernels: list[Any] = []


def kernel[F: Callable[..., Any]](function: F) -> F:
    compiled = numba.njit(**_OPTIONS)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:
        _notice.message = (
            "steelyard: compiling its numerical kernels, which takes a few seconds. "
            "Set NUMBA_CACHE_DIR to a writable folder to keep them between runs."
        )
    _kernels.append(compiled)
    return cast(F, compiled)


class _Notice(event.Listener):  # type: ignore[misc]
    """Explains the pause, once, when a kernel was not found in the cache."""

    message = "steelyard: compiling its numerical kernels; this takes a few seconds, on first use only."

    def on_start(self, compilation: Any) -> None:
        if self.message and compilation.data["dispatcher"] in _kernels:
            print(self.message, file=sys.stderr, flush=True)
            self.message = ""

    def on_end(self, compilation: Any) -> None:
        pass


_notice = _Notice()
event.register("numba:compile", _notice)
