"""Models, and the files of models and arrays."""

from __future__ import annotations

import json
import os
import typing  # Python 3.10 lacks its Unpack, which only annotations name.
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flatgrad import _frames, _generating, _native, _options, _texts, _training
from flatgrad._answers import AnswerColumns, Predictions, Scorecard, scorecard
from flatgrad._arguments import Arrays, Inputs, Path, Readable, Writable
from flatgrad._batches import Batches
from flatgrad._custom_op import as_infer, as_kernel
from flatgrad._explanations import ExplainedSample, Explanation
from flatgrad._frames import DataFrame
from flatgrad._results import ArrayType, CheckReport, check_report
from flatgrad._texts import Texts


def load(source: Path | bytes | Readable, **options: typing.Unpack[_options.LoadOptions]) -> Model:
    """Reads .fg, .json, ONNX, TFLite, SameDiff or a checkpoint, from a path, bytes or a file."""
    if hasattr(source, "read"):
        source = source.read()
    if isinstance(source, bytes | bytearray | memoryview):
        return Model(_native.load_from_memory(bytes(source), options))
    return Model(_native.load(os.fsencode(source), options))


def train(
    data: Path | Iterable[Path] | DataFrame,
    *,
    on_step: _training.Callback | None = None,
    on_epoch: _training.Callback | None = None,
    progress: bool | None = None,
    **options: typing.Unpack[_options.TrainOptions],
) -> _training.TrainResult:
    """Builds a small perceptron for a DataFrame or CSV files, and trains it as Model.train does."""
    return Model(_native.no_model()).train(
        data, on_step=on_step, on_epoch=on_epoch, progress=progress, **options
    )


def load_arrays(path: Path) -> Arrays:
    """Reads .npz, .npy, .safetensors or IDX. The arrays are read-only; a nameless one is ""."""
    return _native.load_arrays(os.fsencode(path))


def save_arrays(arrays: Inputs, path: Path) -> None:
    """Writes .safetensors, .npy or .npz, by the extension and atomically."""
    _native.save_arrays(arrays, os.fsencode(path))


def set_threads(count: int | None) -> None:
    """Limits the threads of all later calls that have no `threads`. None is one for each core."""
    if count is not None and count < 1:
        raise ValueError(f"the count of threads is {count}, but must be at least 1.")
    _native.set_threads(min(count or 0, 1 << 20))


def get_threads() -> int:
    """Gives the number of threads that such a call gets."""
    return _native.get_threads()


