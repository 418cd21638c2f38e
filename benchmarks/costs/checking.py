"""The time and memory of `flatgrad check` on published models, beside those of `grad`."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.common.harness import Arrays, Bench, Table

RANDOM = np.random.default_rng(0)
MODEL = "model.onnx -i inputs.npz --upstream upstream.npy"


def write(inputs: Callable[[], Arrays], repository: str, kind: str = "") -> None:
    """The default export, and a random gradient for its output."""
    import torch

    from benchmarks.common.models import export, load

    arrays = inputs()
    model = load(repository, kind, *arrays)
    export(model, arrays)
    with torch.no_grad():
        shape = model(*map(torch.from_numpy, arrays.values())).shape
    np.save("upstream.npy", RANDOM.standard_normal(shape, np.float32))


def picture() -> Arrays:
    return {"x": RANDOM.standard_normal((1, 3, 224, 224), np.float32)}


def sentence() -> Arrays:
    mask = (np.arange(128) < 100).astype(np.int64)[None]
    return {"input_ids": RANDOM.integers(1000, 9000, (1, 128)), "attention_mask": mask}


def speech() -> Arrays:
    sound = 0.5 * RANDOM.standard_normal((1, 80, 3000), np.float32)
    return {"input_features": sound, "decoder_input_ids": RANDOM.integers(100, 9000, (1, 16))}


MODELS = {
    "resnet50": partial(write, picture, "timm/resnet50.a1_in1k"),
    "bert": partial(write, sentence, "google-bert/bert-base-uncased", "AutoModel"),
    "whisper": partial(write, speech, "openai/whisper-tiny", "WhisperForConditionalGeneration"),
}


def table(bench: Bench) -> Table:
    yield ["Model", "`check`", "Its CPU time", "Its memory", "Memory of `grad`", "Gradients right"]
    for name in bench.picked(MODELS):
        with bench.folder(f"check-{name}", MODELS[name]):
            grad = bench.run("grad", MODEL, "-o /dev/null --threads 2")
            check = bench.run("check", MODEL, "--json --threads 2", exits=[0, 1])
        found = json.loads(check.out)
        bench.expect(not found["faults"], f"{name}: a false alarm: {found['faults'][:1]}")
        yield [
            name,
            f"{check.seconds:.1f} s",
            f"{check.cpu_seconds:.1f} s",
            f"{check.mib:.0f} MiB",
            f"{grad.mib:.0f} MiB",
            f"{found['verdicts']['right']} of {sum(found['verdicts'].values())}",
        ]
