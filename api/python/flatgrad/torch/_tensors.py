"""Tensors in nested arguments, and as the arrays that flatgrad takes."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatgrad._recorded import Summary

_KNOWN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def replaced(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Replaces what is of that kind in lists, tuples and dicts. It copies only what changes."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, list | tuple):
        items = [replaced(item, kind, replace) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if type(tree) is dict:
        entries = {key: replaced(item, kind, replace) for key, item in tree.items()}
        return tree if all(entries[key] is tree[key] for key in tree) else entries
    return tree


def named_tensors(tree: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in sequences, mappings and data classes, under its path."""
    parts: Any = ()
    if isinstance(tree, Tensor):
        yield name, tree
    elif isinstance(tree, Mapping):
        parts = tree.items()
    elif isinstance(tree, list | tuple):
        parts = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        parts = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    for key, item in parts:
        yield from named_tensors(item, f"{name}.{key}" if name else str(key))


def tensors_in(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tree)]


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements lie in its storage, at its strides."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not is_special and not is_wrapper


def as_real(tensor: Tensor) -> Tensor:
    """In a dtype that flatgrad has. A complex number becomes its two parts, on a new last axis."""
    tensor = tensor.detach().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_odd = tensor.is_floating_point() and tensor.dtype not in _KNOWN_FLOATS
    return tensor.float() if is_odd else tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def from_array(array: Any) -> Tensor:
    """Shares the elements of one of flatgrad's results."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def summarise(tensor: Tensor) -> Summary:
    """Of a tensor from `as_real`."""
    if tensor.numel() == 0:
        return Summary()
    tensor = tensor if tensor.is_floating_point() else tensor.float()
    if not tensor.is_contiguous():  # In the order of its memory, it may need no copy.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    least, most = map(float, torch.aminmax(tensor))
    if not math.isfinite(least) or not math.isfinite(most):
        finite = tensor[tensor.isfinite()]
        return summarise(finite)._replace(non_finite=tensor.numel() - finite.numel())
    has_zeros = least <= 0 <= most
    zeros = tensor.numel() - int(torch.count_nonzero(tensor)) if has_zeros else 0
    largest = max(most, -least)
    if largest == 0 or (1e-12 < largest < 1e12 and tensor.element_size() > 2):
        norm = float(torch.linalg.vector_norm(tensor))
    else:  # The squares would overflow or vanish.
        norm = largest * float(torch.linalg.vector_norm(tensor.double() / largest))
    return Summary(least, most, min(norm, sys.float_info.max), zeros)
