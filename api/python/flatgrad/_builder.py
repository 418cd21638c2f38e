"""Building a model from ops."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flatgrad import _native, _options
from flatgrad._arguments import dtype_name
from flatgrad._model import Model


class Value(str):
    """The name of a value in a `Builder`, on which `+ - * / @ **` and `abs` add nodes.

    The other operand is a value, a name, a number or an array. With a string that names no value,
    `+` joins the two as text, as in `w + ".grad"`.
    """

    __slots__ = ("_builder",)
    __array_ufunc__ = None  # So that an array on the left leaves the work to this.
    _builder: Builder

    def __new__(cls, name: str, builder: Builder) -> Value:
        value = super().__new__(cls, name)
        value._builder = builder
        return value

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def _operand(self, other: Any) -> str:
        """A Python float takes this value's precision, as it does in NumPy and PyTorch."""
        builder = self._builder
        if type(other) is not float:
            return builder._name_of(other)
        return builder.apply("cast_like", builder._name_of(other), builder.apply("as_float", self))

    def _joins(self, other: object) -> bool:
        return type(other) is str and other not in self._builder

    def __add__(self, other: Any) -> Value:
        if self._joins(other):
            return typing.cast("Value", str(self) + other)
        return self._builder.apply("add", self, self._operand(other))

    def __radd__(self, other: Any) -> Value:
        if self._joins(other):
            return typing.cast("Value", other + str(self))
        return self._builder.apply("add", self._operand(other), self)

    def __sub__(self, other: Any) -> Value:
        return self._builder.apply("subtract", self, self._operand(other))

    def __rsub__(self, other: Any) -> Value:
        return self._builder.apply("subtract", self._operand(other), self)

    def __mul__(self, other: Any) -> Value:
        return self._builder.apply("multiply", self, self._operand(other))

    def __rmul__(self, other: Any) -> Value:
        return self * other

    def __truediv__(self, other: Any) -> Value:
        dividend = self._builder.apply("as_float", self)
        return self._builder.apply("divide", dividend, self._operand(other))

    def __rtruediv__(self, other: Any) -> Value:
        divisor = self._builder.apply("as_float", self)
        return self._builder.apply("divide", self._operand(other), divisor)

    def __matmul__(self, other: Any) -> Value:
        return self._builder.apply("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return self._builder.apply("matmul", other, self)

    def __pow__(self, other: Any) -> Value:
        if isinstance(other, int | float) and other == 2:
            return self._builder.apply("square", self)
        return self._builder.apply("pow", self, self._operand(other))

    def __rpow__(self, other: Any) -> Value:
        return self._builder.apply("pow", self._operand(other), self)

    def __neg__(self) -> Value:
        return self._builder.apply("neg", self)

    def __abs__(self) -> Value:
        return self._builder.apply("abs", self)

    def sum(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Value:
        """Over all axes, unless some are given."""
        return self._builder.apply("reduce_sum", self, axes=axis, keep_dims=keepdims)

    def mean(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Value:
        """Over all axes, unless some are given."""
        floats = self._builder.apply("as_float", self)
        return self._builder.apply("reduce_mean", floats, axes=axis, keep_dims=keepdims)


class Builder:
    """Builds a model from the ops that `flatgrad ops` lists, or adds to a `model`.

    Values go by name, and may be used before they are defined. Each method that defines one value
    returns its name, as a `Value`, and `builder["y"]` gives that of any other. `build` reports the
    first mistake; ops are checked when they are first needed.
    """

    __slots__ = ("_builder", "_constants")

    def __init__(self, model: Model | None = None) -> None:
        if not isinstance(model, Model | None):
            raise TypeError(f"a Builder starts from a Model, not from {type(model).__name__}.")
        self._builder = _native.Builder() if model is None else _native.Builder(model._model)
        self._constants = 0

    def __contains__(self, name: str) -> bool:
        return self._builder.has(name)

    def __getitem__(self, name: str) -> Value:
        return Value(name, self)

    def _name_of(self, operand: Any) -> str:
        """Anything but a name becomes a constant."""
        if isinstance(operand, str):
            return operand
        while (name := f"constant#{self._constants}") in self:
            self._constants += 1
        return self.constant(name, np.asarray(operand) if np.isscalar(operand) else operand)

    def input(
        self, name: str, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None
    ) -> Value:
        """The dtype defaults to float32, and -1 is any size. With no shape, it takes anything."""
        if shape is not None:
            type_name = dtype_name("float32" if dtype is None else dtype)
            return self[self._builder.input(name, type_name, shape)]
        if dtype is not None:
            raise ValueError("an input with a dtype needs a shape too.")
        return self[self._builder.untyped_input(name)]

    def constant(self, name: str, values: Any) -> Value:
        return self[self._builder.constant(name, values)]

    def parameter(self, name: str, values: Any) -> Value:
        return self[self._builder.parameter(name, values)]

    def new_parameter(
        self, name: str, shape: Sequence[int], initializer: str, dtype: DTypeLike = "float32"
    ) -> Value:
        """Starts as zeros, ones, uniform, glorot_uniform, he_uniform or normal."""
        return self[self._builder.new_parameter(name, dtype_name(dtype), shape, initializer)]

    def apply(self, op: str, /, *inputs: Any, name: str = "", **attributes: Any) -> Value:
        """Adds a node with one output, which gets a fresh name if none is given.

        An input is a name, or else an array that becomes a constant.
        """
        names = [self._name_of(operand) for operand in inputs]
        return self[self._builder.apply(op, names, attributes, name)]

    def node(
        self, op: str, inputs: Sequence[str], outputs: Sequence[str], /, **attributes: Any
    ) -> None:
        """An empty name leaves an optional input or output out."""
        self._builder.node(op, inputs, outputs, attributes)

    def set_origin(self, source: str = "", module: str = "", code: str = "") -> None:
        """Says where the nodes that are added from now on came from, for messages and findings.

        `source` is "FILE:LINE", `module` a path such as "encoder.fc", and `code` that line itself.
        """
        self._builder.set_origin(source, module, code)

    def gradient(self, value: str, wrt: str, *, name: str = "") -> Value:
        """The gradient of the sum of `value` for `wrt`, which a loss may use in its turn."""
        return self[self._builder.gradient(value, wrt, name)]

    def output(self, value: str, *, name: str = "") -> None:
        self._builder.output(self._named(value, name))

    def loss(self, value: str, *, name: str = "") -> None:
        """All losses add up. Training reports each one under its name."""
        self._builder.loss(self._named(value, name))

    def _named(self, value: str, name: str) -> str:
        return self.apply("identity", value, name=name) if name else value

    def build(self, **options: typing.Unpack[_options.LoadOptions]) -> Model:
        return Model(self._builder.build(options))
