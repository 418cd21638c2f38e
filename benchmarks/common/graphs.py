"""Writes graphs in flatgrad's JSON form."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.harness import Json

GRAPH = "model.json -i inputs.npz"  # A saved graph with its inputs, as the command takes them.


def node(op: str, inputs: list[str], *outputs: str, **attrs: object) -> Json:
    return {"op": op, "inputs": inputs, "outputs": outputs, "attrs": attrs}


def tensor(name: str, values: np.ndarray) -> Json:
    flat = values.ravel().tolist()
    return {"name": name, "dtype": values.dtype.name, "shape": values.shape, "values": flat}


def function(name: str, inputs: list[str], nodes: list[Json]) -> Json:
    """It gives the last node's outputs."""
    declared = [{"name": each} for each in inputs]
    return {"name": name, "inputs": declared, "nodes": nodes, "outputs": nodes[-1]["outputs"]}


class Graph:
    """Each method that adds a value returns its name."""

    def __init__(self) -> None:
        self.lists: dict[str, list[Any]] = defaultdict(list)

    def add(self, kind: str, entry: Json) -> str:
        self.lists[kind].append(entry)
        return entry["name"]

    def input(self, name: str, *shape: int, dtype: str = "float32") -> str:
        """`shape` is that of one sample."""
        return self.add("inputs", {"name": name, "dtype": dtype, "shape": [-1, *shape]})

    def parameter(self, initializer: str, *shape: int) -> str:
        entry = {"dtype": "float32", "shape": shape, "initializer": initializer}
        return self.add("parameters", {"name": f"w{len(self.lists['parameters'])}", **entry})

    def apply(self, op: str, *inputs: str, name: str = "", **attrs: Any) -> str:
        name = name or f"v{len(self.lists['nodes'])}"
        self.lists["nodes"].append(node(op, list(inputs), name, **attrs))
        return name

    def save(self, **lists: list[Any]) -> None:
        """As model.json. `lists` adds others, such as the losses."""
        Path("model.json").write_text(json.dumps(self.lists | lists))
