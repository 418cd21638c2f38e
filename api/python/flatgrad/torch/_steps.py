"""The steps of a recorded forward pass. Each is a pure function, and can be run again."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flatgrad._recorded import Origin
from flatgrad.torch._memory import Edge, Geometry, Value
from flatgrad.torch._state import RandomState
from flatgrad.torch._tensors import replaced, tensors_in

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


@dataclass(frozen=True)
class Operand:
    """Holds the place of one among a step's arguments."""

    index: int


def laid_out(tensor: Tensor, like: Geometry) -> Tensor:
    """A copy with the strides of another, from the start of its storage."""
    strides, device = like.strides, tensor.device
    return torch.empty_strided(like.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)


def window(whole: Tensor, of: Geometry, part: Geometry) -> Tensor:
    """The view that lies in a result of `laid_out` as `part` does in `of`."""
    return whole.as_strided(part.shape, part.strides, part.offset - of.offset)


@dataclass(eq=False, kw_only=True)
class Step:
    op: str
    origin: Origin
    inputs: list[Value] = field(default_factory=list)
    edges: list[Edge | None] = field(default_factory=list)  # Of the inputs, as the step saw them.
    outputs: list[Value] = field(default_factory=list)
    is_tracked: bool = True  # Or else autograd was off.

    @property
    def is_users(self) -> bool:
        """Whether its backward is not PyTorch's own."""
        return isinstance(self, Custom) or (
            isinstance(self, Op) and self.function.namespace != "aten"
        )

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """It leaves the operands as they are."""
        return [operands[0].clone()]

    def differentiate(
        self, operands: Sequence[Tensor], upstreams: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """Gives the results, and the wanted gradients as PyTorch finds them for this step alone."""
        leaves = [x.detach().requires_grad_(w) for x, w in zip(operands, wanted, strict=True)]
        with torch.enable_grad():
            results = self.run(leaves)
        pairs = zip(results, upstreams, strict=True)
        seeds = [(y, u.to(y.dtype)) for y, u in pairs if u is not None and y.requires_grad]
        sources = [x for x in leaves if x.requires_grad]
        found = [None] * len(sources)
        if seeds and sources:
            ends, starts = zip(*seeds, strict=True)
            found = torch.autograd.grad(ends, sources, starts, allow_unused=True)
        each = iter(found)
        return [y.detach() for y in results], [next(each) if w else None for w in wanted]


@dataclass(eq=False, kw_only=True)
class Called(Step):
    arguments: Any = ()  # The positional and the keyword ones, with an Operand for each tensor.
    random: RandomState | None = None

    def arguments_for(self, operands: Sequence[Any]) -> Any:
        return replaced(self.arguments, Operand, lambda operand: operands[operand.index])

    def randomness(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.random is None else self.random.again()


@dataclass(eq=False, kw_only=True)
class Op(Called):
    """One of the dispatcher's ops. Its outputs are its results, and then all else it writes."""

    function: Any
    written: list[int] = field(default_factory=list)  # Operands.
    # If it writes into a view, then as in autograd that operand and the output are the view's base.
    view: Geometry | None = None

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        given = list(operands)
        for index in self.written:
            given[index] = laid_out(given[index], self.inputs[index].geometry)
        copies = [given[index] for index in self.written]
        if self.view is not None:
            given[self.written[0]] = window(
                copies[0], self.inputs[self.written[0]].geometry, self.view
            )
        elif torch.Tag.inplace_view in self.function.tags:
            given[0] = given[0].clone()
        args, kwargs = self.arguments_for(given)
        # A copy of an operand may have strides that allow no view.
        function = torch.reshape if self.function in _RESHAPES else self.function
        with self.randomness(), torch._C._DisableAutocast():
            results = tensors_in(function(*args, **kwargs))
        if self.view is not None:
            return copies
        return results + [copy for copy in copies if all(copy is not y for y in results)]


@dataclass(eq=False, kw_only=True)
class Custom(Called):
    """An autograd.Function. Its last inputs are those that it reads without being given them."""

    function: Any
    autocast: dict[str, Any]
    given: int = 0  # How many inputs are among its arguments.
    captured: list[Tensor] = field(default_factory=list)  # The others.

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return tensors_in(self.call(operands))

    def call(self, operands: Sequence[Tensor]) -> Any:
        args, kwargs = self.arguments_for([x.clone() for x in operands])
        with self.randomness(), torch.autocast(**self.autocast):
            return self.function.apply(*args, **kwargs)


@dataclass(eq=False, kw_only=True)
class Window(Step):
    """A view, as it is after a write to its base."""

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        base = self.inputs[0].geometry
        return [window(laid_out(operands[0], base), base, self.outputs[0].geometry)]


@dataclass(eq=False, kw_only=True)
class Overwritten(Step):
    """A tensor after a write that autograd has not seen, and so with its former gradient.

    The second input, if it has one, is the result of that write.
    """

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        if len(operands) > 1 and operands[1].shape == operands[0].shape:
            return [operands[1].clone()]
        return [self.outputs[0].read()]


@dataclass(eq=False, kw_only=True)
class Escape(Step):
    """Elements that leave PyTorch, as numbers or for NumPy. It has no output."""

    result: Any = None


@dataclass(eq=False)
class Hook:
    """A tensor's hook. If it has changed the gradient, it has that from before."""

    value: Value
    function: Any
    origin: Origin
    before: Tensor | None = None

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        before = None if gradient is None else gradient.detach().to_dense().clone()
        result = self.function(gradient)
        after = gradient if result is None else result
        if before is not None and isinstance(after, Tensor) and after.shape == before.shape:
            same = torch.isclose(after.to_dense().to(before), before, 0, 0, equal_nan=True).all()
            self.before = None if same else before
        return result
