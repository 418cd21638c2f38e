"""Names a module's inputs and outputs."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from flatgrad.torch._tensors import is_plain, named_tensors


def named_inputs(
    module: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """By the parameters of `forward`, and within a tuple or dict as in "batch.mask"."""
    if not callable(module):
        raise TypeError(f"a module or function must come first, not {type(module).__name__}.")
    try:
        signature = inspect.signature(module.forward if isinstance(module, nn.Module) else module)
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [name for name, each in signature.parameters.items() if each.kind in kinds]
    except ValueError:  # It is written in C++.
        names = []
    names += [
        f"input.{index}" if len(args) > 1 else "input" for index in range(len(names), len(args))
    ]
    for name, tensor in named_tensors({**dict(zip(names, args, strict=False)), **kwargs}):
        if is_plain(tensor):
            yield name, tensor


def named_outputs(result: Any) -> dict[str, Tensor]:
    """By their keys or fields, or else as "output", "output.0" and so on."""
    return {
        name if name and not name[0].isdigit() else f"output.{name}".rstrip("."): tensor
        for name, tensor in named_tensors(result)
        if is_plain(tensor)
    }
