"""The whole `flatgrad train` command, beside the same loop in eager PyTorch with fused Adam.

Both train on Fashion-MNIST and measure the test accuracy after each epoch. flatgrad's time runs
from the start of its process to the end: reading the gzipped files, compiling and saving included.
PyTorch's is its loop alone, with the data already in float32 tensors.
"""

import json
import math
import time
from itertools import pairwise

import torch
from torch import nn

from benchmarks.common import fashion
from benchmarks.common.graphs import Graph
from benchmarks.common.harness import ROOT, Bench, Table, read_metrics
from benchmarks.peers.workloads import stack

BATCH = 128
# Hidden layers' widths, or the convolutional sample: epochs, rate, and warm-up before a cosine.
JOBS = {"512,256": (5, 1e-3, 0), "128": (5, 1e-3, 0), "1024,1024": (1, 1e-3, 0)}
JOBS["conv"] = (1, 5e-3, 100)


def dense(widths: tuple[int, ...]) -> nn.Module:
    """Also writes model.json: the dense sample, with these layers."""
    graph, sample = Graph(), json.loads((ROOT / "samples/fashion_mnist.json").read_text())
    ops = [node["op"] for node in sample["nodes"]]
    graph.lists |= sample | {"parameters": [], "nodes": sample["nodes"][: ops.index("gemm")]}
    for layer, shape in enumerate(pairwise(widths)):
        x = graph.apply("relu", f"sum{layer - 1}") if layer else "pixels"
        w, b = graph.parameter("glorot_uniform", *shape), graph.parameter("zeros", shape[1])
        graph.apply("gemm", x, w, b, name="logits" if layer == len(widths) - 2 else f"sum{layer}")
    graph.save(nodes=graph.lists["nodes"] + sample["nodes"][ops.index("softmax") :])
    return nn.Sequential(nn.Flatten(), stack(widths, nn.ReLU))


def convolutional() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), stack((1568, 128, 10), nn.ReLU)),
    )


def tensors(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    pictures, labels = map(torch.tensor, fashion.load(part))
    return (pictures[:, None].float() - 73) / 256, labels.long()


def time_pytorch(net: nn.Module, epochs: int, rate: float, warmup: int) -> tuple[float, float]:
    (pictures, labels), (test_pictures, test_labels) = tensors("train"), tensors("t10k")
    optimizer = torch.optim.Adam(net.parameters(), lr=rate, fused=True)
    step, steps = 0, epochs * math.ceil(len(labels) / BATCH)
    start = time.perf_counter()
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(BATCH):
            if warmup:
                cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
                optimizer.param_groups[0]["lr"] = rate * min((step + 1) / warmup, cosine)
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(pictures[batch]), labels[batch]).backward()
            optimizer.step()
            step += 1
        with torch.no_grad():
            scores = torch.cat([net(part) for part in test_pictures.split(BATCH)])
            accuracy = (scores.argmax(1) == test_labels).float().mean().item()
    return time.perf_counter() - start, accuracy


def table(bench: Bench) -> Table:
    torch.manual_seed(0)
    data = ""
    for flag, part in (("--data", "train"), ("--validate", "t10k")):
        data += " {0} pictures={1} {0} labels={2}".format(flag, *fashion.files(part))
    yield ["Hidden layers", "Epochs", "flatgrad", "Test accuracy", "PyTorch", "Time ratio"]
    for name in bench.picked(JOBS):
        epochs, rate, warmup = JOBS[name]
        net = convolutional() if name == "conv" else dense((784, *map(int, name.split(",")), 10))
        model = ROOT / "samples/fashion_mnist_conv.json" if name == "conv" else "model.json"
        flags = f"--epochs {epochs} --batch {BATCH} --lr {rate} --metrics log -o trained.fg"
        schedule = f"--warmup {warmup} --schedule cosine" if warmup else ""
        ours = bench.run("train", model, data, flags, schedule).seconds
        theirs, reached = time_pytorch(net, epochs, rate, warmup)
        cells = f"{ours:.1f} s", f"{read_metrics('log')[-1]['accuracy']:.1%}"
        peer = f"{theirs:.1f} s, {reached:.1%}"
        yield [f"`{name}`", epochs, *cells, peer, f"{ours / theirs:.2f}"]
