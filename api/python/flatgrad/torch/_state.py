"""What a run changes beside its results, so that it can be put back."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class RandomState:
    """That of PyTorch's default generators and, with `python`, of Python's and NumPy's."""

    def __init__(self, *, python: bool) -> None:
        self._host = torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._python = (random.getstate(), np.random.get_state()) if python else None

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        torch.cuda.set_rng_state_all(self._gpus)
        if self._python is not None:
            random.setstate(self._python[0])
            np.random.set_state(self._python[1])

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        present = RandomState(python=self._python is not None)
        self.restore()
        try:
            yield
        finally:
            present.restore()


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for entry in container.items() for part in entry]
    return list(container)


def keep_module(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Has `undo` put back the module's own attributes, and what its lists and buffers hold."""
    attributes = dict(vars(module))
    containers = [
        (c, _contents(c)) for c in attributes.values() if isinstance(c, list | dict | set)
    ]

    def restore() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        for container, contents in containers:
            if list(map(id, _contents(container))) == list(map(id, contents)):
                continue  # It may be one that allows no change.
            container.clear()
            if isinstance(container, dict):
                container.update(zip(contents[::2], contents[1::2], strict=True))
            else:
                (container.extend if isinstance(container, list) else container.update)(contents)

    undo.callback(restore)
    for buffer in module.buffers(recurse=False):
        if buffer.layout == torch.strided and buffer.is_contiguous() and not buffer.is_inference():
            undo.callback(buffer.data.copy_, buffer.detach().clone())


def keep_tensor(tensor: Tensor, undo: contextlib.ExitStack) -> None:
    """Has `undo` put back a leaf's storage and its gradient. Until then it has no gradient."""
    if tensor.is_leaf and not tensor.is_inference():
        undo.callback(setattr, tensor, "grad", tensor.grad)
        undo.callback(setattr, tensor, "data", tensor.data)
        tensor.grad = None
