"""A step of `flatgrad train` on one thread, on two, and on two MPI ranks of one thread.

From the one thread's speed and the gradients' size, it then estimates more ranks on 10 Gbit/s.
"""

import statistics
from itertools import pairwise

import numpy as np

from benchmarks.common.graphs import Graph
from benchmarks.common.harness import Bench, Table, read_metrics, run

WIDTHS = [1024, 1024, 1024, 1024, 1024, 16]
BATCH, STEPS = 4096, 2  # In an epoch.
BYTES_PER_SECOND = 10e9 / 8
HOP_SECONDS = 30e-6  # A TCP message's latency on a local network.
BUCKETS = 4
MPIRUN = (
    "mpirun -n 2 --allow-run-as-root --oversubscribe "
    "--mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader"
)


def step_seconds(bench: Bench, threads: int, launcher: str = "") -> float:
    """The median over the epochs after the first, which also compiles."""
    flags = f"--data data.npz --batch {BATCH} --epochs 4 --threads {threads} --metrics log"
    run(launcher, bench.flatgrad, "train model.json", flags, "-o trained.fg")
    return statistics.median(epoch["seconds"] for epoch in read_metrics("log")[1:]) / STEPS


def table(bench: Bench) -> Table:
    graph, rng = Graph(), np.random.default_rng(0)
    x, labels = graph.input("x", WIDTHS[0]), graph.input("labels", dtype="int64")
    for layer, shape in enumerate(pairwise(WIDTHS)):
        x = graph.apply("relu", x) if layer else x
        x = graph.apply("matmul", x, graph.parameter("uniform", *shape))
    graph.save(losses=[graph.apply("softmax_cross_entropy", x, labels)])
    samples = rng.standard_normal((STEPS * BATCH, WIDTHS[0]), np.float32)
    np.savez("data.npz", x=samples, labels=rng.integers(WIDTHS[-1], size=len(samples)))
    size = 4 * sum(rows * columns for rows, columns in pairwise(WIDTHS))
    one, *more = step_seconds(bench, 1), step_seconds(bench, 2), step_seconds(bench, 1, MPIRUN)
    yield ["Gradients", "One thread", "Two threads", "Two ranks"]
    yield [f"{size / 1e6:.1f} MB", *(f"{1e3 * seconds:,.0f} ms" for seconds in (one, *more))]
    yield "An estimate, on 10 Gbit/s:"
    each, whole = f"Speed-up with {BATCH:,} samples for each rank", f"With {BATCH:,} in all"
    yield ["Ranks of one core", "On the wire", each, whole]
    for ranks in (4, 16, 64):
        ring = 2 * (ranks - 1) * (size / ranks / BYTES_PER_SECOND + BUCKETS * HOP_SECONDS)
        growing, fixed = ranks * one / (one + ring), one / (one / ranks + ring)
        yield [ranks, f"{1e3 * ring:.0f} ms", f"{growing:.1f}", f"{fixed:.1f}"]
