#!/usr/bin/env python3
"""Check real pretrained models: outputs against ONNX Runtime, gradients against PyTorch.

Needs torch, transformers 5, timm, onnx, onnxscript and onnxruntime. The first run downloads
each model from Hugging Face and exports it into the folder; later runs reuse that.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
MAX_OUTPUT_ERROR = 1e-4
MAX_GRADIENT_ERROR = 1e-3
# Some gradients are zero but for rounding, such as that of the keys' bias in attention. So a
# tensor's error is relative to its norm, or to this share of the largest norm if that is more.
NORM_FLOOR = 1e-4
KINK_WIDTH = 1e-5  # Of the deviation of a layer's values, which float32 gets right to about 1e-6.


@dataclass(frozen=True)
class Model:
    repository: str
    loader: str  # A class of transformers, or "timm".
    inputs: Callable[[np.random.Generator], Arrays]
    sources: tuple[str, ...]  # Exporters, or repositories that publish an ONNX file.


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
    return {
        "input_features": rng.standard_normal((1, 80, 3000), dtype=np.float32),
        "decoder_input_ids": rng.integers(1000, 9000, (1, 5)),
    }


BOTH = ("torchscript", "dynamo")
MODELS = [
    Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        sentences,
        ("Xenova/all-MiniLM-L6-v2",),
    ),
    Model("timm/resnet18.a1_in1k", "timm", picture("x"), BOTH),
    Model(
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        picture("pixel_values"),
        BOTH,
    ),
    Model("distilbert/distilgpt2", "AutoModelForCausalLM", text, BOTH),
    Model("facebook/dinov2-small", "AutoModel", picture("pixel_values"), ("torchscript",)),
    Model("google-t5/t5-small", "AutoModelForSeq2SeqLM", translation, ("torchscript",)),
    Model("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", speech, ("dynamo",)),
]


def load(model: Model, input_names: list[str]) -> Any:
    """A module that takes the inputs in order and returns the model's first output."""
    import torch

    if model.loader == "timm":
        import timm

        return timm.create_model("hf_hub:" + model.repository, pretrained=True).eval()
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = getattr(transformers, model.loader).from_pretrained(model.repository)
            self.net.config.use_cache = False

        def forward(self, *inputs: Any) -> Any:
            return self.net(**dict(zip(input_names, inputs, strict=True)))[0]

    return FirstOutput().eval()


def export(module: Any, inputs: Arrays, source: str, path: Path) -> None:
    import torch

    if source not in BOTH:
        from huggingface_hub import hf_hub_download

        path.write_bytes(Path(hf_hub_download(source, "onnx/model.onnx")).read_bytes())
        return
    # Without folding, every parameter is still in the file and has a gradient to compare.
    options = {"do_constant_folding": False, "opset_version": 17} if source == "torchscript" else {}
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=["y"],
        dynamo=source == "dynamo",
        verbose=False,
        **options,
    )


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
    from onnx.numpy_helper import to_array

    parameters = {name: value.detach().numpy() for name, value in module.named_parameters()}
    by_value: dict[str, list[Copy]] = {}
    for name, value in parameters.items():
        by_value.setdefault(digest(value), []).append(Copy(name))
        if value.ndim == 2:
            by_value.setdefault(digest(value.T), []).append(Copy(name, transposed=True))
    copies = {}
    for tensor in graph.initializer:
        stored = to_array(tensor)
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
    import torch

    pending = iter(activations)

    def rectify(_: Any, inputs: tuple[Any], output: Any) -> Any:
        x = inputs[0]
        theirs = torch.from_numpy(next(pending)).reshape(x.shape) > 0
        return torch.where(x.abs() < KINK_WIDTH * x.std(), x * theirs, output)

    for layer in module.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = False
            layer.register_forward_hook(rectify)


def torch_gradients(module: Any, inputs: Arrays, upstream: np.ndarray) -> Arrays:
    """Of the parameters and the float inputs, in float64."""
    import torch

    tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
    floats = {k: v.double().requires_grad_() for k, v in tensors.items() if v.is_floating_point()}
    module.double()(*(tensors | floats).values()).backward(torch.from_numpy(upstream).double())
    leaves = floats | dict(module.named_parameters())
    return {name: leaf.grad.numpy() for name, leaf in leaves.items() if leaf.grad is not None}


