"""Makes TFLite models with LiteRT's own classes of the schema, and runs them in LiteRT."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.common.harness import Arrays

Grid = tuple[Any, Any] | tuple[Any, Any, int]  # Scales, zero points, and perhaps their axis.
Operand: TypeAlias = int | np.ndarray | None  # A tensor's number, a new constant, or none.


def options(name: str, /, **fields: Any) -> Any:
    table = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        getattr(table, field)  # A misspelt field must not pass.
        setattr(table, field, value)
    return table


class Maker:
    """Tensors and operators go into the subgraph that was opened last."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self.model = schema.ModelT()
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.subgraphs, self.model.operatorCodes = [], []
        self.feed: Arrays = {}
        self.labels: list[str] = []
        self.graph: Any = None
        self.open()

    def open(self) -> int:
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs, self.graph.outputs = [], []
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    def normal(self, *shape: int, scale: float = 1) -> np.ndarray:
        return (scale * self.random.standard_normal(shape)).astype("float32")

    def integers(self, *shape: int, most: int = 127, dtype: str = "int8") -> np.ndarray:
        return self.random.integers(-most, most + 1, shape).astype(dtype)

    def tensor(
        self, shape: Sequence[int], dtype: str = "float32", grid: Grid | None = None, **more: Any
    ) -> int:
        tensor = schema.TensorT()
        tensor.name = f"t{len(self.model.subgraphs)}_{len(self.graph.tensors)}"
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.upper())
        if grid:
            stated = tensor.quantization = schema.QuantizationParametersT()
            stated.scale = np.atleast_1d(grid[0]).astype("float32")
            stated.zeroPoint = np.broadcast_to(grid[1], stated.scale.shape).astype("int64")
            stated.quantizedDimension = grid[-1] if len(grid) > 2 else 0
        vars(tensor).update(more)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, array: np.ndarray, grid: Grid | None = None, dtype: str = "") -> int:
        """With the dtype int4, two of the array's bytes go into one."""
        data = np.frombuffer(array.tobytes(), "uint8")
        if dtype == "int4":
            data = np.append(data, np.zeros(data.size % 2, "uint8")) & 15
            data = data[::2] | data[1::2] << 4
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = data
        buffer = len(self.model.buffers) - 1
        return self.tensor(array.shape, dtype or array.dtype.name, grid, buffer=buffer)

    def state(self, *shape: int, dtype: str = "float32", grid: Grid | None = None) -> int:
        return self.tensor(shape, dtype, grid, isVariable=True)

    def input(self, array: np.ndarray, grid: Grid | None = None) -> int:
        self.graph.inputs.append(self.tensor(array.shape, array.dtype.name, grid))
        if self.graph is self.model.subgraphs[0]:
            self.feed[self.graph.tensors[-1].name] = array
        return len(self.graph.tensors) - 1

    def op(self, name: str, inputs: Sequence[Operand], *outputs: int, table: Any = None) -> int:
        """Gives the first output. `table` is bytes for a custom op."""
        code, op = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if name == "BROADCAST_TO" else 1
        if isinstance(table, bytes):
            code.customCode, op.customOptions = name, np.frombuffer(table, "uint8")
        elif table is not None:
            kind = type(table).__name__.removesuffix("T")
            if hasattr(schema.BuiltinOptions, kind):
                op.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
                op.builtinOptions = table
            else:
                op.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind)
                op.builtinOptions2 = table
        op.opcodeIndex, op.outputs = len(self.model.operatorCodes), list(outputs)
        op.inputs = [
            -1 if x is None else x if isinstance(x, int) else self.constant(x) for x in inputs
        ]
        self.model.operatorCodes.append(code)
        self.graph.operators.append(op)
        return outputs[0] if outputs else -1

    def last(self, name: str, inputs: Sequence[Operand], *outputs: int, table: Any = None) -> None:
        """An operator whose outputs are the subgraph's."""
        self.op(name, inputs, *outputs, table=table)
        self.graph.outputs += outputs

    def describe_classifier(self, mean: float, deviation: float, labels: list[str]) -> None:
        """Adds TFLITE_METADATA, for which LiteRT has no classes, slot by slot."""
        builder, self.labels = flatbuffers.Builder(), labels

        def table(offsets: dict[int, int], byte: tuple[int, int] | None = None) -> int:
            builder.StartObject(8)
            for slot, offset in offsets.items():
                builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
            if byte:
                builder.PrependUint8Slot(*byte, 0)
            return int(builder.EndObject())

        def listed(offset: int) -> int:
            builder.StartVector(4, 1, 4)
            builder.PrependUOffsetTRelative(offset)
            return int(builder.EndVector())

        numbers = [builder.CreateNumpyVector(np.float32([x])) for x in (mean, deviation)]
        picture = table({4: listed(table({1: table(dict(enumerate(numbers)))}, (0, 1)))})
        scores = table({6: listed(table({0: builder.CreateString("labels.txt")}, (2, 2)))})
        builder.Finish(table({3: listed(table({2: listed(picture), 3: listed(scores)}))}), b"M001")
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(builder.Output(), "uint8")
        self.model.metadata = [schema.MetadataT()]
        self.model.metadata[0].name = "TFLITE_METADATA"
        self.model.metadata[0].buffer = len(self.model.buffers) - 1

    def save(self, path: str) -> None:
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        Path(path).write_bytes(builder.Output())
        if self.labels:
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(zipfile.ZipInfo("labels.txt"), "\r\n".join([*self.labels, ""]))


def litert(path: str | Path, threads: int = 1, xnnpack: bool = True) -> Interpreter:
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=resolver)


def run_litert(interpreter: Interpreter, feed: Arrays) -> Arrays:
    """`feed` is in the order of the inputs, and the results have their tensors' names."""
    ports = list(zip(interpreter.get_input_details(), feed.values(), strict=True))
    for port, array in ports:
        if tuple(port["shape"]) != array.shape:
            interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    for port, array in ports:
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    outputs = interpreter.get_output_details()
    return {port["name"]: interpreter.get_tensor(port["index"]) for port in outputs}
