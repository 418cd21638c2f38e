"""Reading tables and pictures, and saving arrays, beside pandas, Pillow and NumPy.

Times are of the CPU, on one thread. flatgrad's are those of the whole command, with its start and a
model that does next to nothing.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas
from PIL import Image

from benchmarks.common.graphs import Graph
from benchmarks.common.harness import Bench, Table

RANDOM = np.random.default_rng(0)
Job = tuple[str, Callable[[], object]]  # The command's words, and the peer's way.


def numbers() -> Job:
    rows = [",".join(f"{x:.5f}" for x in row) for row in RANDOM.normal(size=(2000, 20))]
    body = "".join(f"{row},class {index % 4}\n" for index, row in enumerate(rows))
    Path("table.csv").write_text("".join(f"x{i}," for i in range(20)) + "kind\n" + body * 100)
    graph = Graph()
    graph.save(
        outputs=[graph.apply("matmul", graph.input("x", 20), graph.parameter("zeros", 20, 4))]
    )
    return "train model.json --data table.csv --batch 1024 -o t.fg", partial(
        pandas.read_csv, "table.csv"
    )


def pictures(kind: str, width: int, height: int, count: int) -> Job:
    coarse = Image.fromarray(RANDOM.integers(0, 256, (height // 8, width // 8, 3), np.uint8))
    coarse.resize((width, height), Image.Resampling.BICUBIC).save(f"first.{kind}")
    paths = [Path(f"{kind}{width}/{index}.{kind}") for index in range(count)]
    paths[0].parent.mkdir()
    for path in paths:
        path.write_bytes(Path(f"first.{kind}").read_bytes())
    graph = Graph()
    graph.save(outputs=[graph.apply("reduce_mean", graph.input("x", 3, 224, 224), axes=[2, 3])])

    def read() -> None:
        for path in paths:
            with Image.open(path) as picture:
                picture.draft("RGB", (224, 224))
                np.asarray(picture.resize((224, 224), Image.Resampling.BILINEAR), "f4")

    return f"run model.json -i {paths[0].parent} -o means.npy", read


def arrays(kind: str) -> Job:
    np.savez("x.npz", x=RANDOM.random(50_000_000, "f4"))
    graph = Graph()
    graph.save(outputs=[graph.apply("neg", graph.input("x"))])
    save: Callable[..., None] = np.savez if kind == "npz" else np.save
    return f"run model.json -i x.npz -o y.{kind}", lambda: save("theirs", -np.load("x.npz")["x"])


JOBS: dict[str, tuple[str, Callable[[], Job]]] = {
    "table": ("200,000 rows of 21 columns, beside pandas", numbers),
    "jpeg": ("200 small JPEG pictures, beside Pillow", partial(pictures, "jpg", 500, 375, 200)),
    "photos": ("8 JPEG photos of 12 million pixels", partial(pictures, "jpg", 4032, 3024, 8)),
    "png": ("100 small PNG pictures", partial(pictures, "png", 500, 375, 100)),
    "npz": ("200 MB from `.npz` to `.npz`, beside NumPy", partial(arrays, "npz")),
    "npy": ("The same to `.npy`", partial(arrays, "npy")),
}


def table(bench: Bench) -> Table:
    yield ["What", "flatgrad", "The peer", "flatgrad's peak memory", "`--only`"]
    for name in bench.picked(JOBS):
        what, write = JOBS[name]
        words, peer = write()
        ours, start = bench.run(words, "--threads 1"), time.process_time()
        peer()
        theirs = time.process_time() - start
        yield [
            what,
            f"{ours.cpu_seconds:.2f} s",
            f"{theirs:.2f} s",
            f"{ours.mib:.0f} MiB",
            f"`{name}`",
        ]
