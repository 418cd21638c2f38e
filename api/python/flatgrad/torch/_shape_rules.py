"""Rules for ops that move elements: views, joins, gathers and scatters."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flatgrad.torch._memory import Geometry
from flatgrad.torch._nodes import Nodes, Ref, need, rule


@rule("view _unsafe_view _reshape_alias reshape view_copy")
def _view(g: Nodes, x: Ref, **_: Any) -> str:
    need(x.dtype == g.out.dtype)
    return g.reshape(x)


@rule("unsqueeze")
def _unsqueeze(g: Nodes, x: Ref, dim: int) -> str:
    return g("expand_dims", x, axes=[dim])


@rule("squeeze")
def _squeeze(g: Nodes, x: Ref, dim: int | list[int] | None = None, **_: Any) -> str:
    if isinstance(dim, int) and len(g.out.shape) < x.rank:
        return g("squeeze", x, axes=[dim])
    return g.reshape(x)


def _permuted(g: Nodes, x: Ref | str, order: Sequence[int]) -> str:
    if list(order) == sorted(order):
        return x.name if isinstance(x, Ref) else x
    return g("transpose", x, permutation=list(order))


@rule("permute")
def _permute(g: Nodes, x: Ref, dims: list[int]) -> str:
    return _permuted(g, x, [axis % x.rank for axis in dims])


@rule("t transpose")
def _transpose(g: Nodes, x: Ref, dim0: int = 0, dim1: int = -1) -> str:
    order = list(range(x.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permuted(g, x, order)


@rule("expand")
def _expand(g: Nodes, x: Ref, **_: Any) -> str:
    return g.broadcast(x)


@rule("broadcast_in_dim")
def _broadcast_in_dim(g: Nodes, x: Ref, shape: list[int], broadcast_dimensions: list[int]) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return g.broadcast(g.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]))


@rule("slice")
def _slice(g: Nodes, x: Ref, dim: int, start: int | None, end: int | None, step: int) -> str:
    if list(g.out.shape) == x.shape:
        return x.name
    first = slice(start, end, step).indices(x.shape[dim])[0]
    return g("narrow", x, axis=dim, start=first, count=g.out.shape[dim], step=step)


@rule("select")
def _select(g: Nodes, x: Ref, dim: int, index: int) -> str:
    return g("squeeze", g("narrow", x, axis=dim, start=index % x.shape[dim], count=1), axes=[dim])


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(g: Nodes, x: Ref, dim: int, **_: Any) -> list[str]:
    return g.several("split", len(g.outputs), x, axis=dim, sizes=[y.shape[dim] for y in g.outputs])


@rule("unbind")
def _unbind(g: Nodes, x: Ref, dim: int) -> list[str]:
    return g.several("unstack", len(g.outputs), x, axis=dim)


@rule("cat")
def _cat(g: Nodes, parts: list[Ref], dim: int) -> str:
    return g("concat", *map(g.cast, parts), axis=dim)


@rule("stack")
def _stack(g: Nodes, parts: list[Ref], dim: int) -> str:
    return g("stack", *map(g.cast, parts), axis=dim)


@rule("repeat")
def _repeat(g: Nodes, x: Ref, repeats: list[int]) -> str:
    return g("tile", g.reshape(x, [1] * (len(repeats) - x.rank) + x.shape), repeats=repeats)


@rule("flip")
def _flip(g: Nodes, x: Ref, dims: list[int]) -> str:
    return g("reverse", x, axes=dims) if dims and x.rank else x.name


def _padded(g: Nodes, x: Ref, amounts: list[int], mode: str, value: str | None = None) -> str:
    """PyTorch lists a pair for each axis, from the last."""
    axes = [x.rank - 1 - index for index in range(len(amounts) // 2)]
    pads = amounts[::2] + amounts[1::2]
    return g("pad", x, None, value, pads=pads, axes=axes, mode=mode) if pads else x.name


@rule("constant_pad_nd")
def _constant_pad(g: Nodes, x: Ref, pad: list[int], value: float) -> str:
    return _padded(g, x, pad, "constant", g.cast(value))


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflection_pad(g: Nodes, x: Ref, padding: list[int]) -> str:
    need(min(padding) >= 0)
    return _padded(g, x, padding, "reflect")


@rule("replication_pad1d replication_pad2d replication_pad3d")
def _replication_pad(g: Nodes, x: Ref, padding: list[int]) -> str:
    need(min(padding) >= 0)
    return _padded(g, x, padding, "edge")


@rule("tril")
def _tril(g: Nodes, x: Ref, diagonal: int) -> str:
    return g("trilu", x, upper=False, k=diagonal)


@rule("triu")
def _triu(g: Nodes, x: Ref, diagonal: int) -> str:
    return g("trilu", x, upper=True, k=diagonal)


def _places(whole: Geometry, part: Geometry) -> Tensor:
    """The flat index in `whole` of each element of `part`, which lies in the same storage."""
    ends = (
        y.offset + sum(n * s - s for n, s in zip(y.shape, y.strides, strict=True))
        for y in (whole, part)
    )
    numbered = torch.arange(max(0, *ends) + 1)
    own, wanted = (numbered.as_strided(y.shape, y.strides, y.offset) for y in (whole, part))
    indices = torch.full_like(numbered, -1)
    indices[own.flatten()] = torch.arange(own.numel())
    places = indices[wanted]
    need(whole.dtype == part.dtype and bool((places >= 0).all()))
    return places


def _is_in_order(places: Tensor, whole: Ref) -> bool:
    return torch.equal(places.flatten(), torch.arange(math.prod(whole.shape)))


def part_of(g: Nodes, whole: Ref, part: Geometry) -> str:
    places = _places(whole.geometry, part)
    if _is_in_order(places, whole):
        return g.reshape(whole, part.shape)
    return g("gather", g.reshape(whole, [-1]), g.constant(places))


def with_part(g: Nodes, whole: Ref, part: Geometry, elements: str) -> str:
    places = _places(whole.geometry, part)
    if _is_in_order(places, whole):
        return g.reshape(elements, whole.shape)
    flat = (g.reshape(whole, [-1]), g.constant(places.flatten()), g.reshape(elements, [-1]))
    return g.reshape(g("scatter_elements", *flat), whole.shape)


@rule("as_strided unfold diagonal")
def _as_strided(g: Nodes, x: Ref, **_: Any) -> str:
    need(0 not in x.geometry.strides)  # Elements that share a place are not told apart.
    return part_of(g, x, g.out)


@rule("embedding")
def _embedding(
    g: Nodes, weight: Ref, indices: Ref, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> str:
    need(not scale_grad_by_freq)
    rows = g("gather", weight, indices)
    if padding_idx < 0:
        return rows
    is_padding = g(
        "expand_dims", g("equals", indices, g.cast(padding_idx, indices.dtype)), axes=[-1]
    )
    return g("where", is_padding, g("stop_gradient", rows), rows)


@rule("index_select")
def _index_select(g: Nodes, x: Ref, dim: int, index: Ref) -> str:
    need(x.rank > 0)
    return g("gather", x, g.reshape(index, [-1]) if index.rank == 0 else index, axis=dim)


@rule("gather")
def _gather(g: Nodes, x: Ref, dim: int, index: Ref, sparse_grad: bool) -> str:
    need(x.rank == index.rank > 0)
    return g("gather_elements", x, index, axis=dim)


def _scattered(g: Nodes, x: Ref, dim: int, index: Ref, source: Ref | float, reduction: str) -> str:
    need(x.rank == index.rank > 0)
    if not isinstance(source, Ref):
        updates = g.broadcast(g.cast(source), index.shape)
    elif source.shape != index.shape:
        updates = g("slice", source, starts=[0] * x.rank, ends=index.shape)
    else:
        updates = source.name
    return g("scatter_elements", x, index, updates, axis=dim, reduction=reduction)


@rule("scatter")
def _scatter(
    g: Nodes, x: Ref, dim: int, index: Ref, reduce: str | None = None, **source: Any
) -> str:
    reduction = {None: "none", "add": "add", "multiply": "mul"}[reduce]
    return _scattered(g, x, dim, index, next(iter(source.values())), reduction)


@rule("scatter_add scatter_reduce")
def _scatter_reduce(
    g: Nodes, x: Ref, dim: int, index: Ref, src: Ref, reduce: str = "sum", include_self: bool = True
) -> str:
    reduction = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "mean": "mean"}[reduce]
    if not include_self:
        need(reduce != "mean" and x.dtype.is_floating_point)
        neutral = {"sum": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}[reduce]
        x = dataclasses.replace(x, name=_scattered(g, x, dim, index, neutral, "none"))
    return _scattered(g, x, dim, index, src, reduction)


def _coordinates(g: Nodes, mask: Ref | str, count: int) -> str:
    """Of the true elements, as [rank, count]."""
    found = g("nonzero", mask)
    same = g("equals", g("shape_of", found, start=1), g.constant(count))
    g.guard(
        same, f"the model was loaded with {count} elements chosen here, and takes no other count"
    )
    return found


@rule("nonzero")
def _nonzero(g: Nodes, x: Ref) -> str:
    return g("transpose", _coordinates(g, x, g.out.shape[0]))


class _Indexing:
    """NumPy's rules. The indexed axes go to the front, where `points` are their coordinates."""

    def __init__(self, g: Nodes, x: Ref, indices: Sequence[Ref | None]) -> None:
        self.axes: list[int] = []
        columns: list[tuple[str, Sequence[int]]] = []
        axis = 0
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                need(index.rank > 0)
                count = int(index.read().count_nonzero())
                rows = g.several("unstack", index.rank, _coordinates(g, index, count))
                new = [(row, [count]) for row in rows]
            else:
                new = [] if index is None else [(g.cast(index, torch.int64), index.shape)]
            self.axes += range(axis, axis + len(new))
            columns += new
            axis += max(len(new), 1)
        self.shape = list(torch.broadcast_shapes(*(shape for _, shape in columns)))
        wide = [c if shape == self.shape else g.broadcast(c, self.shape) for c, shape in columns]
        self.points = g("stack", *wide, axis=-1)
        self.order = self.axes + [each for each in range(x.rank) if each not in self.axes]
        self.rest = [x.shape[each] for each in self.order[len(self.axes) :]]
        # In the result, adjacent indices stand where their axes stood, and any others in front.
        at = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        rank = len(self.shape)
        self.result_order = [
            *range(rank, rank + at),
            *range(rank),
            *range(rank + at, rank + len(self.rest)),
        ]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@rule("index _unsafe_index")
