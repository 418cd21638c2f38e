"""Loads a model, runs it, takes a gradient, and fits it to points on the plane 2a + 3b."""

from pathlib import Path

import numpy as np

import flatgrad

model = flatgrad.load(Path(__file__).parent.parent / "line.json")
x = np.array([[1, 2], [3, 4]], np.float32)
y = model.run({"x": x})["y"]
dw = model.grad({"x": x, "target": np.zeros(2, np.float32)})["w"]
print(f"y = {y}, the gradient of w = {dw}")
assert y.tolist() == [-1.5, -2.5] and dw.tolist() == [-9, -13]

points = np.random.default_rng(0).normal(size=(256, 2)).astype(np.float32)
data = {"x": points, "target": points @ np.array([2, 3], np.float32)}
trained = model.train(data, optimizer="sgd", lr=0.1, epochs=8, on_epoch=lambda now: print(now.loss))
print("w =", trained.model.parameters["w"])
assert np.allclose(trained.model.parameters["w"], [2, 3], atol=1e-3)
