"""Every op and its partner beside ONNX Runtime and PyTorch, on a small and a large input.

A cell is flatgrad's time over the faster peer's. A partner is timed with its forward op, beside
PyTorch. Each peer's results must first match flatgrad's.
"""

import fnmatch
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from benchmarks.common.graphs import Graph, function, node, tensor
from benchmarks.common.harness import Arrays, Bench, Table, median_ms, repeated, worst_error
from benchmarks.peers import engines, libnd4j_rows, op_rows
from benchmarks.peers.op_rows import SIZES, Drawn, Row

TARGET = 2  # Times the peer's time.
SHARE_OF_SECONDS = 0.02  # For each of some 3,000 timings.
UNTIMED = *op_rows.UNTIMED, *libnd4j_rows.UNTIMED


def rows(size: str) -> dict[str, Row]:
    return op_rows.rows(size) | libnd4j_rows.rows(size)


def draw(operand: object, random: np.random.Generator) -> np.ndarray:
    if not isinstance(operand, Drawn):
        return np.asarray(operand)
    sample = random.uniform if operand.dtype == "float32" else random.integers
    return operand.finish(sample(operand.low, operand.high, operand.shape).astype(operand.dtype))


class Use:
    """A row with its operands drawn, and written as a model of one node and its inputs."""

    def __init__(self, row: Row) -> None:
        random = np.random.default_rng(0)
        names = ["" if each is None else f"x{place}" for place, each in enumerate(row.operands)]
        given = {name: each for name, each in zip(names, row.operands, strict=True) if name}
        self.row, self.outputs = row, [f"y{place}" for place in range(row.outputs)]
        self.values = {name: draw(each, random) for name, each in given.items()}
        self.drawn = {name: each for name, each in given.items() if isinstance(each, Drawn)}
        self.fed = {name: self.values[name] for name in self.drawn if not self.drawn[name].stored}
        stored = {name: value for name, value in self.values.items() if name not in self.fed}
        np.savez("inputs.npz", **self.fed)
        self.model = f"model.{'onnx' if row.onnx else 'json'} -i inputs.npz"
        (self.write_onnx if row.onnx else self.write_json)(names, stored)

    def write_onnx(self, names: list[str], stored: Arrays) -> None:
        only = helper.make_node(self.row.onnx, names, self.outputs, **self.row.attrs)
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.fed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        initializers = [numpy_helper.from_array(value, name) for name, value in stored.items()]
        graph = helper.make_graph([only], "op", declared, results, initializers)
        opset = 21 if onnx.defs.has(self.row.onnx, 21) else 24  # The peer lacks some later forms.
        versions = {"": opset, "ai.onnx.ml": 3, "com.microsoft": 1}
        opsets = [helper.make_opsetid(*each) for each in versions.items()]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")

    def write_json(self, names: list[str], stored: Arrays) -> None:
        op = self.row.name.split()[0]
        only = node(op, names, *self.outputs, **self.row.attrs)
        constants = [tensor(name, value) for name, value in stored.items()]
        Graph().save(**function(op, list(self.fed), [only]), constants=constants)

    def check(self, got: Arrays, want: Arrays) -> None:
        for name, value in want.items():
            ours, theirs = got[name].astype("f8"), value.astype("f8")
            if self.row.is_unordered and name == "y0":
                ours, theirs = np.sort(ours, -2), np.sort(theirs, -2)
            if self.row.is_random:  # The means and deviations may differ by six standard errors.
                gap = max(abs(ours.mean() - theirs.mean()), abs(ours.std() - theirs.std()))
                agree = (
                    ours.shape == theirs.shape and gap < 6 * theirs.std() * (2 / ours.size) ** 0.5
                )
            else:
                agree = np.array_equal(ours, theirs) or worst_error({"": ours}, {"": theirs}) < 2e-3
            if not agree:
                raise ValueError(f"{name} differs from a peer's")

    def peers(self) -> Iterator[tuple[Callable[[], object], Arrays]]:
        """Each one's call, and its results."""
        if self.row.onnx:
            try:
                _, call, arrays = engines.ort(self.fed)
            except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
                pass
            else:
                call()
                yield call, arrays(None)
        if pytorch := self.row.pytorch:
            operands = [torch.from_numpy(self.values[name]).clone() for name in self.drawn]
            results = zip(self.outputs, listed(pytorch(*operands)), strict=False)
            yield lambda: pytorch(*operands), {name: value.numpy() for name, value in results}

    def forward(self, bench: Bench) -> tuple[float, float]:
        """Our time, and the faster peer's."""
        got, ours = bench.arrays("run", self.model), bench.timing(self.model)["median_ms"]
        theirs = []
        for call, want in self.peers():
            self.check(got, want)
            theirs.append(median_ms(call, bench.seconds, at_least=3))
        return ours, min(theirs)

    def partner(self, bench: Bench) -> tuple[float, float] | None:
        """The same for the gradient of the first result, if PyTorch has one."""
        if not (pytorch := self.row.pytorch):
            return None
        operands = {name: torch.from_numpy(self.values[name]).clone() for name in self.drawn}
        wrt = {name: x for name, x in operands.items() if x.is_floating_point()}
        wrt = {name: x.requires_grad_() for name, x in wrt.items() if self.drawn[name].learns}
        first = listed(pytorch(*operands.values()))[0]
        if not first.requires_grad:
            return None
        fill = torch.ones_like if self.row.is_unordered else torch.rand_like
        upstream, leaves = fill(first), list(wrt.values())

        def call() -> Any:
            y = listed(pytorch(*operands.values()))[0]
            return torch.autograd.grad(y, leaves, upstream, materialize_grads=True)

        np.save("upstream.npy", upstream.numpy())
        flags = self.model, "--output y0 --upstream y0=upstream.npy", repeated("--wrt", wrt)
        got, ours = bench.arrays("grad", *flags), bench.timing(*flags, "--grad")["median_ms"]
        self.check(got, {name: x.numpy() for name, x in zip(wrt, call(), strict=True)})
        return ours, median_ms(call, bench.seconds, at_least=3)


