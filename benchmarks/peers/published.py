"""Models as people publish or export them, each with one batch of inputs.

A forward pass reads one file in every engine, and ONNX Runtime gives its reference. A gradient is
that of mean(output²) by every parameter, and PyTorch gives its reference.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.common.harness import Arrays
from benchmarks.common.models import MINILM, export, load, module
from benchmarks.peers import engines
from benchmarks.peers.compare import Case, Mode

Build = Callable[[], nn.Module]
FILE = "model.onnx"
TEXT = "input_ids", "attention_mask"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def noise(*shape: int) -> Arrays:
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def tokens(batch: int, length: int, *zeros: str) -> Arrays:
    ids = np.random.default_rng(0).integers(1000, 9000, (batch, length))
    mask = np.ones_like(ids)
    mask[1:, -length // 8 :] = 0
    return {"input_ids": ids, "attention_mask": mask} | dict.fromkeys(zeros, 0 * ids)


def phonemes() -> Arrays:
    """Piper's inputs, with both of its noises turned off."""
    ids, scales = np.random.default_rng(0).integers(3, 100, (1, 60)), np.array([0, 1, 0], "f4")
    return {"input": ids, "input_lengths": np.array([60]), "scales": scales}


def token_and_cache() -> Arrays:
    names = [f"past_key_values.{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    cache = zip(names, noise(len(names), 1, 3, 256, 64)["x"], strict=True)
    return {"input_ids": np.array([[1234]]), **dict(cache)}


def next_token() -> nn.Module:
    """One step of a language model, with its keys and values as inputs and outputs."""
    from transformers import DynamicCache

    def forward(m: nn.Module, ids: Any, *past: Any) -> Any:
        cache = DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        logits = m.net(input_ids=ids, past_key_values=cache, use_cache=True).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    return module(forward, net=smollm().net)


def mobilenet() -> nn.Module:
    """With random weights, of which no two are equal, and real statistics in its batch norms."""
    import timm

    torch.manual_seed(0)
    net = timm.create_model("mobilenetv3_large_100")
    with torch.no_grad():
        for value in net.parameters():
            value += 0.02 * torch.randn_like(value) * (value.ndim == 1)
        for _ in range(30):
            net(torch.randn(4, 3, 96, 96))
    return net


def static_int8(inputs: Arrays) -> None:
    from onnxruntime import quantization as q

    batches = iter([inputs])
    reader = type("Reader", (q.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})
    kinds = {"activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QInt8}
    # Seven bits, since the peers' sums saturate on a CPU without VNNI.
    q.quantize_static(FILE, FILE, reader(), per_channel=True, reduce_range=True, **kinds)


def int4(_: Arrays) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(FILE), block_size=32, is_symmetric=True)
    quantiser.process()
    onnx.save(quantiser.model.model, FILE)


def forward(
    model: Build | str,
    inputs: Callable[[], Arrays],
    tolerance: float = 1e-3,
    quantise: Callable[[Arrays], None] | None = None,
) -> Case:
    """`model` may be a file on Hugging Face."""

    def write() -> None:
        fed = inputs()
        export(None, fed, model) if isinstance(model, str) else export(model(), fed)
        if quantise:
            quantise(fed)
        _, call, arrays = engines.ort(fed)
        np.savez("forward.npz", **arrays(call()))

    return Case(write, {"forward": Mode(["ort", "openvino"], tolerance)})


def with_loss(build: Build) -> nn.Module:
    return module(lambda m, *inputs: m.net(*inputs).square().mean(), net=build()).eval()


def gradient(build: Build, inputs: Callable[[], Arrays], pictures: bool = False) -> Case:
    def write() -> None:
        model, fed = with_loss(build), inputs()
        export(model, fed, "torchscript")
        model(*map(torch.from_numpy, fed.values())).backward()
        found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        np.savez("gradient.npz", **found)

    # Rounding flips a few ReLUs, and some gradients are zero but for rounding.
    mode = Mode(["eager"] + ["eager+channels_last"] * pictures, 0.02 if pictures else 1e-3, floor=1)
    return Case(write, {"gradient": mode}, {"eager": partial(with_loss, build)})


minilm = partial(load, "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", *TEXT)
resnet50 = partial(load, "timm/resnet50.a1_in1k")
smollm = partial(load, SMOL, "AutoModelForCausalLM", *TEXT)
vit = partial(load, "google/vit-base-patch16-224", "ViTForImageClassification", "pixel_values")
whisper = partial(load, "openai/whisper-tiny", "AutoModel", "input_features", part="encoder")
sentences = partial(tokens, 8, 128, "token_type_ids")

CASES = {
    "minilm": forward(MINILM, sentences),
    "minilm-query": forward(MINILM, lambda: tokens(1, 16, "token_type_ids")),
    "resnet50": forward(resnet50, lambda: noise(1, 3, 224, 224)),
    "mobilenet": forward(mobilenet, lambda: noise(1, 3, 224, 224)),
    "vit": forward(vit, lambda: noise(1, 3, 224, 224)),
    "whisper": forward(whisper, lambda: noise(1, 80, 3000)),
    "piper": forward(PIPER, phonemes),
    "smollm-prompt": forward(smollm, lambda: tokens(1, 128)),
    "smollm-token": forward(next_token, token_and_cache),
    "minilm-gradient": gradient(minilm, lambda: tokens(8, 128)),
    "resnet50-gradient": gradient(resnet50, lambda: noise(4, 3, 224, 224), pictures=True),
    "mobilenet-gradient": gradient(mobilenet, lambda: noise(8, 3, 224, 224), pictures=True),
    "smollm-gradient": gradient(smollm, lambda: tokens(1, 128)),
}
# A value that rounds to another level in one engine changes all that follows a little.
QUANTISED = {
    "minilm-int8": forward(MINILM.replace(".onnx", "_quantized.onnx"), sentences, 0.2),
    "resnet50-int8": forward(resnet50, lambda: noise(1, 3, 224, 224), 0.1, static_int8),
    "smollm-token-int4": forward(next_token, token_and_cache, 0.05, int4),
}


def in_bfloat16(case: Case) -> Case:
    """ONNX Runtime has no such arithmetic, and so runs as it is."""
    ((name, mode),) = case.modes.items()
    setups = [setup if setup == "ort" else f"{setup}+bfloat16" for setup in mode.setups]
    narrow = Mode(setups, 0.4 if name == "gradient" else 0.05, mode.floor, "--precision bfloat16")
    return replace(case, modes={name: narrow})
