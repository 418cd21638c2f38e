"""A physics-informed network, which learns u(x, t) from the heat equation and not from answers.

A rod starts at u = sin(pi x), its ends stay at 0, and du/dt = 0.1 d2u/dx2.
"""

import numpy as np

import flatgrad

DIFFUSION = 0.1
net = flatgrad.Builder()
x, t = net.input("x", [-1, 1]), net.input("t", [-1, 1])

layer, width = net.apply("concat", 2 * x - 1, 2 * t - 1, axis=1), 2
for index in range(2):
    weights = net.new_parameter(f"w{index}", [width, 24], "glorot_uniform")
    layer = net.apply("tanh", layer @ weights + net.new_parameter(f"b{index}", [24], "zeros"))
    width = 24
learnt = layer @ net.new_parameter("last", [width, 1], "glorot_uniform")
u = net.apply("sin", np.pi * x) + t * x * (1 - x) * learnt  # Right at the start and at the ends.
net.output(u, name="u")

# Each sample's u depends on its own x and t alone, so the gradient of the sum holds its slopes.
residual = net.gradient(u, t) - DIFFUSION * net.gradient(net.gradient(u, x), x)
net.loss((residual**2).mean(), name="equation")

rng = np.random.default_rng(0)
places = {name: rng.random((1024, 1), np.float32) for name in ("x", "t")}
model = net.build().train(places, lr=0.01, schedule="cosine", epochs=60).model

fresh = {name: rng.random((500, 1), np.float32) for name in ("x", "t")}
exact = np.sin(np.pi * fresh["x"]) * np.exp(-DIFFUSION * np.pi**2 * fresh["t"])
error = np.abs(model.run(fresh)["u"] - exact).max()
print(f"The largest distance from the exact solution is {error:.1e}.")
assert error < 5e-3
