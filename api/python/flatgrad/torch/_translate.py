"""Writes a tape as flatgrad's nodes.

What follows from constants alone is stored as it was recorded. Any other op has a rule, or else
PyTorch's own decomposition of it is recorded and written in its place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from flatgrad.torch import _element_rules, _layer_rules, _shape_rules  # noqa: F401 (they add rules)
from flatgrad.torch._memory import Geometry, Value
from flatgrad.torch._nodes import RULES, Nodes, NoRuleError, Ref, need
from flatgrad.torch._places import refusal
from flatgrad.torch._steps import Custom, Escape, Op, Overwritten, Step, Window
from flatgrad.torch._tape import Tape
from flatgrad.torch._tensors import tensors_in

_MAX_DECOMPOSITIONS = 8  # One inside another.
# Decompositions also use a few of PyTorch's primitives, whose namesakes in ATen may differ.
_PRIMITIVES = {"prims::broadcast_in_dim", "prims::convert_element_type", "prims::view_of"}


def _name_of(function: Any) -> str:
    return (
        function._opname if function._opname.endswith("__") else function._opname.removesuffix("_")
    )


def _decomposition_of(function: Any) -> Callable[..., Any] | None:
    """That of an op in place may be written with the op itself, so the pure one's comes first."""
    packet = getattr(torch.ops.aten, _name_of(function), None)
    pure = getattr(packet, function._overloadname, None) if function.namespace == "aten" else None
    for each in (pure, function):
        found = decomposition_table.get(each)
        if found is not None:
            return found
    return pure if pure is not function else None


def guarded(g: Nodes, output: str) -> str:
    """The output, once all that the graph takes for granted has been found to hold."""
    for condition, message in g.guards:
        output = g("assert", condition, output, message=message)
    return output


