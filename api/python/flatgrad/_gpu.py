"""Arrays on NVIDIA's GPUs, and the libraries that NVIDIA's wheels bring."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from flatgrad import _native

_DLPACK_CUDA = 2


def copy_array(array: Any, device: str) -> Any:
    """Gives a copy on "cpu", as a NumPy array, or on "cuda" or "cuda:N", as a GpuArray."""
    return _native.copy_array(array, device)


def gpu_of(value: Any) -> int | None:
    """Gives the number of the GPU on which a DLPack array lies."""
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    return int(index) if kind == _DLPACK_CUDA else None


def ordered_capsule(value: Any, gpu: int) -> Any:
    """Has the array's library make flatgrad's stream wait for the work that writes it."""
    stream = _native.stream_of_gpu(gpu)
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # DLPack's specification has consumers try again, for older producers.
        return value.__dlpack__(stream=stream)


def _add_wheels() -> None:
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        for folder in sorted(Path(root).glob("*/lib")):
            _native.add_cuda_folder(os.fsencode(folder))


_add_wheels()
