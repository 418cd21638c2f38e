"""Measures the time and peak memory of training on a large table, photos and shards.

usage: readers.py FLATGRAD SCRATCH_FOLDER [table|photos|shards]...

It needs NumPy and Pillow, and writes about 5 GB, which later runs reuse. The models are one small
layer, so nearly all the time is the readers'.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

RANDOM = np.random.default_rng(0)


def write_table(folder: Path) -> None:
    """A million rows of 20 numbers and a class."""
    numbers = RANDOM.normal(50, 20, (10_000, 20))
    rows = "".join(
        ",".join(f"{x:.4f}" for x in row) + f",class {index % 4}\n"
        for index, row in enumerate(numbers)
    )
    with (folder / "table.csv").open("w") as file:
        file.write(",".join(f"x{index}" for index in range(20)) + ",kind\n")
        file.writelines([rows] * 100)


def write_photos(folder: Path) -> None:
    """200 JPEG files of 12 million pixels."""
    coarse = Image.fromarray(RANDOM.integers(0, 256, (378, 504, 3), np.uint8))
    coarse.resize((4032, 3024), Image.Resampling.BICUBIC).save(folder / ".photo.jpg", quality=85)
    for index in range(200):
        (folder / f"class {index % 4}").mkdir(exist_ok=True)
        (folder / f"class {index % 4}" / f"{index}.jpg").hardlink_to(folder / ".photo.jpg")


def write_shards(folder: Path) -> None:
    """4 GiB in 32 files, with 16 KiB in a sample."""
    samples = RANDOM.random((8192, 4096), np.float32)
    for index in range(32):
        np.save(folder / f"x-{index}.npy", samples)
        np.save(folder / f"labels-{index}.npy", RANDOM.integers(0, 4, len(samples)))


# What writes the data, the path in its folder, a sample's shape, and the batch.
JOBS: dict[str, tuple[Callable[[Path], None], str, list[int], int]] = {
    "table": (write_table, "table.csv", [20], 1024),
    "photos": (write_photos, "", [3, 224, 224], 16),
    "shards": (write_shards, "", [4096], 256),
}


def write_model(path: Path, shape: list[int]) -> None:
    width = int(np.prod(shape))
    weights = {"name": "w", "dtype": "float32", "shape": [width, 4], "initializer": "zeros"}
    flatten = {"op": "reshape", "inputs": ["x"], "outputs": ["r"], "attrs": {"shape": [-1, width]}}
    model = {
        "inputs": [{"name": "x", "dtype": "float32", "shape": [-1, *shape]}],
        "parameters": [weights],
        "nodes": [flatten, {"op": "matmul", "inputs": ["r", "w"], "outputs": ["y"]}],
        "outputs": ["y"],
    }
    path.write_text(json.dumps(model))


def measure(command: list[str]) -> str:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {command}")
    return f"{time.perf_counter() - start:.2f} s, peak {usage.ru_maxrss / 1024:.0f} MiB"


def main(program: str, scratch: str, *names: str) -> None:
    for name in names or JOBS:
        write, inside, shape, batch = JOBS[name]
        folder = Path(scratch) / name
        if not folder.exists():
            folder.mkdir(parents=True)
            # In a child, since a later one would inherit this process's peak memory.
            if os.fork() == 0:
                write(folder)
                os._exit(0)
            os.wait()
        model = folder.with_suffix(".json")
        write_model(model, shape)
        size = sum(file.stat().st_size for file in folder.rglob("[!.]*") if file.is_file())
        command = [program, "train", str(model), "--data", str(folder / inside)]
        command += ["--attach", "cross-entropy", "--batch", str(batch)]
        print(f"{name}, {size / 1e6:.0f} MB:", measure([*command, "-o", f"{folder}.fg"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
