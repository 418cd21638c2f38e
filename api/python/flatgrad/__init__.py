"""Runs, differentiates, trains and checks graph files.

    model = flatgrad.load("model.onnx")
    y = model.run({"x": x})["y"]

Options are keywords with the names of the command's flags; docs/options.md lists them.
"""

from flatgrad._answers import Answer, Errors, Predictions, Scorecard
from flatgrad._arguments import CancelledError
from flatgrad._builder import Builder, Value
from flatgrad._explanations import ExplainedSample, Explanation
from flatgrad._generating import Generation
from flatgrad._gpu import copy_array
from flatgrad._keywords import spell_out as _spell_out
from flatgrad._model import Model, get_threads, load, load_arrays, save_arrays, set_threads, train
from flatgrad._native import Cancellation, GpuArray, __version__
from flatgrad._results import ArrayType, CheckReport
from flatgrad._training import FailedStep, Progress, Trainer, TrainResult

__all__ = [
    "Answer",
    "ArrayType",
    "Builder",
    "Cancellation",
    "CancelledError",
    "CheckReport",
    "Errors",
    "ExplainedSample",
    "Explanation",
    "FailedStep",
    "Generation",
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
    "get_threads",
    "load",
    "load_arrays",
    "save_arrays",
    "set_threads",
    "train",
]

for _name in __all__:
    _spell_out(globals()[_name])