class Model:
    """A graph with its weights, from `load` or a `Builder`.

    It never changes, so threads may share it. Calls release the GIL, and read C-contiguous NumPy
    and DLPack arrays in place. The `with_` methods give a model that shares the rest.
    """

    __slots__ = ("_model",)

    def __init__(self, model: _native.Model) -> None:
        if not isinstance(model, _native.Model):
            raise TypeError("a Model comes from flatgrad.load or from a flatgrad.Builder.")
        self._model = model

    def __repr__(self) -> str:
        return f"<flatgrad.Model from {list(self.inputs)} to {self.outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_picklable()
        return load, (self.to_bytes(),)

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: Any) -> Model:
        return self

    def _require_picklable(self) -> None:
        if self._model.has_custom_ops():
            raise TypeError(
                "a model's custom ops cannot be pickled. Send to_bytes(), and bind them again."
            )

    @property
    def inputs(self) -> dict[str, ArrayType]:
        return {
            name: ArrayType(dtype, None if shape is None else tuple(shape))
            for name, dtype, shape in self._model.inputs()
        }

    @property
    def outputs(self) -> list[str]:
        return self._model.outputs()

    @property
    def parameters(self) -> Arrays:
        """Read-only views of the weights."""
        return self._model.parameters()

    def _read(self, data: Any, options: Mapping[str, Any], *, may_be_paths: bool = True) -> Any:
        """Gives a list of texts as a table, if the model has a tokenizer."""
        takes_text = options.get("tokenizer") or self._model.takes_text()
        return _texts.as_table(data, may_be_paths=may_be_paths) if takes_text else data

    def run(self, inputs: Inputs | Texts, **options: typing.Unpack[_options.RunOptions]) -> Arrays:
        """Computes the outputs, or the values named by `output`, perhaps `into` given arrays."""
        if type(inputs) is not dict:
            table = self._read(inputs, options, may_be_paths=False)
            if table is not inputs or _frames.is_frame(table):
                return self._model.run({}, {**options, "input": _frames.as_option(table)})
        return self._model.run(inputs, options)

    def grad(self, inputs: Inputs, **options: typing.Unpack[_options.GradOptions]) -> Arrays:
        """Computes the gradient of the `loss` for each value in `wrt`, under that value's name."""
        return self._model.grad(inputs, options)

    def jvp(
        self, inputs: Inputs, tangents: Inputs, **options: typing.Unpack[_options.JvpOptions]
    ) -> Arrays:
        """Computes how each output moves as the named values move by `tangents`."""
        return self._model.jvp(inputs, tangents, options)

    def hvp(
        self, inputs: Inputs, tangents: Inputs, **options: typing.Unpack[_options.HvpOptions]
    ) -> Arrays:
        """Computes how the loss's gradient for the named values moves as they do."""
        return self._model.hvp(inputs, tangents, options)

    def jacobian(
        self, inputs: Inputs, **options: typing.Unpack[_options.JacobianOptions]
    ) -> Arrays:
        """Computes the gradient of each element of the `output`, for each value in `wrt`.

        A result has the output's axes and then the value's. With several outputs, it is named
        "OUTPUT,VALUE".
        """
        return self._model.jacobian(inputs, options)

    def hessian(self, inputs: Inputs, **options: typing.Unpack[_options.HessianOptions]) -> Arrays:
        """Computes the `loss`'s second derivatives for each value in `wrt`.

        Those between two values are named "FIRST,SECOND".
        """
        return self._model.hessian(inputs, options)

    def check(self, inputs: Inputs, **options: typing.Unpack[_options.CheckOptions]) -> CheckReport:
        """Names the nodes whose gradients are wrong or not finite."""
        return check_report(*self._model.check(inputs, options))

    def train(
        self,
        data: Inputs | Path | Iterable[Path] | DataFrame | Texts | Batches,
        *,
        on_step: _training.Callback | None = None,
        on_epoch: _training.Callback | None = None,
        progress: bool | None = None,
        **options: typing.Unpack[_options.TrainOptions],
    ) -> _training.TrainResult:
        """Trains a copy on arrays, a DataFrame, files, or an iterable of batches like a DataLoader.

        A callback returns False to stop. Ctrl-C stops between two steps, and writes any checkpoint.
        Whatever is raised after some steps has the model as they left it, in `unfinished.model`.
        `progress` shows a bar: by default in a terminal or a notebook, if there is no callback.
        """
        given = {"data": data, "validate": options.get("validate")}
        read = {name: self._read(each, options) for name, each in given.items() if each is not None}
        return _training.run(self, {**options, "data": data, **read}, on_step, on_epoch, progress)

    def predict(
        self,
        paths: Path | Iterable[Path] | DataFrame | Texts,
        **options: typing.Unpack[_options.PredictOptions],
    ) -> Predictions:
        """Runs on a DataFrame, files or a list of texts, prepared as the training data was."""
        outputs, ids, targets, classes, rest = self._model.predict(
            _frames.as_option(self._read(paths, options, may_be_paths=False)), options
        )
        known = _frames.columns_named(paths, ids) if _frames.is_frame(paths) else None
        return Predictions(outputs, ids, targets, classes, AnswerColumns(*rest), known)

    def explain(
        self,
        data: Inputs | Path | Iterable[Path] | DataFrame | Texts,
        **options: typing.Unpack[_options.ExplainOptions],
    ) -> Explanation:
        """Shows what each sample's score depends on, for arrays or for what `predict` takes."""
        if not isinstance(data, Mapping):
            data = _frames.as_option(self._read(data, options, may_be_paths=False))
        method, maps, samples, *rest = self._model.explain(data, options)
        return Explanation(method, maps, list(map(ExplainedSample._make, samples)), *rest)

    def evaluate(
        self,
        data: Inputs | Path | Iterable[Path] | DataFrame | Texts,
        **options: typing.Unpack[_options.EvaluateOptions],
    ) -> Scorecard:
        """Gives the loss on labelled data, with the accuracy and confusion, or with the errors."""
        if isinstance(data, Mapping):
            return scorecard(*self._model.evaluate(data, options))
        table = _frames.as_option(self._read(data, options))
        return scorecard(*self._model.evaluate({}, {**options, "data": table}))

    def generate(
        self,
        prompt: _generating.Prompt,
        *,
        on_text: _generating.TextCallback | None = None,
        **options: typing.Unpack[_options.GenerateOptions],
    ) -> _generating.Generation:
        """Continues a text, or answers a chat: a list of dicts with "role" and "content".

        `on_text` gets each piece of text as it comes, and returns False to stop.
        """
        goes_on = None if on_text is None else lambda text: on_text(text) is not False
        found = _native.generate(self._model, _generating.as_prompt(prompt), options, goes_on)
        return _generating.Generation(**json.loads(found))

    def with_gradients(self, **options: typing.Unpack[_options.WithGradientsOptions]) -> Model:
        """Adds the gradients as outputs, NAME.grad, to save or to differentiate again."""
        return Model(self._model.with_gradients(options))

    def with_weights(self, weights: Inputs | Path) -> Model:
        """Replaces parameters by name, with copies of arrays or those of a file and its shards."""
        if isinstance(weights, Mapping):
            return Model(self._model.with_weights(weights))
        return Model(self._model.with_weights_file(os.fsencode(weights)))

    def with_loss(self, kind: str, **options: typing.Unpack[_options.WithLossOptions]) -> Model:
        """Adds a loss between the output and a new input, "labels". Several losses add up.

        The kinds are "cross-entropy", "binary-cross-entropy", "squared-error", "l1", "huber", "kl"
        and "cosine".
        """
        return Model(self._model.with_loss(kind, options))

    def with_op(
        self,
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        *,
        inputs: int = 1,
        outputs: int = 1,
        float64: bool = False,
        attributes: Mapping[str, Any] | None = None,
        infer: Callable[..., Any] | None = None,
    ) -> Model:
        """Binds the nodes whose op is `name`, or for ONNX "domain::Type", to pure functions.

        `forward(*inputs, **attributes)` returns the output, or a tuple of them.
        `backward(*inputs, *upstreams, **attributes)` returns the gradient of each input.
        `infer(*types, **attributes)` takes an ArrayType for each input, and returns the output's
        (dtype, shape), or a tuple of those. Without it, outputs are like the first input.
        """
        functions = (
            as_infer(infer, outputs),
            as_kernel(forward, partner=False),
            as_kernel(backward, partner=True),
        )
        defaults = dict(attributes or {})
        return Model(self._model.with_op(name, inputs, outputs, float64, defaults, functions))

    def with_plugin(self, path: Path) -> Model:
        """Binds the ops of a shared library, whose code then runs in this process."""
        return Model(self._model.with_plugin(os.fsencode(path)))

    def with_function(self, name: str, body: Model) -> Model:
        """Makes nodes whose op is `name` run `body`. NAME_bp is the partner of NAME."""
        return Model(self._model.with_function(name, body._model))

    def save(self, path: Path | Writable, **options: typing.Unpack[_options.SaveOptions]) -> None:
        """Writes .fg, .json, .onnx or .tflite, or the parameters alone as .safetensors or .npz.

        An open file gets .fg.
        """
        if isinstance(path, str | bytes | os.PathLike):
            self._model.save(os.fsencode(path), options)
        elif any(options.values()):
            raise ValueError("only a path can be saved to with options.")
        else:
            path.write(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Gives the bytes of a .fg file, which `load` takes."""
        return self._model.save_to_memory()
