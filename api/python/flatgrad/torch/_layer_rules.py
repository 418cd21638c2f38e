"""Rules for products, reductions, norms, losses and the other ops of layers."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from flatgrad.torch._nodes import RULES, Nodes, Ref, need, rule

_REDUCTIONS = {
    "sum": "reduce_sum",
    "mean": "reduce_mean",
    "prod": "reduce_prod",
    "amax": "reduce_max",
    "amin": "reduce_min",
    "logsumexp": "reduce_logsumexp",
    "any": "reduce_any",
    "all": "reduce_all",
}
_LOSS_REDUCTIONS = ("none", "mean", "sum")
Axes = int | list[int] | None


@rule("mm bmm mv dot")
def _matmul(g: Nodes, x: Ref, **other: Ref) -> str:
    return g("matmul", x, *other.values())


@rule("addmm")
def _addmm(g: Nodes, bias: Ref, mat1: Ref, mat2: Ref, beta: float, alpha: float) -> str:
    return g("gemm", mat1, mat2, bias, alpha=float(alpha), beta=float(beta))


@rule("_trilinear")
def _trilinear(g: Nodes, x: Ref, i2: Ref, i3: Ref, sumdim: list[int], **more: Any) -> str:
    letters = "abcdefghijklmnopqrstuvwxyz"[: x.rank + len(more["expand1"])]
    lacking = (more["expand1"], more["expand2"], more["expand3"], sumdim)
    terms = ["".join(c for at, c in enumerate(letters) if at not in gone) for gone in lacking]
    return g("einsum", x, i2, i3, equation=f"{','.join(terms[:3])}->{terms[3]}")


def _reduced(op: str, g: Nodes, x: Ref | str, dim: Axes, keepdim: bool, **attributes: Any) -> str:
    axes = [dim] if isinstance(dim, int) else dim or None
    return g(op, x, axes=axes, keep_dims=keepdim, **attributes)


def _reduce(op: str, g: Nodes, x: Ref, dim: Axes = None, keepdim: bool = False, **_: Any) -> str:
    need(g.out.dtype != torch.uint8 and (dim != [] or op not in ("reduce_any", "reduce_all")))
    return _reduced(op, g, g.cast(x), dim if x.rank else None, keepdim)


RULES |= {theirs: functools.partial(_reduce, ours) for theirs, ours in _REDUCTIONS.items()}


def _argument_of(which: str, g: Nodes, x: Ref, dim: int | None, keepdim: bool) -> str:
    if dim is None or x.rank == 0:
        return g.reshape(g(f"arg{which}", g.reshape(x, [-1])))
    return g(f"arg{which}", x, axis=dim, keep_dims=keepdim)


def _extreme(
    which: str, g: Nodes, x: Ref, dim: int | None = None, keepdim: bool = False
) -> list[str]:
    """Along an axis, the first extreme gets the whole gradient."""
    if dim is None:
        return [g(f"reduce_{which}", x)]
    need(x.rank > 0)
    places = g(f"arg{which}", x, axis=dim, keep_dims=True)
    both = [g("gather_elements", x, places, axis=dim), places]
    return both if keepdim else [g("squeeze", each, axes=[dim]) for each in both]


RULES |= {f"arg{which}": functools.partial(_argument_of, which) for which in ("max", "min")}
RULES |= {which: functools.partial(_extreme, which) for which in ("max", "min")}


@rule("var")
def _variance(
    g: Nodes, x: Ref, dim: Axes = None, correction: float | None = None, keepdim: bool = False
) -> str:
    correction = 1 if correction is None else correction
    need(correction == int(correction))
    axes = dim if x.rank else None
    return _reduced("reduce_variance", g, x, axes, keepdim, correction=int(correction))


def _root(g: Nodes, x: str, power: float = 2) -> str:
    """As in PyTorch's norms and deviations, its gradient at 0 is 0."""
    root = g("sqrt", x) if power == 2 else g("pow", x, g.cast(1 / power))
    return g("where", g("equals", x, g.cast(0)), g.cast(0), root)


@rule("std")
def _deviation(g: Nodes, x: Ref, **arguments: Any) -> str:
    return _root(g, _variance(g, x, **arguments))


