"""Write samples.txt: uses of libnd4j's ops, with right answers from PyTorch, NumPy and SciPy.

A line is an op's kind and name, and then a sample as in ops/language/op.h. Its attributes are
the node's arguments: i (integers), t (reals), b (bools), d (dimensions), scalar, and its Java
properties.
"""
# ruff: noqa: E731, SIM905

import colorsys
import math
from functools import partial
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.special
import torch
from torch.nn import functional as fn

torch.set_num_threads(1)
torch.set_default_dtype(torch.float64)
RANDOM = np.random.default_rng(1)
LINES = []


def rand(*shape, low=-2.0, high=2.0):
    """Distinct numbers with short decimals, none of them whole, so that none lies on a kink."""
    grid = [k / 100 for k in range(round(low * 100), round(high * 100)) if k % 50]
    count = math.prod(shape)
    return torch.tensor(RANDOM.choice(grid, count, replace=count > len(grid))).reshape(shape)


unit = partial(rand, low=0.05, high=0.95)
positive = partial(rand, low=0.3, high=2)


def ints(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def word(x):
    x = np.asarray(x.detach() if torch.is_tensor(x) else x)
    values = ",".join(f"{v:.7g}" if x.dtype.kind == "f" else str(int(v)) for v in x.ravel())
    dtype = "" if x.dtype == np.float64 else x.dtype.name
    return f"{dtype}[{','.join(map(str, x.shape))}]{{{values}}}"


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def write(kind, name, inputs, results, arguments):
    attrs = [f"{key}={value}".replace(" ", "") for key, value in arguments.items()]
    LINES.append(" ".join([kind, name, *map(word, inputs), *attrs, "->", *map(word, results)]))


def use(name, inputs, function, kind="Custom", bp=None, **arguments):
    """bp is where the backward op takes its upstream gradients, or "grad" for a loss."""
    inputs = [x.clone().requires_grad_(bool(bp) and x.is_floating_point()) for x in listed(inputs)]
    results = listed(function(*inputs))
    if not name.endswith("_bp"):
        write(kind, name, inputs, results, arguments)
    if not bp:
        return
    floats = [x for x in inputs if x.requires_grad]
    upstreams = [torch.ones_like(y) if bp == "grad" else rand(*y.shape) for y in results]
    gradients = torch.autograd.grad(results, floats, upstreams, materialize_grads=True)
    if bp == "grad":
        write(kind, name + "_grad", inputs, gradients, arguments)
    else:
        at = len(inputs) if bp == LAST else bp
        operands = inputs[:at] + upstreams + inputs[at:]
        write(kind, name.removesuffix("_bp") + "_bp", operands, gradients, arguments)


LAST = -1


def slope(function):
    def derivative(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]

    return derivative


def rational_tanh(x):
    u = 2 * x / 3
    return 1.7159 * u.sign() * (1 - 1 / (1 + u.abs() + u**2 + 1.41645 * u**4))


def activations():
    hard_sigmoid = lambda x: (0.2 * x + 0.5).clamp(0, 1)
    both = [  # The custom name, the legacy name, and the legacy derivative's.
        ("sigmoid", "sigmoid", "sigmoidderivative", torch.sigmoid),
        ("tanh", "tanh", "tanhderivative", torch.tanh),
        ("hardtanh", "hardtanh", "hardtanhderivative", fn.hardtanh),
        ("hardsigmoid", "hard_sigmoid", "hard_sigmoidderivative", hard_sigmoid),
        ("rationaltanh", "rational_tanh", "rational_tanh_derivative", rational_tanh),
        ("rectifiedtanh", "rectified_tanh", "rectified_tanh_derivative", lambda x: x.tanh().relu()),
        ("softsign", "softsign", "softsignderivative", fn.softsign),
        ("selu", "selu", "seluderivative", fn.selu),
        ("silu", "swish", "swishderivative", fn.silu),
        ("softplus", "softplus", None, fn.softplus),
        ("elu", "elu", None, fn.elu),
        (None, "mish", "mishderivative", fn.mish),
        (None, "gelu", "gelu_derivative", lambda x: x * (1.702 * x).sigmoid()),
        (None, "logsigmoid", None, fn.logsigmoid),
        (None, "tan", "tanderivative", torch.tan),
    ]
    for custom, legacy, derivative, function in both:
        if custom:
            use(custom, rand(4, low=-3, high=3), function, bp=LAST)
        use(legacy, rand(4), function, "TransformStrict")
        if derivative:
            use(derivative, rand(4), slope(function), "TransformStrict")
    k = math.sqrt(2 / math.pi)
    precise = lambda x: x / 2 * (1 + (k * (x + (0.044715 * x) ** 3)).tanh())
    use("precise_gelu", rand(4), precise, "TransformStrict")
    use("cubederivative", rand(3), lambda x: 3 * x**2, "TransformStrict")
    use("cube", rand(3), lambda x: x**3, bp=LAST)
    use("cube", rand(3), lambda x: x**3, "TransformSame")
    wide = partial(rand, 6, low=-4, high=9)
    for name, legacy, function, setting in [
        ("relu", "relu", lambda x: x.clamp(min=0.5), 0.5),
        ("relu6", "relu6", fn.relu6, 0),
        ("lrelu", "leakyrelu", lambda x: fn.leaky_relu(x, 0.3), 0.3),
        ("elu", "elu", lambda x: fn.elu(x, 0.7), 0.7),
    ]:
        use(name, wide(), function, bp=LAST, t=[setting])
        use(legacy, wide(), function, "Scalar", scalar=setting)
    use("leakyreluderivative", wide(), slope(fn.leaky_relu), "Scalar", scalar=0.01)
    use("thresholdedrelu", wide(), lambda x: x * (x > 1), bp=LAST, t=[1])
    use("crelu", rand(2, 2), lambda x: torch.cat([x, -x], 1).relu(), bp=LAST)
    prelu = lambda x, a: torch.where(x > 0, x, a[:, None] * x)
    use("prelu", [rand(2, 2, 3), rand(2)], prelu, bp=LAST, i=[2])
    use("softmax", rand(2, 3), lambda x: x.softmax(0), bp=1, i=[0])
    use("log_softmax", rand(2, 3), lambda x: x.log_softmax(-1), bp=1)


def maths():
    for name in "cos exp log sin acos asin atan sinh cosh log1p erf erfc expm1 asinh atanh".split():
        use(name, unit(3), getattr(torch, name), "TransformStrict")
    use("acosh", unit(3) + 1, torch.acosh, "TransformStrict")
    for name in ["abs", "sign", "neg", "reciprocal", "square", "ceil", "floor"]:
        use(name, rand(3), getattr(torch, name), "TransformSame")
    for name in ["sqrt", "rsqrt"]:
        use(name, unit(3), getattr(torch, name), "TransformFloat")
    odd = torch.tensor([1, math.inf, math.nan])
    for name in ["isinf", "isnan", "isfinite"]:
        use(name, odd, getattr(torch, name), "TransformBool")
    halves = torch.tensor([-2.5, -0.4, 0.5, 1.6])
    use("round", halves, lambda x: x.sign() * (x.abs() + 0.5).floor(), "TransformSame")
    use("rint", halves, torch.round, "TransformStrict")
    use("timesoneminus", rand(2), lambda x: x * (1 - x), "TransformSame")
    use("oneminus", rand(2), lambda x: 1 - x, "TransformSame")
    use("copy", rand(2), torch.clone, "TransformSame")
    for name, function in [("rint", "round"), ("Floor", "floor"), ("Log1p", "log1p")]:
        use(name, unit(3), getattr(torch, function))
    use("square", rand(3), torch.square)
    use("identity", rand(2), torch.clone, bp=LAST)
    use("stop_gradient", rand(2), torch.clone)
    use("check_numerics", rand(2), torch.clone)
    use("clipbyvalue", rand(4), lambda x: x.clamp(-1, 0.5), t=[-1, 0.5])

    nearest = np.vectorize(math.remainder)
    for name, scalar_name, function in [
        ("add", "add_scalar", torch.add),
        ("subtract", "sub_scalar", torch.sub),
        ("multiply", "mul_scalar", torch.mul),
        ("divide", "div_scalar", torch.div),
        ("realdiv", None, torch.div),
        ("reversesubtract", "rsub_scalar", lambda x, y: y - x),
        ("reversedivide", "rdiv_scalar", lambda x, y: y / x),
        ("floordiv", None, lambda x, y: (x / y).floor()),
        ("floormod", None, torch.remainder),
        ("mod", None, torch.remainder),
        ("squaredsubtract", None, lambda x, y: (x - y) ** 2),
        ("maximum", "max_scalar", torch.maximum),
        ("minimum", "scalar_min", torch.minimum),
        ("Pow", "pow", torch.pow),
        ("assign", "set_scalar", lambda x, y: y + 0 * x),
        (None, "fmod_scalar", torch.fmod),
        (None, "remainder_scalar", nearest),
        (None, "powderivative", lambda x, y: y * x ** (y - 1)),
        (None, "log_x", lambda x, y: x.log() / y.log()),
        (None, "step", lambda x, y: (x > y).double()),
    ]:
        if name:
            use(name, [positive(2, 2), positive(2) + 0.003], function, bp=LAST)
        if scalar_name:
            with_scalar = lambda x, f=function: f(x, torch.tensor(0.75))
            use(scalar_name, positive(3), with_scalar, "Scalar", scalar=0.75)
    use("replace_nans", odd, lambda x: x.nan_to_num(5, math.inf), "Scalar", scalar=5)
    for kind in ["TransformSame", "Pairwise"]:
        use("fmod", [rand(3), rand(3)], torch.fmod, kind)
    use("remainder", [rand(3), rand(3)], nearest, "TransformSame")
    use("tf_atan2", [rand(3), rand(3)], torch.atan2)
    zero = torch.tensor([0, 1.5])
    use("divide_no_nan", [rand(2), zero], lambda x, y: torch.where(y == 0, 0, x / y))
    use("xdivy", [zero, zero], lambda x, y: torch.where(x == 0, 0, x / y))
    use("xlogy", [zero, zero], torch.xlogy)
    use("xlog1py", [zero, zero - 1], torch.special.xlog1py)
    whole = [ints([7, -7, 9]), ints([2, 2, -4])]
    use("truncatediv", whole, partial(torch.div, rounding_mode="trunc"))
    use("reversemod", whole[::-1], lambda x, y: y.fmod(x))
    use("axpy", [rand(2), rand(2)], lambda x, y: 3 * x + y, t=[3])
    use("apply_sgd", [rand(2), rand(2)], lambda w, g: w - 0.1 * g, t=[0.1])
    three = [rand(4), rand(4), rand(4)]
    use("mergeadd", three, lambda *x: sum(x), bp=LAST)
    use("mergeavg", three, lambda *x: sum(x) / 3, bp=LAST)
    use("mergemax", three, lambda *x: torch.stack(x).amax(0), bp=LAST)
    use("mergemaxindex", three, lambda *x: torch.stack(x).argmax(0), i=[10])


def logic():
    x, y = ints([1, 2, 3]), ints([2, 2, 2])
    for name, legacy, function in [
        ("equals", "equals_scalar", torch.eq),
        ("not_equals", "notequals_scalar", torch.ne),
        ("less", "lessthan_scalar", torch.lt),
        ("less_equal", "lessthanorequal_scalar", torch.le),
        ("greater", "greaterthan_scalar", torch.gt),
        ("greater_equal", "greaterthanorequal_scalar", torch.ge),
    ]:
        use(name, [x, y], function)
        use(legacy, x, partial(function, other=2), "ScalarBool", scalar=2)
    truths = [ints([0, 0, 1, 1], torch.bool), ints([0, 1, 0, 1], torch.bool)]
    for name in ["and", "or", "xor"]:
        function = getattr(torch, "bitwise_" + name)
        use("boolean_" + name, truths, function)
        use(name, truths, function, "TransformBool")
        use(name, truths, function, "PairwiseBool")
        use("bitwise_" + name, [x, y], function)
    use("boolean_not", truths[0], torch.logical_not)
    use("bool_not", truths[0], torch.logical_not, "TransformBool")
    use("toggle_bits", x, torch.bitwise_not)
    use("shift_bits", [x, y], torch.bitwise_left_shift)
    use("rshift_bits", [-9 * x, y], torch.bitwise_right_shift)
    bits = [ints([-127, 3, 5], torch.int8), ints([1, 7, 0], torch.int8)]
    use("cyclic_shift_bits", bits, lambda *_: ints([3, -127, 5], torch.int8))
    use("cyclic_rshift_bits", bits, lambda *_: ints([-64, 6, 5], torch.int8))
    use("is_non_decreasing", y, lambda _: np.True_)
    use("is_strictly_increasing", y, lambda _: np.False_)
    rows = [ints([1, 0], torch.bool), rand(2, 2), rand(2, 2)]
    use("select", rows, lambda c, a, b: torch.where(c[:, None], a, b))
    use("Where", rand(2, 3) > 0, torch.nonzero)
    use("match_condition_transform", rand(5), lambda x: x.abs() > 1, "TransformBool", t=[1, 0, 7])
    use("match_condition", rand(2, 3), lambda x: (x < 0).sum(1), "ReduceLong", t=[0, 0, 2], d=[1])
    use("Assert", truths[0][2:], lambda _: np.True_)
    use("noop", [], lambda: np.False_)


def reductions():
    norm = torch.linalg.vector_norm
    for name, kind, function in [
        ("reduce_sum", "ReduceSame", torch.sum),
        ("reduce_max", "ReduceSame", torch.amax),
        ("reduce_min", "ReduceSame", torch.amin),
        ("reduce_prod", "ReduceSame", torch.prod),
        ("reduce_mean", "ReduceFloat", torch.mean),
        ("reduce_norm1", "ReduceFloat", partial(norm, ord=1)),
        ("reduce_norm2", "ReduceFloat", norm),
        ("reduce_norm_max", "ReduceFloat", partial(norm, ord=math.inf)),
        ("reduce_sqnorm", "ReduceFloat", lambda x, **axes: (x * x).sum(**axes)),
    ]:
        use(name, [rand(2, 3), ints([0])], lambda x, _, f=function: f(x, dim=0), bp=1)
        use(name, rand(2, 3), partial(function, dim=1, keepdim=True), kind, d=[1], b=[1, 1])
    for name, kind, function in [
        ("amean", "ReduceFloat", lambda x: x.abs().mean()),
        ("asum", "ReduceSame", lambda x: x.abs().sum()),
        ("amax", "ReduceSame", lambda x: x.abs().max()),
        ("amin", "ReduceSame", lambda x: x.abs().min()),
        ("logsumexp", "ReduceFloat", lambda x: x.exp().sum().log()),
        ("countNonZero", "ReduceLong", torch.count_nonzero),
        ("countZero", "ReduceLong", lambda x: (x == 0).sum()),
        ("any", "ReduceBool", torch.any),
        ("all", "ReduceBool", torch.all),
        ("hasNaNs", "ReduceBool", lambda x: x.isnan().any()),
        ("hasInfs", "ReduceBool", lambda x: x.isinf().any()),
    ]:
        use(name, torch.tensor([[-3, 0], [0.5, 2]]), function, kind, d=[2**31 - 1])
    use("entropy", unit(3), lambda x: -(x * x.log()).sum(), "ReduceFloat")
    use("logentropy", unit(3), lambda x: (-(x * x.log()).sum()).log(), "ReduceFloat")
    use("reduce_logsumexp", rand(2, 3), lambda x: x.logsumexp(1, True), i=[1], t=[1])
    for name, legacy, function in [("variance", "var", torch.var), ("stdev", "std", torch.std)]:
        use("reduce_" + name, rand(2, 3), partial(function, dim=1), bp=1, i=[1], b=[0, 1])
        biased = partial(function, dim=0, correction=0, keepdim=True)
        use(legacy, rand(3, 2), biased, "SummaryStats", d=[0], biasCorrected=0, keepDims=1)
    use("moments", rand(3, 2), lambda x: (x.mean(0), x.var(0, correction=0)), i=[0])
    sums = lambda x, _: (torch.tensor(3.0), x.sum(0), (x * x).sum(0))
    use("sufficient_statistics", [rand(3, 2), ints([0])], sums)
    moments = lambda n, a, b: (a / n + 1, b / n - (a / n) ** 2)
    use("normalize_moments", [torch.tensor(4.0), rand(2), rand(2)], moments, t=[1])
    use("evaluate_reduction_shape", [ints([2, 3, 4]), ints([1])], lambda *_: ints([2, 1, 4]), b=[1])
    use("zero_fraction", torch.tensor([0, 1, 0, 0.0]), lambda _: np.float64(0.75))
    for name, legacy, function in [
        ("argmax", "imax", torch.argmax),
        ("argmin", "imin", torch.argmin),
        ("argamax", "iamax", lambda x, *axis: x.abs().argmax(*axis)),
        ("argamin", "iamin", lambda x, *axis: x.abs().argmin(*axis)),
    ]:
        use(name, rand(2, 3), lambda x, f=function: f(x, 1), i=[1])
        use(legacy, rand(2, 3), function, "IndexReduce")
    use("argmax", rand(2, 2, 3), lambda x: x.transpose(0, 1).flatten(1).argmax(1), i=[0, 2])
    use("ismax", rand(2, 3), lambda x: (x == x.amax(0)).double(), i=[0])
    use("top_k", rand(2, 4), lambda x: x.topk(2), i=[2])
    use("nth_element", [rand(2, 4), ints(1)], lambda x, _: x.kthvalue(2).values)
    among = lambda x, y: (x.topk(2).indices == y[:, None]).any(1)
    use("in_top_k", [rand(4, 4), ints([0, 1, 2, 3])], among, i=[2])
    use("cumsum", rand(2, 3), lambda x: x.flip(1).cumsum(1).flip(1) - x, bp=LAST, i=[1, 1, 1])
    use("cumprod", rand(2, 2), lambda x: x.flatten().cumprod(0).view(2, 2), bp=LAST, i=[0, 0])
    for name, function in [
        ("manhattan", lambda x, y: (x - y).abs().sum(1)),
        ("euclidean", lambda x, y: norm(x - y, dim=1)),
        ("cosinesimilarity", fn.cosine_similarity),
        ("cosinedistance", lambda x, y: 1 - fn.cosine_similarity(x, y)),
        ("dot", torch.linalg.vecdot),
        ("jaccarddistance", lambda x, y: 1 - x.minimum(y).sum(1) / x.maximum(y).sum(1)),
        ("hammingdistance", lambda x, y: (x != y).double().mean(1)),
    ]:
        use(name, [unit(2, 3), unit(2, 3)], function, "Reduce3", d=[1])
    use("reduce_dot_bp", [rand(2, 3), rand(2, 3)], torch.linalg.vecdot, bp=2, i=[1])


def losses():
    def pairwise(p, y):
        d = p - y
        return ((d[:, None] - d[:, :, None]) ** 2).sum((1, 2))[:, None] / 3

    each = {"reduction": "none"}
    for name, loss, reals, more in [
        ("log_loss", partial(fn.binary_cross_entropy, **each), [0], []),
        ("absolute_difference_loss", partial(fn.l1_loss, **each), [], []),
        ("mean_sqerr_loss", partial(fn.mse_loss, **each), [], []),
        ("hinge_loss", lambda p, y: (1 - (2 * y - 1) * p).relu(), [], []),
        ("huber_loss", partial(fn.huber_loss, delta=0.3, **each), [0.3], []),
        ("sigm_cross_entropy_loss", partial(fn.binary_cross_entropy_with_logits, **each), [0], []),
        (
            "softmax_cross_entropy_loss",
            lambda p, y: fn.cross_entropy(p, y, **each)[:, None],
            [0],
            [],
        ),
        ("log_poisson_loss", partial(fn.poisson_nll_loss, **each), [], []),
        ("cosine_distance_loss", lambda p, y: 1 - (p * y).sum(1, True), [], [1]),
        ("mean_pairwssqerr_loss", pairwise, [], []),
    ]:
        mean = lambda p, w, y, f=loss: (f(p, y) * w).mean()
        inputs = [unit(2, 3), positive(2, 1), unit(2, 3) + 0.003]
        use(name, inputs, mean, bp="grad", i=[3, *more], t=reals)
    use("l2_loss", rand(3), lambda x: (x * x).sum() / 2)
    entropy = partial(fn.cross_entropy, **each)
    use("softmax_cross_entropy_loss_with_logits", [rand(2, 3), unit(2, 3)], entropy, bp="grad")
    sparse = "sparse_softmax_cross_entropy_loss_with_logits"
    use(sparse, [ints([2, 0]), rand(2, 3)], lambda y, x: entropy(x, y), bp="grad")
    weighted = lambda y, x, w: fn.binary_cross_entropy_with_logits(x, y, pos_weight=w, **each)
    use("weighted_cross_entropy_with_logits", [unit(2, 3), rand(2, 3), positive(3)], weighted)


def norms():
    standard = lambda x: fn.layer_norm(x, [3], eps=0)
    use("standardize", rand(2, 3), standard, bp=LAST, i=[1])
    scaled = lambda x, gain, bias: standard(x) * gain + bias
    use("layer_norm", [rand(2, 3), rand(3), rand(3)], scaled, bp=LAST, i=[1])
    rows = rand(2, 3) * torch.tensor([[0.1], [2]])
    limited = lambda x, most: x / (x.norm(dim=1, keepdim=True) / most).clamp(min=1)
    use("clipbynorm", rows, partial(limited, most=1), bp=LAST, i=[1], t=[1])
    use("clipbyavgnorm", rows, partial(limited, most=0.6), bp=LAST, i=[1], t=[0.2])
    pair = [torch.tensor([3.0]), torch.tensor([0, 4.0])]
    use("clip_by_global_norm", pair, lambda x, y: (x / 5, y / 5, torch.tensor(5.0)), t=[1])
    x, mean, variance, gain, bias = rand(2, 2, 1, 2), rand(2), positive(2), rand(2), rand(2)
    given = partial(fn.batch_norm, eps=0.01)
    use("batchnorm", [x, mean, variance, gain, bias], given, i=[1, 1, 1], t=[0.01])
    plane = lambda x, m, v: (x - m) / (v + 0.01).sqrt()
    use("batchnorm", [x, rand(1, 2, 1, 2), unit(1, 2, 1, 2)], plane, i=[0, 0, 1, 3], t=[0.01])
    own = lambda x, _m, _v, g, b: given(x, None, None, g, b, True)
    moments = [x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)]
    use("batchnorm_bp", [x, *moments, gain, bias], own, bp=LAST, i=[1, 1, 1], t=[0.01])
    fused = lambda x, g, b, m, v: (given(x, m, v, g, b), 0 * m, 0 * v)
    use("fused_batch_norm", [x, gain, bias, mean, variance], fused, i=[1, 0], t=[0.01])
    training = lambda x, g, b: (own(x, 0, 0, g, b), moments[0], x.var((0, 2, 3)))
    use("fused_batch_norm", [x, gain, bias], training, i=[1, 1], t=[0.01])
    response = last(lambda x: fn.local_response_norm(x, 3, alpha=1.5, beta=0.75, k=2))
    use("lrn", rand(1, 1, 2, 4), response, bp=LAST, i=[1], t=[2, 0.5, 0.75])


