#!/usr/bin/env python3
"""Measure what embedding costs: the command's start, a call from Python, and a 3 GiB file.

Run it in the root of the checkout, after `./dev test` and `ninja -C build call_benchmark`:

    PYTHONPATH=build/bindings/python build/python/bin/python benchmarks/costs/embedding.py
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import flatgrad

X = np.array([[1, 2], [3, 4]], np.float32)
WIDTH = 4096
LAYERS = 48  # Of 64 MiB each.


def start(folder: Path) -> None:
    flatgrad.load("samples/line.json").save(folder / "line.fg")
    np.save(folder / "x.npy", X)
    command = ["build/flatgrad", "run", f"{folder}/line.fg", "-i", f"{folder}/x.npy"]
    seconds = timeit.repeat(
        lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), number=1, repeat=200
    )
    print(f"flatgrad run, from start to exit: {statistics.median(seconds) * 1e3:.1f} ms")


def call(_: Path) -> None:
    command = ["build/benchmarks/call_benchmark", "--benchmark_format=json"]
    native_ns = json.loads(subprocess.check_output(command))["benchmarks"][0]["real_time"]
    model, inputs, calls = flatgrad.load("samples/line.json"), {"x": X}, 10_000
    seconds = statistics.median(timeit.repeat(lambda: model.run(inputs), number=calls, repeat=21))
    print(
        f"one call: {native_ns / 1e3:.2f} µs from C++, {seconds / calls * 1e6:.2f} µs from Python"
    )


def write_large(path: Path) -> None:
    """Each layer moves its input on by one place."""
    net = flatgrad.Builder()
    value = net.input("x", [-1, WIDTH])
    shift = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1)
    for layer in range(LAYERS):
        value = net.apply("matmul", value, net.parameter(f"w{layer}", shift), name=f"h{layer}")
    net.output(value)
    net.build().save(path)


def own_memory_mib() -> float:
    """What this process holds, other than the pages of mapped files."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def large(folder: Path) -> None:
    path = folder / "large.fg"
    writer = multiprocessing.Process(target=write_large, args=(path,))
    writer.start()
    writer.join()
    before, began = own_memory_mib(), time.perf_counter()
    model = flatgrad.load(path)
    print(f"{path.stat().st_size / 2**30:.2f} GiB open in {time.perf_counter() - began:.2f} s")
    for rows in [1, 64]:
        x = np.arange(rows * WIDTH, dtype=np.float32).reshape(rows, WIDTH)
        began = time.perf_counter()
        (y,) = model.run({"x": x}).values()
        seconds = time.perf_counter() - began
        np.testing.assert_array_equal(y, np.roll(x, LAYERS, axis=1))
        print(
            f"  {rows} rows in {seconds:.2f} s, with {own_memory_mib() - before:.0f} MiB allocated"
        )


def main() -> None:
    parts = {"start": start, "call": call, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().only or parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