@rule("var_mean")
def _variance_and_mean(g: Nodes, x: Ref, **arguments: Any) -> list[str]:
    return [_variance(g, x, **arguments), _reduce("reduce_mean", g, x, **arguments)]


@rule("std_mean")
def _deviation_and_mean(g: Nodes, x: Ref, **arguments: Any) -> list[str]:
    return [_deviation(g, x, **arguments), _reduce("reduce_mean", g, x, **arguments)]


def _norm_of(g: Nodes, x: str, power: float, dim: Axes, keepdim: bool) -> str:
    need(power > 0 or power == -math.inf)
    if power in (1, 2):
        return _reduced(f"reduce_norm{int(power)}", g, x, dim, keepdim)
    if math.isinf(power):
        return _reduced("reduce_max" if power > 0 else "reduce_min", g, g("abs", x), dim, keepdim)
    powers = g("pow", g("abs", x), g.cast(power))
    return _root(g, _reduced("reduce_sum", g, powers, dim, keepdim), power)


@rule("linalg_vector_norm")
def _vector_norm(g: Nodes, x: Ref, ord: float, dim: Axes, keepdim: bool, dtype: Any) -> str:
    return _norm_of(g, g.cast(x), ord, dim if x.rank else None, keepdim)


@rule("_cdist_forward _euclidean_dist")
def _distances(g: Nodes, x: Ref, x2: Ref, p: float = 2, **_: Any) -> str:
    gaps = g("subtract", g("expand_dims", x, axes=[-2]), g("expand_dims", x2, axes=[-3]))
    return _norm_of(g, gaps, p, -1, False)


@rule("_weight_norm_interface")
def _weight_norm(nodes: Nodes, v: Ref, g: Ref, dim: int) -> str:
    others = [axis for axis in range(v.rank) if axis != dim % v.rank]
    return nodes("multiply", v, nodes("divide", g, _norm_of(nodes, v.name, 2, others, True)))


def _along(op: str, g: Nodes, x: Ref, dim: int, **_: Any) -> str:
    return g(op, g.cast(x), axis=dim) if x.rank else g.reshape(g(op, g.reshape(g.cast(x), [1])))


RULES |= {op: functools.partial(_along, op) for op in ("cumsum", "cumprod", "logcumsumexp")}
RULES |= {f"_{op}": functools.partial(_along, op) for op in ("softmax", "log_softmax")}


@rule("topk")
def _top_k(g: Nodes, x: Ref, k: int, dim: int, largest: bool, sorted: bool) -> list[str]:
    need(x.rank > 0)
    return g.several("top_k", 2, x, k=k, axis=dim, largest=largest)


@rule("sort")
def _sort(g: Nodes, x: Ref, dim: int, descending: bool, stable: bool | None = None) -> list[str]:
    need(x.rank > 0)
    return _top_k(g, x, x.shape[dim], dim, descending, True)


@rule("kthvalue")
def _kth_value(g: Nodes, x: Ref, k: int, dim: int, keepdim: bool) -> list[str]:
    least = _top_k(g, x, k, dim, False, True)
    return [g.reshape(g("narrow", each, axis=dim, start=k - 1, count=1)) for each in least]


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(g: Nodes, weight: Ref, indices: Ref, offsets: Ref, mode: int, **at: Any) -> str:
    """Mode 0 is a sum, and 1 a mean."""
    need(mode in (0, 1) and not at["scale_grad_by_freq"])
    starts = g("narrow", g.cast(offsets, torch.int64), start=0, count=g.out.shape[0])
    places = g.constant(torch.arange(indices.shape[0])[:, None])
    passed = g("cast", g("less_equal", starts, places), dtype="int64")
    bags = g("subtract", g("reduce_sum", passed, axes=[1], keep_dims=True), g.constant(1))
    counts = g("not_equals", indices, g.cast(at["padding_idx"], indices.dtype))
    counts = g.reshape(g("cast_like", counts, weight), [-1, 1])
    given = at["per_sample_weights"]
    factors = counts if given is None else g("multiply", counts, g.reshape(given, [-1, 1]))

    def added(rows: str, width: int) -> str:
        zeros = g.broadcast(g.cast(0), [g.out.shape[0], width])
        return g("scatter_nd", zeros, bags, rows, reduction="add")

    sums = added(g("multiply", g("gather", weight, indices), factors), weight.shape[1])
    return g("divide", sums, g("maximum", added(counts, 1), g.cast(1))) if mode else sums


