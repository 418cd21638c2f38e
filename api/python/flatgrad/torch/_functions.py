"""Loads an autograd.Function as a function of the graph, whose partner is its own backward.

Both are recorded as PyTorch runs them, so they are saved with the model and run without Python.
One that cannot be recorded, as it calls NumPy, becomes a custom op that calls PyTorch.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flatgrad._model import Model
from flatgrad._recorded import Origin
from flatgrad.torch._memory import Value
from flatgrad.torch._nodes import Nodes
from flatgrad.torch._steps import Custom, Hook, Operand
from flatgrad.torch._tape import Tape
from flatgrad.torch._tensors import dtype_name, tensors_in
from flatgrad.torch._translate import Translation, guarded


def step_for_hook(hook: Hook) -> Custom | None:
    """A Function that does the same to the gradient, or None if the hook only looks at it."""
    ones = torch.ones_like(hook.value.alias)
    given, version = hook.function(ones), ones._version
    if (given is None or given is ones) and version == 0:
        return None

    def backward(_: Any, upstream: Tensor) -> Tensor:
        upstream = upstream.clone()
        result = hook.function(upstream)
        return upstream if result is None else result

    members = {"forward": staticmethod(lambda _, x: x.clone()), "backward": staticmethod(backward)}
    return Custom(
        op="hook",
        origin=hook.origin,
        inputs=[hook.value],
        edges=[hook.value.edge],
        outputs=[hook.value],
        arguments=((Operand(0),), {}),
        function=type("Hook", (torch.autograd.Function,), members),
        autocast={"device_type": "cpu", "enabled": False},
        given=1,
    )


class Functions:
    def __init__(
        self, tape: Tape, nodes: Nodes, stored: Callable[[Tensor, Origin], str | None]
    ) -> None:
        """`stored` names a tensor of the module, or refuses one that the run has computed."""
        self._tape, self._g, self._stored = tape, nodes, stored
        self._bindings: list[Callable[[Model], Model]] = []

    def bind(self, model: Model) -> Model:
        for binding in self._bindings:
            model = binding(model)
        return model

    def call(self, step: Custom, inputs: list[str]) -> Sequence[str]:
        name = f"{step.op}::{len(self._bindings) + 1}"
        try:
            inputs += self._add_bodies(name, step)
        except NotImplementedError as error:
            if step.op == "hook" or step.captured:
                raise
            warnings.warn(
                f"{step.op} stays in Python, so the model is slower, and a file of it lacks that "
                f"op. The cause is at {error}",
                stacklevel=2,
            )
            self._bindings.append(functools.partial(_with_python_op, name, step))
        return self._g.several(name, len(step.outputs), *inputs)

    def _add_bodies(self, name: str, step: Custom) -> list[str]:
        """Gives the names of further inputs: the module's tensors that only the backward reads."""
        with Tape(step.origin, opens_functions=True) as tape:
            given = [
                x.read().clone().requires_grad_(x.alias.is_floating_point())
                for x in step.inputs[: step.given]
            ]
            operands = given + step.captured
            values = [tape.value_of(x) for x in operands]
            upstreams = [torch.ones_like(y.alias) for y in step.outputs]
            starts = [tape.value_of(upstream) for upstream in upstreams]
            result = tape.record(lambda: step.call(given))
            results = [tape.value_of(y) for y in tensors_in(result)]
            forward_steps = list(tape.steps)
            gradients = tape.record(lambda: _backward_of(step, result, given, upstreams))
            ends = [tape.value_of(x) for x in gradients]
            more = {
                value: stored
                for tensor, value in tape.leaves
                if value not in values + starts and (stored := self._stored(tensor, step.origin))
            }
            values += more
            bodies = {
                name: self._body(tape, values, results, forward_steps),
                f"{name}_bp": self._body(tape, values + starts, ends, tape.steps, len(values)),
            }
        for each, body in bodies.items():
            self._bindings.append(functools.partial(Model.with_function, name=each, body=body))
        return list(more.values())

    def _body(
        self, tape: Tape, inputs: list[Value], ends: list[Value], steps: Any, count: int = 0
    ) -> Model:
        """It has at least `count` outputs, of which those past the ends are zero gradients."""
        g = Nodes(seed=1000 * len(self._bindings))
        translation = Translation(tape, g, has_cuts=False)
        names = [str(g.builder.input(f"x{index}")) for index in range(len(inputs))]
        translation.names |= dict(zip(inputs, names, strict=True))
        outputs = translation.write(ends, steps)
        outputs += [g("zeros_like", each) for each in names[len(outputs) : count]]
        for output in outputs:
            g.builder.output(g("identity", guarded(g, output)))
        self._g.is_random |= g.is_random
        return g.builder.build()


def _backward_of(
    step: Custom, result: Any, given: list[Tensor], upstreams: list[Tensor]
) -> list[Tensor]:
    """The gradient of each operand, as autograd's engine would make of the backward's results."""
    outputs = result if isinstance(result, tuple) else (result,)
    node = next((y.grad_fn for y in tensors_in(result) if y.grad_fn is not None), None)
    found: dict[int, Tensor] = {}
    with torch.no_grad():
        if node is not None:
            each = (upstream.clone() for upstream in upstreams)
            said = node.apply(*(next(each) if isinstance(y, Tensor) else None for y in outputs))
            for argument, gradient in zip(
                step.arguments[0], said if isinstance(said, tuple) else (said,), strict=False
            ):
                if isinstance(argument, Operand) and gradient is not None:
                    found[argument.index] = gradient
        return [
            found[at].sum_to_size(x.shape).to(x.dtype)
            if at in found and x.requires_grad
            else torch.zeros_like(x)
            for at, x in enumerate(given)
        ]


def _with_python_op(name: str, step: Custom, model: Model) -> Model:
    count = len(step.inputs)

    def tensors(arrays: Sequence[Any], like: Sequence[Value]) -> list[Tensor]:
        return [torch.from_numpy(x).to(y.alias) for x, y in zip(arrays, like, strict=True)]

    def plain(tensor: Tensor) -> Tensor:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu()

    def forward(*arrays: Any) -> tuple[Tensor, ...]:
        return tuple(map(plain, step.run(tensors(arrays, step.inputs))))

    def backward(*arrays: Any) -> tuple[Tensor, ...]:
        given = tensors(arrays, step.inputs + step.outputs)
        wanted = [x.is_floating_point() for x in given[:count]]
        found = step.differentiate(given[:count], given[count:], wanted)[1]
        return tuple(
            plain(torch.zeros_like(x) if g is None else g)
            for x, g in zip(given, found, strict=False)
        )

    types = tuple((dtype_name(y.alias.dtype), tuple(y.alias.shape)) for y in step.outputs)
    return model.with_op(
        name,
        forward,
        backward,
        inputs=count,
        outputs=len(types),
        float64=any(x.alias.dtype == torch.float64 for x in step.inputs),
        infer=lambda *_: types if len(types) > 1 else types[0],
    )
