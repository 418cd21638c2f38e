"""Batches as Python has them, in mappings, tuples and iterables, as arrays by name."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from flatgrad import _frames, _native
from flatgrad._arguments import Inputs

# A tuple or list has arrays in the order of the model's inputs, and may hold mappings too.
Batch: TypeAlias = Inputs | Sequence[Any]
Batches: TypeAlias = Iterable[Batch] | Callable[[], Iterable[Batch]]

_END = object()


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def named(batch: Any, inputs: Sequence[str]) -> dict[str, Any]:
    """Gives the batch's arrays for `inputs`, and leaves out the rest, such as ids and texts."""
    is_sequence = isinstance(batch, tuple | list)
    if is_sequence and set(getattr(batch, "_fields", ["_"])) <= set(inputs):
        return dict(batch._asdict())
    arrays: dict[str, Any] = {}
    nameless = []
    for part in batch if is_sequence else [batch]:
        if hasattr(part, "keys"):
            keys = list(part.keys())
            if keys and not any(key in inputs for key in keys):
                raise ValueError(f"a batch has {keys}, but the model's inputs are {list(inputs)}.")
            arrays |= {key: part[key] for key in keys if key in inputs}
        else:
            nameless.append(part)
    left = [name for name in inputs if name not in arrays]
    if len(nameless) > len(left):
        raise ValueError(
            f"a batch has {len(nameless)} arrays with no name, but the inputs for them are {left}. "
            "If the labels have none, add a loss."
        )
    return arrays | dict(zip(left, nameless, strict=False))


class Source:
    """Gives an iterable's batches by their place, for one epoch after another."""

    def __init__(self, batches: Any, inputs: Sequence[str]) -> None:
        self._start = batches if not isinstance(batches, Iterable) and callable(batches) else None
        self._batches = batches
        self._inputs = inputs
        self._epoch = 1
        self._index = 0
        self._rest: Iterator[Any] = self._iterate()
        self.is_one_shot = self._rest is batches
        try:
            self.count = len(batches)
        except TypeError:
            self.count = 0

    def _iterate(self) -> Iterator[Any]:
        return iter(self._start() if self._start else self._batches)

    def paths(self) -> list[Any] | None:
        """Gives all the items if they are paths, and not batches."""
        first = next(self._rest, _END)
        self._rest = itertools.chain([] if first is _END else [first], self._rest)
        return list(self._rest) if is_path(first) else None

    def at(self, epoch: int, index: int) -> dict[str, Any]:
        """Gives no arrays past the epoch's end."""
        if epoch != self._epoch:
            self._epoch, self._index, self._rest = epoch, 0, self._iterate()
        # A run that resumes passes over the batches that it has had.
        batch = next(itertools.islice(self._rest, index - self._index, None), _END)
        self._index = index + 1
        if batch is _END:
            return {}
        arrays = named(batch, self._inputs)
        if not arrays:
            raise ValueError(f"batch {index + 1} of epoch {epoch} is empty.")
        return arrays


def take_sources(options: dict[str, Any], inputs: Sequence[str]) -> dict[str, Source]:
    """Moves the options "data" and "validate" into the result, where they are batches."""
    sources = {}
    for name in ("data", "validate"):
        given = options.get(name)
        if given is None or is_path(given) or isinstance(given, Mapping | _native.DataFrame):
            continue
        if _frames.is_frame(given):
            options[name] = _frames.native_frame(given)
            continue
        if name == "validate" and isinstance(given, list | tuple) and not given:
            continue  # An empty list says nothing, as for any option.
        if hasattr(given, "shape") or (
            isinstance(given, tuple) and given and all(hasattr(part, "shape") for part in given)
        ):
            options[name] = named(given, inputs)  # All of the samples, as in (x, labels).
            continue
        source = Source(given, inputs)
        if paths := source.paths():
            options[name] = paths
            continue
        if source.is_one_shot and (options.get("epochs") or 1) > 1:
            raise ValueError(
                f'"{name}" is an iterator, which would be empty after the first epoch. Give a '
                "list, a DataLoader, or a function that returns a new iterator."
            )
        sources[name] = source
        del options[name]
    return sources
