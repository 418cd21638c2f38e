"""What a model's predictions depend on."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flatgrad._arguments import Arrays


class ExplainedSample(NamedTuple):
    file: str  # Of a picture.
    ids: list[str]  # A row's cells in `id_columns`.
    target_class: int  # The place of the score that is explained,
    label: str  # and its name, if the model has one.
    score: float
    baseline_score: float  # Integrated gradients add up to `score` less this. Otherwise NaN.
    steps: int
    tokens: list[str]


@dataclass(frozen=True)
class Explanation:
    """str() gives what `flatgrad explain` prints, for up to 20 samples."""

    method: str
    maps: Arrays  # In the shape of each input, or for Grad-CAM on a layer's grid.
    samples: list[ExplainedSample]
    columns: list[str]
    id_columns: list[str]
    weights: NDArray[np.float64]  # For each sample, those of the columns and then of its tokens.
    text: str = field(repr=False)

    def ranked(self, sample: int = 0) -> list[tuple[str, float]]:
        """A sample's columns and tokens, by the size of their weights."""
        names = self.columns + self.samples[sample].tokens
        parts = zip(names, self.weights[sample].tolist(), strict=False)
        return sorted(parts, key=lambda part: -abs(part[1]))

    def __str__(self) -> str:
        return self.text