class Translation:
    def __init__(
        self,
        tape: Tape,
        nodes: Nodes,
        on_custom: Callable[[Custom, list[str]], Sequence[str]] | None = None,
        *,
        has_cuts: bool = True,
        depth: int = 0,
    ) -> None:
        """Without `has_cuts`, detach and no_grad mean nothing, as in the body of a Function."""
        self.names: dict[Value, str] = {}  # Of the values that are not constants.
        self.steady: set[Value] = set()  # Those among them that follow from buffers alone.
        self.on_value: Callable[[Value], None] = lambda _: None
        self._tape, self._g, self._on_custom = tape, nodes, on_custom
        self._has_cuts, self._depth = has_cuts, depth
        self._constants: dict[Value, str] = {}
        self._needed: set[Value] = set()

    def name_of(self, value: Value) -> str:
        if value in self.names:
            return self.names[value]
        if value not in self._constants:
            self._constants[value] = self._g.constant(value.read())
        return self._constants[value]

    def write(self, ends: Sequence[Value], steps: Sequence[Step] | None = None) -> list[str]:
        steps = self._tape.steps if steps is None else steps
        escaped = [x for step in steps if isinstance(step, Escape) for x in step.inputs]
        self._needed = self._tape.behind([*ends, *escaped])
        owners = self._tape.owners()
        for step in steps:
            if not isinstance(step, Escape) and self._needed.isdisjoint(step.outputs):
                continue
            if self._is_constant(step):
                continue
            self._g.start(step.origin, [value.geometry for value in step.outputs])
            for value, name in zip(step.outputs, self._write_step(step), strict=False):
                # Autograd hands out a saved result as a detached copy with the original's edge.
                is_saved = (
                    step.op == "aten::detach" and value.edge and owners[value.edge] is not value
                )
                self.names[value] = (
                    self.name_of(owners[value.edge]) if is_saved and value.edge else name
                )
                self.on_value(value)
            if all(x in self.steady or x not in self.names for x in step.inputs):
                self.steady.update(step.outputs)
        return [self.name_of(value) for value in ends]

    def _is_constant(self, step: Step) -> bool:
        is_fresh = isinstance(step, Op) and (step.random is not None or "empty" in step.op)
        is_custom = isinstance(step, Custom)
        return not (is_fresh or is_custom or any(value in self.names for value in step.inputs))

    def _ref(self, value: Value) -> Ref:
        return Ref(self.name_of(value), value.geometry, value)

    def _write_step(self, step: Step) -> Sequence[str]:
        g = self._g
        for value in (*step.inputs, *step.outputs):
            if value.alias.is_complex():
                raise refusal(
                    step.origin, f"{step.op} has complex numbers, which cannot be loaded."
                )
        if isinstance(step, Escape):
            self._write_guard(step)
            return []
        try:
            if isinstance(step, Overwritten):
                return [self._write_overwritten(step)]
            if isinstance(step, Window):
                names = [_shape_rules.part_of(g, self._ref(step.inputs[0]), g.out)]
            elif isinstance(step, Custom) and self._on_custom is not None:
                names = list(self._on_custom(step, [self.name_of(x) for x in step.inputs]))
            elif step.op.rstrip("_") == "aten::detach":
                return [self._cut(self.name_of(step.inputs[0]), step.outputs[0])]
            else:
                assert isinstance(step, Op)
                names = self._write_op(step)
        except NoRuleError:
            raise refusal(step.origin, f"flatgrad has no op for this use of {step.op}.") from None
        return names if step.is_tracked else list(map(self._cut, names, step.outputs))

    def _cut(self, name: str, value: Value) -> str:
        has_gradient = self._has_cuts and value.alias.is_floating_point()
        return self._g("stop_gradient", name) if has_gradient else name

    def _write_overwritten(self, step: Overwritten) -> str:
        """It has the new elements, and passes its gradient to the old ones."""
        g, (before, *written) = self._g, step.inputs
        if not written:
            raise NoRuleError
        old = self._ref(before)
        if written[0].geometry == g.out:
            new = self.name_of(written[0])
        elif len(before.memory.writes[before.version : written[0].version]) == 1:
            new = _shape_rules.with_part(g, old, written[0].geometry, self.name_of(written[0]))
        else:
            raise NoRuleError
        if not self._has_cuts or not old.dtype.is_floating_point:
            return new
        nothing = g(
            "where", g("isfinite", old), g("subtract", old, g("stop_gradient", old)), g.cast(0)
        )
        return g("add", g("stop_gradient", new), nothing)

    def _write_guard(self, step: Escape) -> None:
        """Python went one way with these elements, so the graph holds only for the same ones."""
        g, varying = self._g, [value for value in step.inputs if value in self.names]
        if step.op == "aten::equal":
            operands = [self.name_of(value) for value in step.inputs]
            is_fixed = step.inputs[0].alias.shape != step.inputs[1].alias.shape
            pairs = [] if is_fixed else [(g("reduce_all", g("equals", *operands)), step.result)]
        elif any(x.alias.is_floating_point() and x not in self.steady for x in varying):
            words = (
                "a tensor of floats leaves PyTorch here, so what is made of it cannot be loaded. "
                "Keep it a tensor, or leave this line out."
            )
            raise refusal(step.origin, words)
        else:
            pairs = [(self.name_of(value), value.read()) for value in varying]
        for name, seen in pairs:
            words = "Python read a value here when the model was loaded, and it has changed"
            g.guard(g("equals", name, g.constant(seen)), words)

    def _write_op(self, step: Op) -> list[str]:
        g, refs = self._g, [self._ref(value) for value in step.inputs]
        if step.view is None:
            return self._write_call(step, refs)
        target, whole = step.written[0], refs[step.written[0]]
        refs[target] = Ref(_shape_rules.part_of(g, whole, step.view), step.view, whole.value)
        g.outputs = [step.view]
        return [_shape_rules.with_part(g, whole, step.view, self._write_call(step, refs)[0])]

    def _write_call(self, step: Op, refs: list[Ref]) -> list[str]:
        args, kwargs = step.arguments_for(refs)
        need(not refs or not tensors_in(step.arguments))  # No operand is sparse.
        bound = {}
        for index, argument in enumerate(step.function._schema.arguments):
            if not argument.is_out:
                given = kwargs.get(argument.name, argument.default_value)
                bound[argument.name] = args[index] if index < len(args) else given
        first, *_ = bound
        is_known = step.function.namespace == "aten" or step.op in _PRIMITIVES
        if is_known and (rule := RULES.get(_name_of(step.function))):
            with contextlib.suppress(NoRuleError):
                made = rule(self._g, bound.pop(first), **bound)
                names = [made] if isinstance(made, str) else list(made)
                if "batch_norm" in step.op and step.written:  # The node tracks its statistics.
                    unnamed = len(step.outputs) - len(names) - len(step.written)
                    return names + [""] * unnamed + [refs[index].name for index in step.written]
                if self._needed.isdisjoint(step.outputs[len(names) :]):
                    return names
        return self._decompose(step, refs)

    def _decompose(self, step: Op, refs: list[Ref]) -> list[str]:
        decomposition = _decomposition_of(step.function)
        if decomposition is None or self._depth == _MAX_DECOMPOSITIONS:
            raise NoRuleError
        g, geometries = self._g, self._g.outputs
        with Tape(step.origin) as tape:
            inner = Translation(tape, g, has_cuts=False, depth=self._depth + 1)
            tensors = [ref.read().clone() for ref in refs]
            for ref, tensor in zip(refs, tensors, strict=True):
                if ref.value in self.names:
                    inner.names[tape.value_of(tensor)] = ref.name
            args, kwargs = step.arguments_for(tensors)
            kwargs = {name: each for name, each in kwargs.items() if name != "out"}
            try:
                results = tensors_in(tape.record(lambda: decomposition(*args, **kwargs)))
                wanted = [
                    y
                    for y, value in zip(results, step.outputs, strict=False)
                    if value in self._needed
                ]
                if not results or (
                    len(results) < len(step.outputs) and step.outputs[-1] in self._needed
                ):
                    raise NoRuleError
                names = dict(
                    zip(
                        map(id, wanted),
                        inner.write([tape.value_of(y) for y in wanted]),
                        strict=True,
                    )
                )
            except (NotImplementedError, RuntimeError, AssertionError):
                raise NoRuleError from None
            g.start(step.origin, geometries)
            return [
                g.cast(Ref(names[id(y)], Geometry.of(y), tape.value_of(y)), geometry.dtype)
                if id(y) in names
                else ""
                for y, geometry in zip(results, geometries, strict=False)
            ]
