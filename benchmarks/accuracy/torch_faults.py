"""Plants faults in PyTorch modules, for flatgrad.torch.check, gradcheck and detect_anomaly."""

import importlib
import random
import re
import runpy
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.common.harness import Bench, Table
from benchmarks.common.module import flatgrad

importlib.import_module("flatgrad.torch")

EACH = 8  # Faults of one kind: two in each host.
# A function of x, and its slope.
FUNCTIONS = [
    ("x * x.sigmoid()", "x.sigmoid() * (1 + x * (1 - x.sigmoid()))"),
    ("x.sin() + x", "(x.cos() + 1)"),
    ("F.softplus(x)", "x.sigmoid()"),
    ("x.atan()", "(1 + x * x).reciprocal()"),
    ("F.leaky_relu(x, 0.2)", "torch.where(x > 0, 1.0, 0.2)"),
]
OWN = "h = Own.apply(h, other)  # here"
# Each kind's finding, its lines, and what the backward of `Own` returns for f(x) * y.
KINDS = {
    "flipped sign": ("wrong_gradient", OWN, "-u * slope * y, u * f"),
    "factor of 2": ("wrong_gradient", OWN, "u * slope * y, 2 * u * f"),
    "1% off": ("wrong_gradient", OWN, "1.01 * u * slope * y, u * f"),
    "a lost factor": ("wrong_gradient", OWN, "u * slope, u * f"),
    "ignored upstream": ("wrong_gradient", OWN, "slope * y, u * f"),
    "swapped operands": ("wrong_gradient", OWN, "u * f, u * slope * y"),
    "one element zero": ("wrong_gradient", OWN, "u * slope * y * all_but_one(u), u * f"),
    "None for a gradient": ("wrong_gradient", OWN, "u * slope * y, None"),
    "wrong shape": ("wrong_gradient", OWN, "(u * slope * y).flatten(), u * f"),
    "a hook scales it": ("wrong_gradient", "h.register_hook(lambda g: 0.9 * g)  # here", ""),
    "saved, then written through .data": (
        "wrong_gradient",
        "y = h * other\nother.data.add_(1)  # here\nh = y + other",
        "",
    ),
    "saved, then written in place": ("wrong_gradient", "h = h.sigmoid()\nh *= other  # here", ""),
    "log of a negative number": ("non_finite", "y = h - h.mean()\nh = y.log()  # here", ""),
    "exp overflows": ("non_finite", "y = (1e4 * h.abs()).exp()  # here\nh = y / y.sum()", ""),
    "division by zero": ("non_finite", "y = (h - h.mean()).relu()\nh = other / y  # here", ""),
    "softmax of a masked row": (
        "non_finite",
        "y = h.masked_fill(h < 99, -math.inf).detach()\nh = h * y.softmax(-1)  # here",
        "",
    ),
    "sqrt at zero": (
        "non_finite",
        "y = (h[:, None] - h).square().sum(-1)\nh = h * y.sqrt().mean()  # here",
        "",
    ),
    "acos at one": ("non_finite", "y = h / h.abs().max()\nh = y.acos()  # here", ""),
    "untaken branch of where": (
        "non_finite",
        "h = h - h.mean()\ny = h.pow(1.5)  # here\nh = torch.where(h > 0, y, h)",
        "",
    ),
    "NaN in a backward": (
        "non_finite",
        OWN,
        "u * slope * y * (2.0 * all_but_one(u) - 1).sqrt(), u * f",
    ),
    "detach": ("no_gradient", "h = h.tanh().detach()  # here\nh = h + other", ""),
    "no_grad": ("no_gradient", "with torch.no_grad():\n    h = h.sin()  # here\nh = h * other", ""),
    ".data": ("no_gradient", "h = other * h.data  # here", ""),
    ".item()": ("no_gradient", "size = h.std().item()  # here\nh = other * size", ""),
    "rounding": ("no_gradient", "h = (4 * h).round()  # here\nh = h / 4 + other", ""),
}
# Each host's layers, and its input. A block stands before or after the second.
HOSTS = [
    ("nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4))", (5, 3)),
    ("nn.Conv2d(1, 2, 3), nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))", (2, 1, 5, 6)),
    ("nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 4, 0.0, 'gelu')", (3, 2, 3)),
    ("nn.Linear(3, 4), Recurrent(4, 4)", (3, 2, 3)),
]
# Around the planted lines, each block has sound ones of the same kinds.
SOURCE = """import math
import torch
from torch import nn
from torch.nn import functional as F

def all_but_one(like):
    return (torch.arange(like.numel()) != 5).view(like.shape)

class Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return ({function}) * y

    @staticmethod
    def backward(ctx, u):
        x, y = ctx.saved_tensors
        f, slope = {function}, {slope}
        return {gradients}

class Sound(Own):
    @staticmethod
    def backward(ctx, u):
        x, y = ctx.saved_tensors
        return u * {slope} * y, u * ({function})

class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        weights = (x - x.max().detach()).masked_fill(torch.arange(4) == 0, -math.inf).softmax(-1)
        h, other = self.a(x), self.b(Sound.apply(x, weights))
{lines}
        return x + h * (x.square() + 1).sqrt()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [{layers}]
        layers.insert({place}, Block())
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.layers(x)).sin().mean()
"""


