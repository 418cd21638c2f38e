"""Each sample's gradients and Jacobians, called from Python beside torch.func.

Both sides get the same module, and return new arrays on each call.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, func, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common.harness import BUILD, Arrays, Bench, Table, median_ms, run, worst_error

run("cmake --build", BUILD, "--target _native")
sys.path.append(str(BUILD / "bindings/python"))
flatgrad = importlib.import_module("flatgrad")

Weights = dict[str, Tensor]
# Its name, our call, and PyTorch's.
Job = tuple[str, Callable[[], Arrays], Callable[[], Weights]]
CLASSES = 10


def perceptron(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in zip(widths, [*widths[1:], CLASSES], strict=True):
        layers += [nn.Linear(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True)
        self.layers, self.head = nn.Sequential(layer(), layer()), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x).mean(1))


def convolutional() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, CLASSES)),
    )


# Each makes a module, and has the shape of a batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "small perceptron": (partial(perceptron, 32, 64, 64), (64, 32)),
    "perceptron": (partial(perceptron, 784, 256, 128), (64, 784)),
    "transformer": (partial(Transformer, 64), (32, 32, 64)),
    "convolutional": (convolutional, (64, 1, 28, 28)),
}


def exported(net: nn.Module, x: Tensor) -> Any:
    torch.onnx.export(net, (x,), "model.onnx", input_names=["x"], output_names=["y"], dynamo=False)
    return flatgrad.load("model.onnx")


def jobs(net: nn.Module, x: Tensor) -> Iterator[Job]:
    model = exported(net, x).with_loss("cross-entropy")
    weights = {name: value.detach() for name, value in net.named_parameters()}
    labels = torch.randint(CLASSES, x.shape[:1])
    batch = {"x": x.numpy(), "labels": labels.numpy()}

    def alone(given: Weights, sample: Tensor) -> Tensor:
        return func.functional_call(net, given, (sample[None],))[0]

    def loss(given: Weights, sample: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(alone(given, sample), label)

    def for_x(transform: Any, *arguments: Any) -> Callable[[], Weights]:
        return lambda: {"x": transform(weights, *arguments)}

    each = func.vmap(func.grad(loss), (None, 0, 0))
    yield (
        f"gradients of {len(x)} samples",
        partial(model.grad, batch, per_sample=True),
        partial(each, weights, x, labels),
    )
    yield (
        f"{len(x)} Jacobians for the input",
        partial(model.jacobian, batch, wrt="x", per_sample=True),
        for_x(func.vmap(func.jacrev(alone, 1), (None, 0)), x),
    )
    few = x[:8]
    model, batch = exported(net, few), {"x": few.numpy()}
    whole = partial(func.functional_call, net)
    yield (
        f"Jacobian of {len(few)} samples for the input",
        partial(model.jacobian, batch, wrt="x"),
        for_x(func.jacrev(whole, 1), few),
    )
    yield (
        f"Jacobian of {len(few)} samples for the weights",
        partial(model.jacobian, batch),
        partial(func.jacrev(whole), weights, few),
    )


def as_in_the_module(got: Arrays, want: Weights, net: nn.Module) -> Arrays:
    """The exporter renames and transposes the matrices of layers that run on sequences."""
    stored = flatgrad.load("model.onnx").parameters
    named = {name: got[name] for name in want if name in got}
    for name, weight in net.named_parameters():
        for other in got.keys() - want.keys():
            if np.array_equal(stored[other].T, weight.detach().numpy()):
                named[name] = got[other].swapaxes(-1, -2)
    return named


def table(bench: Bench) -> Table:
    yield ["Model", "Result", "flatgrad", f"torch.func {torch.__version__}", "Times as fast"]
    for name in bench.picked(MODELS):
        torch.manual_seed(0)
        make, shape = MODELS[name]
        net = make()
        # vmap has no rule for PyTorch's fused attention on the CPU, and would loop over it.
        with sdpa_kernel(SDPBackend.MATH):
            for job, ours, theirs in jobs(net, torch.randn(shape)):
                want = theirs()
                got = as_in_the_module(ours(), want, net)
                error = worst_error(got, {k: v.detach().numpy() for k, v in want.items()}, 1e-3)
                bench.expect(error <= 1e-3, f"{name}: {job} differ from PyTorch's by {error:.1e}")
                del got, want
                # In turns, so that a busy moment of the machine falls on both.
                turns = [
                    [median_ms(f, bench.seconds / 5, 3) for f in (ours, theirs)] for _ in range(5)
                ]
                own, other = np.min(turns, axis=0)
                yield [name, job, f"{own:.2f} ms", f"{other:.2f} ms", f"{other / own:.1f}"]