def last(function):
    """For images that have their channels last."""
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def filters(w):
    return w.movedim((-1, -2), (0, 1))


def windows():
    image, volume = rand(1, 3, 4, 2), rand(1, 2, 2, 3, 2)
    w, b = rand(2, 2, 2, 2), rand(2)
    same = last(lambda x, w, b: fn.conv2d(fn.pad(x, (0, 0, 0, 1)), filters(w), b, 2))
    use("conv2d", [image, w, b], same, bp=LAST, i=[2, 2, 2, 2, 0, 0, 1, 1, 1, 1])
    dilated = lambda x, w: fn.conv2d(x, w.movedim(-1, 1), None, 1, (1, 0), (2, 1))
    use("conv2d", [rand(1, 2, 2, 2), w], dilated, bp=LAST, i=[2, 2, 1, 1, 1, 0, 2, 1, 0, 0, 2])
    causal = lambda x, w: fn.conv1d(fn.pad(x, (2, 0)), filters(w), dilation=2)
    use("conv1d", [rand(1, 2, 4), rand(2, 2, 1)], causal, bp=LAST, i=[2, 1, 0, 2, 2, 0])
    cube = [2, 1, 2, 1, 1, 1, 0, 0, 0, 1, 1, 1, 0]
    w3 = rand(2, 1, 2, 2, 1)
    use(
        "conv3dnew",
        [volume, w3],
        last(lambda x, w: fn.conv3d(x, filters(w))),
        bp=LAST,
        i=[*cube, 1],
    )
    spread3 = last(lambda x, w: fn.conv_transpose3d(x, filters(w)))
    use("deconv3d", [rand(1, 1, 2, 1, 1), w3], spread3, bp=LAST, i=[*cube, 1])
    by_shape = lambda _, w, g: spread3(g, w)
    use("deconv3d_tf", [ints([1, 2, 2, 2, 2]), w3, rand(1, 1, 2, 1, 1)], by_shape, i=[*cube, 1])
    spread = last(lambda x, w, *b: fn.conv_transpose2d(x, filters(w), *b, stride=2))
    strided = [2, 2, 2, 2, 0, 0, 1, 1]
    use("deconv2d", [rand(1, 1, 2, 2), w, b], spread, bp=LAST, i=[*strided, 0, 1])
    cut = lambda _, w, g: spread(g, w)[:, :3]
    use("deconv2d_tf", [ints([1, 3, 2, 2]), w, rand(1, 2, 1, 2)], cut, i=[*strided, 1, 1])
    use("pointwise_conv2d", [image, rand(1, 1, 2, 1)], lambda x, w: x @ w[0, 0], i=[1])
    each = last(lambda x, w: fn.conv2d(x, w.flatten(2).movedim(2, 0)[:, None], stride=2, groups=2))
    use("depthwise_conv2d", [image, w], each, bp=LAST, i=[*strided, 0, 1])
    separable = lambda x, w, p: each(x, w) @ p[0, 0]
    use("sconv2d", [image, w, rand(1, 1, 4, 1)], separable, bp=1, i=[*strided, 0, 1])
    highest = last(lambda x: fn.max_pool2d(x, 2, ceil_mode=True))
    use("maxpool2d", image, highest, bp=LAST, i=[*strided, 1, 0, 1])
    mean = lambda x: fn.avg_pool2d(x, 2, 2, 1)
    use("avgpool2d", rand(1, 1, 3, 3), mean, bp=LAST, i=[2, 2, 2, 2, 1, 1, 1, 1, 0, 1, 0])
    use("pnormpool2d", image, last(lambda x: fn.lp_pool2d(x, 2, 2)), bp=LAST, i=[*strided, 0, 2, 1])
    for name, pool in [("maxpool3dnew", fn.max_pool3d), ("avgpool3dnew", fn.avg_pool3d)]:
        use(name, volume, lambda x, f=pool: f(x, (2, 1, 2), 1), bp=LAST, i=[*cube, 0, 0])
    small = rand(1, 2, 2, 1)
    taller = last(lambda x: fn.interpolate(x, scale_factor=(3, 2)))
    use("upsampling2d", small, taller, bp=LAST, i=[3, 2, 0])
    deeper = lambda x: fn.interpolate(x, scale_factor=(2, 1, 2))
    use("upsampling3d", small[None], deeper, bp=LAST, i=[2, 1, 2, 1])
    for flags, corners in [([1, 0], True), ([0, 1], False)]:
        linear = last(partial(fn.interpolate, size=(3, 4), mode="bilinear", align_corners=corners))
        use("resize_bilinear", small, linear, i=[3, 4], b=flags)
    use(
        "resize_nearest_neighbor",
        [small, ints([3, 5])],
        last(lambda x, _: fn.interpolate(x, (3, 5))),
    )
    columns = lambda x: fn.unfold(x, 2, 1, (1, 0), 2).view(1, 1, 2, 2, 2, 2)
    use("im2col", rand(1, 1, 3, 4), columns, bp=LAST, i=[2, 2, 2, 2, 1, 0, 1, 1, 0])
    folded = lambda x: fn.fold(x.view(1, 4, 2), (2, 3), 2)
    use("col2im", rand(1, 1, 2, 2, 1, 2), folded, i=[1, 1, 0, 0, 2, 3, 1, 1, 0])
    patches = lambda x: x.unfold(1, 2, 1).unfold(2, 2, 2).movedim(3, -1)
    use("extract_image_patches", image, lambda x: patches(x).flatten(3), i=[2, 2, 1, 2, 1, 1, 0])
    dilation = lambda x, w: (patches(x) + w).amax((3, 4))
    use("dilation2d", [image, rand(2, 2, 2)], dilation, i=[0, 1, 1, 1, 1, 1, 1, 2, 1])
    contrast = lambda x: 3 * x - 2 * x.mean((0, 1))
    use("adjust_contrast_v2", rand(2, 2, 2), contrast, t=[3])


