"""Debian's Fashion-MNIST. A part is "train" or "t10k"."""

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def files(part: str) -> tuple[Path, Path]:
    return FOLDER / f"{part}-images-idx3-ubyte.gz", FOLDER / f"{part}-labels-idx1-ubyte.gz"


def load(part: str) -> tuple[np.ndarray, np.ndarray]:
    """Pictures and labels, as bytes."""
    pictures, labels = (np.frombuffer(gzip.decompress(f.read_bytes()), "u1") for f in files(part))
    return pictures[16:].reshape(-1, 28, 28), labels[8:]
