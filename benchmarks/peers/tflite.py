"""Published TFLite models beside LiteRT with XNNPACK. By default they are MediaPipe's."""

import os
import statistics
import sys
import time
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.common.harness import Bench, Table, run
from benchmarks.common.tflite import litert, run_litert

WHEEL = "mediapipe==0.10.14"
NOT_FOR_LITERT = "face_landmark_with_attention"  # It has ops of MediaPipe's own.


def write_models() -> None:
    run(sys.executable, "-m pip download --quiet --no-deps", WHEEL)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        for entry in map(Path, wheel.namelist()):
            if entry.suffix != ".tflite" or entry.stem == NOT_FOR_LITERT:
                continue
            (folder := Path(entry.stem)).mkdir(exist_ok=True)
            (folder / "model.tflite").write_bytes(wheel.read(str(entry)))
            port = litert(folder / "model.tflite").get_input_details()[0]
            picture = np.random.default_rng(0).random(port["shape"], "float32")
            np.savez(folder / "inputs.npz", **{port["name"]: picture})


def litert_ms(folder: Path, threads: int, seconds: float) -> float:
    """The median of `invoke` alone, without the copies in and out."""
    interpreter, feed = (
        litert(folder / "model.tflite", threads),
        dict(np.load(folder / "inputs.npz")),
    )
    run_litert(interpreter, feed)
    ports = [port["index"] for port in interpreter.get_input_details()]
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times) < 10:
        for port, array in zip(ports, feed.values(), strict=True):  # A run may overwrite them.
            interpreter.set_tensor(port, array)
        start = time.perf_counter()
        interpreter.invoke()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def table(bench: Bench) -> Table:
    if bench.models is None:
        bench.folder("tflite", write_models)
    root = bench.models or bench.work / "tflite"
    ratios: dict[int, list[float]] = {1: [], len(os.sched_getaffinity(0)): []}
    yield [
        "Model",
        *(f"{head}, {n} of the cores" for n in ratios for head in ("LiteRT ms", "ms", "Ratio")),
    ]
    for name in bench.picked(sorted(path.parent.name for path in root.glob("*/model.tflite"))):
        folder, cells = root / name, []
        for threads, found in ratios.items():
            flags = folder / "model.tflite", "-i", folder / "inputs.npz", "--threads", threads
            pairs = [
                (litert_ms(folder, threads, bench.seconds), bench.timing(*flags)["median_ms"])
                for _ in range(bench.rounds)
            ]
            theirs, ours = np.min(pairs, axis=0)
            found.append(theirs / ours)
            cells += [f"{theirs:.3g}", f"{ours:.3g}", f"{found[-1]:.2f}"]
        yield [name, *cells]
    for threads, found in ratios.items():
        mean, worst = statistics.geometric_mean(found), min(found)
        yield f"On {threads} of the cores, the geometric mean is {mean:.2f}, the worst {worst:.2f}."
