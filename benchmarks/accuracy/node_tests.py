"""The onnx package's node tests that use only NumPy's types and no random numbers."""

import re
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from benchmarks.common.harness import Arrays, Bench, Table

PLAIN = re.compile(r"BOOL|U?INT(8|16|32|64)|FLOAT(16)?|DOUBLE")
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")


def is_plain(test: Any) -> bool:
    values = *test.model.graph.input, *test.model.graph.output
    types = (onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) for value in values)
    return all(map(PLAIN.fullmatch, types)) and not RANDOM.match(test.name)


def arrays(values: Any, data: Any) -> Arrays:
    read = (onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in data)
    return {value.name: np.asarray(x) for value, x in zip(values, read, strict=True)}


def check(bench: Bench, test: Any) -> None:
    inputs, want = map(arrays, (test.model.graph.input, test.model.graph.output), test.data_sets[0])
    onnx.save(test.model, "model.onnx")
    np.savez("inputs.npz", **inputs)
    got = bench.arrays("run model.onnx", "-i inputs.npz" * bool(inputs))
    half = any(array.dtype == np.float16 for array in want.values())
    for name, array in want.items():
        limits = (0, 0) if array.dtype.kind != "f" else (4e-3, 1e-3) if half else (1e-3, 1e-5)
        np.testing.assert_allclose(got[name], array, *limits, strict=True)


def table(bench: Bench) -> Table:
    tests = {test.name: test for test in load_model_tests(kind="node")}
    names, passed = [name for name in bench.picked(tests) if is_plain(tests[name])], 0
    yield ["Test", "Result"]
    for name in names:
        try:
            check(bench, tests[name])
            passed += 1
        except (AssertionError, RuntimeError) as error:
            yield [name, " ".join(str(error).split())[:160]]
    yield f"Of {len(names):,} node tests in onnx {onnx.__version__}, flatgrad passes {passed:,}."
