"""Gives an ONNX file a loss of one's own, trains it, and writes the weights back.

The network in bounds.onnx maps a number to two others. The pinball loss teaches it a lower and an
upper bound, between which 80% of the measurements fall.
"""

import tempfile
from pathlib import Path

import numpy as np

import flatgrad

net = flatgrad.Builder(flatgrad.load(Path(__file__).parent.parent / "bounds.onnx"))
miss = net.input("measured", [-1, 1]) - net["bounds"]
quantiles = np.array([0.1, 0.9], np.float32)
net.loss(net.apply("maximum", quantiles * miss, (quantiles - 1) * miss).mean(), name="pinball")

rng = np.random.default_rng(0)
x = rng.uniform(0, 2, (6000, 1)).astype(np.float32)
measured = np.sin(2 * x) + x * rng.normal(0, 0.3, x.shape).astype(np.float32)
data = {"x": x[:4000], "measured": measured[:4000]}
trained = net.build().train(data, optimizer="adam", lr=0.02, schedule="cosine", epochs=30)

with tempfile.TemporaryDirectory() as folder:
    trained.model.save(Path(folder, "tuned.onnx"))  # The same nodes as before, with no loss.
    lower, upper = flatgrad.load(Path(folder, "tuned.onnx")).run({"x": x[4000:]})["bounds"].T
inside = np.mean((lower < measured[4000:, 0]) & (measured[4000:, 0] < upper))
print(f"{inside:.1%} of the held-out measurements lie between the bounds.")
assert 0.76 < inside < 0.84
