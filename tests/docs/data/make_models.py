"""Writes the models beside it, which stand in for the manual's. It needs onnx and flatc."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

HERE = Path(__file__).resolve().parent
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
RANDOM = np.random.default_rng(0)


def write_onnx(name, inputs, classes, shapes, nodes):
    weights = [
        numpy_helper.from_array(RANDOM.normal(0, 0.5, shape).astype(np.float32), key)
        for key, shape in shapes.items()
    ]
    inputs = [make_tensor_value_info(*each) for each in inputs]
    logits = make_tensor_value_info("logits", FLOAT, ["batch", classes])
    graph = make_graph(nodes, name, inputs, [logits], weights)
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 17)]), HERE / f"{name}.onnx")


write_onnx(
    "model",
    [("x", FLOAT, ["batch", 4]), ("labels", INT64, ["batch"])],
    3,
    {"dense1.weight": [4, 8], "dense2.weight": [8, 3]},
    [
        make_node("MatMul", ["x", "dense1.weight"], ["/encoder/layer.3/MatMul"]),
        make_node("Tanh", ["/encoder/layer.3/MatMul"], ["/encoder/layer.3/Tanh"]),
        make_node("MatMul", ["/encoder/layer.3/Tanh", "dense2.weight"], ["logits"]),
        make_node("ReduceL2", ["logits"], ["energy"], keepdims=0),
        make_node("SoftmaxCrossEntropyLoss", ["logits", "labels"], ["loss"]),
    ],
)
write_onnx(
    "resnet18",
    [("pixels", FLOAT, ["batch", 3, 8, 8])],
    5,
    {"layer4.weight": [4, 3, 3, 3], "fc.weight": [5, 4], "fc.bias": [5]},
    [
        make_node("Conv", ["pixels", "layer4.weight"], ["maps"]),
        make_node("GlobalAveragePool", ["maps"], ["means"]),
        make_node("Flatten", ["means"], ["features"]),
        make_node("Gemm", ["features", "fc.weight", "fc.bias"], ["logits"], transB=1),
    ],
)

# SameDiff's loss = l2_loss(x * w). The dtype 5 is float32.
ids = {name: {"first": number} for number, name in enumerate(["x", "w", "y", "loss"], 1)}
w = {
    "shape": [1, 4, 1, 8192, 1, 99],
    "buffer": list(np.float32([1, 2, 3, 4]).tobytes()),
    "dtype": 5,
}
kinds = {"x": {"kind": "Placeholder", "shape": [-1, 4]}, "w": {"kind": "Variable", "array": w}}
updater = {"@class": "org.nd4j.linalg.learning.config.Sgd", "learningRate": 0.01}
flat_graph = {
    "variables": [
        {"id": pair, "name": name, "dtype": 5, **kinds.get(name, {"kind": "Array"})}
        for name, pair in ids.items()
    ],
    "nodes": [
        {
            "id": ids[name]["first"],
            "name": name,
            "op_type": "Custom",
            "op_name": op,
            "inputs": [ids[each] for each in inputs],
        }
        for name, op, inputs in [("y", "multiply", ["x", "w"]), ("loss", "l2_loss", ["y"])]
    ],
    "placeholders": ["x"],
    "losses": ["loss"],
    "training_config": json.dumps({"updater": updater}),
}
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "model.json").write_text(json.dumps(flat_graph))
    schema = HERE.parents[2] / "schema/samediff.fbs"
    subprocess.run(["flatc", "--binary", schema, "model.json"], cwd=folder, check=True)
    (HERE / "model.fb").write_bytes(Path(folder, "model.bin").read_bytes())