def matrices():
    use(
        "matmul",
        [rand(3, 2), rand(3, 1)],
        lambda a, b: 2 * (a.T @ b).T,
        bp=LAST,
        i=[1, 0, 1],
        t=[2],
    )
    product = lambda a, b: torch.tensordot(a, b, ([0, 2], [1, 0]))
    use("tensormmul", [rand(2, 1, 3), rand(3, 2, 2)], product, bp=LAST, i=[2, 0, 2, 2, 1, 0])
    batch = [rand(2), rand(2), rand(1, 2), rand(1, 2), rand(2, 2), rand(2, 2)]
    products = lambda k, _, a, b, c, d: (k[0] * a @ c, k[1] * b @ d)
    use("batched_gemm", batch, products, i=[0, 0, 1, 2, 2, 1, 2, 1, 2])
    dense = [rand(2, 3), rand(3, 2), rand(2)]
    use("xw_plus_b", dense, lambda x, w, b: x @ w + b, bp=LAST)
    use("relu_layer", dense, lambda x, w, b: (x @ w + b).relu())
    use("biasadd", [rand(1, 2, 2), rand(2)], lambda x, b: x + b[:, None], bp=LAST, b=[1])
    use("matrix_determinant", rand(2, 2), torch.det)
    use("cross", [rand(2, 3), rand(2, 3)], torch.linalg.cross)

    def attend(q, k, v, mask=None):
        mask = None if mask is None else mask[:, None].bool()
        return fn.scaled_dot_product_attention(q.mT, k.mT, v.mT, mask).mT

    def project(q, k, v, wq, wk, wv, wo):
        heads = [attend(wq[h] @ q, wk[h] @ k, wv[h] @ v) for h in range(2)]
        return wo.T @ torch.cat(heads, 1)

    qkv = [rand(2, 2, 1), rand(2, 2, 3), rand(2, 2, 3)]
    use("dot_product_attention", [*qkv, ints([[1, 0, 1], [1, 1, 0]])], attend, bp=3, i=[1, 0])
    weights = [rand(2, 3, 2), rand(2, 3, 2), rand(2, 2, 2), rand(4, 1)]
    use("multi_head_dot_product_attention", qkv + weights, project, bp=7, i=[1, 0])
    use("triu", rand(2, 3), lambda x: x.triu(1), bp=LAST, i=[1])
    use("tri", [], lambda: np.tri(2, 3, 1), i=[2, 3, 1])
    use("eye", [], lambda: torch.eye(2, 3).expand(2, 2, 3), i=[-99, 2, 3, 2])
    use("eye", ints([2]), lambda _: torch.eye(2))
    use("matrix_band_part", rand(3, 3), lambda x: x.triu(-1).tril(0), i=[1, 0])
    use("matrix_diag", rand(2, 2), torch.diag_embed)
    use("matrix_diag_part", rand(2, 3, 2), lambda x: x.diagonal(0, 1, 2))
    use("matrix_set_diag", [rand(3, 2), rand(2)], torch.diagonal_scatter)
    use("diag", rand(2, 1), lambda x: x.flatten().diag().view(2, 1, 2, 1))
    use("diag_part", rand(2, 1, 2, 1), lambda x: x.view(2, 2).diag()[:, None])
    use("trace", rand(2, 3), torch.trace)


