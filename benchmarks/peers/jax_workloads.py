"""The losses of workloads.py in JAX, and in its layouts: HWIO, [in, out] and NHWC.

Each takes the weights by PyTorch's names, then the inputs, and of the sizes those that it needs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import relu, sigmoid

from benchmarks.common.harness import Arrays

Weights = dict[str, Array]


def axes(name: str, rank: int) -> tuple[int, ...]:
    """The transposition from PyTorch's layout."""
    if "weight" in name and rank > 1:
        return (*range(2, rank), 1, 0)
    return (0, 2, 3, 1) if rank == 4 else tuple(range(rank))


def to_jax(arrays: Arrays) -> Weights:
    return {k: jnp.array(v.transpose(axes(k, v.ndim)).copy()) for k, v in arrays.items()}


def from_jax(arrays: Weights) -> Arrays:
    return {k: np.asarray(v).transpose(np.argsort(axes(k, v.ndim))) for k, v in arrays.items()}


def linear(p: Weights, name: str, x: Array) -> Array:
    return x @ p[f"{name}.weight"] + p[f"{name}.bias"]


def stack(p: Weights, name: str, x: Array, activation: Callable[[Array], Array]) -> Array:
    x, layer = linear(p, f"{name}.0", x), 2
    while f"{name}.{layer}.weight" in p:
        x, layer = linear(p, f"{name}.{layer}", activation(x)), layer + 2
    return x


def conv(p: Weights, name: str, x: Array, stride: int, pad: int) -> Array:
    window = (stride, stride), [(pad, pad)] * 2
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, p[f"{name}.weight"], *window, dimension_numbers=layouts)


def max_pool(x: Array, size: int, pad: int) -> Array:
    pads = (0, 0), (pad, pad), (pad, pad), (0, 0)
    return lax.reduce_window(x, -np.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), pads)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def mse(out: Array, target: Array) -> Array:
    return ((out - target) ** 2).mean()


def tiny(p: Weights, x: Array, y: Array, **_: Any) -> Array:
    return mse(stack(p, "net", x, jnp.tanh), y)


def mlp(p: Weights, x: Array, y: Array, **_: Any) -> Array:
    return cross_entropy(stack(p, "net", x, relu), y)


def lenet(p: Weights, x: Array, y: Array, **_: Any) -> Array:
    for name, pad in (("conv1", 2), ("conv2", 0)):
        x = max_pool(relu(conv(p, name, x, 1, pad) + p[f"{name}.bias"]), 2, 0)
    return cross_entropy(stack(p, "head", x.transpose(0, 3, 1, 2).reshape(len(x), -1), relu), y)


def resnet18(p: Weights, x: Array, y: Array, **_: Any) -> Array:
    def unit(name: str, norm: str, x: Array, stride: int, pad: int) -> Array:
        scale = p[f"{norm}.weight"] * lax.rsqrt(p[f"{norm}.running_var"] + 1e-5)
        shift = p[f"{norm}.bias"] - p[f"{norm}.running_mean"] * scale
        return conv(p, name, x, stride, pad) * scale + shift

    x = max_pool(relu(unit("net.conv1", "net.bn1", x, 2, 3)), 3, 1)
    for block in (f"net.layer{i}.{j}" for i in (1, 2, 3, 4) for j in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in p else 1
        h = relu(unit(f"{block}.conv1", f"{block}.bn1", x, stride, 1))
        if stride == 2:
            x = unit(f"{block}.downsample.0", f"{block}.downsample.1", x, 2, 0)
        x = relu(x + unit(f"{block}.conv2", f"{block}.bn2", h, 1, 1))
    return cross_entropy(linear(p, "net.fc", x.mean((1, 2))), y)


def encoder(p: Weights, x: Array, y: Array, heads: int = 4, depth: int = 4, **_: Any) -> Array:
    def norm(name: str, x: Array) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]

    def gelu(x: Array) -> Array:
        return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))

    x = x.reshape(-1, x.shape[-1])
    for name in (f"layers.{layer}" for layer in range(depth)):
        qkv = linear(p, f"{name}.qkv", norm(f"{name}.ln1", x)).reshape(*y.shape[:2], 3, heads, -1)
        q, k, v = (t.swapaxes(1, 2) for t in jnp.unstack(qkv, axis=2))
        # On the CPU this is faster than jax.nn.dot_product_attention.
        mixed = (jax.nn.softmax((q * q.shape[-1] ** -0.5) @ k.mT) @ v).swapaxes(1, 2)
        x = x + linear(p, f"{name}.out", mixed.reshape(x.shape))
        x = x + stack(p, f"{name}.ffn", norm(f"{name}.ln2", x), gelu)
    return mse(x.reshape(y.shape), y)


def lstm(p: Weights, x: Array, y: Array, unroll: bool, **_: Any) -> Array:
    def step(state: tuple[Array, Array], fed: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        i, f, g, o = jnp.split(fed + h @ p["lstm.weight_hh_l0"], 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    fed = x @ p["lstm.weight_ih_l0"] + (p["lstm.bias_ih_l0"] + p["lstm.bias_hh_l0"])
    return mse(lax.scan(step, (jnp.zeros(y.shape[1:]),) * 2, fed, unroll=unroll)[1], y)


def pointwise(p: Weights, x: Array, **_: Any) -> Array:
    u, v, w = x + p["a"], x * p["b"], x - p["c"]
    crelu, squared = relu(jnp.concatenate((u, -u), 1)), (w - p["centre"]) ** 2
    gated, mod = jnp.where(v > 0.5, v, 0.0), u - jnp.floor(u / p["divisor"]) * p["divisor"]
    largest, average = jnp.maximum(jnp.maximum(gated, squared), mod), (gated + squared + mod) / 3
    return (largest + average + v).mean() + crelu.mean()


def wide(p: Weights, x: Array, y: Array, towers: int = 32, **_: Any) -> Array:
    first, *rest = (stack(p, f"towers.{tower}", x, relu) for tower in range(towers))
    return mse(sum(rest, first), y)


def chain(p: Weights, x: Array, y: Array, links: int = 200, **_: Any) -> Array:
    for link in range(links):
        x = x + jnp.tanh(x * p[f"gain{link}"] + p[f"shift{link}"]) * links**-0.5
    return mse(x, y)
