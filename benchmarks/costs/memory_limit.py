"""Trains a 12-layer encoder freely, and with 35% of the memory for its intermediate values."""

import filecmp
import re

import numpy as np

from benchmarks.common.graphs import Graph
from benchmarks.common.harness import Bench

LAYERS, BATCH, LENGTH, WIDTH, HEADS = 12, 8, 128, 256, 4
STEPS, SHARE, ROUNDS = 8, 0.35, 3


def write_encoder() -> None:
    graph = Graph()
    apply, parameter = graph.apply, graph.parameter

    def linear(x: str, rows: int = WIDTH, columns: int = WIDTH) -> str:
        product = apply("matmul", x, parameter("glorot_uniform", rows, columns))
        return apply("add", product, parameter("zeros", columns))

    def norm(x: str) -> str:
        return apply("layer_norm", x, parameter("ones", WIDTH), parameter("zeros", WIDTH))

    def heads(x: str) -> str:
        split = apply("reshape", linear(x), shape=[-1, LENGTH, HEADS, WIDTH // HEADS])
        return apply("transpose", split, permutation=[0, 2, 1, 3])

    x, y = (graph.input(name, LENGTH, WIDTH) for name in "xy")
    for _ in range(LAYERS):
        normed = norm(x)
        mixed = apply("attention", heads(normed), heads(normed), heads(normed))
        mixed = apply("transpose", mixed, permutation=[0, 2, 1, 3])
        x = apply("add", x, linear(apply("reshape", mixed, shape=[-1, LENGTH, WIDTH])))
        hidden = apply("gelu", linear(norm(x), columns=4 * WIDTH))
        x = apply("add", x, linear(hidden, rows=4 * WIDTH))
    graph.save(losses=[apply("mean_squared_error", x, y)])


def memory_limit(bench: Bench) -> str:
    write_encoder()
    x, y = np.random.default_rng(0).standard_normal((2, BATCH, LENGTH, WIDTH), np.float32)
    np.savez("batch.npz", x=x, y=y)
    values = bench.timing("model.json -i batch.npz --grad --profile")["profile"]["working_bytes"]
    train = f"train model.json --data batch.npz --batch {BATCH} --epochs {STEPS} --optimizer sgd"
    refusal = bench.run(train, "--memory-limit 1K -o never.fg", exits=[2]).err
    limit = (int(re.findall(r"(\d+) bytes for inputs", refusal)[0]) + SHARE * values) // 1024
    ways = "-o free.safetensors", f"--memory-limit {limit:.0f}K -o limited.safetensors"
    rounds = [[bench.run(train, way) for way in ways] for _ in range(ROUNDS)]
    free, limited = (min(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True))
    same = filecmp.cmp("free.safetensors", "limited.safetensors", shallow=False)
    bench.expect(same, "a limit on memory changed the trained weights")
    return (
        f"{limited.seconds / free.seconds - 1:.0%} more time, {limited.mib:.0f} MiB resident "
        f"in place of {free.mib:.0f}, and {'the same' if same else 'other'} bits"
    )