def lstm_step(z, c, peepholes):
    i, f, g, o = z.chunk(4, -1)
    i, f = (i + c * peepholes[0]).sigmoid(), (f + c * peepholes[1]).sigmoid()
    c = f * c + i * g.tanh()
    o = (o + c * peepholes[2]).sigmoid()
    return i, c, f, o, g.tanh(), c.tanh(), o * c.tanh()


def recurrences():
    def lstm(x, wx, wr, b, h, c, p):
        steps = []
        for row in x:
            _, c, *_, h = lstm_step(row @ wx + h @ wr + b, c, p.chunk(3))
            steps.append(h)
        return torch.stack(steps), h, c

    def both_ways(x, wx, wr):
        zero = torch.zeros(1, 2)
        run = lambda x, k: lstm(x, wx[k], wr[k], 0, zero, zero, torch.zeros(6))[0]
        x = x.permute(2, 0, 1)
        return torch.cat([run(x, 0), run(x.flip(0), 1).flip(0)], 2).permute(1, 2, 0)

    x, h, c = rand(3, 1, 2), rand(1, 2), rand(1, 2)
    wx, wr, b, p = rand(2, 8), rand(2, 8), rand(8), rand(6)
    flags = [1, 0, 1, 1, 1, 1, 1, 1]
    use("lstmLayer", [x, wx, wr, b, h, c, p], lstm, bp=LAST, i=[0, 0, 2, 0, 0], t=[0], b=flags)
    operands = [rand(1, 2, 3), rand(2, 2, 8), rand(2, 2, 8)]
    use("lstmLayer", operands, both_ways, i=[2, 3, 2, 0, 0], t=[0], b=[0, 0, 0, 0, 0, 1, 0, 0])

    def cell(x, h, c, wx, wr, p, projection, b):
        forget = torch.tensor([0, 0, 1, 1, 0, 0, 0, 0])
        step = lstm_step(x @ wx + h @ wr + b + forget, c, p.chunk(3))
        return (step[6] @ projection).clamp(-0.1, 0.1), step[1]

    def block(x, c, h, w, pi, pf, po, b):
        i, g, f, o = (torch.cat([x, h], 1) @ w + b).chunk(4, 1)
        return lstm_step(torch.cat([i, f + 1, g, o], 1), c, [pi, pf, po])

    use("lstmCell", [x[0], h, c, wx, wr, p, rand(2, 2), b], cell, i=[1, 1], t=[0, 0.1, 1])
    use("lstmBlockCell", [x[0], c, h, rand(4, 8), *p.chunk(3), b], block, i=[1], t=[1, 0])

    def gru(x, h, wx, wh, b):
        return torch.gru(x, h[None], [wx.T, wh.T, b, 0 * b], True, 1, 0, False, False, False)[0]

    def gru_cell(x, h, w, wc, b, bc):
        r, u = (torch.cat([x, h], 1) @ w + b).sigmoid().chunk(2, 1)
        c = (torch.cat([x, r * h], 1) @ wc + bc).tanh()
        return r, u, c, u * h + (1 - u) * c

    def sru_cell(x, c, w, b):
        z, f, r = (x @ w + torch.cat([torch.zeros(2), b])).chunk(3, 1)
        c = z.lerp(c, f.sigmoid())
        return x.lerp(c.tanh(), r.sigmoid()), c

    def elman(x, wx, wh, b, h, batch_first=False):
        weights = [wx.T, wh.T, *b.chunk(2)]
        y, h = torch.rnn_tanh(x, h[None], weights, True, 1, 0, False, False, batch_first)
        return y, h[0]

    use("gru", [x, h, rand(2, 6), rand(2, 6), rand(6)], gru, bp=LAST)
    use("gruCell", [x[0], h, rand(4, 4), rand(4, 2), rand(4), rand(2)], gru_cell)
    use("sruCell", [x[0], c, rand(2, 6), rand(4)], sru_cell)
    weights = [rand(2, 2), rand(2, 2), rand(4), h]
    use("static_rnn", [x, *weights], elman)
    use("dynamic_rnn", [rand(1, 3, 2), *weights], partial(elman, batch_first=True))


