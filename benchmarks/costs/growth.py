"""Each verb at a usual size and at ten times it, along every dimension that can grow.

A cell holds the CPU seconds and resident MiB at the larger size, and after each its ratio to the
smaller one's. Growth in step with the job gives at most about 10.
"""

from collections.abc import Callable

import numpy as np

from benchmarks.common.graphs import Graph, function, node, tensor
from benchmarks.common.harness import Arrays, Bench, Finished, Table, run

VERBS = {
    "inspect": "inspect model.json",
    "convert": "convert model.json out.fg",
    "run": "run model.json -i DATA -o out.npz",
    "grad": "grad model.json -i DATA -o out.npz",
    "check": "check model.json -i DATA",
    "train": "train model.json --data DATA --batch 32 --lr 1e-9 -o out.fg",
}
ROWS, WIDTH = 2, 4
MOST_SECONDS = 60


class Job(Graph):
    """A model that starts from h = x * w, and its data."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.arrays: Arrays = {}
        self.table: np.ndarray | None = None
        self.random, self.width = np.random.default_rng(0), width
        self.h = self.apply("multiply", self.fed("x"), self.stored("parameters", "w"))

    def fed(self, name: str) -> str:
        self.arrays[name] = self.random.uniform(-1, 1, (ROWS, self.width)).astype(np.float32)
        return self.input(name, self.width)

    def stored(self, kind: str, name: str) -> str:
        values = self.random.uniform(0.5, 1, self.width).round(4)
        return self.add(kind, tensor(name, values) | {"dtype": "float32"})

    def sine(self, index: int) -> str:
        return self.add("functions", function(f"f{index}", ["a"], [node("sin", ["a"], "z")]))

    def branches(self, count: int) -> list[str]:
        scales = (self.stored("constants", f"c{index}") for index in range(count))
        return [self.apply("multiply", self.h, scale) for scale in scales]

    def write(self) -> str:
        """Returns the name of the data file."""
        loss = self.apply("reduce_mean", self.h)
        self.save(outputs=[*self.lists["outputs"], loss], losses=[loss])
        if self.table is None:
            np.savez("data.npz", **self.arrays)
            return "data.npz"
        header = ",".join(f"x{column}" for column in range(self.width))
        np.savetxt("data.csv", self.table, "%.5f", ",", header=header, comments="")
        return "data.csv"


def chain(count: int, prefix: str = "s") -> Job:
    job = Job()
    for index in range(count):
        job.h = job.apply("sin", job.h, name=f"{prefix}{index}")
    return job


def fan_in(count: int, op: str = "mergeavg") -> Job:
    job = Job()
    job.h = job.apply(op, *job.branches(count))
    return job


def summed(job: Job, values: list[str]) -> Job:
    for value in values:
        job.h = job.apply("add", job.h, job.apply("sin", value))
    return job


def fan_out(count: int) -> Job:
    job = Job()
    return summed(job, job.branches(count))


def inputs(count: int) -> Job:
    job = Job()
    return summed(job, [job.fed(f"in{index}") for index in range(count)])


def outputs(count: int) -> Job:
    job = Job()
    job.lists["outputs"] = job.branches(count)
    return job


def parameters(count: int) -> Job:
    job = Job()
    return summed(job, [job.stored("parameters", f"p{index}") for index in range(count)])


def functions(count: int) -> Job:
    job = Job()
    for index in range(count):
        job.h = job.apply(job.sine(index), job.h)
    return job


def loops(count: int, iterations: int = 2) -> Job:
    job = Job()
    job.add("constants", tensor("n", np.array(iterations)))
    for index in range(count):
        job.h = job.apply("while", "n", job.h, body=job.sine(index))
    return job


def counted(count: int) -> Job:
    """Values whose shapes depend on the data."""
    job = Job()
    means = [job.apply("reduce_mean", job.apply("unique", x)) for x in job.branches(count)]
    return summed(job, means)


def arrays(count: int) -> Job:
    job = Job()
    job.arrays |= {f"spare{index}": job.arrays["x"] for index in range(count)}
    return job


def csv(rows: int, columns: int) -> Job:
    job = Job(columns)
    job.table = job.random.normal(size=(rows, columns))
    return job


# The usual size, and the job of any size.
DIMENSIONS: dict[str, tuple[int, Callable[[int], Job]]] = {
    "chain": (10_000, chain),
    "fan-in": (1_000, fan_in),
    "pieces": (1_000, lambda count: fan_in(count, "concat")),
    "fan-out": (1_000, fan_out),
    "inputs": (1_000, inputs),
    "outputs": (1_000, outputs),
    "parameters": (1_000, parameters),
    "functions": (1_000, functions),
    "loops": (100, loops),
    "data-shapes": (100, counted),
    "iterations": (10_000, lambda count: loops(1, count)),
    "name-bytes": (1_000, lambda count: chain(1_000, "n" * count)),
    "arrays": (5_000, arrays),
    "csv-rows": (20_000, lambda count: csv(count, 20)),
    "csv-columns": (2_000, lambda count: csv(200, count)),
}


def measure(bench: Bench, job: Job) -> list[Finished]:
    data = job.write()
    lines = (f"{line.replace('DATA', data)} --threads 1" for line in VERBS.values())
    return [run(f"prlimit --cpu={MOST_SECONDS}", bench.flatgrad, line) for line in lines]


def cell(small: Finished, large: Finished) -> str:
    time = f"{large.cpu_seconds:.2f} s x{large.cpu_seconds / small.cpu_seconds:.0f}"
    return f"{time}, {large.mib:.0f} MiB x{large.mib / small.mib:.0f}"


def table(bench: Bench) -> Table:
    yield ["Grows", "To", *(f"`{verb}`" for verb in VERBS)]
    for name in bench.picked(DIMENSIONS):
        usual, make = DIMENSIONS[name]
        small, large = (measure(bench, make(count)) for count in (usual, 10 * usual))
        yield [name, f"{10 * usual:,}", *map(cell, small, large)]
