"""Writes litert.zip: the models of `./dev bench tflite-ops`, with inputs and LiteRT's results.

It needs ai-edge-litert, and the root of the checkout in PYTHONPATH.
"""

import contextlib
import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy.tflite_ops import MODELS, make_and_run

with (
    zipfile.ZipFile(Path(__file__).resolve().with_name("litert.zip"), "w") as archive,
    tempfile.TemporaryDirectory() as scratch,
    contextlib.chdir(scratch),
):
    for name in MODELS:
        feed, results = make_and_run(name)
        np.savez(arrays := io.BytesIO(), **feed, **results)
        entries = {".tflite": Path("model.tflite").read_bytes(), ".npz": arrays.getvalue()}
        for ending, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name + ending), data, zipfile.ZIP_DEFLATED)