def shapes():
    x = rand(2, 3)
    use("identity_n", [x, ints(2)], lambda *both: both)
    use("cast", x, lambda x: x.int(), i=[9])
    for name in "double float32 float16 int32 int64 uint32 uint64".split():
        use("to_" + name, ints([1, 200]), lambda x, dtype=name: x.numpy().astype(dtype))
    use("bitcast", torch.ones(1).float(), lambda x: x.view(torch.int32), i=[9])
    use("shape_of", x, lambda _: ints([2, 3], torch.int32))
    use("shapes_of", [x, x[0]], lambda *_: (ints([2, 3]), ints([3])))
    use("size", x, lambda _: ints(6))
    use("size_at", x, lambda _: ints(3), i=[-1])
    use("rank", x, lambda _: ints(2))
    use("broadcast_dynamic_shape", [ints([2, 1, 3]), ints([4, 1])], lambda *_: ints([2, 4, 3]))
    use("zeros_as", x, torch.zeros_like)
    use("ones_as", x, torch.ones_like)
    use("fill", ints([2]), lambda _: torch.full([2], 1.5), t=[1.5])
    use("fill_as", x[0], lambda x: torch.full_like(x, 1.5), t=[1.5])
    use("create", ints([2]), lambda _: ints([0, 0]), i=[99, 10], b=[1])
    use("range", [], lambda: torch.arange(2, 9, 3), i=[2, 9, 3])
    use("range", [], lambda: torch.arange(0, 1, 0.4), t=[0, 1, 0.4])
    for name, kind in [("lin_space", "Custom"), ("linspace", "Random")]:
        use(name, [rand(), rand(), ints(3)], torch.linspace, kind)
    use("meshgrid", [rand(2), rand(3)], partial(torch.meshgrid, indexing="xy"))
    use("reshape", x, lambda x: x.numpy().reshape(3, 2, order="F"), i=[-102, 3, -1])
    use("reshape", [x, ints([-1, 2])], lambda x, _: x.view(3, 2), i=[-99])
    use("reshapeas", [x, rand(6)], torch.Tensor.view_as)
    use("flatten", [x, rand(1)], lambda x, y: torch.cat([x.T.flatten(), y]), i=[102])
    use("flatten_2d", rand(2, 1, 2), lambda x: x.flatten(0, 1), i=[2])
    use("transpose", x, torch.t)
    use("permute", rand(1, 2, 3), lambda x: x.permute(2, 0, 1), i=[2, 0, 1])
    use("expand_dims", x, lambda x: x[..., None], i=[-1])
    use("squeeze", rand(1, 2, 1), lambda x: x[0], i=[0])
    use("broadcast_to", [rand(2), ints([2, 2])], lambda x, _: x.expand(2, 2))
    use("tile", rand(1, 2), lambda x: x.tile(2, 2), bp=LAST, i=[2, 2])
    use("reverse", x, lambda x: x.flip(1), bp=LAST, i=[1])
    turned = lambda x, _: torch.stack([x[0, [1, 0, 2]], x[1].flip(0)])
    use("reverse_sequence", [x, ints([2, 3])], turned, i=[1, 0])
    use("concat", [x, rand(2, 1)], lambda *x: torch.cat(x, 1), bp=2, i=[-1])
    use("concat", [x, rand(2, 1), ints(1)], lambda x, y, _: torch.cat([x, y], 1), bp=2, b=[1])
    use("stack", [x[0], x[1]], lambda *x: torch.stack(x, 1), i=[1])
    use("unstack", x, lambda x: x.unbind(1), i=[1])
    use("split", [ints(1), x], lambda _, x: x.chunk(3, 1), i=[3])
    use("split_v", [x, ints([-1, 1])], lambda x, _: x.split([2, 1], 1), i=[1])
    use("slice", x, lambda x: x[1:, 1:], bp=LAST, i=[1, 1, 1, -1])
    use("strided_slice", x, lambda x: x[1, ::2], bp=1, i=[2, 0, 2, 0, 1, 1, 0, 2, 0, 1, 2])
    margins = [x, ints([[1, 0], [0, 2]])]
    use("pad", margins, partial(np.pad, constant_values=7), i=[0], t=[7])
    use("mirror_pad", margins, partial(np.pad, mode="symmetric"), i=[1])
    deep = rand(1, 1, 2, 4)
    flat = deep.view(1, 1, 2, 2, 2, 1).transpose(2, 3).reshape(1, 2, 4, 1)
    use("depth_to_space", deep, lambda _: flat, i=[2, 1])
    use("space_to_depth", flat, lambda _: deep, i=[2, 1])
    batches, none = deep.movedim(3, 0).movedim(1, 3), ints([[0, 0], [0, 0]])
    use("space_to_batch", [flat, none], lambda *_: batches, i=[2])
    use("batch_to_space", [batches, none], lambda *_: flat, i=[2])
    use("space_to_batch_nd", [flat, ints([2, 2]), none], lambda *_: batches)
    use("batch_to_space_nd", [batches, ints([2, 2]), none], lambda *_: flat)


