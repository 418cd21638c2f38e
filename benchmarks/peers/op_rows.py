"""One use of each op, for `./dev bench ops`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision.ops as vision
from torch.nn import functional

from benchmarks.common.harness import Json

# A matrix is [r, k], and pictures are [n, c, h, h]. Both have about a million elements if large.
SIZES = {
    "small": {"r": 16, "k": 32, "n": 1, "c": 4, "h": 12},
    "large": {"r": 1024, "k": 1024, "n": 4, "c": 64, "h": 64},
}
# These compute nothing: they pass values on, or repeat other nodes (`./dev bench loops`).
UNTIMED = "if", "scan", "while", "after", "assert", "*_list", "list_of"


@dataclass(frozen=True)
class Drawn:
    """An operand of uniform random numbers. Any other is a constant, as NumPy reads it."""

    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    dtype: str = "float32"
    stored: bool = False  # In the model, and not fed.
    learns: bool = True  # If it holds floats, the partner gives its gradient.
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray


@dataclass(frozen=True)
class Row:
    name: str  # The op, and then any words that tell its rows apart.
    onnx: str  # Its name there. Without one, only PyTorch is a peer.
    pytorch: Callable[..., Any] | None  # From the drawn operands to the first results.
    operands: tuple[object, ...]
    attrs: Json
    outputs: int
    is_random: bool
    is_unordered: bool  # The rows of its first result may come in any order.


def row(name: str, onnx: str, pytorch: Any, *operands: object, **attrs: Any) -> Row:
    outputs, is_random = attrs.pop("outputs", 1), attrs.pop("is_random", False)
    is_unordered = attrs.pop("is_unordered", False)
    return Row(name, onnx, pytorch, operands, attrs, outputs, is_random, is_unordered)


def floats(*shape: int, low: float = -2, high: float = 2, **rest: Any) -> Drawn:
    return Drawn(shape, low, high, **rest)


def ints(high: int, *shape: int, low: int = 0, dtype: str = "int64", **rest: Any) -> Drawn:
    return Drawn(shape, low, high, dtype, **rest)


weights = partial(floats, low=-0.1, high=0.1, stored=True)
f32 = np.float32


def alike(words: str, *operands: object, **attrs: Any) -> Iterator[Row]:
    """Each word is OP:ONNX:PYTORCH. The last two default to the first; "-" is none."""
    for word in words.split():
        op, onnx, name = [*word.split(":"), "", ""][:3]
        name = name or op
        pytorch = None if name == "-" else getattr(functional, name, None) or getattr(torch, name)
        yield row(op, (onnx or op.capitalize()).strip("-"), pytorch, *operands, **attrs)


def element_rows(r: int, k: int, **_: int) -> Iterator[Row]:
    x, positive, unit = floats(r, k), floats(r, k, low=1.1, high=3), floats(r, k, low=-1, high=1)
    whole, truth = ints(99, r, k, low=1, dtype="int32"), ints(2, r, k, dtype="bool")
    yield from alike("abs asinh atan ceil cos cosh erf erfc:- exp expm1:- floor neg round", x)
    yield from alike("sign sin sinh square:- trunc:- celu elu mish relu selu softplus softsign", x)
    yield from alike("gelu sigmoid tanh hardswish:HardSwish leaky_relu:LeakyRelu swish::silu", x)
    yield from alike("shrink::- hardsigmoid:HardSigmoid:- thresholdedrelu:ThresholdedRelu:-", x)
    yield from alike("isfinite:- isinf:IsInf isnan:IsNaN identity::clone", x)
    yield from alike("ones_like:- zeros_like:-", floats(r, k, learns=False))
    yield from alike("acosh log log1p:- reciprocal rsqrt:- sqrt", positive)
    yield from alike("acos asin atanh tan", unit)
    yield from alike("add subtract:Sub multiply:Mul atan2:- maximum:Max minimum:Min", x, x)
    yield from alike("logaddexp:- chain:-:mul equals:Equal:eq not_equals:-:ne greater less", x, x)
    yield from alike("greater_equal:GreaterOrEqual less_equal:LessOrEqual", x, x)
    yield from alike("divide:Div floormod:-:remainder truncatemod:-:fmod", x, positive)
    yield from alike("pow:- raise:Pow:pow", positive, x)
    yield from alike("floordiv:-:floor_divide bitwise_and:BitwiseAnd", whole, whole)
    yield from alike("bitwise_or:BitwiseOr bitwise_xor:BitwiseXor", whole, whole)
    shifts = ints(9, r, k, dtype="int32")
    yield from alike("shift_bits:-:bitwise_left_shift", whole, shifts)
    yield from alike("rshift_bits:-:bitwise_right_shift", whole, shifts)
    yield from alike("toggle_bits:BitwiseNot:bitwise_not", whole)
    yield from alike("boolean_and:And:- boolean_or:Or:- boolean_xor:Xor:-", truth, truth)
    yield from alike("boolean_not:Not:logical_not", truth)
    yield from alike("where", truth, x, x)
    yield row("floormod of integers", "Mod", torch.remainder, whole, whole)
    yield row("clip", "Clip", lambda x: x.clip(-1, 1), x, f32(-1), f32(1))
    yield row("prelu", "PRelu", torch.prelu, x, weights(k))
    yield row("crelu", "", lambda x: torch.cat([x, -x], -1).relu(), x)
    yield row("squaredsubtract", "", lambda x, y: (x - y).square(), x, x)
    yield row("muladd", "", lambda x, y, z: z.addcmul(x, y), x, x, x)
    yield row("stop_gradient", "", lambda x: x.detach().clone(), x)
    yield row("cast", "Cast", torch.Tensor.half, x, to=10)
    yield row("cast_like", "CastLike", None, x, np.int32(0))
    yield row("as_float", "", lambda x: x.clone(), x)
    yield row("bitcast", "", lambda x: x.view(torch.int32).clone(), x, dtype="int32")
    for name, onnx in ("sum_n", "Sum"), ("mergeadd", ""), ("sum_gradients", ""):
        yield row(name, onnx, lambda x, y, z: x + y + z, x, x, x)
    for name, onnx in ("mean_n", "Mean"), ("mergeavg", ""):
        yield row(name, onnx, lambda x, y, z: (x + y + z) / 3, x, x, x)
    for name, onnx in ("maximum_n", "Max"), ("mergemax", ""):
        yield row(name, onnx, lambda x, y, z: x.maximum(y).maximum(z), x, x, x)
    yield row("minimum_n", "Min", lambda x, y, z: x.minimum(y).minimum(z), x, x, x)
    yield row("mergemaxindex", "", lambda x, y: (y > x).int(), x, x)


def reduction_rows(r: int, k: int, **_: int) -> Iterator[Row]:
    x, near_one = floats(r, k), floats(r, k, low=0.95, high=1.05)
    reductions: dict[str, Callable[..., Any]] = {
        "sum Sum": torch.sum,
        "mean Mean": torch.mean,
        "max Max": torch.amax,
        "min Min": torch.amin,
        "prod Prod": torch.prod,
        "logsumexp LogSumExp": torch.logsumexp,
        "logsum LogSum": lambda x, axis: x.sum(axis).log(),
        "norm1 L1": lambda x, axis: x.norm(1, axis),
        "norm2 L2": lambda x, axis: x.norm(2, axis),
        "sqnorm SumSquare": lambda x, axis: x.square().sum(axis),
    }
    for axis, where in enumerate(["of columns", "of rows"]):

        def along(function: Callable[..., Any], axis: int = axis) -> Callable[..., Any]:
            return lambda x: function(x, axis)

        for names, function in reductions.items():
            op, onnx = names.split()
            name, operand = f"reduce_{op} {where}", near_one if op in ("prod", "logsum") else x
            yield row(name, f"Reduce{onnx}", along(function), operand, [axis], keepdims=0)
        for onnx, function in ("ArgMax", torch.argmax), ("ArgMin", torch.argmin):
            yield row(f"{onnx.lower()} {where}", onnx, along(function), x, axis=axis, keepdims=0)
        yield row(f"softmax {where}", "Softmax", along(torch.softmax), x, axis=axis)
        yield row(f"log_softmax {where}", "LogSoftmax", along(torch.log_softmax), x, axis=axis)
        yield row(f"hardmax {where}", "Hardmax", None, x, axis=axis)
        yield row(f"cumsum {where}", "CumSum", along(torch.cumsum), x, axis)
        yield row(f"cumprod {where}", "", along(torch.cumprod), near_one, axis)
        yield row(f"logcumsumexp {where}", "", along(torch.logcumsumexp), x, axis)
        top = partial(torch.topk, k=5, dim=axis)
        yield row(f"top_k {where}", "TopK", top, x, [5], axis=axis, outputs=2)
    for name, shape in ("rows", (r, k)), ("a vector", (r * k // 4,)):
        order = partial(torch.sort, descending=True, stable=True)
        yield row(f"top_k sorts {name}", "TopK", order, floats(*shape), shape[-1:], outputs=2)
    vector = floats(r * k)
    yield row("top_k of a vector", "TopK", None, vector, [100], outputs=2)
    yield row("cumsum of a vector", "CumSum", partial(torch.cumsum, dim=0), vector, 0)
    yield row("argmax of a vector", "ArgMax", torch.argmax, vector, keepdims=0)
    yield row("argmax of short rows", "ArgMax", None, floats(r * k // 8, 8), axis=1)
    yield row("reduce_all", "", lambda x: x.all(1), ints(999, r, k, dtype="uint16"), axes=[1])
    yield row("reduce_any", "", lambda x: x.any(1), ints(2, r, k, dtype="bool"), axes=[1])
    yield row("reduce_variance", "", lambda x: x.var(1, correction=0), x, axes=[1])
    yield row("sum_like", "", lambda x, _: x.sum(0), x, floats(k, learns=False))


def indexing_rows(r: int, k: int, **_: int) -> Iterator[Row]:
    x, many, places = floats(r, k), r * k // 4, ints(k, r, k)
    vector, pairs = floats(r * k), ints(r, many, 2)
    yield row("gather rows", "Gather", lambda x, i: x.index_select(0, i), x, ints(r, r))
    yield row("gather columns", "Gather", lambda x, i: x.index_select(1, i), x, ints(k, k), axis=1)
    yield row("gather_elements", "GatherElements", lambda x, i: x.gather(1, i), x, places, axis=1)
    yield row("gather_nd", "GatherND", lambda x, i: x[i[:, 0], i[:, 1]], x, pairs)
    yield row(
        "reverse_sequence", "ReverseSequence", None, floats(16, r, k // 16), ints(17, r, low=1)
    )
    yield row("compress", "Compress", torch.masked_select, vector, ints(2, r * k, dtype="bool"))
    yield row("nonzero", "NonZero", lambda x: x.nonzero().T, ints(2, r, k, dtype="bool"))
    for kind, high in ("few", 100), ("many", many):
        yield row(f"unique of {kind}", "Unique", None, ints(high, many), outputs=4)
    yield row("unique of floats", "Unique", lambda x: x.detach().unique(), floats(many))
    yield row("unique of rows", "Unique", None, ints(3, many // 16, 4), axis=0, outputs=4)
    once = floats(r, k, learns=False, finish=np.argsort)
    scatter = "ScatterElements"
    yield row("scatter_elements", scatter, lambda x, *u: x.scatter(1, *u), x, once, x, axis=1)
    for ours, theirs in ("add", "sum"), ("max", "amax"), ("mul", "prod"):
        reduce = partial(lambda x, *u, how: x.scatter_reduce(1, *u, how), how=theirs)
        yield row(f"scatter_elements {ours}", scatter, reduce, x, places, x, axis=1, reduction=ours)
    adding = "ScatterND", lambda x, i, u: x.index_put(tuple(i.T), u, accumulate=True), x
    yield row("scatter_nd rows", *adding, ints(r, r, 1), x, reduction="add")
    yield row("scatter_nd elements", *adding, pairs, floats(many), reduction="add")
    cache, update = floats(2, 8, r // 2, k // 8), floats(2, 8, 1, k // 8)
    yield row("tensor_scatter", "TensorScatter", None, cache, update, ints(r // 2, 2))
    yield row("onehot", "OneHot", None, ints(k, r), k, f32([0, 1]))
    yield row("trilu", "Trilu", torch.triu, x)
    yield row("eye_like", "EyeLike", None, x)
    yield row("fill", "ConstantOfShape", None, ints(r * k + 1, 1, low=r * k))
    yield row("range", "Range", None, 0, ints(r * k + 1, low=r * k), 1)
    yield row("linspace", "", lambda a, b: torch.linspace(a, b, many), floats(), floats(), many)
    yield from alike("shape_of:Shape:- size::-", x)


def moving_rows(r: int, k: int, n: int, c: int, h: int) -> Iterator[Row]:
    x, pictures = floats(r, k), floats(n, c, h, h)

    def view(name: str, onnx: str, of: Callable[..., Any], *operands: object, **attrs: Any) -> Row:
        dense = torch.contiguous_format
        return row(name, onnx, lambda *x: of(*x).clone(memory_format=dense), *operands, **attrs)

    yield view("reshape", "Reshape", torch.flatten, x, [-1])
    yield view("flatten", "Flatten", lambda x: x.flatten(1), pictures)
    yield view("expand_dims", "Unsqueeze", lambda x: x[None], x, [0])
    yield view("squeeze", "Squeeze", torch.squeeze, floats(r, 1, k))
    yield view("align_to", "", lambda x, _: x[:, None], floats(r), x, axes=[0])
    yield view("broadcast_to", "Expand", lambda x: x.expand(r, k), floats(r, 1), [r, k])
    yield view("transpose", "Transpose", torch.t, x)
    yield view("move_axis", "", lambda x: x.movedim(0, 2), pictures, to=2)
    yield view("narrow", "", lambda x: x[:, 1:9], x, axis=1, start=1, count=8)
    yield view("slice", "Slice", lambda x: x[:, 1::2], x, [1], [k], [1], [2])
    yield view("strided_slice", "", lambda x: x[1::2, ::3], x, [1, 0], [r, k], [2, 3])
    yield row("reverse", "", lambda x: x.flip(1), x, axes=[1])
    yield row("tile", "Tile", lambda x: x.tile(2, 4), floats(r // 2, k // 4), [2, 4])
    yield row("concat", "Concat", lambda *x: torch.cat(x, 1), x, x, axis=1)
    yield row("stack", "", lambda *x: torch.stack(x, -1), x, x, axis=-1)
    yield row("split", "Split", None, x, axis=1, num_outputs=4, outputs=4)
    yield row("unstack", "", lambda x: [y.clone() for y in x], floats(2, r, k), outputs=2)
    for ours, theirs in ("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"):
        pad = partial(functional.pad, pad=[2] * 4, mode=theirs)
        yield row(f"pad {ours}", "Pad", pad, pictures, [0, 0, 2, 2] * 2, mode=ours)
    yield row("center_crop_pad", "CenterCropPad", None, x, [r - 4, k + 4])
    shuffle = partial(torch.pixel_shuffle, upscale_factor=2)
    yield row("depth_to_space", "DepthToSpace", shuffle, pictures, blocksize=2, mode="CRD")
    yield row("space_to_depth", "SpaceToDepth", None, pictures, blocksize=2)
    blocks = [2], [[0, 0]]
    yield view(
        "space_to_batch_nd",
        "",
        lambda x: x.view(-1, 2, k).transpose(0, 1),
        floats(1, r, k),
        *blocks,
    )
    yield view(
        "batch_to_space_nd",
        "",
        lambda x: x.transpose(0, 1).reshape(1, -1, k),
        floats(2, r // 2, k),
        *blocks,
    )


def picture_rows(n: int, c: int, h: int, **_: int) -> Iterator[Row]:
    x, channel, window = floats(n, c, h, h), weights(c), {"kernel_shape": [3, 3]}
    same, halving = window | {"pads": [1] * 4}, {"kernel_shape": [2, 2], "strides": [2, 2]}
    filters = weights(c, c, 3, 3)
    yield row("conv", "Conv", partial(torch.conv2d, padding=1), x, filters, **same)
    grouped = partial(torch.conv2d, padding=1, groups=c)
    yield row("conv depthwise", "Conv", grouped, x, weights(c, 1, 3, 3), group=c, **same)
    doubling = partial(torch.conv_transpose2d, stride=2)
    yield row("conv_transpose", "ConvTranspose", doubling, x, weights(c, c, 2, 2), **halving)
    yield row(
        "deform_conv",
        "DeformConv",
        lambda x, w, at: vision.deform_conv2d(x, at, w, padding=1),
        floats(1, c, h // 2, h // 2),
        filters,
        floats(1, 18, h // 2, h // 2),
        **same,
    )
    yield row("max_pool", "MaxPool", lambda x: functional.max_pool2d(x, 3, 1, 1), x, **same)
    yield row("average_pool", "AveragePool", lambda x: functional.avg_pool2d(x, 2), x, **halving)
    yield row("lp_pool", "LpPool", lambda x: functional.lp_pool2d(x, 2, 2), x, **halving)
    yield row("global_average_pool", "GlobalAveragePool", lambda x: x.mean((2, 3), True), x)
    yield row("global_max_pool", "GlobalMaxPool", lambda x: x.amax((2, 3), True), x)
    yield row("global_lp_pool", "GlobalLpPool", lambda x: x.norm(2, (2, 3), True), x)
    spread = ints(4, n, c, h, h, finish=lambda i: i + 4 * np.arange(i.size).reshape(i.shape))
    yield row("max_unpool", "MaxUnpool", None, x, spread, **halving)
    unfold = partial(functional.unfold, kernel_size=3, padding=1)
    yield row("im2col", "", lambda x: unfold(x).view(1, c, 3, 3, h, h), floats(1, c, h, h), **same)
    fold = partial(functional.fold, output_size=h, kernel_size=3, padding=1)
    yield row("col2im", "Col2Im", fold, floats(1, 9 * c, h * h), [h, h], [3, 3], pads=[1] * 4)
    statistics = weights(c, learns=False), weights(c, low=1, high=2, learns=False)
    yield row(
        "batch_norm",
        "BatchNormalization",
        lambda x, w, b, *known: functional.batch_norm(x, *known, w, b),
        x,
        channel,
        channel,
        *statistics,
    )
    affine = x, channel, channel
    yield row(
        "instance_norm",
        "InstanceNormalization",
        lambda x, *w: functional.instance_norm(x, None, None, *w),
        *affine,
    )
    yield row(
        "group_norm",
        "GroupNormalization",
        lambda x, *w: functional.group_norm(x, 2, *w),
        *affine,
        num_groups=2,
    )
    yield row("lrn", "LRN", lambda x: functional.local_response_norm(x, 3), x, size=3)
    yield row("mean_variance_norm", "MeanVarianceNormalization", None, x)
    for mode, theirs in ("nearest", "nearest-exact"), ("linear", "bilinear"), ("cubic", "bicubic"):
        for way, size in ("up", 2 * h), ("down", h // 3):
            resize = partial(functional.interpolate, size=size, mode=theirs)
            sizes, how = (None, None, [n, c, size, size]), {"nearest_mode": "round_prefer_ceil"}
            yield row(f"resize {mode} {way}", "Resize", resize, x, *sizes, mode=mode, **how)
        sample = partial(functional.grid_sample, mode=theirs.split("-")[0], align_corners=False)
        grid = floats(n, h, h, 2, low=-1, high=1)
        yield row(f"grid_sample {mode}", "GridSample", sample, x, grid, mode=mode)
    photo, grid = floats(1, 3, 8 * h, 8 * h), floats(1, 8 * h, 8 * h, 2, low=-1, high=1)
    sample = partial(functional.grid_sample, align_corners=False)
    yield row("grid_sample of a photo", "GridSample", sample, photo, grid)
    smooth = partial(functional.interpolate, size=3 * h, mode="bilinear", antialias=True)
    yield row(
        "resize a photo",
        "Resize",
        smooth,
        photo,
        None,
        None,
        [1, 3, 3 * h, 3 * h],
        mode="linear",
        antialias=1,
        exclude_outside=1,
    )
    yield row("upsample", "", partial(functional.interpolate, scale_factor=2), x, f32([1, 1, 2, 2]))
    shape = [n, c, 4 * h, 4 * h]
    affine_grid = partial(functional.affine_grid, size=shape, align_corners=False)
    yield row("affine_grid", "AffineGrid", affine_grid, floats(n, 2, 3), shape)

    def boxes(*shape: int, reach: float = 1) -> Drawn:
        def corners(b: np.ndarray) -> np.ndarray:
            b[..., -2:] = b[..., -4:-2] + 1 + reach * b[..., -2:]
            b[..., :-4] = 0
            return b

        return floats(*shape, low=0, high=h / 2, learns=False, finish=corners)

    bins = {"output_height": 7, "output_width": 7}
    for samples in 2, 0:
        align = partial(vision.roi_align, output_size=7, sampling_ratio=samples, aligned=True)
        yield row(
            f"roi_align of {samples or 'all'} samples",
            "RoiAlign",
            partial(lambda x, b, f: f(x, [b]), f=align),
            floats(1, c, h, h),
            boxes(2 * c, 4),
            [0] * 2 * c,
            sampling_ratio=samples,
            **bins,
        )
    yield row("max_roi_pool", "MaxRoiPool", None, x, boxes(2 * c, 5), pooled_shape=[7, 7])
    for name, classes, least in ("a detector", c, 0.98), ("all boxes", 1, 0):
        scores = floats(1, classes, h * h, low=0, high=1)
        yield row(
            f"non_max_suppression of {name}",
            "NonMaxSuppression",
            None,
            boxes(1, h * h, 4, reach=0.2),
            scores,
            [h * h],
            f32(0.5),
            f32(least),
        )


def layer_rows(r: int, k: int, c: int, h: int, **_: int) -> Iterator[Row]:
    x, few, row_weights = floats(r, k), floats(r // 8, k), weights(k)
    yield row("matmul", "MatMul", torch.matmul, few, weights(k, k))
    yield row("matmul of small matrices", "MatMul", torch.matmul, *[floats(r * 4, 4, 4)] * 2)
    yield row("gemm", "Gemm", functional.linear, few, weights(k, k), row_weights, transB=1)
    yield row("tensormmul", "", torch.inner, few, few, axes_a=[1], axes_b=[1])
    heads = floats(2, 4, 2 * h, c)
    for equation in "bhqd,bhkd->bhqk", "bhqd,bhqd->bq", "bhqd,bkqd->bhk":
        einsum = partial(torch.einsum, equation)
        yield row(f"einsum {equation}", "Einsum", einsum, heads, heads, equation=equation)
    yield row("matrix_determinant", "Det", torch.det, floats(2 * h, 2 * h, low=-0.25, high=0.25))
    yield row("matrix_determinant of many", "Det", torch.det, floats(8 * r, 3, 3))
    attend = functional.scaled_dot_product_attention
    yield row("attention", "", attend, heads, heads, heads)
    yield row("multi_head_attention", "Attention", attend, heads, heads, heads)
    tokens, theirs = [floats(1, 2 * h, 4 * c)] * 3, {"domain": "com.microsoft", "num_heads": 2}
    yield row("padded_attention", "MultiHeadAttention", None, *tokens, **theirs)
    lengths = np.int32([2 * h - 1]), np.int32(2 * h)
    yield row(
        "grouped_query_attention",
        "GroupQueryAttention",
        None,
        *tokens,
        None,
        None,
        *lengths,
        kv_num_heads=2,
        outputs=3,
        **theirs,
    )
    turns = [floats(2, 2 * h, c // 2)] * 2
    yield row("rotary_embedding", "RotaryEmbedding", None, heads, *turns)
    yield row(
        "layer_norm",
        "LayerNormalization",
        lambda x, *w: functional.layer_norm(x, [k], *w),
        x,
        row_weights,
        row_weights,
    )
    yield row(
        "rms_norm", "RMSNormalization", lambda x, w: torch.rms_norm(x, [k], w, 1e-5), x, row_weights
    )
    yield row("lp_normalize", "LpNormalization", functional.normalize, x)

    def recurrence(name: str, order: list[int], pytorch: Any = None, **attrs: Any) -> Row:
        def run(x: Any, *tables: Any) -> Any:
            gates = [
                table[0].unflatten(0, (len(order), -1))[order].flatten(0, 1) for table in tables
            ]
            state = torch.zeros(1, 8, 2 * c)
            first = [state, state] if pytorch is torch.lstm else state
            return pytorch(x, first, gates, False, 1, 0, True, False, False)[0][:, None]

        tables = [weights(1, 2 * c * len(order), 2 * c)] * 2
        onnx, x = name.split()[0].upper(), floats(h, 8, 2 * c)
        return row(name, onnx, pytorch and run, x, *tables, hidden_size=2 * c, **attrs)

    yield recurrence("rnn", [0], torch.rnn_tanh)
    yield recurrence("gru", [1, 0, 2], torch.gru, linear_before_reset=1)
    yield recurrence("lstm", [0, 2, 3, 1], torch.lstm)
    yield recurrence(
        "lstm of other activations",
        [0] * 4,
        activations=["HardSigmoid", "Elu", "Elu"],
        activation_alpha=[0.2, 1.0, 1.0],
        activation_beta=[0.5],
    )

    def fourier(transform: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x: torch.view_as_real(transform(x))

    whole = fourier(lambda x: torch.fft.fft(torch.view_as_complex(x)))
    yield row("dft", "DFT", whole, floats(r // 4, k, 2))
    yield row("dft of a prime length", "DFT", whole, floats(r // 16, k - 3, 2))
    half = fourier(lambda x: torch.fft.rfft(x[..., 0]))
    yield row("dft of a long real signal", "DFT", half, floats(1, r * k // 4, 1), onesided=1)
    window = torch.hann_window(k // 2)
    frames = partial(torch.stft, n_fft=k // 2, window=window, center=False, return_complex=True)
    yield row(
        "stft",
        "STFT",
        fourier(lambda x: frames(x[..., 0]).mT),
        floats(1, r * k // 8, 1),
        k // 8,
        window.numpy(),
    )
    length = ints(k + 1, low=k)
    yield from alike("blackman_window:BlackmanWindow:- hamming_window:HammingWindow:-", length)
    yield row("hann_window", "HannWindow", None, length)
    yield row("mel_weight_matrix", "MelWeightMatrix", None, 8, length, 16000, f32(0), f32(8000))


def causal_conv(x: Any, w: Any, bias: Any, past: Any) -> Any:
    return functional.silu(functional.conv1d(torch.cat([past, x], 2), w, bias, groups=len(w)))


def gated_delta_rule(q: Any, k: Any, v: Any, decay: Any, beta: Any) -> Any:
    """Takes 64 tokens at a time in products, which is the fastest way in PyTorch on a CPU."""
    q, k, v = (x[0].unflatten(1, (decay.shape[2], -1)).transpose(0, 1) for x in (q, k, v))
    state, results = torch.zeros(len(q), q.shape[2], v.shape[2]), []
    parts = (x.split(64, 1) for x in (q, k, v, decay.permute(2, 1, 0), beta.permute(2, 1, 0)))
    for queries, keys, values, steps, rates in zip(*parts, strict=True):
        total = steps.cumsum(1)
        faded = (total - total.mT).tril().exp().tril()
        errors = rates * (values - total.exp() * (keys @ state))
        links = rates * faded * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(links, errors, upper=False, unitriangular=True)
        results.append(total.exp() * (queries @ state) + (faded * (queries @ keys.mT)) @ updates)
        state = total[:, -1:].exp() * state + ((total[:, -1:] - total).exp() * keys).mT @ updates
    return torch.cat(results, 1).transpose(0, 1).flatten(1)[None] / q.shape[2] ** 0.5


def grouped_matmul(x: Any, w: Any, groups: Any) -> Any:
    order = groups.flatten().argsort()
    parts = x[order // groups.shape[1]].split(groups.flatten().bincount(minlength=len(w)).tolist())
    results = torch.cat([part @ matrix for part, matrix in zip(parts, w, strict=True)])
    return results[order.argsort()].unflatten(0, groups.shape)


def decode_q4_0(data: Any) -> Any:
    blocks = data.view(-1, 18)
    codes = torch.cat([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], 1).float()
    return (blocks[:, :2].contiguous().view(torch.float16).float() * (codes - 8)).flatten()


def language_model_rows(r: int, k: int, c: int, **_: int) -> Iterator[Row]:
    taps = weights(k, 1, 4), weights(k), floats(1, k, 3)
    yield row("causal_conv", "", causal_conv, floats(1, k, r // 2), *taps, activation="silu")
    tokens = floats(1, r // 2, 16 * c, low=-0.15, high=0.15)
    gates = floats(1, r // 2, 8, low=-0.2, high=0), floats(1, r // 2, 8, low=0, high=1)
    operands = tokens, tokens, tokens, None, *gates
    yield row("linear_attention", "", gated_delta_rule, *operands, q_num_heads=8, kv_num_heads=8)
    for name, count in ("one token", 1), ("many tokens", r // 2):
        experts = floats(count, k // 2), weights(8, k // 2, k // 2), ints(8, count, 2)
        yield row(f"grouped_matmul of {name}", "", grouped_matmul, *experts)
    codes, words = ints(16, r, k, dtype="uint8"), ints(256, r, k // 2, dtype="uint8")
    yield row("pack_codes", "", lambda x: x[:, ::2] | x[:, 1::2] << 4, codes, bits=4)

    def nibbles(x: Any, first: int = 0) -> Any:
        return torch.stack([x >> first & 15, x >> (4 - first) & 15], -1).flatten(1)

    yield row("unpack_codes", "", nibbles, words, k, bits=4)
    data = ints(100, r * k // 32 * 18, dtype="uint8")  # Every scale is finite.
    yield row("dequantize_gguf", "", decode_q4_0, data, format="gguf:q4_0", shape=[r * k])
    sizes = torch.tensor([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
    table = torch.cat([sizes, -sizes])
    yield row(
        "dequantize_nibbles",
        "",
        lambda x, scales: table[nibbles(x, 4).int()] * scales,
        ints(256, r * k // 64, 32, dtype="uint8"),
        floats(r * k // 64, 1),
        format="fp4",
        shape=[r * k // 64, 64],
        block_size=64,
    )


def training_rows(r: int, k: int, **_: int) -> Iterator[Row]:
    x, labels, chance = floats(r, k), ints(k, r), floats(r, k, low=0.01, high=0.99)
    truth = floats(r, k, low=0, high=1, learns=False, finish=np.round)
    yield from alike("softmax_cross_entropy:SoftmaxCrossEntropyLoss:cross_entropy", x, labels)
    yield from alike("nll_loss:NegativeLogLikelihoodLoss", x, labels)
    yield from alike("binary_cross_entropy:-", chance, truth)
    yield from alike("mean_squared_error:-:mse_loss", x, truth)
    yield from alike("sigmoid_cross_entropy:-:binary_cross_entropy_with_logits", x, truth)
    losses: dict[str, Callable[..., Any]] = {
        "absolute_difference": functional.l1_loss,
        "cosine_distance": lambda p, y: (1 - (p * y).sum(1)).mean(),
        "hinge": lambda p, y: (1 - (2 * y - 1) * p).relu().mean(),
        "huber": functional.huber_loss,
        "kl_divergence": lambda p, y: functional.kl_div(p.log_softmax(1), y, reduction="batchmean"),
        "log": functional.binary_cross_entropy,
        "log_poisson": functional.poisson_nll_loss,
        "mean_pairwssqerr": lambda p, y: 4 * (p - y).var(1).mean(),
        "mean_sqerr": functional.mse_loss,
        "sigm_cross_entropy": functional.binary_cross_entropy_with_logits,
        "softmax_cross_entropy": functional.cross_entropy,
    }
    for name, loss in losses.items():
        yield row(f"{name}_loss", "", loss, chance, f32(1), truth)

    def adam(w: Any, g: Any, mean: Any, square: Any, *peak: Any) -> Any:
        root = square.lerp(g * g, 0.001).maximum(*peak) if peak else square.lerp(g * g, 0.001)
        return w.addcdiv(mean.lerp(g, 0.1), root.div(0.001).sqrt_(), value=-10)

    # Each with its tensors, at a rate of 1 and in the first step.
    updates: dict[str, tuple[int, Callable[..., Any]]] = {
        "sgd": (2, torch.sub),
        "momentum": (3, lambda w, g, v: w - g.add(v, alpha=0.9)),
        "adagrad": (3, lambda w, g, s: w.addcdiv(g, s.addcmul(g, g).sqrt_(), value=-1)),
        "rmsprop": (3, lambda w, g, s: w.addcdiv(g, s.lerp(g * g, 0.01).sqrt_(), value=-1)),
        "adadelta": (4, lambda w, g, s, u: w - g * (u / s.lerp(g * g, 0.1)).sqrt_()),
        "adam": (4, adam),
        "amsgrad": (5, adam),
        "adamax": (4, lambda w, g, m, p: w - 10 * m.lerp(g, 0.1) / g.abs().maximum(0.999 * p)),
        "nadam": (4, lambda w, g, m, s: w - 10 * m.lerp(g, 0.19) / s.lerp(g * g, 0.001).sqrt_()),
    }
    state = floats(r, k, low=0.5, learns=False)
    for name, (tensors, update) in updates.items():
        settings = [f32(1), 1] if "am" in name else [f32(1)]
        yield row(f"{name}_step", "", update, *[state] * tensors, *settings)
    random = partial(row, is_random=True)
    yield random("dropout", "Dropout", None, x, f32(0.5), True)
    yield random("bernoulli", "Bernoulli", lambda p: p.detach().bernoulli(), chance)
    yield random("multinomial", "Multinomial", None, x, sample_size=32)
    yield random("random_normal", "RandomNormalLike", torch.randn_like, x)
    yield random("random_uniform", "RandomUniformLike", torch.rand_like, x)


def quantized_rows(r: int, k: int, n: int, c: int, h: int) -> Iterator[Row]:
    x, unsigned, signed = floats(r, k), (f32(0.02), np.uint8(128)), (f32(0.02), np.int8(0))
    byte = partial(ints, 256, dtype="uint8")
    stored = partial(ints, 64, low=-64, dtype="int8", stored=True)
    yield row("quantize", "QuantizeLinear", None, x, *unsigned)
    yield row("dequantize", "DequantizeLinear", None, byte(r, k), *unsigned)
    yield row("dynamic_quantize", "DynamicQuantizeLinear", None, x, outputs=3)
    fake = torch.fake_quantize_per_tensor_affine
    yield row("fake_quantize", "", lambda x: fake(x, 0.02, 128, 0, 255), x, *unsigned)
    yield row("round_weights", "", lambda x: fake(x, 0.02, 0, -127, 127), x, *signed)
    yield row(
        "quantize_to_floats",
        "",
        lambda x: (x.detach() / 0.02).round_().clip_(-128, 127),
        x,
        *signed,
    )
    yield row("dequantize_floats", "", lambda x: (x - 128) * 0.02, x, *unsigned)
    blocks = {"domain": "com.microsoft", "bits": 4, "block_size": 32}
    codes, scales = byte(k, k // 32, 16, stored=True), weights(k, k // 32)
    for name, count in ("one row", 1), ("many rows", r // 8):
        operands = floats(count, k), codes, scales
        yield row(
            f"dequantize_blocks for {name}", "MatMulNBits", None, *operands, K=k, N=k, **blocks
        )
    table = byte(k, k // 2, stored=True)
    yield row("gather_blocks", "GatherBlockQuantized", None, table, ints(k, r), scales, **blocks)
    product = byte(r // 8, k), stored(k, k)
    layer = byte(n, c, h, h), stored(c, c, 3, 3)
    yield row("matmul_integer", "MatMulInteger", None, *product, unsigned[1])
    yield row("conv_integer", "ConvInteger", None, *layer, unsigned[1])
    for name, onnx, (a, b) in ("matmul", "MatMul", product), ("conv", "Conv", layer):
        scaled = a, *unsigned, b, *signed, f32(1), unsigned[1]
        yield row(f"quantized_{name}", f"QLinear{onnx}", None, *scaled)


def forest(trees: int, depth: int, features: int) -> Json:
    """Full trees, whose node i has the children 2i + 1 and 2i + 2."""
    random, count = np.random.default_rng(0), 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * count), count)
    leaf = node >= count // 2
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": random.integers(0, features, len(node)),
        "nodes_values": random.uniform(-1, 1, len(node)),
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2),
        "target_treeids": tree[leaf],
        "target_nodeids": node[leaf],
        "target_ids": 0 * node[leaf],
        "target_weights": random.normal(size=leaf.sum()),
    }
    return {name: values.tolist() for name, values in lists.items()} | {"n_targets": 1}


def classical_rows(r: int, k: int, c: int, **_: int) -> Iterator[Row]:
    x, table = floats(r, k), floats(r, 16)

    def numbers(count: int) -> list[float]:
        return np.random.default_rng(0).uniform(-1, 1, count).tolist()

    def ml(name: str, onnx: str, *operands: object, **attrs: Any) -> Row:
        return row(name, onnx, None, *operands, domain="ai.onnx.ml", **attrs)

    yield ml("binarize", "Binarizer", x)
    yield ml("impute", "Imputer", x, imputed_value_floats=numbers(k))
    yield ml("scale_features", "Scaler", x, offset=numbers(k), scale=numbers(k))
    yield ml("normalize_rows", "Normalizer", x, norm="L2")
    yield ml("select_features", "ArrayFeatureExtractor", x, list(range(0, k, 3)))
    yield row("transform_scores", "", torch.sigmoid, x, post_transform="LOGISTIC")
    keys = list(range(0, 2 * k, 2))
    yield ml("lookup", "LabelEncoder", ints(2 * k, 64 * r), keys_int64s=keys, values_int64s=keys)
    yield ml("onehot of categories", "OneHotEncoder", ints(k, r), cats_int64s=keys)
    yield ml("linear_regressor", "LinearRegressor", x, coefficients=numbers(k))
    classes = {"classlabels_ints": [0, 1, 2], "outputs": 2}
    yield ml(
        "linear_classifier",
        "LinearClassifier",
        x,
        coefficients=numbers(3 * k),
        intercepts=numbers(3),
        **classes,
    )
    svm = {"kernel_type": "RBF", "kernel_params": [0.1, 0, 0], "support_vectors": numbers(48 * c)}
    yield ml(
        "svm_regressor",
        "SVMRegressor",
        table,
        coefficients=numbers(3 * c),
        rho=[0.5],
        n_supports=3 * c,
        **svm,
    )
    yield ml(
        "svm_classifier",
        "SVMClassifier",
        table,
        coefficients=numbers(6 * c),
        rho=numbers(3),
        vectors_per_class=[c] * 3,
        **svm,
        **classes,
    )
    trees = forest(2 * c, 7, 16)
    yield ml("tree_ensemble", "TreeEnsembleRegressor", table, **trees)
    yield ml("tree_ensemble of one row", "TreeEnsembleRegressor", floats(1, 16), **trees)
    grams = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "mode": "TF"}
    yield row(
        "tf_idf",
        "TfIdfVectorizer",
        None,
        ints(k, r // 8, 64),
        ngram_counts=[0, k],
        pool_int64s=[*range(k)] * 2,
        ngram_indexes=range(k + k // 2),
        **grams,
    )


def rows(size: str) -> dict[str, Row]:
    families: list[Callable[..., Iterator[Row]]] = [element_rows, reduction_rows, indexing_rows]
    families += [language_model_rows]
    families += [moving_rows, picture_rows, layer_rows, training_rows, quantized_rows]
    return {each.name: each for of in [*families, classical_rows] for each in of(**SIZES[size])}
