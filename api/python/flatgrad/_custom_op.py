"""Adapts a user's functions to the calls that the native module makes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatgrad._arguments import dense_array, dtype_name
from flatgrad._results import ArrayType


def _each(result: Any, count: int) -> Sequence[Any]:
    results = result if isinstance(result, tuple) else (result,)
    if len(results) != count:
        raise ValueError(f"it returned {len(results)} results, but must return a tuple of {count}")
    return results


def as_kernel(function: Callable[..., Any] | None, *, partner: bool) -> Callable[..., None] | None:
    if function is None:
        return None

    def kernel(
        inputs: list[NDArray[Any]], outputs: list[NDArray[Any]], attributes: dict[str, Any]
    ) -> None:
        results = _each(function(*inputs, **attributes), len(outputs))
        for index, (result, output) in enumerate(zip(results, outputs, strict=True)):
            if result is None and partner and len(outputs) > 1:
                continue  # This input has no gradient.
            array = np.asarray(dense_array(result))
            # Broadcasting would hide a missing sum in a partner.
            if array.shape != output.shape:
                raise ValueError(f"result {index} has shape {array.shape}, not {output.shape}")
            np.copyto(output, array, casting="same_kind")

    return kernel


def as_infer(function: Callable[..., Any] | None, outputs: int) -> Callable[..., Any] | None:
    if function is None:
        return None

    def infer(inputs: list[tuple[str, list[int]]], attributes: dict[str, Any]) -> list[Any]:
        types = [ArrayType(dtype, tuple(shape)) for dtype, shape in inputs]
        result = function(*types, **attributes)
        results = _each((result,) if outputs == 1 else tuple(result), outputs)
        return [(dtype_name(dtype), [int(size) for size in shape]) for dtype, shape in results]

    return infer
