#!/usr/bin/env python3
"""Time the whole `flatgrad train` command beside the same loop in PyTorch eager with fused Adam.

Both train on Debian's Fashion-MNIST and measure the test accuracy after each epoch. flatgrad's time
runs from the start of its process to the end: reading the gzipped files, compiling and saving
included. PyTorch's is its loop alone, with the data already in float32 tensors.
"""

import argparse
import gzip
import itertools
import json
import math
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

DATA = Path("/usr/share/datasets/fashion-mnist")
SAMPLES = Path(__file__).resolve().parent.parent / "samples"
BATCH = 128


@dataclass
class Job:
    name: str
    graph: Path
    module: nn.Module
    epochs: int
    rate: float
    warmup: int = 0  # If not 0, a cosine follows it.


def files_of(part: str) -> tuple[Path, Path]:
    return DATA / f"{part}-images-idx3-ubyte.gz", DATA / f"{part}-labels-idx1-ubyte.gz"


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    pictures, labels = (
        torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)
        for path in files_of(part)
    )
    return (pictures[16:].reshape(-1, 1, 28, 28).float() - 73) / 256, labels[8:].long()


def dense_graph(widths: list[int]) -> dict[str, Any]:
    """The dense sample with other hidden layers."""
    graph: dict[str, Any] = json.loads((SAMPLES / "fashion_mnist.json").read_text())
    ops = [node["op"] for node in graph["nodes"]]
    nodes, value = graph["nodes"][: ops.index("gemm")], "pixels"
    graph["parameters"] = []
    for layer, (inputs, outputs) in enumerate(itertools.pairwise([784, *widths, 10])):
        w, b = f"dense{layer}/w", f"dense{layer}/b"
        graph["parameters"] += [
            {"name": name, "dtype": "float32", "shape": shape, "initializer": initializer}
            for name, shape, initializer in (
                (w, [inputs, outputs], "glorot_uniform"),
                (b, [outputs], "zeros"),
            )
        ]
        total = "logits" if layer == len(widths) else f"dense{layer}/sum"
        nodes.append({"op": "gemm", "inputs": [value, w, b], "outputs": [total]})
        if layer < len(widths):
            value = f"dense{layer}/relu"
            nodes.append({"op": "relu", "inputs": [total], "outputs": [value]})
    graph["nodes"] = nodes + graph["nodes"][ops.index("softmax") :]
    return graph


def make_job(name: str, scratch: Path) -> Job:
    if name == "conv":
        module = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)),
        )
        return Job(name, SAMPLES / "fashion_mnist_conv.json", module, 4, 0.005, warmup=100)
    widths = [int(width) for width in name.split(",")]
    graph = scratch / "dense.json"
    graph.write_text(json.dumps(dense_graph(widths)))
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise([784, *widths, 10]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return Job(name, graph, nn.Sequential(*layers[:-1]), 5, 0.001)


def time_flatgrad(job: Job, program: str, threads: int, scratch: Path) -> tuple[float, float]:
    metrics = scratch / "metrics.jsonl"
    command: list[object] = [program, "train", job.graph, "-o", scratch / "trained.fg"]
    for flag, part in (("--data", "train"), ("--validate", "t10k")):
        pictures, labels = files_of(part)
        command += [flag, f"pictures={pictures}", flag, f"labels={labels}"]
    command += ["--epochs", job.epochs, "--batch", BATCH, "--lr", job.rate]
    command += ["--threads", threads, "--metrics", metrics]
    if job.warmup:
        command += ["--warmup", job.warmup, "--schedule", "cosine"]
    start = time.perf_counter()
    subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    return seconds, json.loads(metrics.read_text().splitlines()[-1])["accuracy"]


def rate_at(job: Job, step: int, steps: int) -> float:
    if not job.warmup:
        return job.rate
    if step < job.warmup:
        return job.rate * (step + 1) / job.warmup
    return job.rate * (1 + math.cos(math.pi * (step - job.warmup) / (steps - job.warmup))) / 2


def time_pytorch(job: Job) -> tuple[float, float]:
    (pictures, labels), (test_pictures, test_labels) = load("train"), load("t10k")
    optimizer = torch.optim.Adam(job.module.parameters(), lr=job.rate, fused=True)
    steps = job.epochs * math.ceil(len(labels) / BATCH)
    step = 0
    start = time.perf_counter()
    for _ in range(job.epochs):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.param_groups[0]["lr"] = rate_at(job, step, steps)
            optimizer.zero_grad()
            nn.functional.cross_entropy(job.module(pictures[batch]), labels[batch]).backward()
            optimizer.step()
            step += 1
        with torch.no_grad():
            scores = torch.cat([job.module(part) for part in test_pictures.split(BATCH)])
            accuracy = (scores.argmax(1) == test_labels).float().mean().item()
    return time.perf_counter() - start, accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the flatgrad executable")
    parser.add_argument(
        "networks",
        nargs="*",
        default=["512,256", "128", "1024,1024", "conv"],
        help="hidden layers' widths, as 512,256, or conv for the convolutional sample",
    )
    parser.add_argument("--epochs", type=int, help="default: 5, or 4 for conv")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print("| Network | Epochs | flatgrad | Accuracy | PyTorch | Accuracy | Time ratio |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name in arguments.networks:
        with tempfile.TemporaryDirectory() as scratch:
            job = make_job(name, Path(scratch))
            job.epochs = arguments.epochs or job.epochs
            ours, our_accuracy = time_flatgrad(
                job, arguments.program, arguments.threads, Path(scratch)
            )
        theirs, their_accuracy = time_pytorch(job)
        print(
            f"| {name} | {job.epochs} | {ours:.2f} s | {our_accuracy:.2%} "
            f"| {theirs:.2f} s | {their_accuracy:.2%} | {ours / theirs:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
