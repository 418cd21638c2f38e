"""The gradient of chains of 100,000 and 1,000,000 nodes, listed in reverse in JSON."""

import numpy as np

from benchmarks.common.graphs import Graph, tensor
from benchmarks.common.harness import Bench

RATE = 1e-6


def seconds(bench: Bench, nodes: int) -> float:
    """Links of x + RATE * tanh(x), three nodes each, whose slope NumPy works out alongside."""
    graph, value, slope = Graph(), np.array([0.3, -0.7, 1.1]), np.ones(3)
    x = graph.add("parameters", tensor("x", value))
    rate = graph.add("constants", tensor("rate", np.array(RATE)))
    for _ in range(nodes // 3):
        x = graph.apply("add", x, graph.apply("multiply", graph.apply("tanh", x), rate))
        squashed = np.tanh(value)
        value, slope = value + RATE * squashed, slope * (1 + RATE * (1 - squashed**2))
    graph.save(nodes=graph.lists["nodes"][::-1], outputs=[x])
    done = bench.run("grad model.json -o slope.npy")
    np.testing.assert_allclose(np.load("slope.npy"), slope, rtol=1e-9)
    return done.seconds


def long_chain(bench: Bench) -> str:
    return "; ".join(f"{seconds(bench, n):.1f} s for {n:,} nodes" for n in (10**5, 10**6))
