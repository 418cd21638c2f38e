"""A model's answers for tables and pictures, and its scores on them."""

import importlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flatgrad._arguments import Arrays
from flatgrad._frames import DataFrame

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Answer:
    """One sample's class, or else its numbers in the units of the training data."""

    file: str  # Of a picture.
    label: str
    probability: float
    numbers: list[float]
    ids: dict[str, str] = field(default_factory=dict)  # The row's, as they are written.


class AnswerColumns(NamedTuple):
    files: list[str]
    ids: list[list[str]]
    labels: NDArray[np.int64]  # Places among the classes, or -1.
    probabilities: NDArray[np.float64]
    numbers: NDArray[np.float64]


@dataclass(frozen=True)
class Predictions:
    outputs: Arrays
    answers: list[Answer] = field(init=False)  # One for each row or picture, if it has labels.
    id_columns: list[str]
    targets: list[str]  # The names of the labels' columns.
    classes: list[str]  # In the order of the model's scores.
    _columns: AnswerColumns = field(repr=False)
    _ids: DataFrame = field(default=None, repr=False)  # Of a DataFrame, with its index.

    def __getattr__(self, name: str) -> list[Answer]:
        """Makes `answers` when they are first asked for, since `to_frame` is far quicker."""
        if name != "answers":
            raise AttributeError(f"Predictions have no {name!r}.")
        answers = vars(self)[name] = self._each_answer()
        return answers

    def _each_answer(self) -> list[Answer]:
        files, ids, labels, probabilities, numbers = self._columns
        names = [*self.classes, ""]
        rows = zip(labels.tolist(), probabilities.tolist(), numbers.tolist(), strict=True)
        return [
            Answer(
                files[row] if files else "",
                names[label],
                probability,
                values,
                {name: cells[row] for name, cells in zip(self.id_columns, ids, strict=True)},
            )
            for row, (label, probability, values) in enumerate(rows)
        ]

    def to_frame(self) -> DataFrame:
        """Gives the answers as a pandas DataFrame, with the index of the one that was run."""
        pandas = importlib.import_module("pandas")
        files, ids, labels, probabilities, numbers = self._columns
        if not len(labels):
            raise ValueError("the model does not know its labels, so it has only `outputs`.")
        if self._ids is not None:
            known = self._ids
        elif files:
            known = pandas.DataFrame({"file": files})
        else:
            cells = dict(zip(self.id_columns, map(_typed, ids), strict=True))
            known = pandas.DataFrame(cells, index=pandas.RangeIndex(len(labels)))
        if self.classes:
            classes = pandas.Series(_typed(self.classes))
            columns = [classes.reindex(labels).to_numpy(), probabilities]
            found = pandas.DataFrame(dict(enumerate(columns)), index=known.index)
            found.columns = [self.targets[0], "probability"]
        else:
            found = pandas.DataFrame(numbers, index=known.index, columns=self.targets)
        return pandas.concat([known, found], axis=1)


def _typed(texts: list[str]) -> list[Any]:
    """Gives whole numbers and truth values their types, so that they equal a DataFrame's own."""
    if all(map(_WHOLE.fullmatch, texts)):
        return list(map(int, texts))
    if all(text.lower() in ("true", "false") for text in texts):
        return [text.lower() == "true" for text in texts]
    return texts


class Errors(NamedTuple):
    """Of one column of a regression's labels, in its own units."""

    mae: float
    rmse: float
    max_error: float
    r2: float  # NaN if the labels do not vary.


@dataclass(frozen=True)
class Scorecard:
    """How well a model does on labelled data. str() gives what `flatgrad eval` prints."""

    samples: int
    loss: float
    accuracy: float | None  # From 0 to 1, for a classifier.
    classes: list[str]
    confusion: NDArray[np.int64] | None  # By the true class and then the predicted one.
    errors: dict[str, Errors]  # By target, for a regression.
    text: str = field(repr=False)
    json: str = field(repr=False)
    perplexity: float | None = None  # Of a language model.

    def __str__(self) -> str:
        return self.text


def scorecard(text: str, details: str) -> Scorecard:
    found = json.loads(details)
    confusion = np.array(found["confusion"], np.int64) if "confusion" in found else None
    errors = {
        each["target"]: Errors(*(_number(each[name]) for name in Errors._fields))
        for each in found.get("errors", [])
    }
    loss, accuracy, classes = (
        _number(found["loss"]),
        found.get("accuracy"),
        found.get("classes", []),
    )
    perplexity = _number(found["perplexity"]) if "perplexity" in found else None
    return Scorecard(
        found["samples"], loss, accuracy, classes, confusion, errors, text, details, perplexity
    )


def _number(value: float | None) -> float:
    """JSON has null for a number that is not finite."""
    return float("nan") if value is None else value
