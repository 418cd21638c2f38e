#!/usr/bin/env python3
"""Time a step of `flatgrad train` on one thread, on two, and on two MPI ranks of one thread.

From the one thread's speed and the gradients' size it then estimates more ranks on 10 Gbit/s.
Needs NumPy and Open MPI.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

WIDTHS = [1024, 1024, 1024, 1024, 1024, 16]
STEPS = 2  # In an epoch.
BYTES_PER_SECOND = 10e9 / 8
HOP_SECONDS = 30e-6  # A TCP message's latency on a local network.
BUCKETS = 4
MPIRUN = [
    *("mpirun", "-n", "2", "--allow-run-as-root", "--oversubscribe"),
    *("--mca", "oob_tcp_if_include", "lo", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"),
]


def write_model(path: Path) -> int:
    """Write a dense network, and return its number of weights."""
    parameters, nodes, value = [], [], "x"
    for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
        w, total = f"w{layer}", f"sum{layer}"
        parameters.append({"name": w, "dtype": "float32", "shape": shape, "initializer": "uniform"})
        nodes.append({"op": "matmul", "inputs": [value, w], "outputs": [total]})
        value = f"relu{layer}"
        nodes.append({"op": "relu", "inputs": [total], "outputs": [value]})
    nodes[-1] = {"op": "softmax_cross_entropy", "inputs": [total, "labels"], "outputs": ["loss"]}
    inputs = [{"name": "x"}, {"name": "labels"}]
    graph = {"inputs": inputs, "parameters": parameters, "nodes": nodes, "losses": ["loss"]}
    path.write_text(json.dumps(graph))
    return sum(rows * columns for rows, columns in itertools.pairwise(WIDTHS))


def step_seconds(launch: list[str], batch: int, folder: Path, threads: int = 1) -> float:
    """The median over the epochs after the first, which also compiles."""
    flags = ["--data", "data.npz", "--batch", str(batch), "--epochs", "4"]
    flags += ["--threads", str(threads)]
    command = [*launch, "train", "model.json", *flags, "--metrics", "metrics", "-o", "trained.fg"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    lines = (folder / "metrics").read_text().splitlines()[1:]
    return float(np.median([json.loads(line)["seconds"] for line in lines])) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the flatgrad executable")
    parser.add_argument("--batch", type=int, default=4096)
    arguments = parser.parse_args()
    program, batch = str(arguments.program.resolve()), arguments.batch
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        size = 4 * write_model(folder / "model.json")
        random = np.random.default_rng(0)
        x = random.standard_normal((STEPS * batch, WIDTHS[0]), dtype=np.float32)
        np.savez(folder / "data.npz", x=x, labels=random.integers(WIDTHS[-1], size=len(x)))
        one = step_seconds([program], batch, folder)
        threaded = step_seconds([program], batch, folder, threads=2)
        two = step_seconds([*MPIRUN, program], batch, folder)
    print(f"a step of {batch} samples, with {size / 1e6:.1f} MB of gradients")
    for name, seconds in (("1 thread", one), ("2 threads", threaded), ("2 ranks", two)):
        print(f"{name}: {1e3 * seconds:.0f} ms, {one / seconds:.2f} times as fast")
    print(f"estimated speed-up on 10 Gbit/s, with {batch} samples for each rank / in all:")
    for ranks in (2, 4, 8, 16, 32, 64):
        ring = 2 * (ranks - 1) * (size / ranks / BYTES_PER_SECOND + BUCKETS * HOP_SECONDS)
        growing, fixed = ranks * one / (one + ring), one / (one / ranks + ring)
        print(f"{ranks:3} ranks: {1e3 * ring:.0f} ms on the wire, {growing:.1f} / {fixed:.1f}")


if __name__ == "__main__":
    main()
