"""Whole runs of training, and trainers for a loop of one's own."""

from __future__ import annotations

import os
import typing  # Python 3.10 lacks its Unpack, which only annotations name.
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flatgrad import _model, _native, _options, _progress_bar
from flatgrad._arguments import Arrays, Inputs, Path, Writable
from flatgrad._batches import Batch, named, take_sources
from flatgrad._results import CheckReport

_moments: dict[int, _native.Progress] = {}  # By the id of each Progress that a callback has now.


@dataclass(frozen=True)
class Progress:
    """A training run after a step, or after an epoch."""

    epoch: int  # From 1.
    step: int  # Since the run's start.
    samples: int  # Done in this epoch.
    loss: float  # The mean over those.
    lr: float  # The last step's learning rate.
    seconds: float  # Spent on this epoch.
    validation_loss: float | None
    accuracy: float | None  # From 0 to 1, where the loss is a cross-entropy.
    step_loss: float = 0.0  # The last step's own.
    epochs: int = 0  # How many the run is to have.
    part: float | None = None  # How much of this epoch is done, from 0 to 1, if that is known.
    # Where there are several losses: NAME, NAME.validation, and NAME.accuracy or NAME.error.
    metrics: dict[str, float] = field(default_factory=dict, hash=False)

    def model(self) -> _model.Model:
        """Gives a model with a copy of the present weights, while the callback runs."""
        if id(self) not in _moments:
            raise ValueError("a Progress has a model only while its callback runs.")
        return _model.Model(_moments[id(self)].model())


Callback = Callable[[Progress], bool | None]


