"""A loop of x = sin(x * w) on 16 floats, and its gradient."""

import numpy as np

from benchmarks.common.graphs import GRAPH, Graph, function, node
from benchmarks.common.harness import Bench, Table

GRAD = f"{GRAPH} --wrt x --wrt w"


def table(bench: Bench) -> Table:
    step = [node("multiply", ["x", "w"], "p"), node("sin", ["p"], "y")]
    body = function("body", ["x", "w"], step)
    loop = node("while", ["n", "x", "w"], "y", body="body", captured=1)
    Graph().save(**function("loop", ["n", "x", "w"], [loop]), functions=[body])
    yield ["Iterations", "Forward, ns each", "Forward, MB", "Gradient, ns each", "Gradient, MB"]
    for trips in (10**3, 10**4, 10**5, 10**6):
        np.savez("inputs.npz", n=trips, x=np.full(16, 0.5, "f4"), w=np.ones(16, "f4"))
        row = [f"{trips:,}"]
        for timed, once in ((GRAPH, f"run {GRAPH}"), (f"{GRAD} --grad", f"grad {GRAD}")):
            each_ns = 1e6 * bench.timing(timed)["median_ms"] / trips
            row += [f"{each_ns:.0f}", f"{bench.run(once).mib:.1f}"]
        yield row
