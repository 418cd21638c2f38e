#!/usr/bin/env python3
"""Plant faults in partners, and count how many `flatgrad check` and PyTorch's gradcheck find.

Each graph exists twice: as a flatgrad file, where the fault is in a function's own partner, and in
PyTorch, where it is in an autograd.Function. Times are CPU time. Needs NumPy and PyTorch.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from planted_graphs import REAL_GRAPHS, TORCH_OPS, Graph, Node, random_graph

LARGE = 50_000  # Elements in a large tensor.
MAX_SLOW_ELEMENTS = 1_000  # gradcheck's default mode runs the graph twice for each element.
FACTORS = {"flipped sign": -1.0, "factor of 2": 2.0, "1% off": 1.01, "all zeros": 0.0}
ELEMENT_FACTORS = {"one element zero": 0.0, "one element of a large tensor 1% off": 1.01}
KINDS = [
    *FACTORS,
    *ELEMENT_FACTORS,
    "ignored upstream",
    "swapped operands",
    "mean in place of sum",
    "last axis reversed",
]


@dataclass
class Fault:
    kind: str
    node: Node
    operand: int
    factor: Any = None  # A tensor that multiplies the operand's gradient.

    def spoil(self, partner: Callable[[Any], list[Any]], upstream: Any) -> list[Any]:
        gradients = partner(upstream)
        if self.kind == "ignored upstream":
            gradients[self.operand] = partner(torch.ones_like(upstream))[self.operand]
        elif self.kind == "swapped operands":
            gradients[:2] = gradients[1::-1]
        elif self.kind == "last axis reversed":
            gradients[self.operand] = gradients[self.operand].flip(-1)
        else:
            gradients[self.operand] = gradients[self.operand] * self.factor
        return gradients


def true_partner(node: Node, operands: list[Any]) -> Callable[[Any], list[Any]]:
    def partner(upstream: Any) -> list[Any]:
        with torch.enable_grad():
            leaves = [operand.detach().requires_grad_() for operand in operands]
            result = TORCH_OPS[node.op](*leaves, **node.attrs)
            return list(torch.autograd.grad(result, leaves, upstream))

    return partner


class Planted(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fault: Fault, *operands: Any) -> Any:
        context.fault = fault
        context.save_for_backward(*operands)
        return TORCH_OPS[fault.node.op](*operands, **fault.node.attrs).clone()

    @staticmethod
    def backward(context: Any, upstream: Any) -> Any:
        partner = true_partner(context.fault.node, list(context.saved_tensors))
        return None, *context.fault.spoil(partner, upstream)


def torch_loss(graph: Graph, fault: Fault | None) -> Callable[..., Any]:
    def loss(*leaves: Any) -> Any:
        values = dict(zip(graph.leaves, leaves, strict=True))
        for node in graph.nodes:
            operands = [values[name] for name in node.inputs]
            if fault and node is fault.node:
                values[node.name] = Planted.apply(fault, *operands)
            else:
                values[node.name] = TORCH_OPS[node.op](*operands, **node.attrs)
        return values[graph.nodes[-1].name].sum()

    return loss


def torch_leaves(graph: Graph) -> list[Any]:
    return [graph.values[name].clone().requires_grad_() for name in graph.leaves]


def gradients_of(graph: Graph, fault: Fault | None) -> list[Any]:
    leaves = torch_leaves(graph)
    loss = torch_loss(graph, fault)(*leaves)
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True))


def propose(graph: Graph, kind: str, rng: np.random.Generator) -> Fault | None:
    node = graph.nodes[rng.integers(len(graph.nodes))]
    operands = [graph.values[name] for name in node.inputs]
    fault = Fault(kind, node, int(rng.integers(len(operands))))
    operand, result = operands[fault.operand], graph.values[node.name]
    if kind in FACTORS:
        fault.factor = torch.tensor(FACTORS[kind])
    elif kind in ELEMENT_FACTORS:
        if "large" in kind and operand.numel() < LARGE:
            return None
        fault.factor = torch.ones(operand.shape)
        fault.factor.view(-1)[rng.integers(operand.numel())] = ELEMENT_FACTORS[kind]
    elif kind == "swapped operands":
        if len(operands) < 2 or operands[0].shape != operands[1].shape:
            return None
    elif kind == "mean in place of sum":
        if node.op not in ("add", "subtract", "multiply") or operand.numel() == result.numel():
            return None
        fault.factor = torch.tensor(operand.numel() / result.numel())
    elif kind == "last axis reversed" and operand.dim() == 0:
        return None
    return fault


def plant(graph: Graph, kind: str, rng: np.random.Generator) -> Fault | None:
    """A fault that changes the gradient of the loss by more than float64's rounding."""
    right = gradients_of(graph, None)
    largest = max(gradient.abs().max() for gradient in right)
    for _ in range(60):
        if fault := propose(graph, kind, rng):
            pairs = zip(gradients_of(graph, fault), right, strict=True)
            if any((got - want).abs().max() > 1e-12 * largest for got, want in pairs):
                return fault
    return None


