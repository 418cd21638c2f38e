"""flatgrad.torch.check: records a module's two passes, and hands them to the debugger."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flatgrad import _recorded
from flatgrad._arguments import Path
from flatgrad._recorded import NO_ARRAY, Flat
from flatgrad._results import CheckReport
from flatgrad.torch._arguments import named_inputs, named_outputs
from flatgrad.torch._backward import BackwardPass, Gradient, Verdicts
from flatgrad.torch._memory import Value
from flatgrad.torch._steps import Custom, Escape, Op, Overwritten, Step
from flatgrad.torch._tape import Tape
from flatgrad.torch._tensors import (
    as_real,
    dtype_name,
    from_array,
    is_plain,
    replaced,
    summarise,
)

_FLATS = {
    "aten::relu": Flat.AT_ZERO,
    "aten::sigmoid": Flat.NEAR_ZERO_AND_ONE,
    "aten::tanh": Flat.NEAR_MINUS_ONE_AND_ONE,
}


def check(
    module: Callable[..., Any],
    /,
    *inputs: Any,
    loss: str | Callable[[Any], Tensor] | None = None,
    report: Path | None = None,
    **keyword_inputs: Any,
) -> CheckReport:
    """Runs a module, or any function, forward and backward, and names the lines that are wrong.

    The gradients are PyTorch's own. They are those of `loss`, which is an output's name or a
    function of the module's result. By default that is the output "loss", or else all outputs.
    `report` saves a page that draws the graph. The module is left as it was.
    """
    with Tape() as tape:
        if isinstance(module, nn.Module):
            tape.add_module(module)
        named = dict(named_inputs(module, inputs, keyword_inputs))
        wants_inputs = _wants_inputs(module, named)
        leaves = {id(x): _leaf_for(x, wants_inputs) for x in named.values()}
        given = [tape.add_input(name, leaves[id(x)]) for name, x in named.items()]

        def run() -> Any:
            # The module may write into a tensor that was no leaf of autograd's.
            copies = {
                id(x): x if leaves[id(x)] is x else leaves[id(x)].clone() for x in named.values()
            }
            args, kwargs = replaced(
                (inputs, keyword_inputs), Tensor, lambda x: copies.get(id(x), x)
            )
            result = module(*args, **kwargs)
            return {"loss": loss(result)} if callable(loss) else result

        ends = _choose_ends(tape, tape.record(run), loss)
        recording = _Recording(tape, ends, given, wants_inputs)
        title = getattr(module, "__name__", type(module).__name__)
        return recording.check(title, b"" if report is None else os.fsencode(report))


def _wants_inputs(module: Callable[..., Any], inputs: dict[str, Tensor]) -> bool:
    """Whether the gradients are to be those of all float inputs."""
    trains = isinstance(module, nn.Module) and any(p.requires_grad for p in module.parameters())
    return not trains and not any(x.requires_grad for x in inputs.values())


def _leaf_for(tensor: Tensor, wants_all: bool) -> Tensor:
    """No gradient goes on into a graph that the input came from."""
    if tensor.grad_fn is not None or (wants_all and tensor.is_floating_point()):
        return tensor.detach().clone().requires_grad_()
    return tensor.clone() if tensor.is_inference() else tensor


def _choose_ends(tape: Tape, result: Any, loss: object) -> dict[str, tuple[Tensor, Value]]:
    outputs = {
        name: (tensor, tape.value_of(tensor))
        for name, tensor in named_outputs(result).items()
        if tensor.is_floating_point() or tensor.is_complex()
    }
    if not outputs:
        raise ValueError(
            f"the result is {type(result).__name__}, with no tensor of floats to differentiate. "
            "Give a function of it as `loss`."
        )
    chosen = loss if isinstance(loss, str) else "loss"
    if isinstance(loss, str) and loss not in outputs:
        raise ValueError(f'no output of floats is named "{loss}". There are {", ".join(outputs)}.')
    return {chosen: outputs[chosen]} if chosen in outputs else outputs


def _upstream_for(end: Tensor, generator: torch.Generator) -> Tensor:
    """Not ones, since the sum of a softmax or of a norm's outputs has no gradient."""
    if end.numel() == 1:
        return torch.ones_like(end)
    return torch.randn(end.shape, generator=generator, device="cpu").to(end)


