"""A program of version 1 of the Python API."""

import tempfile
from pathlib import Path

import numpy as np

import flatgrad


def square(op):
    """loss = (w x)^2, with w = 3."""
    net = flatgrad.Builder()
    w = net.parameter("w", np.float32([3]))
    product = net.apply("multiply", w, net.input("x", [-1], np.float32))
    net.node("add", [product, net.new_parameter("b", [1], "zeros")], ["y"])
    net.output("y")
    net.loss(net.apply("reduce_sum", net.apply(op, "y"), name="loss", keep_dims=True))
    return net.build()


model = square("square")
inputs = {"x": np.float32([2])}
assert model.inputs["x"] == ("float32", (-1,)) and model.outputs == ["y"]
assert model.run(inputs, output="loss")["loss"] == 36
assert model.grad(inputs, wrt="w", return_loss=True) == {"w": 24, "loss": 36}
assert model.jvp(inputs, inputs)["y"] == 6 and model.hvp(inputs, inputs)["x"] == 36
assert model.with_gradients().run(inputs)["w.grad"] == 24

sgd = {"optimizer": "sgd", "lr": 0.0625, "freeze": "b"}
assert flatgrad.Trainer(model, **sgd).step(inputs) == 36
trained = model.train(inputs, epochs=5, on_epoch=lambda now: now.epoch < 1, **sgd)
assert trained.stopped and trained.epochs[0].loss == 36 and trained.epochs[0].lr == 0.0625
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "w.safetensors"
    trained.model.save(path, only_trained=True)
    assert flatgrad.load_arrays(path) == {"w": 1.5}
    assert model.with_weights(path).run(inputs)["y"] == 3

faulty = square("kept::op").with_op("kept::op", np.square, lambda y, upstream: -2 * y * upstream)
assert [fault["pattern"] for fault in faulty.check(inputs).faults] == ["flipped_sign"]

answers = flatgrad.load(Path("trained.fg").read_bytes()).predict("table.csv").answers
assert [answer.label for answer in answers[:2]] == ["low", "high"]

try:
    model.run({})
    raise AssertionError("an input is missing")
except ValueError:
    pass
