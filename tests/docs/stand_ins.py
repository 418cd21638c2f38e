"""Small files under the names that the manual's examples use."""

import json
import os
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np

import flatgrad

ROOT = Path(__file__).resolve().parents[2]


def install(prefix, command, library):
    """Returns the environment in which this build seems installed."""
    prefix.mkdir()
    (prefix / "flatgrad.pc").write_text(
        f"Name: flatgrad\nDescription:\nVersion: {flatgrad.__version__}\n"
        f"Cflags: -I{ROOT}/include\nLibs: -L{library.parent} -lflatgrad\n"
    )
    return {"PATH": f"{command.parent}:{os.environ['PATH']}", "PKG_CONFIG_PATH": str(prefix)}


def write_text(folder, random):
    words = ["[UNK]", "a", "fine", "dull", "film"]
    vocabulary = {word: place for place, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": words[0]}
    tokenizer = {
        "model": model,
        "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 64},
    }
    (folder / "encoder").mkdir()
    (folder / "encoder/tokenizer.json").write_text(json.dumps(tokenizer))
    net = flatgrad.Builder()
    tokens, _ = (net.input(name, [-1, -1], "int64") for name in ("input_ids", "attention_mask"))
    table = net.parameter("table", random.random((len(words), 4), np.float32))
    net.output(net.apply("gather", table, tokens, name="last_hidden_state"))
    net.build().save(folder / "encoder/model.onnx")
    (folder / "reviews.csv").write_text("review,label\n" + "a fine film,good\ndull,bad\n" * 4)
    (folder / "new_reviews.txt").write_text("a dull film\n")


def write(folder):
    shutil.copytree(ROOT / "tests/docs/data", folder)
    shutil.copytree(ROOT / "samples", folder / "samples")
    runpy.run_path(ROOT / "tests/api/toy_language.py")["write"](folder / "lm")
    recorded = zipfile.Path(ROOT / "tests/io/models/tflite/data/litert.zip")
    for name, stand_in in ("classifier", "classifier int8"), ("stream", "named_ports"):
        (folder / f"{name}.tflite").write_bytes((recorded / f"{stand_in}.tflite").read_bytes())
    shutil.copy(ROOT / "samples/tutorial/rings.onnx", folder / "net.onnx")
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(12, 4)).astype(np.float32), np.arange(12) % 3
    batch = {"x": x, "labels": labels}
    for name in "inputs", "batch", "train", "test":
        np.savez(folder / name, **batch)
    for name in "x", "dx":
        np.save(folder / name, x)
    (folder / "shards").mkdir()
    for name, array in batch.items():
        np.save(folder / f"shards/{name}-000", array)

    model = flatgrad.load(folder / "model.onnx")
    model.save(folder / "model.fg")
    model.save(folder / "model.json")
    flatgrad.save_arrays(model.parameters, folder / "directions.npz")
    gradients = model.grad(batch, loss="loss")
    np.savez(folder / "torch", **{f"{name}.grad": array for name, array in gradients.items()})

    net = flatgrad.Builder()
    net.output(
        net.apply("matmul", net.input("x", [-1, 4]), net.new_parameter("w", [4, 3], "zeros"))
    )
    net.build().save(folder / "iris.json")
    species = np.array(["setosa", "versicolor", "virginica"])[labels]
    table = [["a", "b", "c", "d", "species"], *np.column_stack([x, species])]
    np.savetxt(folder / "iris.csv", table, "%s", ",")
    np.savetxt(folder / "new.csv", [row[:4] for row in table], "%s", ",")
    orders = ["order_id,amount,town,placed,outcome"] + [
        f"{row},{row % 7 or ''},{['Bath', 'Hull', 'York'][row % 3]},{2020 + row % 3}-03-{row + 1},"
        + ["kept", "returned"][row % 2]
        for row in range(8)
    ]
    for name in "orders.csv", "new_orders.csv":
        (folder / name).write_text("\n".join(orders))

    pictures = ROOT / "tests/io/fixtures/pictures"
    for name, picture in ("sandal", "colour.jpg"), ("boot", "grey.png"):
        (folder / "photos" / name).mkdir(parents=True)
        shutil.copy(pictures / picture, folder / "photos" / name)
    shutil.copy(pictures / "colour.jpg", folder / "new.jpg")
    np.savez(folder / "pets", pixels=random.random((12, 3, 8, 8), np.float32), labels=labels)
    tuned = flatgrad.load(folder / "resnet18.onnx", new_head=37)
    tuned.save(folder / "pets.safetensors")
    write_text(folder, random)