def repeated(flag: str, names: Iterable[str]) -> list[str]:
    return [word for name in names for word in (flag, name)]


def call(flatgrad: Path, verb: str, folder: Path, *flags: str | Path) -> Arrays:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch) / "result.npz"
        model = [folder / "model.onnx", "-i", folder / "inputs.npz"]
        subprocess.run([flatgrad, verb, *map(str, [*model, *flags]), "-o", result], check=True)
        return dict(np.load(result))


def worst_error(got: Arrays, want: Arrays) -> float:
    """The largest relative L2 error of any tensor; NaN if any holds one."""
    norms = {name: float(np.linalg.norm(value)) for name, value in want.items()}
    floor = NORM_FLOOR * max(norms.values())
    return float(np.max([np.linalg.norm(got[k] - want[k]) / max(norms[k], floor) for k in want]))


def output_error(flatgrad: Path, folder: Path, inputs: Arrays) -> tuple[float, Arrays]:
    """The error of the outputs, and ONNX Runtime's."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    want = dict(zip(names, session.run(None, inputs), strict=True))
    return worst_error(call(flatgrad, "run", folder), want), want


def gradient_error(
    flatgrad: Path, folder: Path, module: Any, inputs: Arrays, upstream: Arrays
) -> tuple[float, int]:
    """The worst error of any gradient, and their number."""
    import onnx

    graph = onnx.load(folder / "model.onnx").graph
    copies = match_weights(module, graph) | {name: Copy(name) for name in inputs}
    if relus := [node.output[0] for node in graph.node if node.op_type == "Relu"]:
        activations = call(flatgrad, "run", folder, *repeated("--output", relus))
        share_kinks(module, [activations[name] for name in relus])
    want = torch_gradients(module, inputs, *upstream.values())
    copies = {name: copy for name, copy in copies.items() if copy.parameter in want}
    np.savez(folder / "upstream.npz", **upstream)
    flags = ["--upstream", str(folder / "upstream.npz"), *repeated("--wrt", copies)]
    # A file may hold a tied weight twice, and the gradient is then the sum of both.
    sums: Arrays = {}
    for name, gradient in call(flatgrad, "grad", folder, *flags).items():
        owner = copies[name].parameter
        sums[owner] = sums.get(owner, 0) + copies[name].gradient(gradient)
    return worst_error(sums, {name: want[name] for name in sums}), len(sums)


def check(model: Model, source: str, folder: Path, flatgrad: Path | None) -> bool:
    """Export the model if that is still to do, and print its row."""
    rng = np.random.default_rng(0)
    inputs = model.inputs(rng)
    module = load(model, list(inputs))
    if not (folder / "inputs.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(module, inputs, source, folder / "model.onnx")
        np.savez(folder / "inputs.npz", **inputs)
    if flatgrad is None:
        return True
    output, results = output_error(flatgrad, folder, inputs)
    upstream = {k: rng.standard_normal(v.shape, dtype=np.float32) for k, v in results.items()}
    gradient, count = gradient_error(flatgrad, folder, module, inputs, upstream)
    good = output <= MAX_OUTPUT_ERROR and gradient <= MAX_GRADIENT_ERROR
    cells = f"{model.repository} | {source} | {output:.1e} | {count} | {gradient:.1e}"
    print(f"| {cells} |{'' if good else ' FAILED'}", flush=True)
    return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exported models are kept")
    parser.add_argument("--flatgrad", type=Path, help="the command; without it, only export")
    parser.add_argument("--only", default="", help="a part of the names to check")
    arguments = parser.parse_args()
    print("| Model | ONNX file from | Output error | Gradients | Worst gradient error |")
    print("| --- | --- | --- | --- | --- |")
    failed = False
    for model, source in [(each, source) for each in MODELS for source in each.sources]:
        name = f"{Path(model.repository).name}-{source if source in BOTH else 'published'}"
        if arguments.only in name:
            failed |= not check(model, source, arguments.folder / name, arguments.flatgrad)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
