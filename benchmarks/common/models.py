"""PyTorch's modules and published ones, and the ways from them to model.onnx."""

import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.common.harness import Arrays

MODEL = "model.onnx -i inputs.npz"  # What `export` writes, as the command takes it.
MINILM = "Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
EXPORTERS: dict[str, dict[str, Any]] = {
    "dynamo": {"external_data": False},
    # Without folding, every parameter is in the file under its own name, and has a gradient.
    "torchscript": {"dynamo": False, "do_constant_folding": False, "opset_version": 17},
    "folded": {"dynamo": False},
}


def module(forward: Callable[..., Any], **parts: object) -> nn.Module:
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def load(repository: str, kind: str = "", *names: str, part: str = "") -> nn.Module:
    """Of timm, or of a `kind` in transformers, which takes `names` and gives its first output."""
    if not kind:
        import timm

        return timm.create_model(f"hf_hub:{repository}", pretrained=True).eval()
    import transformers

    net = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
    net.config.use_cache = False

    def forward(m: nn.Module, *inputs: Any) -> Any:
        return m.net(**dict(zip(names, inputs, strict=True)))[0]

    return module(forward, net=net.get_submodule(part)).eval()


def export(model: nn.Module | None, inputs: Arrays, source: str = "dynamo") -> None:
    """`source` is one of EXPORTERS, whose output is y, or a file on Hugging Face."""
    np.savez("inputs.npz", **inputs)
    if model is not None and source in EXPORTERS:
        arguments = tuple(map(torch.from_numpy, inputs.values()))
        options = {"input_names": list(inputs), "output_names": ["y"], "verbose": False}
        torch.onnx.export(model.eval(), arguments, "model.onnx", **options, **EXPORTERS[source])
    else:
        from huggingface_hub import hf_hub_download

        owner, name, file = source.split("/", 2)
        shutil.copyfile(hf_hub_download(f"{owner}/{name}", file), "model.onnx")


def torch_gradients(model: nn.Module, inputs: Arrays, upstream: Any = 1.0) -> Arrays:
    """The result as y, and the gradients of the parameters and float inputs, in float64."""
    tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
    floats = {k: v.double().requires_grad_() for k, v in tensors.items() if v.is_floating_point()}
    y = model.double()(*(tensors | floats).values())
    y.backward(torch.as_tensor(upstream).double())
    leaves = floats | dict(model.named_parameters())
    gradients = {name: leaf.grad.numpy() for name, leaf in leaves.items() if leaf.grad is not None}
    return gradients | {"y": y.detach().numpy()}
