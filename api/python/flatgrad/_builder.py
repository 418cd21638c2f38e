"""Building a model from ops."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from flatgrad import _native, _options
from flatgrad._arguments import dtype_name
from flatgrad._model import Model


class Builder:
    """Builds a model from the ops that `flatgrad ops` lists.

    Values go by name, and may be used before they are defined. Each method that defines one value
    returns its name. `build` reports the first mistake; ops are checked when they are first needed.
    """

    __slots__ = ("_builder",)

    def __init__(self) -> None:
        self._builder = _native.Builder()

    def input(
        self, name: str, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None
    ) -> str:
        """The dtype defaults to float32, and -1 is any size. With no shape, it takes anything."""
        if shape is not None:
            return self._builder.input(
                name, dtype_name("float32" if dtype is None else dtype), shape
            )
        if dtype is not None:
            raise ValueError("an input with a dtype needs a shape too.")
        return self._builder.untyped_input(name)

    def constant(self, name: str, values: Any) -> str:
        return self._builder.constant(name, values)

    def parameter(self, name: str, values: Any) -> str:
        return self._builder.parameter(name, values)

    def new_parameter(
        self, name: str, shape: Sequence[int], initializer: str, dtype: DTypeLike = "float32"
    ) -> str:
        """Starts as zeros, ones, uniform, glorot_uniform, he_uniform or normal."""
        return self._builder.new_parameter(name, dtype_name(dtype), shape, initializer)

    def apply(self, op: str, /, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Adds a node with one output, which gets a fresh name if none is given."""
        return self._builder.apply(op, inputs, attributes, name)

    def node(
        self, op: str, inputs: Sequence[str], outputs: Sequence[str], /, **attributes: Any
    ) -> None:
        """An empty name leaves an optional input or output out."""
        self._builder.node(op, inputs, outputs, attributes)

    def output(self, name: str) -> None:
        self._builder.output(name)

    def loss(self, name: str) -> None:
        self._builder.loss(name)

    def build(self, **options: typing.Unpack[_options.LoadOptions]) -> Model:
        return Model(self._builder.build(options))
