"""The time and peak memory of training on a large table, photos and shards.

It writes about 5 GB. The models are one small layer, so nearly all the time is the readers'.
"""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common.graphs import Graph
from benchmarks.common.harness import Bench, Table

RANDOM = np.random.default_rng(0)


def write_table() -> None:
    """A million rows of 20 numbers and a class."""
    rows = "".join(
        ",".join(f"{x:.4f}" for x in row) + f",class {index % 4}\n"
        for index, row in enumerate(RANDOM.normal(50, 20, (10_000, 20)))
    )
    Path("table.csv").write_text("".join(f"x{i}," for i in range(20)) + "kind\n" + rows * 100)


def write_photos() -> None:
    """200 JPEG files of 12 million pixels."""
    coarse = Image.fromarray(RANDOM.integers(0, 256, (378, 504, 3), np.uint8))
    coarse.resize((4032, 3024), Image.Resampling.BICUBIC).save(".photo.jpg", quality=85)
    for index in range(200):
        Path(f"class {index % 4}").mkdir(exist_ok=True)
        Path(f"class {index % 4}/{index}.jpg").hardlink_to(".photo.jpg")


def write_shards() -> None:
    """4 GiB in 32 files, with 16 KiB in a sample."""
    samples = RANDOM.random((8192, 4096), np.float32)
    for index in range(32):
        np.save(f"x-{index}.npy", samples)
        np.save(f"labels-{index}.npy", RANDOM.integers(0, 4, len(samples)))


# What writes the data, the path in its folder, a sample's shape, and the batch.
JOBS = {
    "table": (write_table, "table.csv", [20], 1024),
    "photos": (write_photos, "", [3, 224, 224], 16),
    "shards": (write_shards, "", [4096], 256),
}


def table(bench: Bench) -> Table:
    yield ["Data", "Size", "Time", "Peak memory"]
    for name in bench.picked(JOBS):
        (write, inside, shape, batch), graph = JOBS[name], Graph()
        with bench.folder(name, write):
            size = sum(file.stat().st_size for file in Path().rglob("[!.]*") if file.is_file())
        rows = graph.apply("reshape", graph.input("x", *shape), shape=[-1, math.prod(shape)])
        weights = graph.parameter("zeros", math.prod(shape), 4)
        graph.save(outputs=[graph.apply("matmul", rows, weights)])
        flags = f"--attach cross-entropy --batch {batch} -o trained.fg"
        done = bench.run("train model.json --data", bench.work / name / inside, flags)
        yield [name, f"{size / 1e6:.0f} MB", f"{done.seconds:.1f} s", f"{done.mib:.0f} MiB"]
