"""Rules for ops that work on each element, and for random ones."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from flatgrad.torch._nodes import RULES, Nodes, Ref, need, rule
from flatgrad.torch._tensors import dtype_name

_SAME_NAMES = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp expm1 floor
hardswish log log1p logaddexp maximum minimum mish neg reciprocal relu rsqrt sigmoid sign sin sinh
sqrt tan tanh trunc"""
_RENAMED = {
    "silu": "swish",
    "sgn": "sign",
    "fmod": "truncatemod",
    "remainder": "floormod",
    "floor_divide": "floordiv",
    "_prelu_kernel": "prelu",
}
_COMPARISONS = {
    "eq": "equals",
    "ne": "not_equals",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_BITS = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "toggle_bits"}


def _plain(op: str, g: Nodes, x: Ref | float, **others: Ref | float) -> str:
    return g(op, *(g.cast(each) for each in (x, *others.values())))


def _common_dtype(*operands: Ref | float) -> torch.dtype:
    return torch.result_type(
        *(torch.empty([1][: x.rank], dtype=x.dtype) if isinstance(x, Ref) else x for x in operands)
    )


def _compare(op: str, g: Nodes, x: Ref, other: Ref | float) -> str:
    dtype = _common_dtype(x, other)
    return _as_result(g, g(op, g.cast(x, dtype), g.cast(other, dtype)))


def _as_result(g: Nodes, truth: str) -> str:
    """In place, the result has its operand's dtype."""
    return truth if g.out.dtype == torch.bool else g("cast", truth, dtype=dtype_name(g.out.dtype))


def _logical(kind: str, g: Nodes, x: Ref, **other: Ref | float) -> str:
    return _as_result(
        g, g(f"boolean_{kind}", *(g.cast(y, torch.bool) for y in (x, *other.values())))
    )


def _bitwise(kind: str, g: Nodes, x: Ref, **other: Ref | float) -> str:
    if g.out.dtype == torch.bool:
        return _logical(kind, g, x, **other)
    return _plain(_BITS[kind], g, x, **other)


RULES |= {op: functools.partial(_plain, op) for op in _SAME_NAMES.split()}
RULES |= {theirs: functools.partial(_plain, ours) for theirs, ours in _RENAMED.items()}
RULES |= {theirs: functools.partial(_compare, ours) for theirs, ours in _COMPARISONS.items()}
RULES |= {f"logical_{kind}": functools.partial(_logical, kind) for kind in _BITS}
RULES |= {f"bitwise_{kind}": functools.partial(_bitwise, kind) for kind in _BITS}


def _scaled(g: Nodes, x: Ref | float, factor: float) -> str:
    return g.cast(x) if factor == 1 else g("multiply", g.cast(x), g.cast(factor))


@rule("add")
def _add(g: Nodes, x: Ref, other: Ref | float, alpha: float) -> str:
    return g(
        "boolean_or" if g.out.dtype == torch.bool else "add", g.cast(x), _scaled(g, other, alpha)
    )


@rule("sub")
def _sub(g: Nodes, x: Ref, other: Ref | float, alpha: float) -> str:
    return g("subtract", g.cast(x), _scaled(g, other, alpha))


@rule("rsub")
def _rsub(g: Nodes, x: Ref, other: Ref | float, alpha: float) -> str:
    return g("subtract", g.cast(other), _scaled(g, x, alpha))


@rule("mul")
def _mul(g: Nodes, x: Ref, other: Ref | float) -> str:
    return _plain("boolean_and" if g.out.dtype == torch.bool else "multiply", g, x, other=other)


@rule("div")
def _div(g: Nodes, x: Ref, other: Ref | float, rounding_mode: str | None = None) -> str:
    if x.name in g.draws and g.draws[x.name] == other and rounding_mode is None:
        # So PyTorch writes a dropout's mask. As a dropout, it has a mode that can be switched off.
        ones = g.broadcast(g.cast(1))
        return g.random("dropout", ones, ratio=1.0 - g.draws[x.name], training=True)
    quotient = _plain("floordiv" if rounding_mode == "floor" else "divide", g, x, other=other)
    return g("trunc", quotient) if rounding_mode == "trunc" else quotient


@rule("pow")
def _pow(g: Nodes, x: Ref | float, exponent: Ref | float) -> str:
    if not isinstance(exponent, Ref) and exponent == 2:
        return _plain("square", g, x)
    return _plain("pow", g, x, exponent=exponent)


@rule("exp2")
def _exp2(g: Nodes, x: Ref) -> str:
    return g("pow", g.cast(2), g.cast(x))


def _logarithm(base: float, g: Nodes, x: Ref) -> str:
    return g("divide", _plain("log", g, x), g.cast(math.log(base)))


RULES |= {f"log{base}": functools.partial(_logarithm, base) for base in (2, 10)}


@rule("hypot")
def _hypot(g: Nodes, x: Ref, other: Ref) -> str:
    both = g("stack", *(g.broadcast(g.cast(each)) for each in (x, other)))
    return g("reduce_norm2", both, axes=[0])


@rule("round")
def _round(g: Nodes, x: Ref, decimals: int = 0) -> str:
    if decimals == 0:
        return g("round", x)
    return g("divide", g("round", _scaled(g, x, 10.0**decimals)), g.cast(10.0**decimals))


@rule("isnan")
def _isnan(g: Nodes, x: Ref) -> str:
    return g("not_equals", x, x)