def listed(results: Any) -> list[Any]:
    return [results] if torch.is_tensor(results) else list(results)


def ops_without_a_row(bench: Bench) -> list[str]:
    timed = {name.split()[0] for name in rows("small")}
    ops = [op["name"] for op in json.loads(bench.run("ops --json").out)]
    return [
        op for op in ops if op not in timed and not any(fnmatch.fnmatch(op, x) for x in UNTIMED)
    ]


def table(bench: Bench) -> Table:
    missing = ops_without_a_row(bench)
    bench.expect(not missing, f"these ops have no row: {', '.join(missing)}")
    return timed_rows(bench, {size: rows(size) for size in SIZES}, TARGET)


def libnd4j(bench: Bench) -> Table:
    """Only the ops that come from libnd4j, on large inputs, for which the target is stricter."""
    return timed_rows(bench, {"large": libnd4j_rows.rows("large")}, 1.5)


def timed_rows(bench: Bench, uses: dict[str, dict[str, Row]], target: float) -> Table:
    onnxruntime.set_default_logger_severity(3)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    bench = replace(bench, seconds=bench.seconds * SHARE_OF_SECONDS)
    ratios: dict[str, float] = {}
    columns = [f"{size}{part}" for size in uses for part in ("", " partner")]
    yield ["op", *(f"{column}: µs, and ÷ the peer's" for column in columns)]
    for name in bench.picked(uses["large"]):
        times: list[tuple[float, float] | None] = []
        try:
            for size in uses:
                use = Use(uses[size][name])
                times += [use.forward(bench), use.partner(bench)]
        except Exception as error:  # One failure must not end the run.
            bench.failures.append(f"{name}, {size}: {error!r:.300}")
            continue
        timed = {column: pair for column, pair in zip(columns, times, strict=True) if pair}
        ratios |= {f"{name} ({column})": ours / theirs for column, (ours, theirs) in timed.items()}
        yield [name, *(f"{1e3 * t[0]:.1f} / **{t[0] / t[1]:.2f}**" if t else "-" for t in times)]
    if ratios:
        mean = np.exp(np.mean(np.log(list(ratios.values()))))
        over = sum(ratio > target for ratio in ratios.values())
        worst = sorted(ratios, key=lambda cell: -ratios[cell])[: max(over, 5)]
        yield f"Over {target} are {over} of {len(ratios)} ratios. The geometric mean is {mean:.2f}."
        yield f"The worst: {', '.join(f'{cell} {ratios[cell]:.2f}' for cell in worst)}."
