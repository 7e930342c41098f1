"""From the `device=` option to a device. One that is not there is an error, and nothing takes its place."""

from collections.abc import Callable, Collection

import numpy as np

from steelyard.contracts.devices import HOST, Array, Device
from steelyard.contracts.errors import SteelyardError, first_line, listed, require_choice


def _cuda() -> Device:
    try:
        import array_api_compat  # noqa: F401
        import cupy
    except ImportError as error:
        raise SteelyardError(
            f"device='cuda' needs an NVIDIA GPU and CuPy ({first_line(error)}): pip install 'steelyard[cuda13]', "
            "or 'steelyard[cuda12]' for that version of CUDA."
        ) from None

    def put(array: np.ndarray) -> Array:
        # Each thread has a current card of its own.
        cupy.cuda.runtime.setDevice(card)
        return cupy.asarray(np.ascontiguousarray(array))

    def free_bytes() -> int:
        cupy.cuda.runtime.setDevice(card)
        return cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()

    try:
        # A missing driver, card or library shows only when it is used.
        card = cupy.cuda.runtime.getDevice()
        ones = put(np.ones((2, 2)))
        cupy.asnumpy(ones @ ones + ones)
    except Exception as error:
        raise SteelyardError(f"device='cuda' finds no usable GPU: {first_line(error)}. Use device='cpu'.") from error
    return Device("cuda", put, cupy.asnumpy, free_bytes, lambda: cupy.get_default_memory_pool().free_all_blocks())


DEVICES: dict[str, Callable[[], Device]] = {"cpu": lambda: HOST, "cuda": _cuda}


def open_device(name: str, able: Collection[str], subject: str) -> Device:
    """`able` lists the devices on which the subject can run."""
    require_choice("device", name, DEVICES)
    if name not in able:
        raise SteelyardError(f"{subject} runs on {listed(able)} only, and not on {name}.")
    return DEVICES[name]()