class _Recording(_recorded.RecordedRun):
    """A tape and its backward pass, as the debugger's records."""

    def __init__(
        self,
        tape: Tape,
        ends: dict[str, tuple[Tensor, Value]],
        given: list[Value],
        wants_inputs: bool,
    ) -> None:
        super().__init__()
        self._sources: list[Value | Gradient | Tensor] = []  # By array.
        self._ids: dict[Value | Gradient, int] = {}
        self._steps: list[Step] = []  # By call.
        self._names: Counter[str] = Counter()
        self._labels = {value: name for name, (_, value) in reversed(ends.items())}
        wrt = self._choose_wrt(tape, given if wants_inputs else [])
        values = [value for _, value in ends.values()]
        needed = tape.behind(values)
        escapes = self._escapes_of(tape, {value for _, value in wrt} - needed)
        needed |= tape.behind([value for step in escapes for value in step.inputs])
        steps = [
            step for step in tape.steps if step in escapes or not needed.isdisjoint(step.outputs)
        ]

        # From the last to the first, in which order overwritten values are quick to read.
        made = [value for step in steps for value in step.outputs]
        self._summaries = {value: summarise(as_real(value.read())) for value in reversed(made)}
        is_finite = not any(self._summary_of(value).non_finite for value in values)
        self._backward = BackwardPass(tape, steps, keeps_bad=is_finite)
        generator = torch.Generator().manual_seed(0)
        seeds = {
            v: (y, v, _upstream_for(y, generator)) for y, v in ends.values() if y.requires_grad
        }
        self._backward.run(list(seeds.values()), wrt)

        for _, value in tape.leaves:
            self._add_hook(value)
        for step in steps:
            self._add_call(step)
        self.inputs = [self._id_of(value) for value in dict.fromkeys(given)]
        self.ends += [self._id_of(self._as_read(value)) for value in dict.fromkeys(values)]
        self.wrt = [self._id_of(value) for _, value in wrt]
        self._add_gradients()

    def _choose_wrt(self, tape: Tape, guessed: list[Value]) -> list[tuple[Tensor, Value]]:
        """Also names the leaves. The `guessed` inputs count only if there are no parameters."""
        for tensor in tape.parameters:
            if tensor.requires_grad and is_plain(tensor):
                tape.value_of(tensor)
        for tensor, value in tape.leaves:
            value.name = value.name or tape.names.get(id(tensor), ["constant"])[0]
        wrt = [
            (x, value) for x, value in tape.leaves if x.requires_grad and x.is_leaf and value.edge
        ]
        return [(x, value) for x, value in wrt if value not in guessed] or wrt

    @staticmethod
    def _escapes_of(tape: Tape, lost: set[Value]) -> set[Step]:
        """The last step at which each of these leaves leaves PyTorch. It stands for a cut."""
        reach: dict[Value, frozenset[Value]] = {value: frozenset([value]) for value in lost}
        last: dict[Value, Step] = {}
        for step in tape.steps if lost else ():
            leaves = frozenset().union(*(reach.get(value, ()) for value in step.inputs))
            if isinstance(step, Escape) and not isinstance(step.result, int):
                last |= dict.fromkeys(leaves, step)
            reach |= dict.fromkeys(step.outputs, leaves)
        return set(last.values())

    def _summary_of(self, value: Value) -> _recorded.Summary:
        if value not in self._summaries:
            self._summaries[value] = summarise(as_real(value.read()))
        return self._summaries[value]

    def _as_read(self, value: Value) -> Value:
        """What its readers get: a hook stands between it and all of them."""
        hook = self._backward.hooked.get(value)
        return value if hook is None else hook.outputs[0]

    def _add_array(
        self, source: Value | Gradient | Tensor, name: str, like: Tensor, summary: _recorded.Summary
    ) -> int:
        real = as_real(like)
        self.arrays.append(
            _recorded.Array(name, dtype_name(real.dtype), tuple(real.shape), summary)
        )
        self._sources.append(source)
        return len(self._sources) - 1

    def _id_of(self, value: Value, name: str = "") -> int:
        if value not in self._ids:
            name = value.name or self._labels.get(value, name)
            self._ids[value] = self._add_array(value, name, value.alias, self._summary_of(value))
        return self._ids[value]

    def _id_of_gradient(self, gradient: Gradient | None) -> int:
        if gradient is None:
            return NO_ARRAY
        if gradient not in self._ids:
            of = self._id_of(gradient.of)
            self._ids[gradient] = self._add_array(gradient, "", gradient.of.alias, gradient.summary)
            self.arrays[-1].gradient_of = of
        return self._ids[gradient]

    def _carries(self, step: Step) -> list[bool]:
        """A step cuts off an input that has an edge, unless its node leads there."""
        if step.op == "hook" or isinstance(step, Overwritten):
            return [True, False][: len(step.inputs)]
        reached = self._backward.reached.get(step, ())
        given = len(step.inputs) if not isinstance(step, Custom) else step.given
        return [
            index in reached or (edge is None and index < given and not isinstance(step, Escape))
            for index, edge in enumerate(step.edges)
        ]

    def _add_hook(self, value: Value) -> None:
        if value in self._backward.hooked:
            self._add_call(self._backward.hooked[value])

    def _add_call(self, step: Step) -> None:
        name = "/".join(filter(None, (step.origin.module, step.op.rpartition(":")[2])))
        self._names[name] += 1
        name += f"#{self._names[name]}" if self._names[name] > 1 else ""
        inputs = [self._id_of(x if step.op == "hook" else self._as_read(x)) for x in step.inputs]
        outputs = [self._id_of(y, f"{name}:{n}" if n else name) for n, y in enumerate(step.outputs)]
        if isinstance(step, Escape):
            outputs = [
                self._add_array(torch.tensor(True), name, torch.tensor(True), _recorded.Summary())
            ]
            self.ends += outputs
        verdicts = self._backward.verdicts.get(step, Verdicts())
        flat = _FLATS.get(step.op.rstrip("_"), Flat.UNSTATED)
        self.calls.append(
            _recorded.Call(
                name,
                step.op,
                verdicts.blame or step.origin,
                inputs,
                outputs,
                self._carries(step),
                flat,
                _writes_infinity(step),
                verdicts.is_judged,
                verdicts.right,
                verdicts.departures,
            )
        )
        self._steps.append(step)
        for value in step.outputs:
            self._add_hook(value)

    def _add_gradients(self) -> None:
        backward = self._backward
        numbers = {step: number for number, step in enumerate(self._steps)}
        for step, is_sum, *sides in backward.partners:
            inputs, outputs = ([self._id_of_gradient(each) for each in side] for side in sides)
            self.backward.append(_recorded.Backward(numbers[step], is_sum, inputs, outputs))
        for value, number in list(self._ids.items()):
            if isinstance(value, Value):
                owner = value if value.edge is None else backward.owners[value.edge]
                self.arrays[number].gradient = self._id_of_gradient(backward.totals.get(owner))
        self.is_whole = backward.is_whole

    def fetch(self, array: int) -> Tensor:
        source = self._sources[array]
        if isinstance(source, Gradient):
            if source.tensor is None:
                raise RuntimeError("the debugger asked for a gradient that was not kept.")
            return as_real(source.tensor).cpu()
        return as_real(source.read() if isinstance(source, Value) else source).cpu()

    def run(self, call: int, wanted: list[bool], operands: list[Any]) -> list[Tensor | None]:
        step = self._steps[call]
        values = step.inputs + (step.outputs if wanted else [])
        tensors = [
            None if array is None else _like(from_array(array), value.alias)
            for array, value in zip(operands, values, strict=True)
        ]
        count = len(step.inputs)
        results: Sequence[Tensor | None]
        if wanted:
            found = step.differentiate(tensors[:count], tensors[count:], wanted)[1]
            results = [
                torch.zeros_like(x) if is_wanted and gradient is None else gradient
                for x, gradient, is_wanted in zip(tensors, found, wanted, strict=False)
            ]
        else:
            with torch.no_grad():
                results = step.run(tensors)
        return [None if result is None else as_real(result).cpu() for result in results]


def _writes_infinity(step: Step) -> bool:
    args, kwargs = step.arguments if isinstance(step, Op) else ((), {})
    return any(isinstance(x, float) and math.isinf(x) for x in (*args, *kwargs.values()))


def _like(tensor: Tensor, original: Tensor) -> Tensor:
    """Undoes `as_real`, but leaves it as wide as the debugger has made it."""
    tensor = torch.view_as_complex(tensor) if original.is_complex() else tensor
    return tensor.to(original.device)
