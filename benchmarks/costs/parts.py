"""The machine's limits, and the table of the parts in docs/performance.md."""

import os
import re
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.common.graphs import GRAPH, Graph, function, node, tensor
from benchmarks.common.harness import Bench, Table, google_benchmarks, run_program
from benchmarks.costs.long_chain import long_chain
from benchmarks.costs.memory_limit import memory_limit
from benchmarks.peers.published import CASES

# Each with its number of operands.
FOUNDING_OPS = {"crelu": 1, "thresholdedrelu": 1, "squaredsubtract": 2, "floormod": 2}
FOUNDING_OPS |= {"mergeadd": 3, "mergeavg": 3, "mergemax": 3, "mergemaxindex": 3}


def peak(name: str) -> float:
    """Billions a second, at the best of several runs."""
    flags = f"--benchmark_filter={name} --benchmark_repetitions=9 --benchmark_min_time=0.1"
    runs = google_benchmarks("machine_benchmark", flags)
    return max(run["items_per_second"] for run in runs if run["run_type"] == "iteration") / 1e9


def machine(bench: Bench) -> Table:
    yield ["Cores", "GFLOP/s in `float32`", "GB/s read"]
    yield [os.cpu_count(), *(f"{peak(name):.0f}" for name in ("MultiplyAdd", "Read"))]


def write_node(op: str, shapes: list[tuple[int, int]], outputs: int = 1) -> list[int]:
    """A model of one node, and its inputs. Gives the bytes of each."""
    rng = np.random.default_rng(0)
    inputs = {f"x{index}": rng.standard_normal(shape, "f4") for index, shape in enumerate(shapes)}
    np.savez("inputs.npz", **inputs)
    only = node(op, list(inputs), *(f"y{index}" for index in range(outputs)))
    Graph().save(**function(op, list(inputs), [only]))
    return [array.nbytes for array in inputs.values()]


def product(bench: Bench, m: int, n: int, k: int) -> str:
    """Both operands are inputs, so packing them is part of each call."""
    write_node("matmul", [(m, k), (k, n)])
    timing, most = bench.timing(GRAPH), peak("MultiplyAdd")
    median, best = (2e-6 * m * n * k / timing[key] for key in ("median_ms", "fastest_ms"))
    shares = f"{median / most:.0%} and {best / most:.0%} of {most:.0f}"
    return f"{median:.0f} GFLOP/s at the median and {best:.0f} at best: {shares}"


def founding_ops(bench: Bench) -> str:
    """In bytes that must be read or written."""
    rates = {}
    for op, arity in FOUNDING_OPS.items():
        operands, upstream = [(4096, 4096)] * arity, (4096, 8192 if op == "crelu" else 4096)
        jobs = [(op, operands, 1), (f"{op}_bp", [*operands, upstream], arity)]
        for name, shapes, outputs in jobs[: 1 if op == "mergemaxindex" else 2]:
            fed = write_node(name, shapes, outputs)
            read = fed[-1] if name in ("mergeadd_bp", "mergeavg_bp") else sum(fed)
            written = sum(array.nbytes for array in bench.arrays("run", GRAPH).values())
            rates[name] = 1e-6 * (read + written) / bench.timing(GRAPH)["median_ms"]
    (low, slowest), high = min((rate, name) for name, rate in rates.items()), max(rates.values())
    return f"{low:.0f} GB/s (`{slowest}`) to {high:.0f} GB/s; the machine read {peak('Read'):.0f}"


def small_node(bench: Bench) -> str:
    """Element-wise nodes fuse, while each product is a step of its own."""

    def each_ns(op: str, rows: int, value: float) -> str:
        graph, weights = Graph(), np.full((8, 8), value, "f4")
        x, w = graph.input("x", 8), graph.add("constants", tensor("w", weights))
        for _ in range(1000):
            x = graph.apply(op, x, w)
        graph.save(outputs=[x])
        np.savez("inputs.npz", x=np.ones((rows, 8), "f4"))
        return f"{1e3 * bench.timing(GRAPH)['median_ms']:.0f} ns"

    return f"{each_ns('add', 8, 1)} if element-wise; {each_ns('matmul', 1, 0.125)} for a product"


def new_length(bench: Bench) -> str:
    with bench.folder("minilm", CASES["minilm"].write):
        said = run_program("replan_benchmark", bench.work / "minilm/model.onnx")
    _, *later = re.findall(r"(\S+) ms, with +(\S+) MB", said)  # The first packs the weights.
    ms, mb = (list(map(float, column)) for column in zip(*later, strict=True))
    return f"planned in {min(ms):.1f} to {max(ms):.1f} ms, with {max(mb):.1f} MB of new constants"


PARTS: dict[str, tuple[str, Callable[[Bench], str]]] = {
    "product": ("Matrix product, 1024³", partial(product, m=1024, n=1024, k=1024)),
    "layer": ("Matrix product, 128 by 512 by 784", partial(product, m=128, n=512, k=784)),
    "ops": ("Founding ops and partners on 16 million floats", founding_ops),
    "node": ("A small node", small_node),
    "length": ("A new sequence length in MiniLM", new_length),
    "chain": ("The gradient of a chain, listed in reverse in JSON", long_chain),
    "memory": ("Training a 12-layer encoder in 35% of its activation memory", memory_limit),
}


def table(bench: Bench) -> Table:
    yield ["What", "Result", "`--only`"]
    for name in bench.picked(PARTS):
        what, measure = PARTS[name]
        yield [what, measure(bench), f"`{name}`"]
