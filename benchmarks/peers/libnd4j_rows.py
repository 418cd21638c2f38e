"""One use of each op that has libnd4j's name and operands, for `./dev bench ops` and `libnd4j`.

Where PyTorch has no such op, its side is the few calls that a user would write.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision.ops as vision
from torch import Tensor, linalg
from torch.nn import functional
from torchvision.transforms.v2 import functional as transforms

from benchmarks.peers.op_rows import SIZES, Drawn, Row, f32, floats, ints, row

# These are another row's work under a second name, only handle shapes, or have no counterpart.
UNTIMED = [
    *("*_updater", "*_to_yiq", "yiq_to_*", "yuv_to_rgb", "adjust_contrast", "resize_images"),
    *("broadcastgradientargs", "broadcast_dynamic_shape", "tear", "where_np", "scatter_update"),
    *("dynamic_bidirectional_rnn", "lstmBlockCell", "sru_bi", "crop_and_resize", "diag_part"),
    *("non_max_suppression_overlaps", "draw_bounding_boxes", "random_multinomial", "random_crop"),
    *("bits_hamming_distance", "compare_and_bitpack", "sqrtm", "betainc", "hsv_to_rgb"),
    *("rgb_to_hsv", "segment_m??", "unsorted_segment_min", "unsorted_segment_sqrt_n"),
    *("segment_prod", "segment_mean"),
]


def native(name: str, pytorch: Callable[..., Any], *operands: object, **attrs: Any) -> Row:
    return row(name, "", pytorch, *operands, **attrs)


def factorisation_rows(n: int, words: str, *batch: int) -> Iterator[Row]:
    eye = np.eye(n, dtype="f4")
    any_matrix = floats(*batch, n, n)
    steady = floats(*batch, n, n, finish=lambda x: x / f32(4 * n**0.5) + 2 * eye)
    positive = floats(*batch, n, n, finish=lambda x: x @ x.swapaxes(-1, -2) / n + eye)
    lower = partial(linalg.solve_triangular, upper=False)
    pairs: dict[str, Any] = {"outputs": 2}

    def eigenvalues(a: Tensor) -> Tensor:
        return torch.view_as_real(linalg.eig(a)[0])

    uses: list[tuple[str, Callable[..., Any], list[Drawn], dict[str, Any]]] = [
        ("cholesky", linalg.cholesky, [positive], {}),
        ("logdet", torch.logdet, [positive], {}),
        ("solve", linalg.solve, [steady, any_matrix], {}),
        ("triangular_solve", lower, [steady, any_matrix], {}),
        ("matrix_inverse", linalg.inv, [steady], {}),
        ("log_matrix_determinant", lambda a: linalg.slogdet(a)[1], [steady], {}),
        ("lu", lambda a: linalg.lu_factor(a)[0], [steady], pairs),
        ("qr", linalg.qr, [steady], pairs),
        (
            "lstsq",
            lambda a, b: linalg.lstsq(a, b, driver="gels")[0],
            [floats(*batch, n, n // 2), floats(*batch, n, 4)],
            {},
        ),
        ("svd", lambda a: linalg.svd(a, full_matrices=False)[1], [any_matrix], {"outputs": 3}),
        ("svd for values", linalg.svdvals, [any_matrix], {"calc_uv": False}),
        ("eig", eigenvalues, [any_matrix], pairs | {"is_unordered": True}),
    ]
    for op, pytorch, operands, attrs in uses:
        yield native(op + words, pytorch, *operands, **attrs)


def matrix_rows(r: int, k: int, **_: int) -> Iterator[Row]:
    yield from factorisation_rows(r, "")
    yield from factorisation_rows(r // 4, " of a quarter")
    yield from factorisation_rows(8, " of many", r)
    x, line, triples = floats(r, k), floats(r), floats(r * k // 4, 3)
    yield native("matrix_diag", torch.diag_embed, line)
    yield native("diag", torch.diag, line)
    yield native("matrix_diag_part", torch.diagonal_copy, x)
    yield native("matrix_set_diag", torch.diagonal_scatter, x, line)
    yield native("trace", torch.trace, x)
    yield native("triu", torch.triu, x)
    yield native("matrix_band_part", lambda x: x.triu(-3).tril(5), x, min_lower=3, max_upper=5)
    yield native("cross", linalg.cross, triples, triples)
    yield native("roll", lambda x: x.roll((3, 5), (0, 1)), x, [3, 5], [0, 1])
    yield native("tile_to_shape", lambda x: x.tile(2, 2), x, shape=[2 * r, 2 * k])


def function_rows(r: int, k: int, n: int, **_: int) -> Iterator[Row]:
    x, positive = floats(r, k), floats(r, k, low=0.1, high=9)
    parameter = floats(r, k, low=1.1, high=9, learns=False)
    yield native("lgamma", torch.lgamma, positive)
    yield native("digamma", torch.digamma, positive)
    yield native("polygamma", partial(torch.polygamma, 1), 1, positive)
    yield native("zeta", torch.special.zeta, parameter, floats(r, k, low=1, high=9))
    yield native("igamma", torch.igamma, parameter, positive)
    yield native("igammac", torch.igammac, parameter, positive)
    draws = {"is_random": True}
    none, rates = np.zeros(0, "i8"), floats(r, k, low=0.5, high=20, learns=False)
    yield native("random_gamma", torch._standard_gamma, none, rates, **draws)
    yield native("random_poisson", torch.poisson, none, rates, **draws)
    fixed = floats(r, k, learns=False)
    yield native("random_shuffle", lambda x: x[torch.randperm(r)], fixed, **draws)
    dropped = partial(functional.alpha_dropout, p=0.5, training=True)
    settings = {"alpha": 0.886405, "alpha1": 0.779194, "beta": -1.758099}
    yield native("alpha_dropout", dropped, fixed, **settings, **draws)

    # PyTorch's gradient is that of the scores before a log_softmax, so their exponent is taken off.
    frames, longest = r // 4, r // 16
    counts, lengths = [frames] * 8 * n, [longest] * 8 * n

    def ctc(labels: Tensor, x: Tensor) -> Tensor:
        loss = functional.ctc_loss(x.transpose(0, 1), labels, counts, lengths, reduction="none")
        excess = x.exp().sum((1, 2)) if x.requires_grad else torch.zeros(())
        return loss - (excess - excess.detach())

    scores = floats(8 * n, frames, 32, low=-5, high=-2)
    yield native("ctc_loss", ctc, ints(32, 8 * n, longest, low=1), scores, lengths, counts)
    entropy, unit = partial(functional.cross_entropy, reduction="none"), floats(r, k, low=0, high=1)
    yield native("softmax_cross_entropy_loss_with_logits", entropy, x, unit)
    sparse = "sparse_softmax_cross_entropy_loss_with_logits"
    yield native(sparse, lambda labels, x: entropy(x, labels), ints(k, r), x)
    binary = partial(functional.binary_cross_entropy_with_logits, reduction="none")
    weighted = "weighted_cross_entropy_with_logits"
    yield native(
        weighted, lambda t, x, w: binary(x, t, pos_weight=w), unit, x, floats(k, learns=False)
    )
    yield native("l2_loss", lambda x: x.square().sum() / 2, x)


def segment_rows(r: int, k: int, **_: int) -> Iterator[Row]:
    x, count = floats(r, k), r // 4
    ascending = ints(1, r, finish=lambda _: np.arange(r) // 4)
    shuffled = ints(1, r, finish=lambda _: np.arange(r) * 7 % count)

    def added(x: Tensor, ids: Tensor) -> Tensor:
        return x.new_zeros(count, k).index_add(0, ids, x)

    yield native("segment_sum", added, x, ascending)
    yield native("unsorted_segment_sum", added, x, shuffled, count)
    for ours, theirs in ("mean", "mean"), ("max", "amax"), ("prod", "prod"):

        def reduced(x: Tensor, ids: Tensor, how: str = theirs) -> Tensor:
            places = ids[:, None].expand_as(x)
            return x.new_zeros(count, k).scatter_reduce(0, places, x, how, include_self=False)

        yield native(f"unsorted_segment_{ours}", reduced, x, shuffled, count)
    yield native("dynamic_partition", lambda x, i: (x[i == 0], x[i == 1]), x, ints(2, r), outputs=2)
    places = ints(1, r, finish=lambda _: np.arange(r) * 7 % r)
    yield native("dynamic_stitch", lambda i, x: torch.zeros_like(x).index_copy(0, i, x), places, x)
    labels = ints(16, r * k)
    yield native("bincount", torch.bincount, labels)
    confusion = "confusion_matrix", lambda a, b: (a * 16 + b).bincount(minlength=256).view(16, 16)
    yield native(*confusion, labels, labels, num_classes=16)
    yield native("histogram", lambda x: x.histc(16).long(), x, num_bins=16)
    spots = ints(1, r, 2, finish=lambda _: np.arange(r).repeat(2).reshape(r, 2))
    dense = "compat_sparse_to_dense", lambda at, x: x.new_zeros(r, k).index_put(tuple(at.T), x)
    yield native(*dense, spots, [r, k], floats(r))


def statistic_rows(r: int, k: int, **_: int) -> Iterator[Row]:
    x = floats(r, k)
    yield native("nth_element", lambda x: x.kthvalue(k // 3 + 1)[0], x, k // 3)
    yield native("percentile", lambda x: x.kthvalue((k - 1) // 2 + 1)[0], x, q=49.9999, axes=[1])
    yield native(
        "moments", lambda x: torch.var_mean(x, 1, correction=0)[::-1], x, axes=[1], outputs=2
    )
    yield native("standardize", lambda x: functional.layer_norm(x, [k], eps=0), x, axes=[1])
    yield native("clipbynorm", lambda x: x.renorm(2, 0, 3), x, clip_norm=3.0, axes=[1])
    limited = "clip_by_global_norm", lambda x: x * (3 / x.norm()).clamp(max=1)
    yield native(*limited, x, clip_norm=3.0)
    rounded = partial(torch.fake_quantize_per_tensor_affine, quant_min=0, quant_max=255)
    x, bounds = floats(r, k, low=-0.99, high=0.99), (f32(-1), f32(127 / 128))
    yield native("fake_quant_with_min_max_vars", lambda x: rounded(x, 1 / 128, 128), x, *bounds)


def image_rows(r: int, n: int, **_: int) -> Iterator[Row]:
    side = r // 4
    x, size = floats(n, side, side, 3, low=0, high=1), [side * 3 // 2] * 2

    def last(function: Callable[..., Tensor], *more: object, **how: Any) -> Callable[..., Tensor]:
        return lambda x: function(x.permute(0, 3, 1, 2), *more, **how).permute(0, 2, 3, 1)

    resized, half = partial(last, functional.interpolate), [side // 2] * 2
    yield native("resize_bilinear", resized(size, mode="bilinear"), x, size, half_pixel_center=True)
    yield native("resize_nearest_neighbor", resized([2 * side] * 2), x, [2 * side] * 2)
    cubic = resized(size, mode="bicubic", align_corners=True)
    yield native("resize_bicubic", cubic, x, size, align_corners=True)
    yield native("resize_area", resized(half, mode="area"), x, half)
    smooth = resized(half, mode="bilinear", antialias=True)
    yield native("image_resize", smooth, x, half, antialias=True)
    yield native("rgb_to_grs", last(transforms.rgb_to_grayscale), x)
    yuv = [[0.299, -0.14714, 0.61498], [0.587, -0.28887, -0.51497], [0.114, 0.43601, -0.10001]]
    yield native("rgb_to_yuv", lambda x: x @ torch.tensor(yuv), x)
    fixed = floats(*x.shape, low=0, high=1, learns=False)
    yield native("adjust_hue", last(transforms.adjust_hue, 0.3), fixed, delta=0.3)
    paler = "adjust_saturation", lambda x: x.lerp(x.amax(-1, keepdim=True), 0.5)
    yield native(*paler, x, factor=0.5)
    flatter = "adjust_contrast_v2", lambda x: x.lerp(x.mean((1, 2), keepdim=True), 0.5)
    yield native(*flatter, x, factor=0.5)

    def patches(x: Tensor) -> Tensor:
        return x.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1).flatten(3)

    yield native("extract_image_patches", patches, x, ksize_rows=3, ksize_cols=3)
    boxes = floats(r, 4, low=0, high=9, learns=False, finish=lambda x: x + f32([0, 0, 9, 9]))
    kept = "non_max_suppression_v3", lambda boxes, scores: vision.nms(boxes, scores, 0.5)
    yield native(*kept, boxes, floats(r, learns=False), max_output_size=r)


def cell_rows(r: int, **_: int) -> Iterator[Row]:
    n, steps = r // 4, 16
    x, weights = floats(n, n), partial(floats, low=-0.1, high=0.1)
    unused = np.zeros(n, "f4")

    def lstm(x: Tensor, h: Tensor, c: Tensor, w_x: Tensor, w_h: Tensor, b: Tensor) -> Any:
        return torch.lstm_cell(x, (h, c), w_x.T, w_h.T, b, torch.zeros_like(b))

    both = weights(n, 4 * n), weights(n, 4 * n)
    yield native("lstmCell", lstm, x, x, x, *both, unused, unused, weights(4 * n), outputs=2)

    def block(x: Tensor, c: Tensor, y: Tensor, w: Tensor, b: Tensor) -> Tensor:
        gates = []
        for own in x:
            i, z, f, o = torch.addmm(b, torch.cat([own, y], 1), w).chunk(4, 1)
            gates.append(i.sigmoid())
            c = f.sigmoid() * c + gates[-1] * z.tanh()
            y = o.sigmoid() * c.tanh()
        return torch.stack(gates)

    sequence, state = floats(steps, 16, n), floats(16, n)
    layer = weights(2 * n, 4 * n), unused, unused, unused, weights(4 * n)
    yield native("lstmBlock", block, steps, sequence, state, state, *layer)

    def gru(x: Tensor, h: Tensor, w_ru: Tensor, w_c: Tensor, b_ru: Tensor, b_c: Tensor) -> Any:
        reset, u = torch.addmm(b_ru, torch.cat([x, h], 1), w_ru).sigmoid().chunk(2, 1)
        c = torch.addmm(b_c, torch.cat([x, reset * h], 1), w_c).tanh()
        return reset, u, c, c.lerp(h, u)

    layers = weights(2 * n, 2 * n), weights(2 * n, n), weights(2 * n), weights(n)
    yield native("gruCell", gru, x, x, *layers, outputs=4)

    def sru_cell(x: Tensor, c: Tensor, w: Tensor, b: Tensor) -> Tensor:
        z, f, mix = (x @ w).chunk(3, 1)
        return x.lerp(z.lerp(c, (f + b[:n]).sigmoid()).tanh(), (mix + b[n:]).sigmoid())

    yield native("sruCell", sru_cell, x, x, weights(n, 3 * n), weights(2 * n))

    def sru(x: Tensor, w: Tensor, b: Tensor, c: Tensor) -> Tensor:
        x = x.permute(2, 0, 1)
        z, f, mix = (x @ w.T).chunk(3, 2)
        cs = [c := own.lerp(c, keep) for own, keep in zip(z, (f + b[:n]).sigmoid(), strict=True)]
        return x.lerp(torch.stack(cs).tanh(), (mix + b[n:]).sigmoid()).permute(1, 2, 0)

    yield native("sru", sru, floats(16, n, steps), weights(3 * n, n), weights(2 * n), state)

    def elman(x: Tensor, *given: Tensor) -> Any:
        flat = [part for w, h, b in (given[:3], given[3:]) for part in (w.T, h.T, *b.chunk(2))]
        first = x.new_zeros(2, 16, n)
        return torch.rnn_tanh(x, first, flat, True, 1, 0, False, True, False)[0]

    way = weights(n, n), weights(n, n), weights(2 * n)
    yield native("static_bidirectional_rnn", elman, sequence, *way, *way)


def rows(size: str) -> dict[str, Row]:
    families: list[Callable[..., Iterator[Row]]] = [matrix_rows, function_rows, segment_rows]
    families += [statistic_rows, image_rows, cell_rows]
    return {each.name: each for of in families for each in of(**SIZES[size])}