def indices():
    x, rows, updates = rand(3, 2), ints([2, 0]), rand(2, 2)
    use("gather", x, lambda x: x[:, 1], i=[1, 1])
    use("gather", [x, rows, ints(0)], lambda x, rows, _: x[rows])
    use("embedding_lookup", [x, rows], lambda x, rows: x[rows], i=[0])
    use("gather_nd", [x, ints([[2, 1], [0, 0]])], lambda x, at: x[at[:, 0], at[:, 1]])
    added = lambda _, updates, __: torch.zeros(3, 2).index_add(0, rows, updates)
    use("scatter_nd", [rows[:, None], updates, ints([3, 2])], added)
    for name, nd, combine in [
        ("upd", "update", lambda _, y: y),
        ("add", "add", torch.add),
        ("sub", "sub", torch.sub),
        ("mul", None, torch.mul),
        ("div", None, torch.div),
        ("max", None, torch.maximum),
        ("min", None, torch.minimum),
    ]:
        result = x.index_copy(0, rows, combine(x[rows], updates))
        use("scatter_" + name, [x, rows, updates], lambda *_, y=result: y)
        if nd:
            use("scatter_nd_" + nd, [x, rows[:, None], updates], lambda *_, y=result: y)
    for name, combine in [
        ("sum", torch.sum),
        ("prod", torch.prod),
        ("mean", torch.mean),
        ("max", torch.amax),
        ("min", torch.amin),
        ("sqrt_n", lambda x, axis: x.sum(axis) / len(x) ** 0.5),
    ]:
        reduced = lambda x, at, f=combine: torch.stack([f(x[at == k], 0) for k in (0, 1)])
        if name != "sqrt_n":
            use("segment_" + name, [x, ints([0, 0, 1])], reduced, bp=LAST)
        use("unsorted_segment_" + name, [x, ints([1, 0, 1])], reduced, bp=LAST, i=[2])
    use("segment_max", [-unit(2), ints([0, 2])], lambda x, _: np.array([x[0], 0, x[1]]))
    lowest = np.finfo(np.float32).min
    sparse = [torch.ones(1).float(), ints([1])]
    use("unsorted_segment_max", sparse, lambda *_: np.array([lowest, 1], "f4"), i=[2])
    hot = lambda _: torch.tensor([[2, 2], [5, 2.0]])
    use("onehot", ints([1, -1]), hot, i=[0, 2], t=[5, 2])
    use("sequence_mask", rows, lambda n: torch.arange(3) < n[:, None], i=[3])
    confusion = lambda *_: ints([[0, 2], [0, 1]], torch.int32)
    use("confusion_matrix", [ints([0, 0, 1]), ints([1, 1, 1])], confusion)
    use("bincount", ints([3, 0, 3, 1]), lambda x: x.bincount()[:3], i=[0, 3])
    use("bincount", [rows, rand(2)], partial(torch.bincount, minlength=4), i=[4])
    values = [torch.tensor([-1, 0, 1.5, 2, 5, 15]), torch.tensor([0, 5.0])]
    use("histogram_fixed_width", values, lambda *_: ints([2, 1, 1, 0, 2]), i=[5])
    use("invert_permutation", ints([2, 0, 1], torch.int32), lambda x: x.argsort().int())
    use("repeat", x, lambda x: np.repeat(x, 2, 1), i=[2, 1])
    use("repeat", x, lambda x: np.repeat(x, [0, 3, 1], 0), i=[0, 3, 1, 0])
    use("roll", x, lambda x: x.roll(-1), i=[-1])
    use("roll", [x, ints([4, 1]), ints([0, 1])], lambda x, *_: x.roll((4, 1), (0, 1)))
    use(
        "dynamic_partition",
        [x, ints([1, 0, 1])],
        lambda x, at: [x[at == k] for k in range(3)],
        i=[3],
    )
    stitched = lambda _, __, a, b: torch.stack([a[1], b, a[0]])
    use("dynamic_stitch", [rows, ints(1), updates, rand(2)], stitched)
    repeats = ints([5, 3, 5])
    use("unique_with_counts", repeats, lambda _: (ints([5, 3]), ints([0, 1, 0]), ints([2, 1])))
    use("listdiff", [repeats, ints([3, 9])], lambda *_: (ints([5, 5]), ints([0, 2])))


def corners():
    """Where libnd4j does not do as NumPy does."""
    x, cube, none = rand(3, 3), rand(2, 3, 2), ints([], torch.int32)
    use("argmax", x, torch.argmax, b=[1])
    use("argamin", x, lambda x: x.abs().argmin(), b=[1])
    use("concat", [ints(4), ints([5, 6]), none], lambda *_: ints([4, 5, 6]), i=[0])
    outer = lambda x: x.permute(1, 0, 2).flatten(1).cumsum(1).view(3, 2, 2).permute(1, 0, 2)
    use("cumsum", cube, outer, bp=LAST, i=[0, 0, -1, 0])
    use("cumprod", [x, ints([1, 0])], lambda x, _: x.flatten().cumprod(0).view(3, 3), i=[0, 0])
    columns = lambda x, y: (x - y[:, None]).norm(dim=0)
    use("euclidean", [x, rand(3)], columns, "Reduce3", d=[0])
    columns = lambda x, y: fn.cosine_similarity(x, y[:, None], 0)
    use("cosinesimilarity", [x, rand(3)], columns, "Reduce3", d=[0])
    some = torch.tensor([1.0, 2, 3, 4])
    use(
        "hammingdistance", [some, some.abs().clamp(max=3)], lambda *_: torch.tensor(0.25), "Reduce3"
    )
    use("gather", [x, torch.tensor([2.0, 0])], lambda x, _: x[[2, 0]], i=[0])
    use("invert_permutation", torch.tensor([2.0, 0, 1]), lambda x: x.argsort().double())
    added = lambda x, at, rows: x.index_add(0, at[:, 0], rows)
    use("scatter_add", [x, ints([[2], [2]]), rand(2, 3)], added)
    for values, bound, mode, matches in [
        (torch.tensor([0.1, 0.2]).float(), 0.1, 3, [False, True]),
        (ints([1, 2]), 1.5, 5, [True, True]),
    ]:
        results = [torch.tensor(matches)]
        write(
            "TransformBool", "match_condition_transform", [values], results, {"t": [bound, 0, mode]}
        )
    use("mod", [ints([-7, 7]), ints([3, -3])], torch.fmod)
    use("reduce_sum", [x, none], lambda x, _: x, "ReduceSame")
    use("reduce_norm2", [x, none], lambda x, _: x, "ReduceFloat")
    use("reduce_sum", [x, none], lambda x, _: x.sum())
    use("reduce_sum", x, lambda x: x.sum(1), i=[1, 1])
    use("reduce_variance", rand(2, 1), lambda _: torch.zeros(2), i=[1], b=[0, 1])
    use("squeeze", rand(2, 1, 1), lambda x: x[..., 0], i=[0, -1])
    use("squeeze", rand(1, 2, 1), torch.squeeze)
    use("sign", torch.tensor([math.nan, -2]), lambda _: torch.tensor([0.0, -1]), "TransformSame")
    corner = torch.tensor([2.5, -2.5, 3])
    use("hard_sigmoidderivative", corner, lambda _: torch.tensor([0.2, 0.2, 0]), "TransformStrict")
    doubled = lambda x: x.repeat_interleave(2, 2)
    use("upsampling3d", rand(1, 2, 1, 1, 2), doubled, i=[2, 1, 1, 2, 1])
    use("lin_space", [], lambda: torch.tensor([1.0, 4, 7]), t=[1, 3], i=[3])
    use("lin_space", [], lambda: torch.tensor([1.0, 2, 3]), t=[1, 3], i=[3], b=[1])
    use("matmul", [rand(3), x], torch.matmul, i=[1, 0, 0])
    use("matmul", [x, rand(3)], torch.matmul, i=[0, 0, 1])
    use("matmul", [rand(3), rand(3)], torch.matmul, i=[0, 1, 0])
    use("matmul", [ints([[1, 2]]), ints([[3], [4]])], torch.matmul)


