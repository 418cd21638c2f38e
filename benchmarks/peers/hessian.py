"""The Hessian-vector product of the `mlp` workload, beside JAX's."""

from typing import Any

import jax
import numpy as np

from benchmarks.common.harness import Bench, Table, median_ms, worst_error
from benchmarks.common.models import MODEL
from benchmarks.peers.jax_workloads import Weights, from_jax, mlp, to_jax
from benchmarks.peers.workloads import workload


def product(p: Weights, directions: Weights, *inputs: Any) -> Weights:
    return jax.jvp(lambda q: jax.grad(mlp)(q, *inputs), (p,), (directions,))[1]


def table(bench: Bench) -> Table:
    with bench.folder("mlp", workload("mlp").write):
        weights, rng = dict(np.load("weights.npz")), np.random.default_rng(0)
        directions = {name: rng.standard_normal(w.shape, "f4") for name, w in weights.items()}
        np.savez("directions.npz", **directions)
        fed = to_jax(weights), to_jax(directions), *to_jax(np.load("inputs.npz")).values()
        theirs, ours = jax.jit(product), f"{MODEL} --hvp directions.npz"
        error = worst_error(bench.arrays("grad", ours), from_jax(theirs(*fed)))
        bench.expect(error <= 1e-3, f"the Hessian's product differs from JAX's by {error:.1e}")
        rounds = []
        for _ in range(7):  # In turns, so that a busy moment of the machine falls on both.
            jax_ms = median_ms(lambda: jax.block_until_ready(theirs(*fed)), bench.seconds / 2)
            rounds.append((bench.timing(ours, "--grad")["median_ms"], jax_ms))
    yield ["flatgrad", f"JAX {jax.__version__}"]
    yield [f"{ms:.2f} ms" for ms in np.median(rounds, axis=0)]
