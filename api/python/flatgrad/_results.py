"""The plain records that calls give back."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class ArrayType(NamedTuple):
    """Either is None where a model's input leaves it open, and a size of -1 is any size."""

    dtype: str | None
    shape: tuple[int, ...] | None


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


@dataclass(frozen=True)
class CheckReport:
    """Faults and warnings are as in `flatgrad check --json`, and str() gives the summary."""

    faults: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    text: str
    json: str

    def __str__(self) -> str:
        return self.text
