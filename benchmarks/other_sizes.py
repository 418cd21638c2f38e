"""The shared side-by-side benchmark at sizes other than its own: odd ones, and batch 1.

It takes the flags of ../shared/bench/compare.py, and runs in the same environment.
"""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "shared" / "bench"))
compare = importlib.import_module("compare")
kinds = importlib.import_module("workloads")

WORKLOADS = {
    "tiny-1": kinds.Tiny(batch=1),
    "tiny-odd": kinds.Tiny(batch=37, widths=(11, 50, 23, 3)),
    "mlp-1": kinds.Mlp(batch=1),
    "mlp-odd": kinds.Mlp(batch=77, widths=(1001, 700, 333, 17)),
    "lenet-1": kinds.LeNet(batch=1),
    "lenet-odd": kinds.LeNet(batch=23, image=45),
    "resnet18-1": kinds.ResNet18(batch=1),
    "resnet18-odd": kinds.ResNet18(batch=7, image=97, classes=37),
    "encoder-1": kinds.Encoder(batch=1, sequence=512, layers=2),
    "encoder-odd": kinds.Encoder(batch=5, sequence=67, width=210, heads=6, ffn=777, layers=3),
    "lstm-1": kinds.Lstm(batch=1),
    "lstm-odd": kinds.Lstm(batch=13, steps=41, features=75, hidden=150),
    "pointwise-1": kinds.Pointwise(rows=1, columns=500_001),
    "pointwise-odd": kinds.Pointwise(rows=3001, columns=333),
    "wide-1": kinds.Wide(batch=1),
    "wide-odd": kinds.Wide(batch=29, width=90, towers=19),
    "chain-1": kinds.Chain(nodes=500, width=1),
    "chain-odd": kinds.Chain(nodes=600, width=1001),
}

if __name__ == "__main__":
    sys.exit(compare.main(WORKLOADS))
