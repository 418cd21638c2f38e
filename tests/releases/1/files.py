"""Checks all that the files of version 1 hold. Its argument is the command."""

import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import flatgrad

SETTINGS = {"epochs": 6, "batch": 4, "seed": 7, "validation_split": 0.25, "best_by": "accuracy"}


def assert_holds(got, want, where=""):
    """A later release may write more fields, and a higher version."""
    if isinstance(want, dict):
        for key in want.keys() - {"version"}:
            assert_holds(got[key], want[key], f"{where}.{key}")
    elif isinstance(want, list):
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert repr(got) == repr(want), f"{where} is {got!r}, and was {want!r}"


def as_json(path, folder):
    subprocess.run([sys.argv[1], "convert", path, folder / "copy.json"], check=True)
    return json.loads((folder / "copy.json").read_text("utf-8"))


def check_model(path, folder):
    assert_holds(as_json(path, folder), json.loads(Path("model.json").read_text("utf-8")))
    model = flatgrad.load(path)
    x = np.arange(8, dtype=np.float32).reshape(1, 8)
    w = np.arange(64, dtype=np.float32).reshape(8, 8) - 32
    assert (model.run({"x": x})["y"] == 8 * (x @ w)).all()
    # The function's own partner passes its upstream on, where its body's slope is 2.
    assert (model.grad({"x": x}, wrt="w")["w"] == np.tile(x.T, 8)).all()


def history(path):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    fields = ["epoch", "step", "loss", "validation_loss", "accuracy", "lr"]
    return np.array([[row[field] for field in fields] for row in rows])


def check_resumed_run(result, folder, *, keep_best):
    steps = []
    resumed = flatgrad.load("network.json", seed=7).train(
        "table.csv",
        checkpoint=shutil.copy("network.ckpt", folder),
        metrics=folder / "metrics.jsonl",
        on_step=lambda now: steps.append(now.step),
        keep_best=keep_best,
        **SETTINGS,
    )
    assert steps == list(range(15, 37))
    np.testing.assert_allclose(history(folder / "metrics.jsonl"), history("metrics.jsonl"), 1e-3)
    resumed.model.save(folder / "resumed.fg")
    got, want = as_json(folder / "resumed.fg", folder), as_json(result, folder)
    assert_holds(got["nodes"], want["nodes"])
    assert want["metadata"].keys() <= got["metadata"].keys()
    assert got["metadata"]["training.steps"] == want["metadata"]["training.steps"]
    for kind in "parameters", "constants":  # These hold the statistics and the optimizer's state.
        leaves = {leaf["name"]: leaf["values"] for leaf in got[kind]}
        for leaf in want[kind]:
            np.testing.assert_allclose(leaves[leaf["name"]], leaf["values"], 1e-3, 1e-5)


if __name__ == "__main__":
    warnings.simplefilter("error")  # As for a setting that seems to have changed.
    with tempfile.TemporaryDirectory() as scratch:
        check_model("model.fg", Path(scratch))
        check_model("model.json", Path(scratch))
        check_resumed_run("trained.fg", Path(scratch), keep_best=False)
        check_resumed_run("best.fg", Path(scratch), keep_best=True)
    # Its stored optimizer goes on from where it was.
    further = flatgrad.load("trained.fg").train("table.csv", epochs=40, batch=4).epochs[0]
    np.testing.assert_allclose([further.loss, further.lr], [0.3575, 0.019373], 1e-3)