@rule("isinf")
def _isinf(g: Nodes, x: Ref) -> str:
    return g("isinf", x)


@rule("where")
def _where(g: Nodes, condition: Ref, self: Ref, other: Ref) -> str:
    return g("where", condition, g.cast(self), g.cast(other))


@rule("masked_fill")
def _masked_fill(g: Nodes, x: Ref, mask: Ref, value: Ref | float) -> str:
    return g("where", mask, g.cast(value), x)


@rule("clamp clamp_min clamp_max")
def _clamp(g: Nodes, x: Ref, min: Ref | float | None = None, max: Ref | float | None = None) -> str:
    return g("clip", *(None if each is None else g.cast(each) for each in (x, min, max)))


@rule("hardtanh")
def _hardtanh(g: Nodes, x: Ref, min_val: float, max_val: float) -> str:
    """Unlike clamp, it passes no gradient on a bound."""
    low, high = g.cast(min_val), g.cast(max_val)
    return g(
        "where", g("less_equal", x, low), low, g("where", g("greater_equal", x, high), high, x)
    )


@rule("threshold")
def _threshold(g: Nodes, x: Ref, threshold: float, value: float) -> str:
    return g("where", g("less_equal", x, g.cast(threshold)), g.cast(value), x)


@rule("gelu")
def _gelu(g: Nodes, x: Ref, approximate: str) -> str:
    return g("gelu", x, approximate=approximate)


@rule("leaky_relu")
def _leaky_relu(g: Nodes, x: Ref, negative_slope: float) -> str:
    return g("leaky_relu", x, alpha=float(negative_slope))


@rule("elu")
def _elu(g: Nodes, x: Ref, alpha: float, scale: float, input_scale: float) -> str:
    need(input_scale == 1)
    return g("selu", x, alpha=float(alpha), gamma=float(scale))


@rule("hardsigmoid")
def _hardsigmoid(g: Nodes, x: Ref) -> str:
    return g("hardsigmoid", x, alpha=1 / 6, beta=0.5)


@rule("softplus")
def _softplus(g: Nodes, x: Ref, beta: float, threshold: float) -> str:
    steep = _scaled(g, x, beta)
    smooth = g("softplus", steep) if beta == 1 else g("divide", g("softplus", steep), g.cast(beta))
    return g("where", g("greater", steep, g.cast(threshold)), x, smooth)


@rule("log_sigmoid_forward")
def _log_sigmoid(g: Nodes, x: Ref) -> str:
    return g("neg", g("softplus", g("neg", x)))


@rule("_to_copy convert_element_type clone alias lift_fresh lift_fresh_copy view_of")
def _copy_of(g: Nodes, x: Ref, **_: Any) -> str:
    return g.cast(x)


@rule("copy")
def _copy(g: Nodes, _: Ref, src: Ref, non_blocking: bool) -> str:
    return g.broadcast(src if src.dtype == g.out.dtype else g.cast(src))


@rule("fill zero")
def _fill(g: Nodes, _: Ref, value: Ref | float = 0) -> str:
    return g.broadcast(g.cast(value))


# What lay in the memory must not get into the model.
@rule("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
def _empty(g: Nodes, *_: Any, **__: Any) -> str:
    return g.broadcast(g.cast(0))


@rule("bernoulli")
def _bernoulli(g: Nodes, x: Ref, p: Ref | float | None = None, **_: Any) -> str:
    chances = x if p is None else p
    chance = g.broadcast(g.cast(chances, torch.float32))
    bits = g.random("bernoulli", chance, dtype=dtype_name(g.out.dtype))
    if not isinstance(chances, Ref):
        g.draws[bits] = chances
    return bits


@rule("native_dropout")
def _dropout(g: Nodes, x: Ref, p: float, train: bool | None) -> str:
    return g.random("dropout", x, ratio=float(p), training=train is not False)


def _draw(g: Nodes, op: str, **attributes: float) -> str:
    numbers = {name: float(number) for name, number in attributes.items()}
    return g.random(op, shape=list(g.out.shape), dtype=dtype_name(g.out.dtype), **numbers)


@rule("rand rand_like uniform")
def _uniform(g: Nodes, *_: Any, **arguments: Any) -> str:
    return _draw(g, "random_uniform", low=arguments.get("from", 0), high=arguments.get("to", 1))


@rule("randint randint_like")
def _randint(g: Nodes, first: Any, high: int | None = None, **arguments: Any) -> str:
    low = arguments.get("low", first if isinstance(first, int) and high is not None else 0)
    bounds = {"low": float(low), "high": float(first if high is None else high)}
    numbers = g.random("random_uniform", shape=list(g.out.shape), dtype="float64", **bounds)
    return g("cast", g("floor", numbers), dtype=dtype_name(g.out.dtype))


@rule("randn randn_like")
def _randn(g: Nodes, *_: Any, **__: Any) -> str:
    return _draw(g, "random_normal")


@rule("normal")
def _normal(
    g: Nodes, first: Ref | float, std: Ref | float, mean: float | None = None, **_: Any
) -> str:
    """The first argument is the mean, unless it is a tensor to fill."""
    spread = g("multiply", _draw(g, "random_normal"), g.cast(std))
    return g("stop_gradient", g("add", spread, g.cast(first if mean is None else mean)))


@rule("exponential")
def _exponential(g: Nodes, _: Ref, lambd: float, generator: Any) -> str:
    logarithm = g("log1p", g("neg", _draw(g, "random_uniform")))
    return g("divide", logarithm, g.cast(-lambd))
