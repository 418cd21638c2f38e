#!/usr/bin/env python3
"""Check real pretrained models: outputs against ONNX Runtime, gradients against PyTorch.

Needs torch, transformers, timm, onnx, onnxscript and onnxruntime. The first run downloads
each model from Hugging Face and exports it into the folder; later runs reuse that.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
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
    Model("google-t5/t5-small", "AutoModelForSeq2SeqLM", translation, ("dynamo",)),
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
        **options,
    )


def digest(array: np.ndarray) -> str:
    return f"{array.shape} {hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()}"


def match_weights(module: Any, path: Path) -> dict[str, tuple[str, bool]]:
    """Each initializer's parameter, and whether it is transposed. Exporters rename them."""
    import onnx

    by_value: dict[str, list[tuple[str, bool]]] = {}
    for name, parameter in module.named_parameters():
        value = parameter.detach().numpy()
        by_value.setdefault(digest(value), []).append((name, False))
        if value.ndim == 2:
            by_value.setdefault(digest(value.T), []).append((name, True))
    found = {
        tensor.name: by_value.get(digest(onnx.numpy_helper.to_array(tensor)), [])
        for tensor in onnx.load(path).graph.initializer
    }
    return {name: matches[0] for name, matches in found.items() if len(matches) == 1}


def prepare(model: Model, source: str, folder: Path) -> None:
    """Write the model, its inputs, an upstream gradient and the right answers."""
    import onnxruntime
    import torch

    rng = np.random.default_rng(0)
    inputs = model.inputs(rng)
    module = load(model, list(inputs))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    export(module, inputs, source, path)
    session = onnxruntime.InferenceSession(path)
    output_name, output = session.get_outputs()[0].name, session.run(None, inputs)[0]
    upstream = rng.standard_normal(output.shape, dtype=np.float32)

    weights = match_weights(module, path)
    tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
    floats = {k: v.double().requires_grad_() for k, v in tensors.items() if v.is_floating_point()}
    module.double()(*(tensors | floats).values()).backward(torch.from_numpy(upstream).double())
    leaves = floats | dict(module.named_parameters())
    weights |= {name: (name, False) for name in floats}
    used = {name: match for name, match in weights.items() if leaves[match[0]].grad is not None}

    np.savez(folder / "inputs.npz", **inputs)
    np.savez(folder / "outputs.npz", **{output_name: output})
    np.savez(folder / "upstream.npz", **{output_name: upstream})
    gradients = {name: leaves[name].grad.float().numpy() for name, _ in used.values()}
    np.savez(folder / "gradients.npz", **gradients)
    lines = [f"{name}\t{owner}\t{int(transposed)}\n" for name, (owner, transposed) in used.items()]
    (folder / "weights.tsv").write_text("".join(lines))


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


def measure(flatgrad: Path, folder: Path) -> tuple[float, float, int]:
    """The errors of the output and of the gradients, and the number of gradients."""
    output_error = worst_error(call(flatgrad, "run", folder), dict(np.load(folder / "outputs.npz")))
    weights = [line.split("\t") for line in (folder / "weights.tsv").read_text().splitlines()]
    wrt = [word for name, _, _ in weights for word in ("--wrt", name)]
    got = call(flatgrad, "grad", folder, "--upstream", folder / "upstream.npz", *wrt)
    # A file may hold a tied weight twice, and the gradient is then the sum of both.
    sums: Arrays = {}
    for name, owner, transposed in weights:
        sums[owner] = sums.get(owner, 0) + (got[name].T if transposed == "1" else got[name])
    return output_error, worst_error(sums, dict(np.load(folder / "gradients.npz"))), len(sums)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exported models are kept")
    parser.add_argument("--flatgrad", type=Path, help="the command; without it, only export")
    parser.add_argument("--only", default="", help="a part of the names to check")
    arguments = parser.parse_args()
    print("| Model | ONNX file from | Output error | Gradients | Worst gradient error |")
    print("| --- | --- | --- | --- | --- |")
    failed = False
    for model, source in [(model, source) for model in MODELS for source in model.sources]:
        name = f"{Path(model.repository).name}-{source if source in BOTH else 'published'}"
        if arguments.only not in name:
            continue
        folder = arguments.folder / name
        if not (folder / "weights.tsv").exists():
            prepare(model, source, folder)
        if arguments.flatgrad:
            output, gradient, count = measure(arguments.flatgrad, folder)
            good = output <= MAX_OUTPUT_ERROR and gradient <= MAX_GRADIENT_ERROR
            failed |= not good
            cells = f"{model.repository} | {source} | {output:.1e} | {count} | {gradient:.1e}"
            print(f"| {cells} |{'' if good else ' FAILED'}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
