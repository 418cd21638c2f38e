"""Times flatgrad beside the peers, on one case.

Every setup of every engine runs in a fresh process on all cores, and its result must match the
case's reference. An engine's lowest median over its setups and the rounds counts.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

from benchmarks.common.harness import Bench, Json, repeated, worst_error
from benchmarks.common.models import MODEL
from benchmarks.peers import engines

# By default glibc returns large tensors to the kernel, and faults them in again on every call.
# This stands in for the caching allocator that tuning guides recommend.
MALLOC = "mmap_max=0", "trim_threshold=4294967296", "arena_max=1", "hugetlb=1"
TUNABLES = ":".join(f"glibc.malloc.{setting}" for setting in MALLOC)
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
AVX2["MKL_ENABLE_INSTRUCTIONS"] = "AVX2"


@dataclass(frozen=True)
class Mode:
    setups: list[str]  # The ordinary ways to run the peers, such as "eager+channels_last".
    tolerance: float  # Of `worst_error`, with this floor.
    floor: float = 0
    flags: str = ""  # For flatgrad.


@dataclass(frozen=True)
class Case:
    # Writes model.onnx and inputs.npz, and each mode's right answers as MODE.npz.
    write: Callable[[], None]
    modes: dict[str, Mode]  # "forward", "gradient" or both.
    # The model for each engine that does not read the file. It is pickled for that one alone.
    models: dict[str, object] = field(default_factory=dict)


def gradient_flags() -> list[str]:
    return ["--loss", "y", *repeated("--wrt", np.load("gradient.npz"))]


def time_flatgrad(bench: Bench, mode: str, floor: float, flags: str) -> Json:
    wrt = gradient_flags() if mode == "gradient" else []
    got = bench.arrays("grad" if wrt else "run", MODEL, flags, wrt)
    error = worst_error(got, np.load(f"{mode}.npz"), floor)
    result = bench.timing(MODEL, flags, wrt and ["--grad", *wrt])
    # The command times itself, so its calls must account for the time that it took.
    claimed = result["calls"] * result["median_ms"] / 1e3
    if not bench.seconds / 2 <= claimed <= 1.2 * result["seconds"]:
        raise ValueError(
            f"its calls make {claimed:.2g} s of {result['seconds']:.2g}: a busy machine?"
        )
    return result | {"error": error}


def time_peer(bench: Bench, case: Case, mode: str, setup: list[str]) -> Json:
    job = setup, case.models.get(setup[0]), mode, case.modes[mode].floor, bench.seconds
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(engines.measure, *job).result()


def compare(bench: Bench, name: str, case: Case, mode: str, avx2: bool = False) -> Json:
    """Each engine's fastest result, with its first round's cold start; None for one that failed."""
    wanted, builds = case.modes[mode], {"baseline": bench.baseline, "flatgrad": bench.flatgrad}
    setups = [s for s in wanted.setups if s.split("+")[0] in (bench.peers or engines.ENGINES)]
    setups += [build for build, path in builds.items() if path]
    environment = {"GLIBC_TUNABLES": TUNABLES} | (AVX2 if avx2 else {})
    cold: Json = {}
    best: Json = {}
    with (
        bench.folder(name, case.write),
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, environment, TORCHINDUCTOR_CACHE_DIR=cache),
    ):
        for setup in setups * bench.rounds:
            engine = setup.split("+")[0]
            try:
                if path := builds.get(engine):
                    build = replace(bench, flatgrad=path)
                    flags = wanted.flags + " --no-avx512" * avx2
                    result = time_flatgrad(build, mode, wanted.floor, flags)
                else:
                    result = time_peer(bench, case, mode, setup.split("+"))
                if not result["error"] <= wanted.tolerance:
                    raise ValueError(f"its relative error is {result['error']:.1e}")
            except Exception as error:  # One failure must not end the run.
                bench.failures.append(f"{name}, {mode}, {setup}: {error!r:.300}")
                best[engine] = None
                continue
            result["first_result_ms"] = cold.setdefault(setup, result["first_result_ms"])
            if rival := best.setdefault(engine, result):
                best[engine] = min(rival, result, key=lambda each: each["median_ms"])
    return best
