"""The graphs that planted_faults.py plants its faults in: random ones, and real architectures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional

# flatgrad's ops in PyTorch. Attributes arrive as keywords.
TORCH_OPS: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "maximum": torch.maximum,
    "squaredsubtract": lambda x, y: (x - y) ** 2,
    "matmul": torch.matmul,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "sin": torch.sin,
    "abs": torch.abs,
    "softplus": functional.softplus,
    "gelu": functional.gelu,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x, scale, bias: functional.layer_norm(x, x.shape[-1:], scale, bias),
    "conv": lambda x, w, bias, pads: functional.conv2d(x, w, bias, padding=pads[0]),
    "max_pool": lambda x, kernel_shape, strides: functional.max_pool2d(x, kernel_shape, strides),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, permutation: x.permute(permutation),
    "reduce_mean": lambda x, axes, keep_dims: x.mean(axes, keep_dims),
}


@dataclass
class Node:
    name: str
    op: str
    inputs: list[str]
    attrs: dict[str, Any]


@dataclass
class Graph:
    """The loss is the sum of the last node's result."""

    name: str
    rng: np.random.Generator
    leaves: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # In float64.

    def leaf(self, *shape: int, scale: float = 1) -> str:
        self.leaves.append(name := f"leaf{len(self.leaves)}")
        numbers = np.asarray(self.rng.normal(0, scale, shape), np.float32)
        self.values[name] = torch.tensor(numbers).double()
        return name

    def apply(self, op: str, *inputs: str, **attrs: Any) -> str:
        self.nodes.append(Node(name := f"{op}{len(self.nodes)}", op, list(inputs), attrs))
        self.values[name] = TORCH_OPS[op](*(self.values[each] for each in inputs), **attrs)
        return name

    def dense(self, x: str, width: int) -> str:
        depth = self.values[x].shape[-1]
        product = self.apply("matmul", x, self.leaf(depth, width, scale=depth**-0.5))
        return self.apply("add", product, self.leaf(width, scale=0.1))

    def conv(self, x: str, channels: int, size: int, pad: int) -> str:
        depth = self.values[x].shape[1]
        weights = self.leaf(channels, depth, size, size, scale=depth**-0.5 / size)
        return self.apply("conv", x, weights, self.leaf(channels, scale=0.1), pads=[pad] * 4)

    def weighted(self, x: str) -> "Graph":
        self.apply("multiply", x, self.leaf(*self.values[x].shape))
        return self


def random_graph(rng: np.random.Generator) -> Graph:
    graph = Graph("random", rng)
    rows, columns = (int(size) for size in rng.integers(2, 7, 2))
    made = [graph.leaf(rows, columns)]
    for _ in range(rng.integers(6, 16)):
        x, choice = made[-1], rng.random()
        if choice < 0.35:
            unary = ["tanh", "sigmoid", "relu", "sin", "abs", "softplus", "gelu", "softmax"]
            made.append(graph.apply(rng.choice(unary), x))
        elif choice < 0.8:
            shape = [(), (columns,), (rows, 1), None, None][rng.integers(5)]
            y = made[rng.integers(len(made))] if shape is None else graph.leaf(*shape)
            binary = ["add", "subtract", "multiply", "maximum", "squaredsubtract"]
            made.append(graph.apply("tanh", graph.apply(rng.choice(binary), x, y)))
        elif choice < 0.9:
            made.append(graph.dense(x, columns))
        else:
            mean = graph.apply("reduce_mean", x, axes=[0], keep_dims=True)
            made.append(graph.apply("subtract", x, mean))
    return graph.weighted(made[-1])


def perceptron(rng: np.random.Generator) -> Graph:
    graph = Graph("perceptron", rng)
    x = graph.leaf(16, 784)
    for width in (256, 64):
        x = graph.apply("relu", graph.dense(x, width))
    return graph.weighted(graph.apply("log_softmax", graph.dense(x, 10)))


def lenet(rng: np.random.Generator) -> Graph:
    graph = Graph("LeNet-5", rng)
    x = graph.leaf(2, 1, 28, 28)
    for channels, pad in ((6, 2), (16, 0)):
        x = graph.apply("relu", graph.conv(x, channels, 5, pad))
        x = graph.apply("max_pool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = graph.apply("reshape", x, shape=[2, 400])
    for width in (120, 84):
        x = graph.apply("relu", graph.dense(x, width))
    return graph.weighted(graph.apply("log_softmax", graph.dense(x, 10)))


def residual_block(rng: np.random.Generator) -> Graph:
    graph = Graph("residual block", rng)
    x = graph.leaf(1, 16, 56, 56)
    inner = graph.conv(graph.apply("relu", graph.conv(x, 16, 3, 1)), 16, 3, 1)
    return graph.weighted(graph.apply("relu", graph.apply("add", inner, x)))


def encoder_layer(rng: np.random.Generator) -> Graph:
    graph = Graph("transformer layer", rng)
    tokens, width, heads = 16, 128, 4

    def in_heads(x: str, permutation: list[int]) -> str:
        split = graph.apply("reshape", graph.dense(x, width), shape=[tokens, heads, width // heads])
        return graph.apply("transpose", split, permutation=permutation)

    def add_and_norm(x: str, y: str) -> str:
        total = graph.apply("add", x, y)
        return graph.apply("layer_norm", total, graph.leaf(width), graph.leaf(width))

    x = graph.leaf(tokens, width, scale=0.5)
    scores = graph.apply("matmul", in_heads(x, [1, 0, 2]), in_heads(x, [1, 2, 0]))
    mixed = graph.apply("matmul", graph.apply("softmax", scores), in_heads(x, [1, 0, 2]))
    mixed = graph.apply("transpose", mixed, permutation=[1, 0, 2])
    x = add_and_norm(x, graph.dense(graph.apply("reshape", mixed, shape=[tokens, width]), width))
    hidden = graph.apply("gelu", graph.dense(x, 4 * width))
    return graph.weighted(add_and_norm(x, graph.dense(hidden, width)))


REAL_GRAPHS = [perceptron, lenet, residual_block, encoder_layer]
