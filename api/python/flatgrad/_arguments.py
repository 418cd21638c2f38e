"""Simplifies the arguments that the native module cannot take as they are."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from flatgrad._gpu import gpu_of, ordered_capsule

Path: TypeAlias = str | os.PathLike[str]
# Each value is a NumPy array, anything with __dlpack__, or anything that numpy.asarray takes.
Inputs: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = dict[str, NDArray[Any]]


class Readable(Protocol):
    def read(self) -> bytes: ...


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class UnknownKeywordError(TypeError, ValueError):
    """A call does not take this option."""


class CancelledError(Exception):
    """The call's Cancellation was cancelled."""

    __module__ = "flatgrad"


def dense_array(value: Any) -> Any:
    """Gives an aligned, C-contiguous array in this machine's byte order."""
    if _is_pytorch(value):
        # DLPack takes no tensor that requires a gradient, and drops a pending change of sign.
        return value.detach().to_dense().resolve_neg().contiguous()
    array = _as_numpy(value)
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])


def plain_array(value: Any, name: str, writable: bool) -> tuple[Any, bool, bool]:
    """Gives a NumPy or DLPack array, whether its uint16s are the bits of bfloat16s, and whether
    flatgrad's stream has been made to wait for it.

    One that is to be written is never a copy, and is None if the value cannot be shared.
    """
    array, holds_bfloat16 = _plain_array(value, name, writable)
    gpu = gpu_of(array)
    if gpu is None:
        return array, holds_bfloat16, False
    return ordered_capsule(array, gpu), False, True


def _plain_array(value: Any, name: str, writable: bool) -> tuple[Any, bool]:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f'array "{name}" has masked elements. Give them values with filled().')
    if _is_pytorch(value):
        if not writable:
            return dense_array(value), False
        return (None if value.is_neg() else value), False
    if gpu_of(value) is not None:
        return value, False
    if type(value).__name__ == "PyCapsule" or (
        hasattr(value, "__dlpack__")
        and (writable or not hasattr(value, "__array__"))
        and not isinstance(value, np.ndarray)
    ):
        return _from_dlpack(value, writable), False
    array = _shared_memory(value) if writable else dense_array(value)
    if array is not None and array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return array.view(np.uint16), True
    return array, False


def _is_pytorch(value: Any) -> bool:
    return hasattr(type(value), "resolve_neg")


def _from_dlpack(value: Any, writable: bool) -> Any:
    """Gives the value itself if NumPy cannot take it, as with bfloat16."""
    try:
        return value if writable else dense_array(np.from_dlpack(value))
    except (AttributeError, BufferError, RuntimeError, TypeError):
        return value


def _as_numpy(value: Any) -> NDArray[Any]:
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)


def _shared_memory(value: Any) -> NDArray[Any] | None:
    try:
        return np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
    except TypeError:
        return None


def kind_of(value: Any) -> str:
    """Describes a value that could not be taken for an array."""
    words = type(value).__name__
    return f"{words} of {value.dtype}" if hasattr(value, "dtype") else words


def named_arrays(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f'arrays go by name, as in {{"x": array}}, not as {type(value).__name__}.')
    return dict(value)


def plain_option(value: Any) -> Any:
    """Gives Python's own numbers, strings, lists and dicts, with paths as bytes."""
    # A name that is not UTF-8 comes from os.listdir with surrogates in place of its odd bytes.
    if isinstance(value, os.PathLike) or (isinstance(value, str) and not value.isprintable()):
        return os.fsencode(value)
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


def by_glob(option: str, numbers: Mapping[Any, Any]) -> list[str]:
    try:
        return [f"{glob}={float(number)!r}" for glob, number in numbers.items()]
    except (TypeError, ValueError):
        raise TypeError(f'option "{option}" takes a number for each glob, not {numbers}.') from None


def dtype_name(dtype: DTypeLike) -> str:
    return "bfloat16" if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name


def path_list(paths: Path | Iterable[Path]) -> list[bytes]:
    if isinstance(paths, str | bytes | os.PathLike):
        return [os.fsencode(paths)]
    return [os.fsencode(path) for path in paths]