def plant(lines: str, gradients: str, number: int, seed: int) -> tuple[Any, Any, str]:
    """Gives a module, its input, and the planted line as FILE:LINE."""
    function, slope = random.Random(seed).choice(FUNCTIONS)
    layers, shape = HOSTS[number % len(HOSTS)]
    text = SOURCE.format(
        function=function,
        slope=slope,
        gradients=gradients or "u * slope * y, u * f",
        lines=textwrap.indent(lines, 8 * " "),
        layers=layers,
        place=1 + number // len(HOSTS) % 2,
    )
    path = Path(f"planted_{seed}.py").resolve()
    path.write_text(text)
    torch.manual_seed(seed)
    line = text[: text.index("# here")].count("\n") + 1
    return runpy.run_path(str(path))["Net"](), torch.randn(shape), f"{path}:{line}"


def ours(net: Any, x: Any, kind: str, line: str) -> tuple[bool, bool]:
    """Each judge tells whether it raises an alarm, and whether that names the line and no other."""
    report = flatgrad.torch.check(net, x)
    found = report.faults + [w for w in report.warnings if w["kind"] == kind == "no_gradient"]
    return bool(found), {(each["kind"], each.get("source")) for each in found} == {(kind, line)}


def anomaly(net: Any, x: Any, _: str, line: str) -> tuple[bool, bool]:
    with warnings.catch_warnings(record=True) as said, torch.autograd.detect_anomaly():
        warnings.simplefilter("always")
        try:
            net(x).backward()
        except RuntimeError:
            frames = re.findall(r'File "([^"]*planted_\d+.py)", line (\d+)', str(said[-1].message))
            return True, bool(frames) and ":".join(frames[-1]) == line
    return False, False


def gradcheck(net: Any, x: Any, *_: str) -> tuple[bool, bool]:
    names, weights = zip(*net.double().named_parameters(), strict=True)

    def loss(*given: Any) -> Any:
        return torch.func.functional_call(net, dict(zip(names, given, strict=True)), x.double())

    try:
        return not torch.autograd.gradcheck(loss, weights, raise_exception=False), False
    except RuntimeError:
        return True, False


JUDGES: dict[str, Callable[..., tuple[bool, bool]]] = {
    "check": ours,
    "detect_anomaly": anomaly,
    "gradcheck": gradcheck,  # It comes last, since it widens the module.
}


def table(bench: Bench) -> Table:
    torch.set_num_threads(1)
    yield [
        "Fault",
        "`check`, right line",
        "`detect_anomaly` notices",
        "right line",
        "`gradcheck` notices",
    ]
    totals: Counter[str] = Counter()
    seconds = dict.fromkeys(JUDGES, 0.0)
    rows = {name: KINDS[name] for name in bench.picked(KINDS)} | {"none": ("no_gradient", OWN, "")}
    columns = ("check line", "detect_anomaly", "detect_anomaly line", "gradcheck")
    for name, (kind, lines, gradients) in rows.items():
        row = [*KINDS, "none"].index(name)
        counts: Counter[str] = Counter()
        for number in range(EACH):
            net, x, line = plant(lines, gradients, number, row * EACH + number)
            for judge, run in JUDGES.items():
                start = time.process_time()
                noticed, is_right = run(net, x, kind, line)
                seconds[judge] += time.process_time() - start
                counts.update({judge: int(noticed), f"{judge} line": int(is_right)})
        if name != "none":
            totals.update(counts, planted=EACH)
            yield [name, *(counts[column] for column in columns)]
    yield [f"**all {totals['planted']}**", *(totals[column] for column in columns)]
    yield [
        f"false alarms in {EACH} sound ones",
        counts["check"],
        counts[columns[1]],
        "",
        counts["gradcheck"],
    ]
    yield "CPU time: " + ", ".join(f"{judge} {time:.1f} s" for judge, time in seconds.items())
    bench.expect(totals["check line"] >= 0.99 * totals["planted"], "check misses planted faults")
    bench.expect(counts["check"] == 0, "check raises a false alarm")
