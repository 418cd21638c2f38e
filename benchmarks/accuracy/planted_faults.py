"""Plants faults in partners, and counts how many `flatgrad check` and PyTorch's gradcheck find.

Each graph exists twice: as a flatgrad file, where the fault is in a function's own partner, and in
PyTorch, where it is in an autograd.Function. Times are CPU time.
"""

import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.accuracy.planted_graphs import REAL_GRAPHS, TORCH_OPS, Graph, Node, random_graph
from benchmarks.common import graphs
from benchmarks.common.harness import Bench, Json, Table

EACH = 32  # Faults of each kind.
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


def wrapped(node: Node, fault: Fault | None) -> list[Json]:
    """The node's op as a function with a partner of its own, which is right unless it is faulty."""
    operands = [f"x{index}" for index in range(len(node.inputs))]
    gradients, constants = [f"d{name}" for name in operands], []
    back = [graphs.node(f"{node.op}_bp", [*operands, "g"], *gradients, **node.attrs)]
    if fault and fault.kind == "swapped operands":
        gradients[:2] = gradients[1::-1]
    elif fault:
        right, gradients[fault.operand] = gradients[fault.operand], "wrong"
        if fault.kind == "ignored upstream":
            outputs = [name if name == "wrong" else "" for name in gradients]
            back.append(graphs.node("ones_like", ["g"], "ones"))
            back.append(graphs.node(f"{node.op}_bp", [*operands, "ones"], *outputs, **node.attrs))
        elif fault.kind == "last axis reversed":
            back.append(graphs.node("reverse", [right], "wrong", axes=[-1]))
        else:
            back.append(graphs.node("multiply", [right, "factor"], "wrong"))
            constants = [graphs.tensor("factor", fault.factor.numpy())]
    name, body = f"{node.name}.op", [graphs.node(node.op, operands, "y", **node.attrs)]
    partner = graphs.function(f"{name}_bp", [*operands, "g"], back)
    partner |= {"outputs": gradients, "constants": constants}
    return [graphs.function(name, operands, body), partner]


def write(graph: Graph, fault: Fault | None) -> None:
    """Every third node has a right partner of its own."""
    file = graphs.Graph()
    for index, node in enumerate(graph.nodes):
        own = fault if fault and node is fault.node else None
        if own or index % 3 == 0:
            file.lists["functions"] += wrapped(node, own)
            file.apply(f"{node.name}.op", *node.inputs, name=node.name)
        else:
            file.apply(node.op, *node.inputs, name=node.name, **node.attrs)
    inputs = [{"name": name, "dtype": "float32"} for name in graph.leaves]
    file.save(inputs=inputs, outputs=[graph.nodes[-1].name])
    np.savez("inputs.npz", **{name: graph.values[name].float() for name in graph.leaves})


Verdict = tuple[str, bool, float]  # A tool, whether it hit, and its seconds.


def judge(bench: Bench, graph: Graph, fault: Fault | None) -> list[Verdict]:
    """For a fault, a hit is finding it; with none, a hit is a false alarm."""
    write(graph, fault)
    done = bench.run("check model.json -i inputs.npz --json --threads 1", exits=(0, 1))
    blamed = {found["node"] for found in json.loads(done.out)["faults"]}
    verdicts = [("check", blamed == {fault.node.name} if fault else bool(blamed), done.cpu_seconds)]
    is_small = sum(graph.values[name].numel() for name in graph.leaves) <= MAX_SLOW_ELEMENTS
    for tool in ["fast"] + ["slow"] * is_small:
        start, job = time.process_time(), (torch_loss(graph, fault), torch_leaves(graph))
        passes = torch.autograd.gradcheck(*job, fast_mode=tool == "fast", raise_exception=False)
        verdicts.append((tool, not passes, time.process_time() - start))
    return verdicts


def row(label: str, verdicts: list[Verdict]) -> list[str]:
    cells = [label]
    for tool in ("check", "fast", "slow"):
        own = np.array([each[1:] for each in verdicts if each[0] == tool]).reshape(-1, 2)
        hits, seconds = own.sum(0)
        cells.append(f"{hits:.0f} of {len(own)}, {seconds:.1f} s" if len(own) else "not run")
    return cells


def table(bench: Bench) -> Table:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # After a failure, the fast mode runs the slow one to word its message. That is not timed here.
    vars(sys.modules["torch.autograd.gradcheck"])["_run_slow_mode_and_get_error"] = lambda *_: ""
    rng, kinds, sources = np.random.default_rng(0), bench.picked(KINDS), Counter[str]()
    verdicts: dict[str, list[Verdict]] = defaultdict(list)
    for kind in [*kinds, "none"]:
        while (count := sum(each[0] == "check" for each in verdicts[kind])) < EACH:
            is_real = "large" in kind or count % 4 == 0
            graph = (REAL_GRAPHS[rng.integers(len(REAL_GRAPHS))] if is_real else random_graph)(rng)
            fault = None if kind == "none" else plant(graph, kind, rng)
            if fault or kind == "none":
                verdicts[kind] += judge(bench, graph, fault)
                sources[graph.name] += fault is not None
    total = [each for kind in kinds for each in verdicts[kind]]
    yield ["Fault", "`check`, on that node alone", "gradcheck, fast mode", "gradcheck, default"]
    yield from (row(kind, verdicts[kind]) for kind in kinds)
    yield from (row("**all**", total), row("false alarms with no fault", verdicts["none"]))
    yield f"Faults by graph: {dict(sources)}"
    found = [hit for tool, hit, _ in total if tool == "check"]
    alarms = [hit for tool, hit, _ in verdicts["none"] if tool == "check"]
    bench.expect(np.mean(found) >= 0.99 and not any(alarms), "`check` missed faults, or saw others")