def _index(g: Nodes, x: Ref, indices: list[Ref | None]) -> str:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in (torch.int32, torch.int64):
        return g("gather", x, given[0][1], axis=given[0][0])
    at = _Indexing(g, x, indices)
    return _permuted(g, g("gather_nd", _permuted(g, x, at.order), at.points), at.result_order)


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    g: Nodes, x: Ref, indices: list[Ref | None], values: Ref, accumulate: bool, **_: Any
) -> str:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == torch.bool and values.rank == 0 and not accumulate:
        wide = g.reshape(mask, mask.shape + [1] * (x.rank - mask.rank))
        return g("where", wide, g.cast(values), x)
    at = _Indexing(g, x, indices)
    front = at.shape + at.rest
    need(values.rank <= len(front))
    updates = g.broadcast(g.cast(values), [front[axis] for axis in at.result_order])
    operands = (
        _permuted(g, x, at.order),
        at.points,
        _permuted(g, updates, _inverse(at.result_order)),
    )
    written = g("scatter_nd", *operands, reduction="add" if accumulate else "none")
    return _permuted(g, written, _inverse(at.order))


@rule("masked_select")
def _masked_select(g: Nodes, x: Ref, mask: Ref) -> str:
    need(x.shape == mask.shape)
    return _index(g, x, [mask])


@rule("masked_scatter")
def _masked_scatter(g: Nodes, x: Ref, mask: Ref, source: Ref) -> str:
    need(math.prod(source.shape) > 0)
    chosen = g.reshape(g.broadcast(g.cast(mask, torch.int64)), [-1])
    places = g("multiply", g("cumsum", chosen, exclusive=True), chosen)
    return g("where", mask, g.reshape(g("gather", g.reshape(source, [-1]), places)), x)
