#!/usr/bin/env python3
"""Fine-tune models of several kinds with no flags, and with other rates, and print the accuracies.

Pictures are Fashion-MNIST's, enlarged. Texts are the first lines of the docstrings of four of
Python's own packages, and the class is the package. Needs torch, timm, transformers, onnxscript
and scikit-learn, and downloads the pretrained weights.
"""

import argparse
import ast
import contextlib
import gzip
import io
import json
import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

FASHION = "/usr/share/datasets/fashion-mnist/t10k-{}-ubyte.gz"
SHOES, TOPS, ALL = (5, 7, 9), (0, 2, 4, 6), tuple(range(10))
HELD_OUT = 60  # Of each class.
ARRAYS = ["--data", "train.npz", "--validate", "test.npz", "--attach", "cross-entropy"]

Task = Callable[[], list[str]]  # Writes model.onnx and its data, and gives the flags for the data.


class Headed(nn.Module):
    """A model of transformers with a new last layer on its first token, as a user would add."""

    def __init__(self, repository: str, classes: int) -> None:
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(repository, attn_implementation="eager")
        self.head = nn.Linear(self.body.config.hidden_size, classes)

    def forward(self, x: torch.Tensor) -> Any:
        mask = {} if x.is_floating_point() else {"attention_mask": x > 0}
        return self.head(self.body(x, **mask).last_hidden_state[:, 0])


def export(module: nn.Module, example: torch.Tensor, **options: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(module.eval(), (example,), "model.onnx", input_names=["x"], **options)


def fashion() -> tuple[np.ndarray, np.ndarray]:
    with gzip.open(FASHION.format("images-idx3")) as file:
        pictures = np.frombuffer(file.read(), "u1", offset=16).reshape(-1, 28, 28)
    with gzip.open(FASHION.format("labels-idx1")) as file:
        return pictures, np.frombuffer(file.read(), "u1", offset=8)


def picture_folders(classes: tuple[int, ...], each: int) -> list[str]:
    pictures, labels = fashion()
    for kind in classes:
        for index, picture in enumerate(pictures[labels == kind][: each + HELD_OUT]):
            folder = Path("train" if index < each else "test", f"kind{kind}")
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / f"{index}.png")
    return ["--data", "train", "--validate", "test"]


def save_split(x: np.ndarray, labels: np.ndarray, count: int) -> list[str]:
    for path, part in (("train.npz", slice(count)), ("test.npz", slice(count, None))):
        np.savez(path, x=x[part], labels=labels[part])
    return ARRAYS


def resnet(
    depth: int, classes: tuple[int, ...], each: int = 25, side: int = 64, **options: Any
) -> list[str]:
    net = timm.create_model(f"hf_hub:timm/resnet{depth}.a1_in1k", pretrained=True)
    export(net, torch.zeros(1, 3, side, side), **options)
    return picture_folders(classes, each)


def dinov2() -> list[str]:
    export(Headed("facebook/dinov2-small", len(TOPS)), torch.zeros(1, 3, 56, 56))
    return picture_folders(TOPS, 25)


def summaries(package: str) -> list[str]:
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                found.add(text.splitlines()[0])
    return list(np.random.default_rng(0).permutation(sorted(found)))


def minilm() -> list[str]:
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    packages = [summaries(name) for name in ("asyncio", "email", "logging", "unittest")]
    texts = [str(text) for row in zip(*packages, strict=False) for text in row][
        : 4 * (25 + HELD_OUT)
    ]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(repository)
    x = np.array(tokenizer(texts, padding="max_length", truncation=True, max_length=16).input_ids)
    export(Headed(repository, 4), torch.from_numpy(x[:1]))
    return save_split(x, np.arange(len(x)) % 4, 100)


def perceptron(*, trained: bool) -> list[str]:
    """Trained on pictures as they are, and tuned on pictures that are shifted by two pixels."""
    pictures, labels = fashion()
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters())
    x, y = torch.tensor(pictures[2000:] / np.float32(255)), torch.tensor(labels[2000:]).long()
    for batch in torch.arange(len(x)).repeat(5 if trained else 0).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimizer.step()
    export(net, x[:1])
    return save_split(np.roll(pictures[:2000], 2, 2) / np.float32(255), labels[:2000], 500)


def logistic() -> list[str]:
    """Fitted to half of the pictures' raw pixels, and tuned on others."""
    pictures, labels = fashion()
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
    return save_split(x[:2000], labels[:2000], 500)


TASKS: dict[str, Task] = {
    "resnet18 shoes": partial(resnet, 18, SHOES),
    "resnet18 tops torchscript": partial(resnet, 18, TOPS, dynamo=False),
    "resnet18 tops unfolded": partial(resnet, 18, TOPS, dynamo=False, do_constant_folding=False),
    "resnet18 ten classes": partial(resnet, 18, ALL, each=60, side=48),
    "resnet50 shoes": partial(resnet, 50, SHOES),
    "dinov2 tops": dinov2,
    "minilm docstrings": minilm,
    "perceptron shifted": partial(perceptron, trained=True),
    "perceptron untrained": partial(perceptron, trained=False),
    "logistic regression": logistic,
}


def compare(flatgrad: Path, data: list[str], *, sweep: bool) -> dict[str, str]:
    def train(model: str, flags: str, output: str = "out.fg") -> tuple[str, str]:
        words = [*data, *flags.split(), "--metrics", "log", "-o", output]
        said = subprocess.check_output([flatgrad, "train", model, *words], text=True)
        accuracy = json.loads(Path("log").read_text().splitlines()[-1])["accuracy"]
        return f"{accuracy:.0%}", said

    accuracy, said = train("model.onnx", "--epochs 3")
    chosen = re.search(r"pretrained model: .*rate (\S+), batch (\d+)", said)
    row = {"chosen rate": chosen[1] if chosen else "none", "no flags": accuracy}
    if not sweep:
        return row
    row["--lr 1e-3"] = train("model.onnx", "--epochs 3 --lr 1e-3")[0]
    row["--lr 3e-5 --batch 8"] = train("model.onnx", "--epochs 3 --lr 3e-5 --batch 8")[0]
    if chosen:
        # A warm-up without end leaves the weights as they are after the last layer's fit.
        row["start"] = train("model.onnx", "--batch 32 --warmup 2000000000", "start.onnx")[0]
        for factor in (0.1, 10):
            flags = f"--epochs 3 --lr {factor * float(chosen[1])} --batch {chosen[2]} --warmup 5"
            row[f"rate x {factor}"] = train("start.onnx", flags)[0]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flatgrad", type=Path, help="the command")
    parser.add_argument("words", nargs="*", help="only the tasks whose names hold one of these")
    parser.add_argument("--sweep", action="store_true", help="try other rates too")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models between calls")
    arguments = parser.parse_args()
    flatgrad = arguments.flatgrad.resolve()
    for name, task in TASKS.items():
        if not any(word in name for word in arguments.words or [""]):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(arguments.keep or scratch, name)
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.chdir(folder):
                if not Path("flags").exists():
                    torch.manual_seed(0)
                    Path("flags").write_text(" ".join(task()))
                row = compare(flatgrad, Path("flags").read_text().split(), sweep=arguments.sweep)
        print(f"{name}:", "; ".join(f"{key} {value}" for key, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
