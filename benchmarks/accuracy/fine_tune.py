"""Fine-tunes ResNet-18 on new classes with one command, and checks the file in ONNX Runtime.

The classes are five patterns, drawn in random sizes, places and colours under noise.
"""

import numpy as np
import onnx
import onnxruntime

from benchmarks.common.harness import Bench, Table, worst_error
from benchmarks.common.models import export, load

CLASSES, SIDE = 5, 224
TRAINING, HELD_OUT = 80, 40
MAX_OUTPUT_ERROR = 1e-4
MIN_ACCURACY = 0.8  # Guessing gives 0.2.


def draw(label: int, rng: np.random.Generator) -> np.ndarray:
    """Rows, columns, checks, rings or rays, as [3, SIDE, SIDE]."""
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE - rng.uniform(0.3, 0.7, (2, 1, 1))
    waves = rng.uniform(25, 60)
    pattern = [
        np.sin(waves * y),
        np.sin(waves * x),
        np.sin(waves * x) * np.sin(waves * y),
        np.sin(waves * np.hypot(x, y)),
        np.sin(round(waves / 3) * np.arctan2(y, x)),
    ][label]
    light, dark = rng.uniform(0, 2, (2, 3, 1, 1))
    return np.where(pattern > 0, light, -dark) + rng.normal(0, 0.2, (3, SIDE, SIDE))


def interface(path: str) -> list[str]:
    graph = onnx.load(path).graph
    return [value.name for value in [*graph.input, *graph.output]]


def table(bench: Bench) -> Table:
    rng, labels = np.random.default_rng(0), np.arange(TRAINING + HELD_OUT) % CLASSES
    pictures = np.stack([draw(label, rng) for label in labels]).astype(np.float32)
    export(load("timm/resnet18.a1_in1k"), {"x": pictures[:1]})
    np.savez("data.npz", x=pictures[:TRAINING], labels=labels[:TRAINING])
    flags = f"--attach cross-entropy --new-head {CLASSES} --epochs 3 --batch 8 --lr 1e-4"
    bench.run("train model.onnx --data data.npz", flags, "-o tuned.onnx")
    onnx.checker.check_model("tuned.onnx", full_check=True)
    session, scores = onnxruntime.InferenceSession("tuned.onnx"), []
    for x in pictures[TRAINING:, None]:  # The file keeps its batch of one.
        np.save("x.npy", x)
        scores.append([bench.arrays("run tuned.onnx -i x.npy")["y"], *session.run(None, {"x": x})])
    ours, theirs = np.concatenate(scores, axis=1)
    error, agreed = worst_error({"y": ours}, {"y": theirs}), sum(ours.argmax(1) == theirs.argmax(1))
    accuracy = np.mean(theirs.argmax(1) == labels[TRAINING:])
    yield ["Accuracy in ONNX Runtime", "The same class as in flatgrad", "Scores differ by"]
    yield [f"{accuracy:.0%}", f"{agreed} of {HELD_OUT}", f"{error:.1e}"]
    bench.expect(interface("tuned.onnx") == interface("model.onnx"), "inputs or outputs changed")
    bench.expect(agreed == HELD_OUT and error <= MAX_OUTPUT_ERROR, "the tuned file's scores differ")
    bench.expect(accuracy >= MIN_ACCURACY, "the tuned model did not learn")
