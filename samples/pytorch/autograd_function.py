"""Exports a torch.autograd.Function together with its hand-written backward, and checks it.

An ordinary export keeps only the forward pass. Here the Function becomes one node of a custom
domain, and its two halves are exported as graphs of their own: the op and its partner. The saved
file needs no Python, so `flatgrad check checked.fg -i inputs.npz` finds the same fault.
"""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import flatgrad


class Mish(torch.autograd.Function):
    """x * tanh(softplus(x)). Its backward forgets the slope of softplus, sigmoid(x)."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x * torch.tanh(torch.nn.functional.softplus(x))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        gate = torch.tanh(torch.nn.functional.softplus(x))
        return upstream * (gate + x * (1 - gate * gate))

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("sample::Mish", x).setType(x.type())


class MendedMish(Mish):
    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        gate = torch.tanh(torch.nn.functional.softplus(x))
        return upstream * (gate + x * (1 - gate * gate) * torch.sigmoid(x))


class Context:
    """Stands in for autograd's, while forward and backward are traced as plain functions."""

    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        self.saved_tensors = tensors


class Calling(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


def export(module: torch.nn.Module, **examples: torch.Tensor) -> flatgrad.Model:
    file = io.BytesIO()
    torch.onnx.export(module, (*examples.values(),), file, input_names=[*examples], dynamo=False)
    return flatgrad.load(file.getvalue())


def export_with_backward(function: Any, x: torch.Tensor) -> flatgrad.Model:
    def backward(x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
        context = Context()
        function.forward(context, x)
        return function.backward(context, upstream)

    layers = [torch.nn.Linear(4, 8), Calling(function.apply), torch.nn.Linear(8, 2)]
    hidden = torch.zeros(3, 8)
    op = export(Calling(lambda x: function.forward(Context(), x)), x=hidden)
    partner = export(Calling(backward), x=hidden, upstream=hidden.clone())
    model = export(torch.nn.Sequential(*layers), x=x)
    return model.with_function("sample::Mish", op).with_function("sample::Mish_bp", partner)


torch.manual_seed(0)
inputs = {"x": torch.randn(3, 4)}
faulty = export_with_backward(Mish, inputs["x"])
report = faulty.check(inputs)
print(report)
assert [(fault["op"], fault["kind"]) for fault in report.faults] == [
    ("sample::Mish", "wrong_gradient")
]
assert not export_with_backward(MendedMish, inputs["x"]).check(inputs).faults

if len(sys.argv) > 1:
    faulty.save(Path(sys.argv[1], "checked.fg"))
    flatgrad.save_arrays(inputs, Path(sys.argv[1], "inputs.npz"))
