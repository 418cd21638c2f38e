"""Trains a 12-layer encoder freely, and with 35% of the memory for its intermediate values.

/usr/bin/python3 benchmarks/costs/memory_limit.py build/flatgrad
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

LAYERS, BATCH, LENGTH, WIDTH, HEADS = 12, 8, 128, 256, 4
STEPS, SHARE, ROUNDS = 8, 0.35, 3


def encoder() -> dict[str, Any]:
    nodes: list[dict[str, Any]] = []
    parameters: list[dict[str, Any]] = []

    def apply(op: str, *inputs: str, **attrs: object) -> str:
        name = f"{op}{len(nodes)}"
        nodes.append({"op": op, "inputs": inputs, "outputs": [name], "attrs": attrs})
        return name

    def parameter(initializer: str, *shape: int) -> str:
        name = f"weight{len(parameters)}"
        parameters.append(
            {"name": name, "dtype": "float32", "shape": shape, "initializer": initializer}
        )
        return name

    def linear(x: str, rows: int = WIDTH, columns: int = WIDTH) -> str:
        product = apply("matmul", x, parameter("glorot_uniform", rows, columns))
        return apply("add", product, parameter("zeros", columns))

    def norm(x: str) -> str:
        return apply("layer_norm", x, parameter("ones", WIDTH), parameter("zeros", WIDTH))

    def heads(x: str) -> str:
        split = apply("reshape", linear(x), shape=[-1, LENGTH, HEADS, WIDTH // HEADS])
        return apply("transpose", split, permutation=[0, 2, 1, 3])

    x = "x"
    for _ in range(LAYERS):
        normed = norm(x)
        mixed = apply("attention", heads(normed), heads(normed), heads(normed))
        mixed = apply("transpose", mixed, permutation=[0, 2, 1, 3])
        x = apply("add", x, linear(apply("reshape", mixed, shape=[-1, LENGTH, WIDTH])))
        hidden = apply("gelu", linear(norm(x), columns=4 * WIDTH))
        x = apply("add", x, linear(hidden, rows=4 * WIDTH))
    loss = apply("mean_squared_error", x, "y")
    inputs = [{"name": name, "dtype": "float32", "shape": [-1, LENGTH, WIDTH]} for name in "xy"]
    return {"inputs": inputs, "parameters": parameters, "nodes": nodes, "losses": [loss]}


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main(flatgrad: str) -> None:
    Path("encoder.json").write_text(json.dumps(encoder()))
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, BATCH, LENGTH, WIDTH), dtype=np.float32)
    np.savez("batch.npz", x=x, y=y)
    bench = [flatgrad, "bench", "encoder.json", "-i", "batch.npz", "--grad", "--seconds", "0"]
    report = json.loads(subprocess.check_output([*bench, "--profile", "--json"]))
    activations = report["profile"]["working_bytes"]

    train = [flatgrad, "train", "encoder.json", "--data", "batch.npz", "--batch", str(BATCH)]
    train += ["--epochs", str(STEPS), "--optimizer", "sgd"]
    probe = [*train, "--memory-limit", "1K", "-o", "never.fg"]
    refusal = subprocess.run(probe, capture_output=True, text=True, check=False).stderr
    fixed = int(re.findall(r"(\d+) bytes for inputs", refusal)[0])
    limit = f"{int(fixed + SHARE * activations) // 1024}K"
    commands = {
        "free": [*train, "-o", "free.safetensors"],
        f"--memory-limit {limit}": [*train, "--memory-limit", limit, "-o", "limited.safetensors"],
    }
    rounds = [[measure(command) for command in commands.values()] for _ in range(ROUNDS)]
    best = [min(runs) for runs in zip(*rounds, strict=True)]
    print(f"intermediate values {activations / 2**20:.0f} MiB, the rest {fixed / 2**20:.0f} MiB")
    for name, (seconds, resident) in zip(commands, best, strict=True):
        print(f"{name:<24} {seconds:.2f} s, {resident:.0f} MiB resident")
    same = Path("free.safetensors").read_bytes() == Path("limited.safetensors").read_bytes()
    print(f"{best[1][0] / best[0][0] - 1:.0%} more time; the same bits: {same}")
    print(refusal.strip())


if __name__ == "__main__":
    program = str(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(program)
