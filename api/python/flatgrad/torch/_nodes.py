"""What a rule works with, to write one of PyTorch's ops in flatgrad's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from flatgrad._builder import Builder
from flatgrad._recorded import Origin
from flatgrad.torch._memory import Geometry, Value
from flatgrad.torch._steps import laid_out, window
from flatgrad.torch._tensors import dtype_name


class NoRuleError(Exception):
    """The rule does not cover this use of its op."""


def need(holds: object) -> None:
    if not holds:
        raise NoRuleError


@dataclass(frozen=True)
class Ref:
    """A value of the graph, with the type and layout that PyTorch had for it."""

    name: str
    geometry: Geometry
    value: Value  # The tape's, of which it may be a part.

    @property
    def dtype(self) -> torch.dtype:
        return self.geometry.dtype

    @property
    def shape(self) -> list[int]:
        return list(self.geometry.shape)

    @property
    def rank(self) -> int:
        return len(self.geometry.shape)

    def read(self) -> Tensor:
        """Its elements in the recorded run."""
        whole, elements = self.value.geometry, self.value.read()
        return (
            elements
            if whole == self.geometry
            else window(laid_out(elements, whole), whole, self.geometry)
        )


# It takes the Nodes, the op's first argument, and the others under their names in the schema. It
# gives the op's first results, each in its recorded dtype and shape.
Rule = Callable[..., "str | Sequence[str]"]
RULES: dict[str, Rule] = {}
_Rule = TypeVar("_Rule", bound=Rule)


def rule(ops: str) -> Callable[[_Rule], _Rule]:
    """For ops of ATen, in place or not, with all their overloads."""

    def add(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return add


class Nodes:
    """Adds nodes to a graph. Calling it adds one, and gives the name of its output."""

    def __init__(self, seed: int = 0) -> None:
        self.builder = Builder()
        self.outputs: list[Geometry] = []  # Of the op that is being written.
        self.guards: list[tuple[str, str]] = []  # What must hold, and the error if it does not.
        self.is_random = False
        self.draws: dict[str, float] = {}  # The chance of a 1, for each array of random bits.
        self.origin = Origin()
        self._counts: Counter[str] = Counter()
        self._seeds = seed

    @property
    def out(self) -> Geometry:
        return self.outputs[0]

    def start(self, origin: Origin, outputs: Sequence[Geometry]) -> None:
        self.origin, self.outputs = origin, list(outputs)
        self.builder.set_origin(*origin)

    def fresh(self, word: str) -> str:
        stem = "/".join(filter(None, (self.origin.module, word)))
        self._counts[stem] += 1
        return f"{stem}#{self._counts[stem]}"

    def several(
        self, op: str, count: int, /, *inputs: Ref | str | None, **attributes: Any
    ) -> list[str]:
        outputs = [self.fresh(op) for _ in range(count)]
        names = [x.name if isinstance(x, Ref) else x or "" for x in inputs]
        while names and not names[-1]:
            names.pop()
        self.builder.node(op, names, outputs, **attributes)
        return outputs

    def __call__(self, op: str, /, *inputs: Ref | str | None, **attributes: Any) -> str:
        return self.several(op, 1, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: torch.dtype | None = None) -> str:
        """It stores no axis along which the elements only repeat."""
        whole = stored = torch.as_tensor(values, dtype=dtype).detach().cpu()
        for axis in range(whole.dim() if whole.numel() > 64 else 0):
            first = stored.narrow(axis, 0, 1)
            stored = first if torch.equal(stored, first.expand_as(stored)) else stored
        name = str(self.builder.constant(self.fresh("constant"), stored))
        return name if stored.shape == whole.shape else self.broadcast(name, whole.shape)

    def cast(self, x: Ref | Tensor | float, dtype: torch.dtype | None = None) -> str:
        """A value or a number, by default in the dtype of the op's result."""
        dtype = dtype or self.out.dtype
        if not isinstance(x, Ref):
            return self.constant(torch.as_tensor(x, dtype=_widest(x)).to(dtype))
        return x.name if x.dtype == dtype else self("cast", x, dtype=dtype_name(dtype))

    def reshape(self, x: Ref | str, shape: Sequence[int] | None = None) -> str:
        """By default to the shape of the op's result."""
        shape = list(self.out.shape if shape is None else shape)
        if isinstance(x, Ref) and x.shape == shape:
            return x.name
        return self("reshape", x, shape=shape)

    def broadcast(self, x: Ref | str, shape: Sequence[int] | None = None) -> str:
        shape = list(self.out.shape if shape is None else shape)
        if isinstance(x, Ref) and x.shape == shape:
            return x.name
        return self("broadcast_to", x, shape=shape)

    def random(self, op: str, *inputs: Ref | str, **attributes: Any) -> str:
        self.is_random = True
        self._seeds += 1
        return self(op, *inputs, seed=self._seeds, **attributes)

    def guard(self, condition: str, words: str) -> None:
        self.guards.append((condition, f"{self.origin.source}: {words}"))


def _widest(number: Tensor | float) -> torch.dtype | None:
    return torch.float64 if isinstance(number, float) else None