def wrapped(node: Node, fault: Fault | None) -> list[dict[str, Any]]:
    """The node's op as a function with a partner of its own, which is right unless it is faulty."""

    def step(op: str, inputs: list[str], outputs: list[str], **attrs: Any) -> dict[str, Any]:
        return {"op": op, "inputs": inputs, "outputs": outputs, "attrs": attrs}

    def function(name: str, inputs: list[str], nodes: list[Any], outputs: list[str]) -> Any:
        declared = [{"name": each} for each in inputs]
        return {"name": name, "inputs": declared, "nodes": nodes, "outputs": outputs}

    operands = [f"x{index}" for index in range(len(node.inputs))]
    gradients = [f"d{name}" for name in operands]
    body = [step(node.op, operands, ["y"], **node.attrs)]
    back = [step(f"{node.op}_bp", [*operands, "g"], list(gradients), **node.attrs)]
    constants = []
    if fault and fault.kind == "swapped operands":
        gradients[:2] = gradients[1::-1]
    elif fault:
        right, gradients[fault.operand] = gradients[fault.operand], "wrong"
        if fault.kind == "ignored upstream":
            outputs = [name if name == "wrong" else "" for name in gradients]
            back.append(step("ones_like", ["g"], ["ones"]))
            back.append(step(f"{node.op}_bp", [*operands, "ones"], outputs, **node.attrs))
        elif fault.kind == "last axis reversed":
            back.append(step("reverse", [right], ["wrong"], axes=[-1]))
        else:
            back.append(step("multiply", [right, "factor"], ["wrong"]))
            shape, values = list(fault.factor.shape), fault.factor.flatten().tolist()
            constants = [{"name": "factor", "dtype": "float32", "shape": shape, "values": values}]
    partner = function(f"{node.name}.op_bp", [*operands, "g"], back, gradients)
    return [function(f"{node.name}.op", operands, body, ["y"]), partner | {"constants": constants}]


def flatgrad_faults(program: Path, graph: Graph, fault: Fault | None, folder: Path) -> list[str]:
    """The nodes that `check` blames. Every third node has a right partner of its own."""
    nodes, functions = [], []
    for index, node in enumerate(graph.nodes):
        entry = {"op": node.op, "inputs": node.inputs, "outputs": [node.name], "attrs": node.attrs}
        own = fault if fault and node is fault.node else None
        if own or index % 3 == 0:
            functions += wrapped(node, own)
            entry |= {"op": f"{node.name}.op", "attrs": {}}
        nodes.append(entry)
    inputs = [{"name": name, "dtype": "float32"} for name in graph.leaves]
    model = {"inputs": inputs, "nodes": nodes, "functions": functions}
    (folder / "model.json").write_text(json.dumps(model | {"outputs": [graph.nodes[-1].name]}))
    np.savez(folder / "in.npz", **{name: graph.values[name].float() for name in graph.leaves})
    command = [str(program), "check", "model.json", "-i", "in.npz", "--json", "--threads", "1"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    return sorted({found["node"] for found in json.loads(done.stdout)["faults"]})


def gradcheck_objects(graph: Graph, fault: Fault | None, fast: bool) -> bool:
    loss, leaves = torch_loss(graph, fault), torch_leaves(graph)
    return not torch.autograd.gradcheck(loss, leaves, fast_mode=fast, raise_exception=False)


def command_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def judge(program: Path, graph: Graph, fault: Fault | None, tally: dict[str, float]) -> None:
    """For a fault, a hit is finding it; with none, a hit is a false alarm."""

    def timed(tool: str, hit: Callable[[], bool], clock: Callable[[], float]) -> None:
        start = clock()
        tally[tool] += hit()
        tally[f"{tool} seconds"] += clock() - start
        tally[f"{tool} runs"] += 1

    def ours() -> bool:
        with tempfile.TemporaryDirectory() as folder:
            blamed = flatgrad_faults(program, graph, fault, Path(folder))
        if blamed != ([fault.node.name] if fault else []):
            print(f"{graph.name}: planted {fault and (fault.kind, fault.node)}, blamed {blamed}")
        return blamed == [fault.node.name] if fault else bool(blamed)

    timed("check", ours, command_seconds)
    timed("fast", lambda: gradcheck_objects(graph, fault, fast=True), time.process_time)
    if sum(graph.values[name].numel() for name in graph.leaves) <= MAX_SLOW_ELEMENTS:
        timed("slow", lambda: gradcheck_objects(graph, fault, fast=False), time.process_time)


def row(label: str, tally: dict[str, float]) -> str:
    cells = [
        f"{tally[tool]:.0f} of {tally[f'{tool} runs']:.0f}, {tally[f'{tool} seconds']:.1f} s"
        for tool in ("check", "fast", "slow")
    ]
    return f"| {label} | {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flatgrad", type=Path)
    parser.add_argument("--each", type=int, default=32, help="faults of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    # After a failure, the fast mode runs the slow one to word its message. That is not timed here.
    module: Any = sys.modules["torch.autograd.gradcheck"]
    module._run_slow_mode_and_get_error = lambda *_: ""
    program, rng = arguments.flatgrad.resolve(), np.random.default_rng(arguments.seed)

    tallies: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    sources: Counter[str] = Counter()
    for kind in [*KINDS, "none"]:
        while (count := int(tallies[kind]["check runs"])) < arguments.each:
            is_real = "large" in kind or count % 4 == 0
            make = REAL_GRAPHS[rng.integers(len(REAL_GRAPHS))] if is_real else random_graph
            graph = make(rng)
            fault = None if kind == "none" else plant(graph, kind, rng)
            if fault or kind == "none":
                judge(program, graph, fault, tallies[kind])
                sources[graph.name] += fault is not None
    total: dict[str, float] = defaultdict(float)
    print("| Fault | `check`, on that node alone | gradcheck, fast mode | gradcheck, default |")
    print("| --- | --- | --- | --- |")
    for kind in KINDS:
        print(row(kind, tallies[kind]))
        for key, amount in tallies[kind].items():
            total[key] += amount
    print(row("**all**", total), row("false alarms with no fault", tallies["none"]), sep="\n")
    print("Faults by graph:", dict(sources))
    passed = total["check"] >= 0.99 * total["check runs"] and tallies["none"]["check"] == 0
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
