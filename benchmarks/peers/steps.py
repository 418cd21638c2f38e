"""One step of Adam from Python, on small models, beside PyTorch eager."""

import contextlib
import io
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.common.harness import Arrays, Bench, Table
from benchmarks.common.module import flatgrad

BATCHES = 64


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer, self.head = nn.LSTM(16, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.layer(x)[0])


def perceptron(*sizes: int) -> nn.Module:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


# Each one's module, and the shape of its batch. Of three axes, the second is a length.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "perceptron 16-32-10": (lambda: perceptron(16, 32, 10), (32, 16)),
    "perceptron 64-128-128-10": (lambda: perceptron(64, 128, 128, 10), (32, 64)),
    "tagger 16-32-10": (lambda: perceptron(16, 32, 10), (8, 24, 16)),
    "LSTM 16-32-10": (Recurrent, (8, 24, 16)),
}


def exported(net: nn.Module, shape: tuple[int, ...]) -> Any:
    free = {"x": dict(enumerate(["batch", "length"][: len(shape) - 1]))}
    with contextlib.redirect_stdout(io.StringIO()):
        example = (torch.zeros(shape),)
        torch.onnx.export(
            net, example, "m.onnx", input_names=["x"], dynamic_axes=free, dynamo=False
        )
    return flatgrad.load("m.onnx").with_loss("cross-entropy")


def batches_of(shapes: Sequence[tuple[int, ...]]) -> list[Arrays]:
    random = np.random.default_rng(0)
    return [
        {"x": random.standard_normal(s, np.float32), "labels": random.integers(10, size=s[:-1])}
        for s in shapes
    ]


def ours(model: Any, data: list[Arrays]) -> Callable[[], list[float]]:
    trainer = flatgrad.Trainer(model, optimizer="adam")
    return lambda: [trainer.step(batch) for batch in data]


def eager(net: nn.Module, data: list[Arrays]) -> Callable[[], list[float]]:
    adam = torch.optim.Adam(net.parameters(), fused=True)
    tensors = [[torch.from_numpy(array) for array in batch.values()] for batch in data]

    def step(x: Tensor, labels: Tensor) -> float:
        adam.zero_grad()
        loss = functional.cross_entropy(net(x).flatten(0, -2), labels.flatten())
        loss.backward()
        adam.step()
        return loss.item()

    return lambda: [step(*batch) for batch in tensors]


def best_us(passes: list[Callable[[], list[float]]], seconds: float) -> list[float]:
    """In turns, so that a busy moment of the machine falls on all."""
    best, end = [np.inf] * len(passes), time.perf_counter() + seconds * len(passes)
    while time.perf_counter() < end:
        for index, run in enumerate(passes):
            run()  # The one before it has emptied the caches, which no loop of steps does.
            start = time.perf_counter()
            run()
            best[index] = min(best[index], (time.perf_counter() - start) * 1e6 / BATCHES)
    return best


def table(bench: Bench) -> Table:
    yield ["Model", "Batch", "flatgrad", "PyTorch", "Ratio", "Changing lengths", "Over fixed"]
    for name in bench.picked(MODELS):
        make, shape = MODELS[name]
        torch.manual_seed(0)
        net, data = make(), batches_of([shape] * BATCHES)
        model = exported(net, shape)
        passes = [ours(model, data), eager(net, data)]
        error = np.abs(np.subtract(*(run() for run in passes))).max()
        bench.expect(error < 1e-3, f"the losses of {name} differ from PyTorch's by {error:.1e}")
        if len(shape) == 3:  # 32 lengths in no order, with the fixed one as their mean.
            offsets = np.random.default_rng(0).permutation([*range(-16, 0), *range(1, 17)] * 2)
            shapes = [(shape[0], shape[1] + offset, shape[2]) for offset in offsets]
            passes.append(ours(model, batches_of(shapes)))
            passes[-1]()
        fixed, theirs, *changing = best_us(passes, bench.seconds)
        row = [name, list(shape), f"{fixed:.1f} µs", f"{theirs:.0f} µs", f"{theirs / fixed:.1f}"]
        yield row + (
            [f"{changing[0]:.1f} µs", f"{changing[0] / fixed:.2f}"] if changing else ["", ""]
        )
