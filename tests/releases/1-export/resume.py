"""Resumes the run, whose tensors today's reader joins and splits. Its argument is the command."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

with tempfile.TemporaryDirectory() as scratch:
    checkpoint, trained, result = (
        Path(scratch, name) for name in ("run.ckpt", "out.onnx", "y.npy")
    )
    shutil.copyfile("run.ckpt", checkpoint)

    def results_after(epochs):
        flags = f"--data data.npz --attach cross-entropy --lr 0.05 --epochs {epochs}".split()
        train = ["train", "model.onnx", *flags, "--checkpoint", checkpoint, "-o", trained]
        for words in train, ["run", trained, "-i", "data.npz", "-o", result]:
            subprocess.run([sys.argv[1], *words], check=True)
        return np.load(result)

    def loss(scores):
        return np.mean(np.log(np.exp(scores).sum(1)) - scores[range(4), range(4)])

    np.testing.assert_allclose(results_after(3), np.load("y.npy"), rtol=1e-5, atol=1e-6)
    assert loss(results_after(4)) < loss(np.load("y.npy"))
    assert loss(results_after(8)) < 0.8 * loss(np.load("y.npy"))
