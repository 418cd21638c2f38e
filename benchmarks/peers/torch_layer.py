"""flatgrad.torch.Layer of an ONNX file, beside the module that it was exported from."""

import contextlib
import functools
import importlib
import io
import math
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import nn

from benchmarks.common.harness import Bench, Table, median_ms
from benchmarks.common.module import flatgrad
from benchmarks.peers.steps import Recurrent, perceptron

importlib.import_module("flatgrad.torch")


def encoder(width: int, layers: int) -> nn.Module:
    each = functools.partial(nn.TransformerEncoderLayer, width, width // 32, 4 * width, 0.0, "gelu")
    return nn.Sequential(*(each(batch_first=True) for _ in range(layers)))


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "perceptron 16-32-10": (lambda: perceptron(16, 32, 10), (32, 16)),
    "perceptron 784-1024-1024-10": (lambda: perceptron(784, 1024, 1024, 10), (256, 784)),
    "LSTM 16-32-10": (Recurrent, (8, 24, 16)),
    "transformer, 2 layers of 64": (lambda: encoder(64, 2), (4, 32, 64)),
    "transformer, 4 layers of 384": (lambda: encoder(384, 4), (4, 128, 384)),
    "ResNet-18": (lambda: timm.create_model("resnet18", zero_init_last=False), (4, 3, 160, 160)),
}


def both_passes(module: nn.Module, x: Any) -> None:
    module.zero_grad()
    module(x).square().mean().backward()


def table(bench: Bench) -> Table:
    yield ["Model", "Batch", "PyTorch eager, ms", "`Layer`, ms", "Lead"]
    for name in bench.picked(MODELS):
        make, shape = MODELS[name]
        torch.manual_seed(0)
        module, x = make().eval(), torch.randn(shape)
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(module, (x,), "model.onnx", dynamo=False)
        layer = flatgrad.torch.Layer("model.onnx")
        slopes = [
            torch.autograd.grad(each(x.requires_grad_()).sin().sum(), x)[0]
            for each in (module, layer)
        ]
        bench.expect((slopes[0] - slopes[1]).norm() < 1e-2 * slopes[0].norm(), f"{name} differs")
        best = [math.inf, math.inf]
        for _ in range(2 + bench.rounds):
            for index, each in enumerate((module, layer)):
                call = functools.partial(both_passes, each, x.detach())
                best[index] = min(best[index], median_ms(call, bench.seconds / 4, at_least=3))
        yield [
            name,
            " x ".join(map(str, shape)),
            *(f"{ms:.3g}" for ms in best),
            f"{best[0] / best[1]:.2f}",
        ]
