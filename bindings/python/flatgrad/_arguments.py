"""Simplifies the arguments that the native module cannot take as they are."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Path: TypeAlias = str | os.PathLike[str]
# Each value is a NumPy array, anything with __dlpack__, or anything that numpy.asarray takes.
Inputs: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = dict[str, NDArray[Any]]


class CancelledError(Exception):
    """The call's Cancellation was cancelled."""

    __module__ = "flatgrad"


def dense_array(value: Any) -> Any:
    """Gives an aligned, C-contiguous array in this machine's byte order."""
    if hasattr(value, "detach"):  # PyTorch does not export a tensor that requires a gradient.
        return value.detach().contiguous()
    array = np.asarray(value)
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])


def named_arrays(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f'arrays go by name, as in {{"x": array}}, not as {type(value).__name__}.')
    return dict(value)


def plain_option(value: Any) -> Any:
    """Gives Python's own numbers, strings, lists and dicts."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return dtype_name(value)
    if not isinstance(value, list | tuple):
        return value
    items = [plain_option(item) for item in value]
    if any(isinstance(item, float) for item in items):
        return [float(item) if isinstance(item, int) else item for item in items]
    return items


def dtype_name(dtype: DTypeLike) -> str:
    return "bfloat16" if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name


def path_list(paths: Path | Iterable[Path]) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]
