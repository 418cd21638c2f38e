"""Adds the op a * exp(-b) with a fault in its partner, lets the debugger find it, and mends it."""

from typing import Any

import numpy as np

import flatgrad


def decay(a: Any, b: Any) -> Any:
    return a * np.exp(-b)


def faulty_backward(a: Any, b: Any, upstream: Any) -> tuple[Any, Any]:
    return upstream * np.exp(-b), upstream * a * np.exp(-b)


def right_backward(a: Any, b: Any, upstream: Any) -> tuple[Any, Any]:
    return upstream * np.exp(-b), -upstream * a * np.exp(-b)


net = flatgrad.Builder()
size = net.new_parameter("size", [5], "normal")
time = net.apply("multiply", net.input("t", [5]), net.new_parameter("speed", [], "ones"))
net.loss(net.apply("square", net.apply("sample::decay", size, time, name="left")))
model = net.build()
inputs = {"t": np.linspace(0, 2, 5, dtype=np.float32)}

report = model.with_op("sample::decay", decay, faulty_backward, inputs=2).check(inputs)
print(report)
found = [(fault["node"], fault["input"], fault["pattern"]) for fault in report.faults]
assert found == [("left", 1, "flipped_sign")]

assert not model.with_op("sample::decay", decay, right_backward, inputs=2).check(inputs).faults
