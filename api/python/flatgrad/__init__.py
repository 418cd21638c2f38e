"""Runs, differentiates, trains and checks graph files.

    model = flatgrad.load("model.onnx")
    y = model.run({"x": x})["y"]

Options are keywords with the names of the command's flags; docs/options.md lists them.
"""

from flatgrad._answers import Answer, Errors, Predictions, Scorecard
from flatgrad._arguments import CancelledError
from flatgrad._builder import Builder, Value
from flatgrad._gpu import copy_array
from flatgrad._model import Model, Trainer, TrainResult, load, load_arrays, save_arrays, train
from flatgrad._native import Cancellation, GpuArray, __version__
from flatgrad._results import ArrayType, CheckReport, Progress

__all__ = [
    "Answer",
    "ArrayType",
    "Builder",
    "Cancellation",
    "CancelledError",
    "CheckReport",
    "Errors",
    "GpuArray",
    "Model",
    "Predictions",
    "Progress",
    "Scorecard",
    "TrainResult",
    "Trainer",
    "Value",
    "__version__",
    "copy_array",
    "load",
    "load_arrays",
    "save_arrays",
    "train",
]
