"""Nine workloads in PyTorch, each of which stresses one thing. jax_workloads.py has their twins.

All are float32 and end in a scalar loss. A function's defaults are its usual size. It gives the
module, and each input's shape, or the number of classes for labels.
"""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.common.harness import Json
from benchmarks.common.models import export, module, torch_gradients
from benchmarks.peers.compare import Case, Mode

Shape = tuple[int, ...]
Built = tuple[nn.Module, dict[str, Shape | int]]


def stack(widths: Shape, activation: type[nn.Module]) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def mse(out: Tensor, target: Tensor) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # mse_loss would export needless broadcasts.
        return (out - target).square().mean()
    return functional.mse_loss(out, target)


def classifier(net: nn.Module) -> nn.Module:
    return module(lambda m, x, y: functional.cross_entropy(m.net(x), y), net=net)


def tiny(batch: int = 16, widths: Shape = (16, 32, 32, 4)) -> Built:
    """A tanh perceptron so small that the cost of a call dominates."""
    model = module(lambda m, x, y: mse(m.net(x), y), net=stack(widths, nn.Tanh))
    return model, {"x": (batch, widths[0]), "y": (batch, widths[-1])}


def mlp(batch: int = 128, widths: Shape = (784, 512, 256, 10)) -> Built:
    return classifier(stack(widths, nn.ReLU)), {"x": (batch, widths[0]), "y": widths[-1]}


