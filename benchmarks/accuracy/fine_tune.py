#!/usr/bin/env python3
"""Fine-tune an ImageNet model on new classes with one command, and check it in ONNX Runtime.

The classes are five patterns, drawn in random sizes, places and colours under noise. pretrained.py
exports a ResNet-18 to start from. Needs onnx and onnxruntime.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

CLASSES = 5
TRAINING_SAMPLES = 80
HELD_OUT_SAMPLES = 40
MAX_OUTPUT_ERROR = 1e-4
MIN_ACCURACY = 0.8  # Guessing gives 0.2.


def draw(label: int, side: int, rng: np.random.Generator) -> np.ndarray:
    """Rows, columns, checks, rings or rays, as [3, side, side]."""
    y, x = np.mgrid[:side, :side] / side - rng.uniform(0.3, 0.7, (2, 1, 1))
    waves = rng.uniform(25, 60)
    pattern = [
        np.sin(waves * y),
        np.sin(waves * x),
        np.sin(waves * x) * np.sin(waves * y),
        np.sin(waves * np.hypot(x, y)),
        np.sin(round(waves / 3) * np.arctan2(y, x)),
    ][label]
    light, dark = rng.uniform(0, 2, (2, 3, 1, 1))
    return np.where(pattern > 0, light, -dark) + rng.normal(0, 0.2, (3, side, side))


def patterns(side: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    labels = np.arange(TRAINING_SAMPLES + HELD_OUT_SAMPLES) % CLASSES
    return np.stack([draw(label, side, rng) for label in labels]).astype(np.float32), labels


def interface(path: Path) -> list[str]:
    graph = onnx.load(path, load_external_data=False).graph
    return [value.name for value in [*graph.input, *graph.output]]


def flatgrad_scores(flatgrad: Path, model: Path, picture: np.ndarray) -> np.ndarray:
    fed, result = model.with_name("picture.npy"), model.with_name("scores.npy")
    np.save(fed, picture)
    subprocess.run([flatgrad, "run", model, "-i", fed, "-o", result], check=True)
    return np.asarray(np.load(result))


def check(flatgrad: Path, model: Path, scratch: Path) -> bool:
    (declared,) = onnxruntime.InferenceSession(model).get_inputs()
    pictures, labels = patterns(declared.shape[-1])
    data, tuned = scratch / "patterns.npz", scratch / "patterns.onnx"
    np.savez(data, **{declared.name: pictures[:TRAINING_SAMPLES]}, labels=labels[:TRAINING_SAMPLES])
    flags = f"--attach cross-entropy --new-head {CLASSES} --epochs 3 --batch 8 --lr 1e-4".split()
    command = list(map(str, [flatgrad, "train", model, "--data", data, *flags, "-o", tuned]))
    print(shlex.join(command), flush=True)
    subprocess.run(command, check=True)

    onnx.checker.check_model(tuned, full_check=True)
    session = onnxruntime.InferenceSession(tuned)
    held_out = pictures[TRAINING_SAMPLES:, None]  # The file keeps its batch of one.
    theirs = np.concatenate([session.run(None, {declared.name: x})[0] for x in held_out])
    ours = np.concatenate([flatgrad_scores(flatgrad, tuned, x) for x in held_out])
    error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    agreed = int(np.sum(ours.argmax(1) == theirs.argmax(1)))
    accuracy = float(np.mean(theirs.argmax(1) == labels[TRAINING_SAMPLES:]))
    print(f"ONNX Runtime: accuracy {accuracy:.0%} on {HELD_OUT_SAMPLES} held-out pictures")
    print(f"the same prediction for {agreed} of them; scores differ by {error:.1e}")
    return (
        interface(tuned) == interface(model)
        and agreed == HELD_OUT_SAMPLES
        and error <= MAX_OUTPUT_ERROR
        and accuracy >= MIN_ACCURACY
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flatgrad", type=Path, help="the command")
    parser.add_argument("model", type=Path, help="an ONNX file that takes one square picture")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        good = check(arguments.flatgrad, arguments.model, Path(scratch))
    print("passed" if good else "FAILED")
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
