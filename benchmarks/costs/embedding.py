"""What embedding costs: the command's start, a call from Python, and a 3 GiB file."""

import multiprocessing
import subprocess
import time
import timeit

import numpy as np

from benchmarks.common import harness
from benchmarks.common.harness import ROOT, Bench, Table, median_ms, own_mib
from benchmarks.common.module import flatgrad

WIDTH, LAYERS = 4096, 48  # Of 64 MiB each.


def write_large() -> None:
    """Each layer moves its input on by one place."""
    net = flatgrad.Builder()
    value, shift = net.input("x", [-1, WIDTH]), np.roll(np.eye(WIDTH, dtype="f4"), 1, axis=1)
    for layer in range(LAYERS):
        value = net.apply("matmul", value, net.parameter(f"w{layer}", shift), name=f"h{layer}")
    net.output(value)
    net.build().save("large.fg")


def large() -> str:
    writer = multiprocessing.Process(target=write_large)  # Its memory is not to be counted here.
    writer.start()
    writer.join()
    began, model = time.perf_counter(), flatgrad.load("large.fg")
    seconds, before = time.perf_counter() - began, own_mib("RssAnon")
    x = np.arange(64 * WIDTH, dtype=np.float32).reshape(64, WIDTH)
    np.testing.assert_array_equal(*model.run({"x": x}).values(), np.roll(x, LAYERS, axis=1))
    more = own_mib("RssAnon") - before
    return f"is read in {seconds:.2f} s. After a run on 64 rows it takes {more:+.0f} MiB"


def table(bench: Bench) -> Table:
    model, inputs = flatgrad.load(ROOT / "samples/line.json"), {"x": np.ones((2, 2), "f4")}
    model.save("line.fg")
    np.save("x.npy", inputs["x"])
    command = [str(bench.flatgrad), "run", "line.fg", "-i", "x.npy"]
    yield ["What", "Result"]
    start_ms = median_ms(lambda: subprocess.check_output(command), bench.seconds)
    yield ["`flatgrad run` on a small `.fg` file, from start to exit", f"{start_ms:.1f} ms"]
    cpp_us = harness.google_benchmarks("call_benchmark")[0]["real_time"] / 1e3
    python_us = 1e3 * np.median(timeit.repeat(lambda: model.run(inputs), number=1000, repeat=201))
    yield ["one call on a tiny model", f"{cpp_us:.2f} µs from C++, {python_us:.2f} µs from Python"]
    yield ["a 3 GiB `.fg` file in the page cache", large()]
