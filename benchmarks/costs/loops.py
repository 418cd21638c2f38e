"""Times loops and their gradients, and the Hessian-vector product of an MLP beside JAX's.

    python benchmarks/costs/loops.py build/flatgrad loops
    python benchmarks/costs/loops.py build/flatgrad hessian MLP_FOLDER

MLP_FOLDER holds the `mlp` workload's model.onnx, weights.npz and inputs.npz. The memory
figures need GNU time.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]
WIDTH = 16
SECONDS = 0.5
ROUNDS = 7


def node(op: str, inputs: list[str], output: str, **attrs: object) -> Json:
    return {"op": op, "inputs": inputs, "outputs": [output], "attrs": attrs}


def function(nodes: list[Json], *inputs: str) -> Json:
    return {
        "inputs": [{"name": name} for name in inputs],
        "nodes": nodes,
        "outputs": nodes[-1]["outputs"],
    }


def loop() -> Json:
    """`n` times x = sin(x * w)."""
    body = function([node("multiply", ["x", "w"], "p"), node("sin", ["p"], "y")], "x", "w")
    graph = function([node("while", ["n", "x", "w"], "y", body="body", captured=1)], "n", "x", "w")
    return {**graph, "functions": [{"name": "body", **body}]}


def bench(program: str, model: Path, *flags: object) -> float:
    """The median time of a call, in nanoseconds."""
    words = [program, "bench", model, "--json", "--seconds", SECONDS, *flags]
    done = subprocess.run([str(word) for word in words], capture_output=True, check=True)
    return float(json.loads(done.stdout)["median_ms"]) * 1e6


def peak_megabytes(program: str, *flags: object) -> float:
    """Through GNU time, since a child of this process would start with its memory."""
    words = ["/usr/bin/time", "--format=%M", program, *flags]
    done = subprocess.run([str(word) for word in words], capture_output=True, check=True)
    return int(done.stderr.split()[-1]) / 1024


def loops(program: str, folder: Path) -> None:
    model, inputs = folder / "loop.json", folder / "inputs.npz"
    model.write_text(json.dumps(loop()))
    wrt = ["--wrt", "x", "--wrt", "w"]
    print("iterations | forward ns | forward MB | gradient ns | gradient MB")
    for trips in (10**3, 10**4, 10**5, 10**6):
        np.savez(inputs, n=trips, x=np.full(WIDTH, 0.5, "f4"), w=np.ones(WIDTH, "f4"))
        print(
            f"{trips:10} | {bench(program, model, '-i', inputs) / trips:10.0f}"
            f" | {peak_megabytes(program, 'run', model, '-i', inputs):10.1f}"
            f" | {bench(program, model, '-i', inputs, '--grad', *wrt) / trips:11.0f}"
            f" | {peak_megabytes(program, 'grad', model, '-i', inputs, *wrt):11.1f}"
        )


def hessian(program: str, folder: Path, workload: Path) -> None:
    jax = importlib.import_module("jax")
    weights = dict(np.load(workload / "weights.npz"))
    inputs = dict(np.load(workload / "inputs.npz"))
    rng = np.random.default_rng(0)
    directions = {name: rng.standard_normal(w.shape, "f4") for name, w in weights.items()}
    np.savez(folder / "directions.npz", **directions)

    def loss(p: Json, x: Any, y: Any) -> Any:
        layers = sorted(name.removesuffix(".bias") for name in p if name.endswith(".bias"))
        for layer in layers:
            x = x @ p[f"{layer}.weight"].T + p[f"{layer}.bias"]
            x = jax.nn.log_softmax(x) if layer == layers[-1] else jax.nn.relu(x)
        return -jax.numpy.take_along_axis(x, y[:, None], 1).mean()

    @jax.jit  # type: ignore[untyped-decorator]
    def product(p: Json, v: Json, x: Any, y: Any) -> Any:
        return jax.jvp(lambda q: jax.grad(loss)(q, x, y), (p,), (v,))[1]

    arguments = jax.device_put((weights, directions, inputs["x"], inputs["y"]))
    theirs = jax.block_until_ready(product(*arguments))

    def time_jax() -> float:
        times: list[int] = []
        while sum(times) < 1e9 * SECONDS:
            start = time.perf_counter_ns()
            jax.block_until_ready(product(*arguments))
            times.append(time.perf_counter_ns() - start)
        return statistics.median(times)

    model = workload / "model.onnx"
    flags = ["-i", workload / "inputs.npz", "--hvp", folder / "directions.npz"]
    words = [program, "grad", model, *flags, "-o", folder / "ours.npz"]
    subprocess.run([str(word) for word in words], check=True)
    ours = np.load(folder / "ours.npz")
    error = max(np.abs(ours[name] - t).max() / np.abs(t).max() for name, t in theirs.items())
    # In turns, so that a busy moment of the machine falls on both.
    rounds = [(bench(program, model, "--grad", *flags), time_jax()) for _ in range(ROUNDS)]
    ours_ms, jax_ms = np.median(rounds, axis=0) / 1e6
    print(f"flatgrad {ours_ms:.2f} ms, JAX {jax.__version__} {jax_ms:.2f} ms")
    print(f"largest difference: {error:.1e} of an array's largest element")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the flatgrad executable")
    parser.add_argument("what", choices=["loops", "hessian"])
    parser.add_argument("workload", nargs="?", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "loops":
            loops(arguments.program, Path(folder))
        elif arguments.workload is None:
            parser.error("hessian needs the folder of the mlp workload")
        else:
            hessian(arguments.program, Path(folder), arguments.workload)


if __name__ == "__main__":
    main()