def rarer_arguments():
    prelu = lambda x, a: torch.where(x > 0, x, a[:, None] * x)
    use("prelu", [rand(2, 2, 3), rand(2)], prelu, bp=LAST, i=[0])
    use("prelu", [rand(2, 2, 3), rand(3)], lambda x, a: torch.where(x > 0, x, a * x), i=[-1])
    use("shannonentropy", unit(3), lambda x: -(x * x.log2()).sum(), "ReduceFloat")
    by_place = lambda x: (x[[0, 2, 3]], ints([0, 2, 3]))
    use("top_k", torch.tensor([3.0, 1, 9, 5]), by_place, i=[3], b=[0])
    rows = lambda a, b, _: torch.stack([b, a])
    use("embedding_lookup", [rand(3), rand(3), ints([1, 0])], rows, i=[0])
    causal = lambda x, w: fn.conv1d(fn.pad(x, (2, 0)), w.permute(2, 1, 0), dilation=2)
    use("conv1d", [rand(1, 2, 4), rand(2, 2, 1)], causal, i=[0, 1, 0, 2, 2, 0])

    def last_two_clipped(x, wx, wr, _):
        steps = [torch.zeros(1, 2)] * 3
        h = c = steps[0]
        for step in [2, 1]:
            i, f, g, o = (x[step] @ wx + h @ wr).chunk(4, 1)
            c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).clamp(-0.25, 0.25)
            steps[step] = h = o.sigmoid() * c.tanh()
        return torch.stack(steps), h, c

    operands = [rand(3, 1, 2), rand(2, 8), rand(2, 8), ints([2])]
    flags = [0, 1, 0, 0, 0, 1, 1, 1]
    use("lstmLayer", operands, last_two_clipped, i=[0, 1, 2, 0, 0], t=[0.25], b=flags)


def factorisations():
    a, b, tall, linalg = rand(3, 3), rand(3, 2), rand(4, 3), torch.linalg
    spd = torch.tensor([[4.0, 1, 0.5], [1, 3, -1], [0.5, -1, 2]])
    use("cholesky", spd, linalg.cholesky)
    use("logdet", spd, torch.logdet)
    use("log_matrix_determinant", a, lambda a: linalg.slogdet(a)[1])
    use("matrix_inverse", a, linalg.inv)
    use("solve", [a, b], lambda a, b: linalg.solve(a.T, b), b=[1])
    use("triangular_solve", [a, b], lambda a, b: linalg.solve(a.triu().T, b), b=[0, 1])
    use("solve_ls", [a, b], lambda a, b: linalg.solve(a.T @ a + 2 * torch.eye(3), a.T @ b), t=[2])
    rows, lower, upper = scipy.linalg.lu(a.numpy(), p_indices=True)
    use("lu", a, lambda _: (lower + upper - np.eye(3), rows.argsort()), i=[10])
    use("qr", tall, lambda a: linalg.qr(a, "complete"), b=[1])
    use("svd", tall, linalg.svdvals, i=[0, 0, 16])
    use("sqrtm", spd.triu(), lambda a: scipy.linalg.sqrtm(a.numpy()))
    pairs = torch.tensor([[1.0, 2], [1, -2]]), torch.tensor([[[2.0, 0], [2, 0]], [[0, -1], [0, 1]]])
    use("eig", torch.tensor([[1.0, -4], [1, 1]]), lambda _: (pairs[0], pairs[1] / 5**0.5))


def special_functions():
    from_scipy = lambda name: lambda *x: getattr(scipy.special, name)(*map(np.asarray, x))
    use("lgamma", rand(4), torch.lgamma)
    use("digamma", rand(4), torch.digamma)
    use("polygamma", [torch.tensor([1.0, 3]), positive(2)], from_scipy("polygamma"))
    use("zeta", [rand(3, low=1.1, high=4), positive(3)], from_scipy("zeta"))
    use("igamma", [positive(3), positive(3)], from_scipy("gammainc"))
    use("igammac", [positive(3), positive(3)], from_scipy("gammaincc"))
    use("betainc", [positive(3), positive(3), unit(3)], from_scipy("betainc"))
    # PyTorch's gradient is that of the scores before a log_softmax, so ours is by differences.
    operands = [ints([[0, 1], [1, 0]]), rand(2, 4, 3), ints([2, 1]), ints([4, 3])]
    loss = lambda labels, x, m, n: fn.ctc_loss(x.transpose(0, 1), labels, n, m, 2, "none")
    use("ctc_loss", operands, loss, i=[2])
    moved = lambda step: loss(operands[0], operands[1] + step, *operands[2:]).sum()
    slopes = [(moved(e) - moved(-e)) / 2e-5 for e in 1e-5 * torch.eye(24).reshape(-1, 2, 4, 3)]
    write("Custom", "ctc_loss_grad", operands, [torch.stack(slopes).view(2, 4, 3)], {"i": [2]})


def colours():
    x = unit(2, 3)
    each = lambda function: lambda x, *_: np.array([function(*pixel) for pixel in x.tolist()])
    use("rgb_to_hsv", x, each(colorsys.rgb_to_hsv))
    use("hsv_to_rgb", x.T, lambda x: each(colorsys.hsv_to_rgb)(x.T).T, i=[0])
    in_hsv = lambda f: each(lambda *rgb: colorsys.hsv_to_rgb(*f(*colorsys.rgb_to_hsv(*rgb))))
    use("adjust_hue", x, in_hsv(lambda h, s, v: ((h - 0.4) % 1, s, v)), t=[-0.4])
    halved = in_hsv(lambda h, s, v: (h, s / 2, v))
    use("adjust_saturation", [x, torch.tensor(0.5)], halved)
    luma = [0.299, 0.587, 0.114]
    yuv = np.array(
        [luma, [-0.14714119, -0.2888691, 0.43601035], [0.61497538, -0.51496512, -0.10001026]]
    )
    yiq = np.array(
        [luma, [0.59590059, -0.27455667, -0.32134392], [0.2115, -0.52273617, 0.31119955]]
    )
    use("rgb_to_grs", x, lambda x: x.numpy() @ [[0.2989], [0.587], [0.114]])
    use("rgb_to_yuv", x, lambda x: x.numpy() @ yuv.T)
    use("yuv_to_rgb", x, lambda x: x.numpy() @ np.linalg.inv(yuv).T)
    use("rgb_to_yiq", x, lambda x: x.numpy() @ yiq.T)
    back = [[1, 0.95598634, 0.6208248], [1, -0.27201283, -0.64720424], [1, -1.10674021, 1.70423049]]
    use("yiq_to_rgb", x, lambda x: x.numpy() @ np.transpose(back))
    use("adjust_contrast", rand(2, 1, 2, 2), lambda x: 2 * x - x.mean((0, 1, 2)), t=[2])


def pictures():
    x, size = rand(1, 4, 6, 1), ints([2, 3])
    last = lambda f: lambda x, *_: f(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    resized = lambda mode, **how: last(lambda x: fn.interpolate(x, (2, 3), mode=mode, **how))
    use("resize_bicubic", [x, size], resized("bicubic", align_corners=True), b=[1, 0])
    use("resize_area", x, resized("area"), i=[2, 3])
    use("resize_images", [x, size], resized("bilinear", align_corners=True), i=[0], b=[1])
    use("image_resize", [x, size], resized("bicubic", antialias=True), i=[2], b=[0, 1])
    whole = [x, torch.tensor([[0.0, 0, 1, 1]]), ints([0]), size]
    use("crop_and_resize", whole, resized("bilinear", align_corners=True), i=[0], t=[0])
    pooled = lambda x: fn.max_pool2d(x, 2, return_indices=True)
    use("max_pool_with_argmax", x.permute(0, 3, 1, 2), pooled, i=[2, 2, 2, 2, 0, 0, 1, 1, 0])
    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]]), ints([2, 3, 1]) / 4
    use("non_max_suppression_v3", [boxes, scores], lambda *_: ints([1, 0]), i=[3], t=[0.8, 0.3])
    use("non_max_suppression_overlaps", [torch.ones(3, 3), scores, ints(3)], lambda *_: ints([1]))
    frame = [x, torch.tensor([[[0.0, 0, 1, 1]]]), torch.tensor([[7.0]])]
    use("draw_bounding_boxes", frame, last(lambda x: fn.pad(x[..., 1:-1, 1:-1], [1] * 4, value=7)))