def _each_axis(numbers: list[int], x: Ref) -> list[int]:
    return numbers * (x.rank - 2) if len(numbers) == 1 else numbers


@rule("convolution")
def _convolution(
    g: Nodes, x: Ref, weight: Ref, bias: Ref | None, transposed: bool, **at: Any
) -> str:
    attributes = {
        "group": at["groups"],
        "strides": at["stride"],
        "pads": _each_axis(at["padding"], x) * 2,
        "dilations": at["dilation"],
    }
    if not transposed:
        return g("conv", x, weight, bias, **attributes)
    return g("conv_transpose", x, weight, bias, output_padding=at["output_padding"], **attributes)


def _pool(op: str, axes: int, g: Nodes, x: Ref, kernel_size: list[int], **at: Any) -> list[str]:
    need(at.get("divisor_override") is None)
    kernel, padding = (each * (axes // len(each)) for each in (kernel_size, at["padding"]))
    results = g.several(
        op,
        len(g.outputs),
        x if x.rank == axes + 2 else g("expand_dims", x, axes=[0]),
        kernel_shape=kernel,
        strides=at["stride"] or kernel,
        pads=padding * 2,
        dilations=at.get("dilation"),
        ceil_mode=at["ceil_mode"],
        count_include_pad=at.get("count_include_pad"),
    )
    # PyTorch's indices count within one channel.
    results[1:] = [g("floormod", y, g.constant(math.prod(x.shape[-axes:]))) for y in results[1:]]
    return results if x.rank == axes + 2 else list(map(g.reshape, results))


def _adaptive_pool(op: str, g: Nodes, x: Ref, output_size: list[int]) -> list[str]:
    pairs = list(zip(x.shape[-len(output_size) :], output_size, strict=True))
    need(all(new > 0 and old % new == 0 for old, new in pairs))
    kernel = [old // new for old, new in pairs]
    return _pool(op, len(kernel), g, x, kernel, stride=kernel, padding=[0], ceil_mode=False)


for _axes in (2, 3):
    RULES[f"adaptive_max_pool{_axes}d"] = functools.partial(_adaptive_pool, "max_pool")
    RULES[f"_adaptive_avg_pool{_axes}d"] = functools.partial(_adaptive_pool, "average_pool")
    RULES[f"max_pool{_axes}d_with_indices"] = functools.partial(_pool, "max_pool", _axes)
    RULES[f"avg_pool{_axes}d"] = functools.partial(_pool, "average_pool", _axes)


def _resize(
    mode: str, g: Nodes, x: Ref, output_size: list[int], align_corners: bool = False, **scales: Any
) -> str:
    pairs = zip(x.shape[2:], output_size, scales.values(), strict=True)
    need(align_corners or all(scale is None or old * scale == new for old, new, scale in pairs))
    need(x.dtype.is_floating_point)
    positions = "asymmetric" if mode == "nearest" else "half_pixel"
    return g(
        "resize",
        x,
        mode=mode,
        sizes=output_size,
        axes=list(range(2, x.rank)),
        nearest_mode="floor",
        coordinate_transformation_mode="align_corners" if align_corners else positions,
    )


RULES |= {f"upsample_nearest{n}d": functools.partial(_resize, "nearest") for n in (1, 2, 3)}
for _kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    RULES[f"upsample_{_kind}"] = functools.partial(
        _resize, "cubic" if "cubic" in _kind else "linear"
    )


@rule("grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    g: Nodes, x: Ref, grid: Ref, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> str:
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return g("grid_sample", x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


@rule("native_layer_norm")
def _layer_norm(
    g: Nodes, x: Ref, normalized_shape: list[int], weight: Ref | None, bias: Ref | None, eps: float
) -> str:
    affine = (each and g.cast(each) for each in (weight, bias))
    return g("layer_norm", x, *affine, axis=-len(normalized_shape), epsilon=float(eps))


@rule("native_group_norm")
def _group_norm(
    g: Nodes, x: Ref, weight: Ref | None, bias: Ref | None, group: int, eps: float, **_: Any
) -> str:
    affine = (each and g.cast(each) for each in (weight, bias))
    return g("group_norm", x, *affine, groups=group, epsilon=float(eps))


@rule("native_batch_norm cudnn_batch_norm")
def _batch_norm(
    g: Nodes,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    running_mean: Ref | None,
    running_var: Ref | None,
    training: bool,
    **numbers: float,
) -> str:
    momentum, epsilon = map(float, numbers.values())
    if running_mean is not None and running_var is not None:
        operands = (x, weight, bias, running_mean, running_var)
        settings = {"epsilon": epsilon, "momentum": 1 - momentum, "unbiased": True}
        return g("batch_norm", *operands, training=training, **settings)
    # With no statistics, it has no other mode.
    axes = [0, *range(2, x.rank)]
    centred = g("subtract", x, g("reduce_mean", x, axes=axes, keep_dims=True))
    variance = g("reduce_variance", x, axes=axes, keep_dims=True)
    y = g("multiply", centred, g("rsqrt", g("add", variance, g.cast(epsilon))))
    for op, each in (("multiply", weight), ("add", bias)):
        y = y if each is None else g(op, y, g.reshape(g.cast(each), [-1] + [1] * (x.rank - 2)))
    return y


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    g: Nodes,
    q: Ref,
    key: Ref,
    value: Ref,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Ref | None,
    scale: float | None,
) -> str:
    need(dropout_p == 0)
    operands = [each and each.name for each in (q, key, value, attn_mask)]
    groups = key.shape[1]
    if groups not in (1, q.shape[1]):  # Each key has several heads of queries.
        for index, each in enumerate((q, key, value, attn_mask)):
            if each is not None and each.rank == 4:
                batch, heads, *rest = each.shape
                parts = min(heads, groups)
                operands[index] = g.reshape(each, [batch, parts, heads // parts, *rest])
        return g.reshape(g("attention", *operands, scale=scale, causal=is_causal))
    return g("attention", *operands, scale=scale, causal=is_causal)


@rule("mkldnn_rnn_layer")
def _lstm(
    g: Nodes, x: Ref, hx_: Ref, cx_: Ref, reverse: bool, has_biases: bool, **more: Any
) -> list[str]:
    def gates(index: int) -> str:
        i, f, c, o = g.several("split", 4, more[f"weight{index}"])
        return g("concat", i, o, f, c)

    def one_way(array: Ref | str) -> str:
        return g("expand_dims", array, axes=[0])

    bias = one_way(g("concat", gates(2), gates(3))) if has_biases else None
    operands = (x, one_way(gates(0)), one_way(gates(1)), bias, None, one_way(hx_), one_way(cx_))
    y, h, c = g.several("lstm", 3, *operands, direction="reverse" if reverse else "forward")
    return [g("squeeze", y, axes=[1]), g("squeeze", h, axes=[0]), g("squeeze", c, axes=[0])]


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    g: Nodes, x: Ref, target: Ref, weight: Ref | None, reduction: int, ignore_index: int
) -> str:
    need(x.rank > 1)
    reduced = _LOSS_REDUCTIONS[reduction]
    return g("nll_loss", x, target, weight, reduction=reduced, ignore_index=ignore_index)


def _loss(op: str, g: Nodes, x: Ref, target: Ref, reduction: int, **weights: Ref | None) -> str:
    need(x.shape == target.shape and not any(weights.values()))
    return g(op, g.cast(x), g.cast(target), reduction=_LOSS_REDUCTIONS[reduction])


RULES |= {
    "mse_loss": functools.partial(_loss, "mean_squared_error"),
    "binary_cross_entropy": functools.partial(_loss, "binary_cross_entropy"),
    "binary_cross_entropy_with_logits": functools.partial(_loss, "sigmoid_cross_entropy"),
}
