"""Measures each verb at a usual size and at ten times it, along every dimension that can grow.

/usr/bin/python3 benchmarks/costs/growth.py build/flatgrad [DIMENSION-OR-VERB...]

A cell holds the CPU seconds and resident MiB at the larger size, and after each its ratio to the
smaller one's. Growth in step with the job gives at most about 10. It needs GNU time.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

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


class Job:
    """A model that starts from h = x * w, and its data."""

    def __init__(self, width: int = WIDTH) -> None:
        self.graph: dict[str, list[Any]] = {
            key: []
            for key in ("inputs", "parameters", "constants", "nodes", "functions", "outputs")
        }
        self.arrays: dict[str, np.ndarray] = {}
        self.table: np.ndarray | None = None
        self.random = np.random.default_rng(0)
        self.width = width
        self.h = self.node("multiply", self.input("x"), self.stored("parameters", "w"))

    def input(self, name: str) -> str:
        self.graph["inputs"].append({"name": name, "dtype": "float32", "shape": [-1, self.width]})
        self.arrays[name] = self.random.uniform(-1, 1, (ROWS, self.width)).astype(np.float32)
        return name

    def stored(self, kind: str, name: str) -> str:
        values = self.random.uniform(0.5, 1, self.width).round(4).tolist()
        self.graph[kind].append(
            {"name": name, "dtype": "float32", "shape": [self.width], "values": values}
        )
        return name

    def node(self, op: str, *inputs: str, prefix: str = "v", **attrs: object) -> str:
        name = f"{prefix}{len(self.graph['nodes'])}"
        self.graph["nodes"].append({"op": op, "inputs": inputs, "outputs": [name], "attrs": attrs})
        return name

    def function(self, name: str) -> str:
        node = {"op": "sin", "inputs": ["a"], "outputs": ["z"]}
        self.graph["functions"].append(
            {"name": name, "inputs": [{"name": "a"}], "nodes": [node], "outputs": ["z"]}
        )
        return name

    def branches(self, count: int) -> list[str]:
        scales = (self.stored("constants", f"c{index}") for index in range(count))
        return [self.node("multiply", self.h, scale) for scale in scales]

    def save(self, folder: Path) -> str:
        """Returns the name of the data file."""
        loss = self.node("reduce_mean", self.h)
        self.graph["outputs"].append(loss)
        (folder / "model.json").write_text(json.dumps({**self.graph, "losses": [loss]}))
        if self.table is None:
            np.savez(folder / "data.npz", **self.arrays)
            return "data.npz"
        header = ",".join(f"x{column}" for column in range(self.width))
        np.savetxt(folder / "data.csv", self.table, "%.5f", ",", header=header, comments="")
        return "data.csv"


def chain(count: int, prefix: str = "v") -> Job:
    job = Job()
    for _ in range(count):
        job.h = job.node("sin", job.h, prefix=prefix)
    return job


def fan_in(count: int, op: str = "mergeavg") -> Job:
    job = Job()
    job.h = job.node(op, *job.branches(count))
    return job


def summed(job: Job, values: list[str]) -> Job:
    for value in values:
        job.h = job.node("add", job.h, job.node("sin", value))
    return job


def fan_out(count: int) -> Job:
    job = Job()
    return summed(job, job.branches(count))


def inputs(count: int) -> Job:
    job = Job()
    return summed(job, [job.input(f"in{index}") for index in range(count)])


def outputs(count: int) -> Job:
    job = Job()
    job.graph["outputs"] = job.branches(count)
    return job


def parameters(count: int) -> Job:
    job = Job()
    return summed(job, [job.stored("parameters", f"p{index}") for index in range(count)])


def functions(count: int) -> Job:
    job = Job()
    for index in range(count):
        job.h = job.node(job.function(f"f{index}"), job.h)
    return job


def loops(count: int, iterations: int = 2) -> Job:
    job = Job()
    job.graph["constants"].append(
        {"name": "n", "dtype": "int64", "shape": [], "values": [iterations]}
    )
    for index in range(count):
        job.h = job.node("while", "n", job.h, body=job.function(f"f{index}"))
    return job


def counted(count: int) -> Job:
    """Values whose shapes depend on the data."""
    job = Job()
    return summed(
        job, [job.node("reduce_mean", job.node("unique", x)) for x in job.branches(count)]
    )


def arrays(count: int) -> Job:
    job = Job()
    job.arrays |= {f"spare{index}": job.arrays["x"] for index in range(count)}
    return job


def table(rows: int, columns: int) -> Job:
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
    "csv-rows": (20_000, lambda count: table(count, 20)),
    "csv-columns": (2_000, lambda count: table(200, count)),
}


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(flatgrad: Path, words: str, folder: Path) -> tuple[float, float]:
    """CPU seconds and MiB. A child of this process would start with its resident size."""
    command = ["prlimit", f"--cpu={MOST_SECONDS}", "time", "-f", "%M", str(flatgrad)]
    command += words.split()
    before = children_seconds()
    done = subprocess.run([*command, "--threads", "1"], cwd=folder, capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{words}: {done.stderr[-300:]}{done.stdout[-300:]}", file=sys.stderr)
        return np.nan, np.nan
    return children_seconds() - before, int(done.stderr.split()[-1]) / 1024


def main(flatgrad: Path, chosen: list[str]) -> None:
    verbs = [verb for verb in VERBS if verb in chosen] or list(VERBS)
    print("| Grows | To | " + " | ".join(f"`{verb}`" for verb in verbs) + " |")
    print("| --- " * (2 + len(verbs)) + "|")
    for name in [name for name in DIMENSIONS if name in chosen] or DIMENSIONS:
        usual, make = DIMENSIONS[name]
        figures = []
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                data = make(count).save(Path(folder))
                lines = (VERBS[verb].replace("DATA", data) for verb in verbs)
                figures.append([measure(flatgrad, line, Path(folder)) for line in lines])
        cells = [
            f"{seconds:.2f} s x{seconds / small[0]:.0f}, {mib:.0f} MiB x{mib / small[1]:.0f}"
            for small, (seconds, mib) in zip(*figures, strict=True)
        ]
        print(f"| {name} | {10 * usual:,} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
