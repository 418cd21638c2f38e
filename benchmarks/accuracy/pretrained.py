"""Real pretrained models: outputs against ONNX Runtime, and gradients against PyTorch."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.common.harness import Arrays, Bench, Table, repeated, worst_error
from benchmarks.common.models import MINILM, MODEL, export, load, torch_gradients

MAX_OUTPUT_ERROR = 1e-4
MAX_GRADIENT_ERROR = 1e-3
# Some gradients are zero but for rounding, such as that of the keys' bias in attention. So a
# tensor's error is relative to its norm, or to this share of the largest norm if that is more.
NORM_FLOOR = 1e-4
KINK_WIDTH = 1e-5  # Of the deviation of a layer's values, which float32 gets right to about 1e-6.


def picture(name: str) -> Callable[[np.random.Generator], Arrays]:
    return lambda rng: {name: rng.standard_normal((1, 3, 224, 224), dtype=np.float32)}


def text(rng: np.random.Generator) -> Arrays:
    """Two sequences, one of them padded."""
    mask = np.arange(12) < np.array([[12], [9]])
    return {"input_ids": rng.integers(1000, 9000, (2, 12)), "attention_mask": mask.astype(np.int64)}


def sentences(rng: np.random.Generator) -> Arrays:
    return text(rng) | {"token_type_ids": np.zeros((2, 12), np.int64)}


def translation(rng: np.random.Generator) -> Arrays:
    return text(rng) | {"decoder_input_ids": rng.integers(1000, 9000, (2, 5))}


def speech(rng: np.random.Generator) -> Arrays:
    sound = rng.standard_normal((1, 80, 3000), dtype=np.float32)
    return {"input_features": sound, "decoder_input_ids": rng.integers(1000, 9000, (1, 5))}


BOTH = ("torchscript", "dynamo")
# Each repository's class in transformers, its inputs, and its exporters or published file.
MODELS: dict[str, tuple[str, Callable[[np.random.Generator], Arrays], tuple[str, ...]]] = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", sentences, (MINILM,)),
    "timm/resnet18.a1_in1k": ("", picture("x"), BOTH),
    "google/vit-base-patch16-224": ("ViTForImageClassification", picture("pixel_values"), BOTH),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", text, BOTH),
    "facebook/dinov2-small": ("AutoModel", picture("pixel_values"), ("torchscript",)),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", translation, ("torchscript",)),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", speech, ("dynamo",)),
}


@dataclass(frozen=True)
class Copy:
    """How an initializer holds a parameter. Exporters rename, transpose and rescale them."""

    parameter: str
    transposed: bool = False
    factor: np.ndarray | float = 1.0

    def gradient(self, of_initializer: np.ndarray) -> np.ndarray:
        return (of_initializer.T if self.transposed else of_initializer) * self.factor


def digest(array: np.ndarray) -> str:
    return f"{array.shape} {hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()}"


def match_weights(module: Any, graph: Any) -> dict[str, Copy]:
    parameters = {name: value.detach().numpy() for name, value in module.named_parameters()}
    by_value: dict[str, list[Copy]] = {}
    for name, value in parameters.items():
        by_value.setdefault(digest(value), []).append(Copy(name))
        if value.ndim == 2:
            by_value.setdefault(digest(value.T), []).append(Copy(name, transposed=True))
    copies = {}
    for tensor in graph.initializer:
        stored = onnx.numpy_helper.to_array(tensor)
        matches = by_value.get(digest(stored), [])
        if len(matches) == 1:
            copies[tensor.name] = matches[0]
        elif not matches and stored.ndim == 4 and tensor.name in parameters:
            # A batch norm was folded into this convolution, and scaled each filter.
            filters = parameters[tensor.name].astype(np.float64)
            overlap = (stored * filters).sum((1, 2, 3), keepdims=True)
            factor = overlap / np.square(filters).sum((1, 2, 3), keepdims=True)
            copies[tensor.name] = Copy(tensor.name, factor=factor)
    return copies


def share_kinks(module: Any, activations: list[np.ndarray]) -> None:
    """Make each ReLU take flatgrad's side wherever its input is zero but for rounding.

    The slope jumps there, and one such element among a ResNet's two million moves the first
    layer's gradient by 0.4%.
    """
    pending = iter(activations)

    def rectify(_: Any, inputs: tuple[Any], output: Any) -> Any:
        x = inputs[0]
        theirs = torch.from_numpy(next(pending)).reshape(x.shape) > 0
        return torch.where(x.abs() < KINK_WIDTH * x.std(), x * theirs, output)

    for layer in module.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = False
            layer.register_forward_hook(rectify)


def gradient_error(bench: Bench, module: Any, inputs: Arrays) -> tuple[float, int]:
    """The worst error of any gradient, and their number."""
    graph = onnx.load("model.onnx").graph
    copies = match_weights(module, graph) | {name: Copy(name) for name in inputs}
    if relus := [node.output[0] for node in graph.node if node.op_type == "Relu"]:
        activations = bench.arrays("run", MODEL, repeated("--output", relus))
        share_kinks(module, [activations[name] for name in relus])
    want = torch_gradients(module, inputs, *np.load("upstream.npz").values())
    copies = {name: copy for name, copy in copies.items() if copy.parameter in want}
    got = bench.arrays("grad", MODEL, "--upstream upstream.npz", repeated("--wrt", copies))
    # A file may hold a tied weight twice, and the gradient is then the sum of both.
    sums: Arrays = {}
    for name, gradient in got.items():
        owner = copies[name].parameter
        sums[owner] = sums.get(owner, 0) + copies[name].gradient(gradient)
    return worst_error(sums, {name: want[name] for name in sums}, NORM_FLOOR), len(sums)


def row(bench: Bench, repository: str, source: str) -> list[Any]:
    (kind, draw, _), rng = MODELS[repository], np.random.default_rng(0)
    inputs = draw(rng)
    module = load(repository, kind, *inputs)
    name = f"{Path(repository).name}-{source if source in BOTH else 'published'}"
    with bench.folder(name, lambda: export(module, inputs, source)):
        session = onnxruntime.InferenceSession("model.onnx")
        names = [output.name for output in session.get_outputs()]
        want = dict(zip(names, session.run(None, inputs), strict=True))
        output = worst_error(bench.arrays("run", MODEL), want, NORM_FLOOR)
        np.savez("upstream.npz", **{k: rng.standard_normal(v.shape, "f4") for k, v in want.items()})
        gradient, count = gradient_error(bench, module, inputs)
    bench.expect(output <= MAX_OUTPUT_ERROR and gradient <= MAX_GRADIENT_ERROR, f"{name} differs")
    return [repository, source, f"{output:.1e}", count, f"{gradient:.1e}"]


def table(bench: Bench) -> Table:
    yield ["Model", "ONNX file from", "Output error", "Gradients", "Worst gradient error"]
    for repository in bench.picked(MODELS):
        yield from (row(bench, repository, source) for source in MODELS[repository][2])