def cells():
    def sru(x, z, f, r, b, c, steps):
        hs, cs = [None] * len(x), [None] * len(x)
        for t in steps:
            keep, mix = (f[t] + b[0]).sigmoid(), (r[t] + b[1]).sigmoid()
            cs[t] = c = keep * c + (1 - keep) * z[t]
            hs[t] = mix * c.tanh() + (1 - mix) * x[t]
        return torch.stack(hs), torch.stack(cs)

    def one_way(x, w, b, c):
        x = x.permute(2, 0, 1)
        return [y.permute(1, 2, 0) for y in sru(x, *(x @ w.T).chunk(3, 2), b.chunk(2), c, range(3))]

    def both_ways(x, w, b, c):
        parts = x, *(x @ w).view(3, 1, 2, 3).unbind(3), b.view(2, 2), c
        ways = [sru(*(part[..., j] for part in parts), range(3)[:: 1 - 2 * j]) for j in (0, 1)]
        return [torch.stack(pair, 2) for pair in zip(*ways, strict=True)]

    use("sru", [rand(1, 2, 3), rand(6, 2), rand(4), rand(1, 2)], one_way)
    use("sru_bi", [rand(3, 1, 2), rand(2, 6), rand(4), rand(1, 2)], both_ways)

    def gru(x, h, w_ru, w_c, b_ru, b_c):
        r, u = (torch.cat([x, h], 1) @ w_ru + b_ru).sigmoid().chunk(2, 1)
        c = (torch.cat([x, r * h], 1) @ w_c + b_c).tanh()
        return r, u, c, u * h + (1 - u) * c

    use(
        "gruCell_bp",
        [rand(1, 2), rand(1, 1), rand(3, 2), rand(3, 1), rand(2), rand(1)],
        gru,
        bp=LAST,
    )

    def lstm(x, wx, wr, b, h, c):
        return torch.lstm_cell(x, (h, c), wx.T, wr.T, b, 0 * b)

    operands = [rand(2, 3), rand(3, 8), rand(2, 8), rand(8), rand(2, 2), rand(2, 2)]
    arguments = {"i": [2, 0, 0], "t": [0], "b": [1, 0]}
    use("lstmLayerCell", operands, lstm, **arguments)
    use("lstmLayerCellBp_bp", operands, lambda *x: lstm(*x)[0], bp=LAST, **arguments)
    LINES[-1] = LINES[-1].replace("Bp_bp", "Bp")

    def block(_, x, c, y, w, *rest):
        steps = []
        for own in x.unbind(1):
            i, z, f, o = (torch.cat([own, y], 1) @ w + rest[3]).chunk(4, 1)
            i, z, f, o = i.sigmoid(), z.tanh(), (f + 1).sigmoid(), o.sigmoid()
            c = f * c + i * z
            y = o * c.tanh()
            steps.append((i, c, f, o, z, c.tanh(), y))
        return [torch.stack(each, 1) for each in zip(*steps, strict=True)]

    operands = [ints(2), rand(1, 2, 2), rand(1, 1), rand(1, 1), rand(3, 4), *rand(3, 1), rand(4)]
    use("lstmBlock", operands, block, i=[0, 2], t=[1, 0])

    def elman(x, *weights):
        flat = [part for w, r, b in (weights[:3], weights[3:]) for part in (w.T, r.T, *b.chunk(2))]
        h, last = torch.rnn_tanh(x, torch.zeros(2, 1, 2), flat, True, 1, 0, False, True, False)
        return h, *last

    operands = [rand(3, 1, 1), rand(1, 2), rand(2, 2), rand(4), rand(1, 2), rand(2, 2), rand(4)]
    use("static_bidirectional_rnn", operands, elman)
    apart = lambda *x: (*elman(*x)[0].chunk(2, 2), *elman(*x)[1:])
    use("dynamic_bidirectional_rnn", operands, apart, i=[1])


def updaters():
    g, v, m, top = rand(2), positive(2), rand(2), positive(2)
    square, mean, rate = 0.75 * v + 0.25 * g * g, 0.5 * m + 0.5 * g, 0.1 / (1 - 0.5**3)
    peak, largest, velocity = top.maximum(square), (0.75 * v).maximum(g.abs()), 0.5 * m - 0.1 * g
    adam = lambda square: rate * (1 - 0.75**3) ** 0.5 * mean / (square.sqrt() + 0.2)
    for name, states, results in [
        ("adam", [v, m], [adam(square), square, mean]),
        ("ams_grad", [v, m, top], [adam(peak), square, mean, peak]),
        ("ada_max", [v, m], [rate * mean / largest, largest, mean]),
        ("nadam", [v, m], [rate * (mean + g) / 2 / (square.sqrt() + 0.2), square, mean]),
    ]:
        write(
            "Custom",
            f"{name}_updater",
            [g, *states],
            results,
            {"t": [0.1, 0.5, 0.75, 0.2], "i": [2]},
        )
    delta = g * (top + 0.2).sqrt() / (square + 0.2).sqrt()
    for name, states, results, reals in [
        ("sgd", [], [0.1 * g], [0.1]),
        ("nesterovs", [m], [0.5 * m - 1.5 * velocity, velocity], [0.1, 0.5]),
        ("rms_prop", [v], [0.1 * g / (square.sqrt() + 0.2), square], [0.1, 0.75, 0.2]),
        ("ada_grad", [v], [0.1 * g / ((v + g * g).sqrt() + 0.2), v + g * g], [0.1, 0.2]),
        ("ada_delta", [v, top], [delta, square, 0.75 * top + 0.25 * delta**2], [0.75, 0.2]),
    ]:
        write("Custom", f"{name}_updater", [g, *states], results, {"t": reals})


def arrays():
    x, bits = rand(3, 4), rand(2, 8)
    use("percentile", x, lambda x: x.median(1, keepdim=True)[0], t=[50, 2, 1], i=[1])
    use("histogram", x, lambda x: np.histogram(x.numpy(), 4)[0], i=[4])
    use("norm", x, lambda x: x.abs().sum(0), t=[2], i=[0])
    use("norm", x, lambda x: x.abs().max(), t=[4])
    rounded = lambda x, *_: x.clamp(-1, 0.5).mul(2).round() / 2
    bounds = [torch.tensor(-1.0), torch.tensor(0.5)]
    use("fake_quant_with_min_max_vars", [x + 0.001, *bounds], rounded, i=[2])
    use("choose", x, lambda x: (x[x > 0.5], (x > 0.5).sum()), i=[3], t=[0.5])
    use("where_np", x > 0, torch.where)
    use("tear", x, lambda x: x.unbind(1), i=[0])
    use("tile_to_shape", x[0], lambda x: x.tile(2, 2), bp=LAST, i=[2, 8])
    subtracted = lambda x, rows: x.index_add(0, ints([2, 0]), -rows)
    use("scatter_update", [x, rand(2, 4)], subtracted, i=[1, 1, 1, 2, 2, 0])
    use("broadcastgradientargs", [ints([2, 1]), ints([3])], lambda *_: (ints([1]), ints([0])))
    dense = lambda at, shape, values: torch.zeros(shape.tolist()).index_put(tuple(at.T), values)
    use("compat_sparse_to_dense", [ints([[0, 1], [1, 2]]), ints([2, 3]), rand(2)], dense)
    use("bits_hamming_distance", [ints([7, -1]), ints([1, -2])], lambda *_: ints(3))
    use("compare_and_bitpack", [bits, bounds[1]], lambda x, _: np.packbits(x.numpy() > 0.5, -1))
    ids, by = ints([1, 0, 1]), rand(3)
    write("Custom", "dynamic_partition_bp", [x[:, 0], ids, by[1:2], by[::2]], [by, ids], {"i": [2]})
    write("Custom", "reversemod_bp", [by + 4, by, by], [0 * by, 0 * by], {})


for family in [activations, maths, logic, reductions, losses, norms]:
    family()
for family in [windows, matrices, recurrences, shapes, indices, corners, rarer_arguments]:
    family()
for family in [factorisations, special_functions, colours, pictures, cells, updaters, arrays]:
    family()
(Path(__file__).parent / "samples.txt").write_text("\n".join(LINES) + "\n")
