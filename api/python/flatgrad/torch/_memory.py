"""The values that tensors had, whatever has since been written over them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatgrad._recorded import Origin

# With more writes than this, a storage keeps its latest rolled-back copy. Reading a loop's values
# from the last to the first then undoes each write once.
_FEW_WRITES = 8


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Geometry:
        return Geometry(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def on(self, storage: Any) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Write(NamedTuple):
    geometry: Geometry
    before: Tensor
    origin: Origin


class Memory:
    """One storage, with what each write to it has replaced."""

    def __init__(self, tensor: Tensor, is_new: bool) -> None:
        self.storage = tensor.untyped_storage()
        self.first = tensor
        self.is_new = is_new  # The recorded run has made it.
        self.writes: list[Write] = []
        self.written: Value | None = None  # The result of the latest write, if it is on the tape.
        self._copy: tuple[int, Any] | None = None

    def note_write(self, target: Tensor, origin: Origin) -> None:
        geometry = Geometry.of(target)
        self.writes.append(Write(geometry, geometry.on(self.storage).clone(), origin))
        self.written = None

    def read(self, geometry: Geometry, version: int) -> Tensor:
        """The elements before the write of that number."""
        if self.writes[version].geometry == geometry:
            return self.writes[version].before
        if self._copy is not None and self._copy[0] >= version:
            undone, storage = self._copy
        else:
            undone, storage = len(self.writes), self.storage.clone()
        _undo(self.writes[version:undone], storage)
        self._copy = (version, storage) if len(self.writes) > _FEW_WRITES else None
        return geometry.on(storage).clone()

    def undo(self) -> None:
        _undo(self.writes, self.storage)


def _undo(writes: list[Write], storage: Any) -> None:
    for geometry, before, _ in reversed(writes):
        target = geometry.on(storage)
        for axis, stride in enumerate(geometry.strides):
            if stride == 0 and geometry.shape[axis] > 1:  # PyTorch copies into no expanded axis.
                target, before = target.narrow(axis, 0, 1), before.narrow(axis, 0, 1)
        target.copy_(before)


# Where autograd sends a tensor's gradient: a node and its output's number, or a leaf's id and 0.
Edge = tuple[Any, int]


@dataclass(eq=False)
class Value:
    """A tensor between two writes."""

    alias: Tensor
    memory: Memory
    version: int
    name: str = ""  # Of an input, or of a module's tensor.
    edge: Edge | None = None  # Autograd sets it after the op, so it is known once it is read.

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self.alias)

    @property
    def overwrite(self) -> Write | None:
        writes = self.memory.writes
        return writes[self.version] if self.version < len(writes) else None

    def is_spared(self) -> bool:
        """Whether the later writes to its storage have all gone to other elements."""
        writes = [write.geometry for write in self.memory.writes[self.version :]]
        own = self.geometry
        if any(each == own or each.dtype != own.dtype for each in writes):
            return False
        marks = torch.zeros(self.memory.storage.nbytes() // own.dtype.itemsize, dtype=torch.bool)
        for each in writes:
            marks.as_strided(*each[1:]).fill_(True)
        return not marks.as_strided(*own[1:]).any()

    def read(self) -> Tensor:
        if self.overwrite is None:
            return self.alias
        elements = self.memory.read(self.geometry, self.version)
        return elements.conj() if self.alias.is_conj() else elements
