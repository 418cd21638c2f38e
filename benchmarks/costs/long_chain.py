"""Times the gradient of chains of 100,000 and 1,000,000 nodes, listed in reverse in JSON.

/usr/bin/python3 benchmarks/costs/long_chain.py build/flatgrad
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

X = np.array([0.3, -0.7, 1.1])
RATE = 1e-6


def write_chain(path: Path, count: int) -> None:
    """Links of x + RATE * tanh(x), three nodes each, whose slope can be worked out in NumPy."""
    nodes = []
    for link in range(count // 3):
        nodes += [
            {"op": "tanh", "inputs": [f"x{link}"], "outputs": [f"t{link}"]},
            {"op": "multiply", "inputs": [f"t{link}", "rate"], "outputs": [f"m{link}"]},
            {"op": "add", "inputs": [f"x{link}", f"m{link}"], "outputs": [f"x{link + 1}"]},
        ]
    graph = {
        "parameters": [{"name": "x0", "dtype": "float64", "shape": [3], "values": X.tolist()}],
        "constants": [{"name": "rate", "dtype": "float64", "shape": [], "values": [RATE]}],
        "nodes": nodes[::-1],
        "outputs": [f"x{count // 3}"],
    }
    path.write_text(json.dumps(graph))


def expected_slope(count: int) -> np.ndarray:
    x, slope = X, np.ones_like(X)
    for _ in range(count // 3):
        squashed = np.tanh(x)
        x, slope = x + RATE * squashed, slope * (1 + RATE * (1 - squashed**2))
    return slope


def main(flatgrad: str) -> None:
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        model, result = Path(folder, "chain.json"), Path(folder, "slope.npy")
        for count in (100_000, 1_000_000):
            write_chain(model, count)
            start = time.perf_counter()
            subprocess.run([flatgrad, "grad", model, "-o", result], check=True)
            seconds.append(time.perf_counter() - start)
            np.testing.assert_allclose(np.load(result), expected_slope(count), rtol=1e-9)
            print(f"{count:>9,} nodes: {seconds[-1]:.2f} s")
    print(f"ratio {seconds[1] / seconds[0]:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
