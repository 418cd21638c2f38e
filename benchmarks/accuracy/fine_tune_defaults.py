"""The accuracies of models of several kinds, fine-tuned with no flags and with other rates.

Pictures are Fashion-MNIST's, enlarged. Texts are the first lines of the docstrings of four of
Python's own packages, and the class is the package.
"""

import ast
import re
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

from benchmarks.common import fashion
from benchmarks.common.harness import Bench, Table, read_metrics
from benchmarks.common.models import export, load, module

SHOES, TOPS, ALL = (5, 7, 9), (0, 2, 4, 6), tuple(range(10))
HELD_OUT = 60  # Of each class.
ARRAYS = "--data train.npz --validate test.npz --attach cross-entropy"
FOLDERS = "--data train --validate test"


def headed(repository: str, classes: int) -> nn.Module:
    """A model of transformers with a new last layer on its first token, as a user would add."""

    def forward(m: nn.Module, x: torch.Tensor) -> Any:
        mask = {} if x.is_floating_point() else {"attention_mask": x > 0}
        return m.head(m.body(x, **mask).last_hidden_state[:, 0])

    body = transformers.AutoModel.from_pretrained(repository, attn_implementation="eager")
    return module(forward, body=body, head=nn.Linear(body.config.hidden_size, classes))


def picture_folders(classes: tuple[int, ...], each: int) -> None:
    pictures, labels = fashion.load("t10k")
    for kind in classes:
        for index, picture in enumerate(pictures[labels == kind][: each + HELD_OUT]):
            folder = Path("train" if index < each else "test", f"kind{kind}")
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / f"{index}.png")


def save_split(x: np.ndarray, labels: np.ndarray, count: int) -> None:
    for path, part in (("train.npz", slice(count)), ("test.npz", slice(count, None))):
        np.savez(path, x=x[part], labels=labels[part])


def resnet(depth: int, kinds: tuple[int, ...], source: str, each: int = 25, side: int = 64) -> None:
    export(load(f"timm/resnet{depth}.a1_in1k"), {"x": np.zeros((1, 3, side, side), "f4")}, source)
    picture_folders(kinds, each)


def dinov2() -> None:
    export(headed("facebook/dinov2-small", len(TOPS)), {"x": np.zeros((1, 3, 56, 56), "f4")})
    picture_folders(TOPS, 25)


def summaries(package: str) -> list[str]:
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                found.add(text.splitlines()[0])
    return list(np.random.default_rng(0).permutation(sorted(found)))


def minilm() -> None:
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    packages = [summaries(name) for name in ("asyncio", "email", "logging", "unittest")]
    texts = [str(text) for row in zip(*packages, strict=False) for text in row]
    del texts[4 * (25 + HELD_OUT) :]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(repository)
    x = np.array(tokenizer(texts, padding="max_length", truncation=True, max_length=16).input_ids)
    export(headed(repository, 4), {"x": x[:1]})
    save_split(x, np.arange(len(x)) % 4, 100)


def perceptron(*, trained: bool) -> None:
    """Trained on pictures as they are, and tuned on pictures that are shifted by two pixels."""
    pictures, labels = fashion.load("t10k")
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters())
    x, y = torch.tensor(pictures[2000:] / np.float32(255)), torch.tensor(labels[2000:]).long()
    for batch in torch.arange(len(x)).repeat(5 if trained else 0).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimizer.step()
    export(net, {"x": x[:1].numpy()})
    save_split(np.roll(pictures[:2000], 2, 2) / np.float32(255), labels[:2000], 500)


def logistic() -> None:
    """Fitted to half of the pictures' raw pixels, and tuned on others."""
    pictures, labels = fashion.load("t10k")
    x = pictures.reshape(-1, 784).astype("f4")
    fitted = LogisticRegression(C=1e-6, max_iter=300).fit(x[5000:], labels[5000:])
    node = onnx.helper.make_node(  # As skl2onnx writes it.
        "LinearClassifier",
        ["x"],
        ["label", "probabilities"],
        domain="ai.onnx.ml",
        coefficients=fitted.coef_.ravel().tolist(),
        intercepts=fitted.intercept_.tolist(),
        classlabels_ints=ALL,
        post_transform="SOFTMAX",
    )
    port = onnx.helper.make_tensor_value_info
    floats, ints = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    outputs = [port("label", ints, [None]), port("probabilities", floats, [None, len(ALL)])]
    graph = onnx.helper.make_graph([node], "logistic", [port("x", floats, [None, 784])], outputs)
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets), "model.onnx")
    save_split(x[:2000], labels[:2000], 500)


# Each writes model.onnx and its data.
TASKS: dict[str, Callable[[], None]] = {
    "resnet18-shoes": partial(resnet, 18, SHOES, "dynamo"),
    "resnet18-tops": partial(resnet, 18, TOPS, "folded"),
    "resnet18-tops-unfolded": partial(resnet, 18, TOPS, "torchscript"),
    "resnet18-all": partial(resnet, 18, ALL, "dynamo", each=60, side=48),
    "resnet50-shoes": partial(resnet, 50, SHOES, "dynamo"),
    "dinov2-tops": dinov2,
    "minilm-docstrings": minilm,
    "perceptron-shifted": partial(perceptron, trained=True),
    "perceptron-untrained": partial(perceptron, trained=False),
    "logistic-regression": logistic,
}
BY_HAND = "--lr 1e-3", "--lr 3e-5 --batch 8"


def accuracies(bench: Bench) -> list[str]:
    def accuracy(flags: str, model: str = "model.onnx", output: str = "out.fg") -> str:
        data = FOLDERS if Path("train").exists() else ARRAYS
        said.append(bench.run("train", model, data, flags, "--metrics log -o", output).out)
        return f"{read_metrics('log')[-1]['accuracy']:.0%}"

    said: list[str] = []
    plain, *by_hand = (accuracy(f"--epochs 3 {flags}") for flags in ("", *BY_HAND))
    if not (chosen := re.search(r"pretrained model: .*rate (\S+), batch (\d+)", said[0])):
        return ["none", plain, "", "", "", *by_hand]
    # A warm-up without end leaves the weights as they are after the last layer's fit.
    start = accuracy("--batch 32 --warmup 2000000000", output="start.onnx")
    flags = f"--epochs 3 --batch {chosen[2]} --warmup 5 --lr"
    scaled = (accuracy(f"{flags} {times * float(chosen[1])}", "start.onnx") for times in (0.1, 10))
    return [chosen[1], plain, start, *scaled, *by_hand]


def table(bench: Bench) -> Table:
    rates = "A tenth of the rate", "Ten times", *(f"`{flags}`" for flags in BY_HAND)
    yield ["Model and task", "Chosen rate", "No flags", "Start", *rates]
    for name in bench.picked(TASKS):
        torch.manual_seed(0)
        with bench.folder(name, TASKS[name]):
            yield [name, *accuracies(bench)]