def lenet(batch: int = 64, side: int = 28) -> Built:
    def forward(m: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        x = functional.max_pool2d(m.conv1(x).relu(), 2)
        x = functional.max_pool2d(m.conv2(x).relu(), 2)
        return functional.cross_entropy(m.head(x.flatten(1)), y)

    convs = {"conv1": nn.Conv2d(1, 6, 5, padding=2), "conv2": nn.Conv2d(6, 16, 5)}
    head = stack((16 * ((side // 2 - 4) // 2) ** 2, 120, 84, 10), nn.ReLU)
    return module(forward, **convs, head=head), {"x": (batch, 1, side, side), "y": 10}


def resnet18(batch: int = 4, side: int = 224, classes: int = 1000) -> Built:
    """torchvision's, with its batch norms frozen."""
    import torchvision

    net = torchvision.models.resnet18(num_classes=classes)
    return classifier(net), {"x": (batch, 3, side, side), "y": classes}


def encoder(shape: Shape = (8, 128, 256), heads: int = 4, ffn: int = 1024, depth: int = 4) -> Built:
    """Pre-norm transformer layers, with exact GELU and no mask."""
    d, split = shape[-1], (*shape[:2], heads, shape[-1] // heads)

    def forward(m: nn.Module, x: Tensor) -> Tensor:
        qkv = (t.view(split).transpose(1, 2) for t in m.qkv(m.ln1(x)).split(d, 2))
        x = x + m.out(functional.scaled_dot_product_attention(*qkv).transpose(1, 2).reshape(shape))
        return x + m.ffn(m.ln2(x))

    def layer() -> nn.Module:
        attention = {"ln1": nn.LayerNorm(d), "qkv": nn.Linear(d, 3 * d), "out": nn.Linear(d, d)}
        return module(forward, **attention, ln2=nn.LayerNorm(d), ffn=stack((d, ffn, d), nn.GELU))

    net = nn.Sequential(*(layer() for _ in range(depth)))
    return module(lambda m, x, y: mse(m.layers(x), y), layers=net), {"x": shape, "y": shape}


def lstm(batch: int = 32, steps: int = 64, features: int = 128, hidden: int = 256) -> Built:
    """One time-major layer from a zero state, with a target at every step."""
    model = module(lambda m, x, y: mse(m.lstm(x)[0], y), lstm=nn.LSTM(features, hidden))
    return model, {"x": (steps, batch, features), "y": (steps, batch, hidden)}


def pointwise(rows: int = 1024, columns: int = 2048) -> Built:
    """Element-wise work on large tensors, all of it downstream of the input."""

    def forward(m: nn.Module, x: Tensor) -> Tensor:
        u, v, w = x + m.a, x * m.b, x - m.c
        crelu, squared = torch.cat((u, -u), 1).relu(), (w - m.centre).square()
        if torch.onnx.is_in_onnx_export() or torch.compiler.is_compiling():
            gated = torch.where(v > 0.5, v, 0.0)
            mod = u - (u / m.divisor).detach().floor() * m.divisor
        else:  # Single kernels are faster in eager mode only.
            gated, mod = torch.threshold(v, 0.5, 0.0), u.remainder(m.divisor)
        largest, average = gated.maximum(squared).maximum(mod), (gated + squared + mod) / 3
        return (largest + average + v).mean() + crelu.mean()

    parts = {name: torch.randn(rows, columns) for name in "abc"}
    parts |= {"centre": torch.randn(columns), "divisor": 1 + torch.rand(columns)}
    return module(forward, **{k: nn.Parameter(v) for k, v in parts.items()}), {"x": (rows, columns)}


def wide(batch: int = 64, width: int = 64, towers: int = 32) -> Built:
    """Independent towers of two layers on one input, merged by a sum."""

    def forward(m: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        first, *rest = (tower(x) for tower in m.towers)
        return mse(sum(rest, first), y)

    nets = nn.ModuleList(stack((width,) * 3, nn.ReLU) for _ in range(towers))
    return module(forward, towers=nets), {"x": (batch, width), "y": (batch, width)}


def chain(links: int = 200, width: int = 64) -> Built:
    """Residual links of five element-wise nodes and two parameters."""
    step = links**-0.5  # Keeps values and gradients near 1 at any length.
    names = [(f"gain{link}", f"shift{link}") for link in range(links)]

    def forward(m: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        p = m._parameters  # Much cheaper to index than a ParameterList.
        for gain, shift in names:
            x = x + (x * p[gain] + p[shift]).tanh() * step
        return mse(x, y)

    parts = {name: nn.Parameter(torch.randn(width)) for pair in names for name in pair}
    return module(forward, **parts), {"x": (width,), "y": (width,)}


# What differs at a batch, row count or width of 1, and at odd sizes.
SIZES: dict[str, tuple[Json, Json]] = {
    "tiny": ({"batch": 1}, {"batch": 37, "widths": (11, 50, 23, 3)}),
    "mlp": ({"batch": 1}, {"batch": 77, "widths": (1001, 700, 333, 17)}),
    "lenet": ({"batch": 1}, {"batch": 23, "side": 45}),
    "resnet18": ({"batch": 1}, {"batch": 7, "side": 97, "classes": 37}),
    "encoder": (
        {"shape": (1, 512, 256), "depth": 2},
        {"shape": (5, 67, 210), "heads": 6, "ffn": 777, "depth": 3},
    ),
    "lstm": ({"batch": 1}, {"batch": 13, "steps": 41, "features": 75, "hidden": 150}),
    "pointwise": ({"rows": 1, "columns": 500_001}, {"rows": 3001, "columns": 333}),
    "wide": ({"batch": 1}, {"batch": 29, "width": 90, "towers": 19}),
    "chain": ({"links": 100, "width": 1}, {"links": 120, "width": 1001}),
}


def seeded(kind: str, sizes: Json) -> nn.Module:
    """The module with its weights, and with its inputs' shapes as `fed`."""
    torch.manual_seed(0)
    model, model.fed = globals()[kind](**sizes)
    for name, value in model.state_dict().items():
        if "weight" in name and value.ndim > 1:
            value.normal_(std=value[0].numel() ** -0.5)
        elif value.ndim == 1:  # The exporter would merge equal tensors, such as zero biases.
            value += torch.empty_like(value).uniform_(-0.1, 0.1)
    return model.eval()


def write(kind: str, sizes: Json) -> None:
    model, rng = seeded(kind, sizes), np.random.default_rng([0, 0])
    inputs = {"x": rng.standard_normal(model.fed["x"], np.float32)}
    if isinstance(target := model.fed.get("y"), int):
        inputs["target"] = rng.integers(target, size=len(inputs["x"]))
    elif target:
        inputs["target"] = rng.standard_normal(target, np.float32) * (0.2 if kind == "lstm" else 1)
    np.savez("weights.npz", **model.state_dict())
    export(model, inputs, "torchscript")
    exact = torch_gradients(model, inputs)
    np.savez("forward.npz", y=exact["y"])
    np.savez("gradient.npz", **{k: exact[k].astype("f4") for k, _ in model.named_parameters()})


def workload(kind: str, size: str = "") -> Case:
    """`size` is "-1", "-odd", or empty for the usual one."""
    sizes = {"": {}, "-1": SIZES[kind][0], "-odd": SIZES[kind][1]}[size]
    setups = ["eager", "compile" + "+cpp_wrapper" * (kind in ("tiny", "wide", "chain")), "jax"]
    if kind in ("lenet", "resnet18"):
        setups = ["eager", "eager+channels_last", "compile+channels_last", "jax"]
    forward = Mode([*setups, "jax+unroll" if kind == "lstm" else "jax+constants", "ort"], 1e-4)
    # Rounding flips a few of ResNet's ReLUs: PyTorch in float32 is off by 1e-3 on some seeds.
    gradient = Mode(setups, 5e-3 if kind == "resnet18" else 1e-3)
    build = partial(seeded, kind, sizes)
    models: dict[str, object] = {"eager": build, "compile": build, "jax": (kind, sizes)}
    return Case(partial(write, kind, sizes), {"forward": forward, "gradient": gradient}, models)
