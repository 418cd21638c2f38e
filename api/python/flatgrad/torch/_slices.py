"""Runs a model that was exported for one batch size on any other, a slice at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Shapes = Sequence[Sequence[int] | None]


class Slices:
    """The inputs whose first axis is not as declared hold the samples."""

    def __init__(self, declared: Shapes, inputs: Sequence[Tensor]) -> None:
        pairs = {
            index: (shape[0], len(x))
            for index, (shape, x) in enumerate(zip(declared, inputs, strict=True))
            if shape and x.dim() == len(shape) and shape[0] not in (-1, len(x))
        }
        self.sampled = tuple(pairs)
        self.size, self.count = next(iter(pairs.values()), (0, 0))
        self.applies = len(set(pairs.values())) == 1 and self.size > 0 and self.count > 0
        self._inputs = inputs

    def _with(self, rows: Tensor) -> list[Tensor]:
        return [x[rows] if at in self.sampled else x for at, x in enumerate(self._inputs)]

    def keeps_samples_apart(self, run: Run) -> bool:
        """Whether each row of each output follows from its own sample, wherever that stands."""
        copies = self._with(torch.zeros(self.size, dtype=torch.long))
        with torch.no_grad():
            alike = run(copies)
            if not all(y.shape[:1] == (self.size,) and _is_near(y, y[:1]) for y in alike):
                return False
            for place in {0, self.size - 1}:
                mixed = [
                    _alone_at(place, x) if at in self.sampled else x for at, x in enumerate(copies)
                ]
                if not all(
                    _is_near(y[place], z[0]) for y, z in zip(run(mixed), alike, strict=True)
                ):
                    return False
        return True

    def run(self, run: Run) -> list[Tensor]:
        """The last slice is filled up with the first samples, whose results are dropped."""
        starts = range(0, self.count, self.size)
        parts = [run(self._with(torch.arange(at, at + self.size) % self.count)) for at in starts]
        return [torch.cat(each)[: self.count] for each in zip(*parts, strict=True)]


def _alone_at(place: int, copies: Tensor) -> Tensor:
    """The other samples differ in each element, and are zeros and ones, which any input takes."""
    mixed = (copies == 0).to(copies.dtype)
    mixed[place] = copies[place]
    return mixed


def _is_near(a: Tensor, b: Tensor) -> bool:
    size = float(b.double().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
    tolerance = 1e-4 if b.element_size() > 2 else 0.02
    return a.double().allclose(b.double(), 0, tolerance * size, equal_nan=True)
