"""Finds the module and the user's line that an op comes from."""

import linecache
import os
import sys
from types import FrameType

import torch
from torch import nn

from flatgrad._recorded import Origin

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules", "")
_OURS = os.path.dirname(__file__) + os.sep


def origin_at(file: str, line: int, module: str = "") -> Origin:
    return Origin(f"{file}:{line}", module, linecache.getline(file, line).strip())


def origin_of_function(function: object) -> Origin:
    """Where it is defined, if that is known."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return Origin() if code is None else origin_at(code.co_filename, code.co_firstlineno)


def refusal(origin: Origin, words: str) -> NotImplementedError:
    return NotImplementedError(f"{origin.source}: {words}\n  {origin.code}")


class Places:
    def __init__(self, outside: Origin | None = None) -> None:
        self.paths: dict[int, str] = {}  # By a module's id.
        self.running: list[nn.Module] = []
        self.bottom: FrameType | None = None  # The frame that has started the run.
        self._outside = outside

    def here(self) -> Origin:
        """The innermost line that is not PyTorch's. With none in the run, that of a layer."""
        frame: FrameType | None = sys._getframe(1)
        layer = None
        while frame is not None and frame.f_code.co_filename.startswith((_TORCH, _OURS)):
            if frame is self.bottom and self._outside is not None:
                return self._outside
            if frame is self.bottom and layer is not None:
                frame = layer
                break
            if layer is None and frame.f_code.co_filename.startswith(_LAYERS):
                layer = frame
            frame = frame.f_back
        if frame is None:
            return Origin()
        module = self.paths.get(id(self.running[-1]), "") if self.running else ""
        if self._outside is not None:
            module = self._outside.module
        return origin_at(frame.f_code.co_filename, frame.f_lineno, module)