class _StaysInItsProcess:
    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Becomes None, so that its exception can still go to another process."""
        return type(None), ()


@dataclass(frozen=True)
class _Unfinished(_StaysInItsProcess):
    model: _model.Model


@dataclass(frozen=True)
class FailedStep(_StaysInItsProcess):
    """A step that was not finite. The model has its weights, modes and dropout masks."""

    model: _model.Model
    batch: Arrays

    def check(self, **options: typing.Unpack[_options.CheckOptions]) -> CheckReport:
        """Replays the step in the gradient debugger, which names the node."""
        return self.model.check(self.batch, **options)


@dataclass(frozen=True)
class TrainResult:
    model: _model.Model
    epochs: list[Progress]
    best_epoch: int  # 0 without validation.
    stopped: bool  # By a callback, a Cancellation or a failure.
    settings: str = ""  # The optimizer, rate and batch that were used, in words.
    failure: str | None = None  # What cut the run short after it had trained.
    failed_step: FailedStep | None = None  # If that was a step that was not finite.


def _failed_step(kept: dict[str, Any]) -> FailedStep | None:
    model, batch = kept.pop("failed", (None, None))
    return model and FailedStep(_model.Model(model), batch)


def _goes_on(callback: Callback | None) -> Callable[[_native.Progress], bool] | None:
    if callback is None:
        return None

    def report(moment: _native.Progress) -> bool:
        now = Progress(*moment.fields())
        _moments[id(now)] = moment
        try:
            answer = callback(now)
        finally:
            del _moments[id(now)]
        return answer is None or bool(answer)

    return report


def run(
    model: _model.Model,
    options: dict[str, Any],
    on_step: Callback | None,
    on_epoch: Callback | None,
    progress: bool | None,
) -> TrainResult:
    """Does Model.train, whose data is the option "data"."""
    inputs = list(model.inputs)
    labels = options.get("labels") or "labels"
    if options.get("attach") or model._model.has_usual_loss(str(labels)):
        inputs.append(labels)
    sources = take_sources(options, inputs)
    arrays = options.pop("data") if isinstance(options.get("data"), Mapping) else {}
    if progress is None:  # Callbacks may print.
        progress = not on_step and not on_epoch and _progress_bar.can_be_seen()
    bar = _progress_bar.ProgressBar() if progress else None
    callbacks = (_goes_on(on_step), _goes_on(on_epoch), bar and bar.show)
    kept: dict[str, Any] = {}
    try:
        trained, epochs, best_epoch, stopped, settings, failure = _native.train(
            model._model, arrays, options, sources, callbacks, kept
        )
        history = [Progress(*each) for each in epochs]
    except BaseException as error:
        so_far = kept.get("model")
        vars(error)["unfinished"] = so_far and _Unfinished(_model.Model(so_far))
        vars(error)["failed_step"] = _failed_step(kept)
        raise
    finally:
        if bar:
            bar.close()
    ending = (best_epoch, stopped, settings, failure or None, _failed_step(kept))
    return TrainResult(_model.Model(trained), history, *ending)


class Trainer:
    """Trains a copy of a model one step at a time, on any batch that the model accepts.

    With `checkpoint`, a path or the result of `to_bytes`, it goes on from there, with the options
    that it had unless you give others. It can be pickled and copied.
    """

    __slots__ = ("_inputs", "_names", "_options", "_start", "_trainer")

    def __init__(
        self, model: _model.Model, **options: typing.Unpack[_options.TrainerOptions]
    ) -> None:
        self._start = model
        self._inputs = list(model.inputs)
        self._names = frozenset(self._inputs)
        self._options: dict[str, Any] = dict(options)
        checkpoint = self._options.pop("checkpoint", None)
        if hasattr(checkpoint, "read"):
            checkpoint = checkpoint.read()
        if isinstance(checkpoint, bytes | bytearray | memoryview):
            self._trainer = _native.create_trainer_from_memory(
                model._model, bytes(checkpoint), self._options
            )
        else:
            self._trainer = _native.create_trainer(model._model, options)

    def __repr__(self) -> str:
        return f"<flatgrad.Trainer after {self.steps} steps>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._start._require_picklable()
        return _resumed, (None, self.to_bytes(), self._options)

    def __copy__(self) -> Trainer:
        return _resumed(self._start, self.to_bytes(), self._options)

    def __deepcopy__(self, memo: Any) -> Trainer:
        return self.__copy__()

    def step(self, batch: Batch, *, lr: float | None = None, update: bool | None = None) -> float:
        """Returns the batch's loss from before the update. A step that fails changes nothing.

        `update` says whether this batch ends a step, in place of the count of `accumulate`. If the
        step is not finite, the error's `failed_step` replays it.
        """
        if type(batch) is not dict or not batch.keys() <= self._names:
            batch = named(batch, self._inputs)
        options = None if lr is None and update is None else {"lr": lr, "update": update}
        try:
            return self._trainer.step(batch, options)
        except ValueError as error:
            vars(error)["failed_step"] = _failed_step(vars(error))
            raise

    def apply_gradients(
        self, gradients: Inputs, *, lr: float | None = None, update: bool | None = None
    ) -> None:
        """Steps along gradients by weight's name. A weight with none, or with None, stays."""
        if isinstance(gradients, Mapping):
            gradients = {name: each for name, each in gradients.items() if each is not None}
        self._trainer.apply_gradients(gradients, {"lr": lr, "update": update})

    def end_epoch(self, validation_loss: float | None = None) -> None:
        """Moves on a schedule that counts epochs. A plateau goes by the loss, or the steps' own."""
        self._trainer.end_epoch(None if validation_loss is None else float(validation_loss))

    @property
    def steps(self) -> int:
        """How many updates are done, with those from before a checkpoint."""
        return self._trainer.counts()[0]

    @property
    def epochs(self) -> int:
        """How many have ended."""
        return self._trainer.counts()[1]

    @property
    def lr(self) -> float:
        """The last step's learning rate."""
        return self._trainer.counts()[2]

    def model(self) -> _model.Model:
        """Gives a model with a copy of the present weights."""
        return _model.Model(self._trainer.model())

    def save(self, path: Path | Writable) -> None:
        """Writes a checkpoint with all of the trainer's state. A path is replaced atomically."""
        if isinstance(path, str | bytes | os.PathLike):
            self._trainer.save(os.fsencode(path))
        else:
            path.write(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Gives what `save` would write."""
        return self._trainer.save_to_memory()


def _resumed(model: _model.Model | None, checkpoint: bytes, options: dict[str, Any]) -> Trainer:
    options = options | {"checkpoint": checkpoint}
    return Trainer(model or _model.load(checkpoint), **options)
