"""TFLite's operators and features, each in a small model that LiteRT runs too.

A model is also written back, which must change none of LiteRT's results. The tests hold a copy of
the models with those results, which tests/io/models/tflite/data/record.py renews.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from benchmarks.common.harness import Arrays, Bench, Table
from benchmarks.common.tflite import Maker, Operand, litert, options, run_litert

TANH, RELU, RELU6, FLOAT = 4, 1, 3, "float32"
MODELS: dict[str, Callable[[Maker], object]] = {}


def ints(*values: Any) -> np.ndarray:
    return np.array(values, "int32")


def one(value: float, dtype: str = "int32") -> np.ndarray:
    return np.array(value, dtype)


def row(
    name: str, operands: Callable[[Maker], list[Any]], *results: str, table: Any = None
) -> None:
    """One operator, named by the first word. Its first operand is fed."""

    def make(m: Maker) -> None:
        first, *rest = operands(m)
        outputs = [m.tensor([], dtype) for dtype in results or ["float32"]]
        m.last(name.split()[0], [m.input(first), *rest], *outputs, table=table)

    MODELS[name] = make


def model(**variants: dict[str, Any]) -> Callable[[Callable[..., None]], None]:
    def add(make: Callable[..., None]) -> None:
        for name, settings in (variants or {"": {}}).items():
            MODELS[f"{make.__name__} {name}".strip()] = partial(make, **settings)

    return add


POOL = options("Pool2D", strideW=2, strideH=1, filterWidth=3, filterHeight=2)
for kind in "L2", "MAX", "AVERAGE":
    row(f"{kind}_POOL_2D", lambda m: [m.normal(2, 5, 6, 3)], table=POOL)
CONV = options("Conv2D", strideW=1, strideH=2, dilationWFactor=2, fusedActivationFunction=RELU6)
row("CONV_2D", lambda m: [m.normal(1, 6, 5, 4), m.normal(6, 3, 2, 2), m.normal(6)], table=CONV)
DEEP = options("DepthwiseConv2D", padding=1, strideW=2, strideH=1)
row(
    "DEPTHWISE_CONV_2D",
    lambda m: [m.normal(1, 4, 5, 2), m.normal(1, 2, 3, 6), m.normal(6)],
    table=DEEP,
)
CUBE = options("Conv3D", strideD=2, strideW=1, strideH=3)
row("CONV_3D", lambda m: [m.normal(1, 4, 5, 3, 2), m.normal(2, 3, 2, 2, 3)], table=CUBE)
SWAP = options("BatchMatMul", adjX=True)
row("BATCH_MATMUL", lambda m: [m.normal(2, 1, 3, 4), m.normal(5, 3, 2)], table=SWAP)
HALF = options("ResizeBilinear", halfPixelCenters=True)
row("RESIZE_BILINEAR", lambda m: [m.normal(1, 3, 4, 2), ints(5, 3)], table=HALF)
row("SOFTMAX", lambda m: [m.normal(2, 4)], table=options("Softmax", beta=0.5))
row("L2_NORMALIZATION", lambda m: [m.normal(2, 4)], table=options("L2Norm"))
LOCAL = options("LocalResponseNormalization", radius=1, bias=2, alpha=0.5, beta=0.7)
row("LOCAL_RESPONSE_NORMALIZATION", lambda m: [m.normal(1, 2, 2, 5)], table=LOCAL)
row("DEPTH_TO_SPACE", lambda m: [m.normal(1, 2, 3, 8)], table=options("DepthToSpace", blockSize=2))
row(
    "MIRROR_PAD",
    lambda m: [m.normal(3, 4), ints([1, 0], [2, 3])],
    table=options("MirrorPad", mode=1),
)
row("PADV2", lambda m: [m.normal(3, 4), ints([1, 0], [2, 3]), one(7, FLOAT)])
row("SLICE", lambda m: [m.normal(3, 4), ints(1, 1), ints(-1, 2)])
row(
    "SPLIT_V",
    lambda m: [m.normal(2, 5), ints(2, -1), one(1)],
    FLOAT,
    FLOAT,
    table=options("SplitV", numSplits=2),
)
row("TOPK_V2", lambda m: [m.normal(2, 5), one(2)], FLOAT, "int32")
row("ARG_MIN", lambda m: [m.normal(2, 5), one(-1)], "int32", table=options("ArgMin", outputType=2))
row("CUMSUM", lambda m: [m.normal(2, 5), one(1)], table=options("Cumsum", exclusive=True))
row("SCATTER_ND", lambda m: [ints([2], [0], [2]), m.normal(3, 2), ints(4, 2)])
HOT = options("OneHot", axis=0)
row("ONE_HOT", lambda m: [ints(2, -1, 0), one(3), one(5, FLOAT), one(-1, FLOAT)], table=HOT)
row("BITWISE_XOR", lambda m: [m.integers(2, 3, dtype="int32"), ints(5, -1, 9)], "int32")
row("RIGHT_SHIFT", lambda m: [m.integers(2, 3, dtype="int32"), ints(0, 1, 4)], "int32")
row("RELU_0_TO_1", lambda m: [m.normal(9)])
row("GREATER_EQUAL", lambda m: [ints(1, 2, 3), one(2)], "bool")
row("LOGICAL_NOT", lambda m: [m.normal(5) > 0], "bool")
row("WHERE", lambda m: [m.normal(3, 4) > 0], "int64")
row("SELECT of rows", lambda m: [np.array([True, False, True]), m.normal(3, 3), m.normal(3, 3)])
row("SEGMENT_SUM", lambda m: [m.normal(4, 2), ints(0, 0, 1, 2)])
for kind in "SUM", "PROD", "MAX", "MIN":
    row(f"UNSORTED_SEGMENT_{kind}", lambda m: [m.normal(5, 2), ints(3, 0, -1, 3, 1), one(5)])
row("SUM over no axes", lambda m: [m.normal(2, 3), ints()], table=options("Reducer"))
row("MEAN over an axis twice", lambda m: [m.normal(2, 3), ints(1, -1)], table=options("Reducer"))
row("SUM of integers", lambda m: [ints([1, 2], [3, 4]), one(0)], "int32", table=options("Reducer"))
row("RANK", lambda m: [m.normal(2, 3)], "int32")
row("ZEROS_LIKE", lambda m: [m.normal(2, 3)])
row("BROADCAST_TO", lambda m: [m.normal(3, 1), ints(2, 3, 4)])
row("BROADCAST_ARGS", lambda m: [ints(3, 1), ints(2, 1, 4)], "int32")
BACKWARD = options("ReverseSequence", seqDim=2, batchDim=0)
row("REVERSE_SEQUENCE", lambda m: [m.normal(2, 3, 4), ints(3, 2)], table=BACKWARD)
OFFSET = options("StridedSlice", offset=True)
row("STRIDED_SLICE", lambda m: [m.normal(5, 6), ints(1, 2), ints(3, 2), ints(1, 1)], table=OFFSET)
for axis, batch in (1, 1), (2, 1), (-1, -1):
    row(
        f"GATHER on axis {axis} with batch axes {batch}",
        lambda m: [m.normal(2, 4, 5), ints([0, 3, 1], [2, 2, 0])],
        table=options("Gather", axis=axis, batchDims=batch),
    )
DENSE = options("SparseToDense")
row(
    "SPARSE_TO_DENSE",
    lambda m: [ints([0, 1], [2, 0]), ints(3, 2), m.normal(2), one(7, FLOAT)],
    table=DENSE,
)
row(
    "SPARSE_TO_DENSE of a list",
    lambda m: [ints(1, 3), ints(5), one(2, FLOAT), one(0, FLOAT)],
    table=DENSE,
)
row("UNIQUE", lambda m: [ints(4, 1, 4, 2, 1)], "int32", "int32", table=options("Unique"))
row("DYNAMIC_UPDATE_SLICE", lambda m: [m.normal(2, 5, 4), m.normal(2, 2, 3), ints(1, 2, 3)])
row("MATRIX_DIAG", lambda m: [m.normal(2, 3)])
row("MATRIX_SET_DIAG", lambda m: [m.normal(2, 3, 4), m.normal(2, 3)])
row("BITCAST", lambda m: [m.normal(3)], "int32")
row("BITCAST to narrower", lambda m: [m.normal(3)], "int8")
row("BITCAST to wider", lambda m: [m.integers(3, 2, most=999, dtype="int16")], "uint32")
row(
    "FAKE_QUANT", lambda m: [m.normal(40)], table=options("FakeQuant", min=-0.7, max=1.1, numBits=5)
)
row("BUCKETIZE", lambda m: [m.normal(9)], "int32", table=options("Bucketize", boundaries=[-1, 0.5]))
row("RFFT2D", lambda m: [m.normal(2, 3, 10), ints(4, 8)], "complex64")
row("COMPLEX_ABS", lambda m: [m.normal(4) + 1j * m.normal(4)])
row("REAL", lambda m: [m.normal(4) + 1j * m.normal(4)])
row("IMAG", lambda m: [m.normal(4) + 1j * m.normal(4)])


@model()
def nearest_at_many_sizes(m: Maker) -> None:
    x = m.input(m.normal(1, 14, 26, 1))
    for corners, half in (False, False), (True, False), (False, True), (True, True):
        table = options("ResizeNearestNeighbor", alignCorners=corners, halfPixelCenters=half)
        for size in 1, 7, 22, 41, 46, 83:
            m.last("RESIZE_NEAREST_NEIGHBOR", [x, ints(size, size)], m.tensor([]), table=table)


@model()
def scales_that_kernels_ignore(m: Maker) -> None:
    x = m.input(m.integers(1, 5, 6, 2), (0.1, 3))
    for grid in (0.25, -4), None:
        m.last("RESHAPE", [x, ints(6, 10)], m.tensor([], "int8", grid))
        m.last("MAX_POOL_2D", [x], m.tensor([], "int8", grid), table=POOL)
        m.last("PAD", [x, ints([0, 0], [1, 0], [0, 1], [0, 0])], m.tensor([], "int8", grid))
    m.last("RESHAPE", [m.input(m.integers(2, 3)), ints(6)], m.tensor([], "int8", (0.1, 3)))


@model()
def computed_axes(m: Maker) -> None:
    operands = [m.input(m.normal(2, 3, 4)), m.input(ints(-1, 0, 2))]
    m.last("REDUCE_MAX", operands, m.tensor([]), table=options("Reducer", keepDims=True))


@model(same={"padding": 0, "size": (5, 6, 4)}, valid={"padding": 1, "size": (7, 8, 5)})
def transposed_conv_3d(m: Maker, padding: int, size: tuple[int, ...]) -> None:
    table = options("Conv3D", padding=padding, strideD=2, strideH=2, strideW=1)
    table.fusedActivationFunction = RELU
    operands: list[Operand] = [ints(1, *size, 2), m.normal(3, 3, 2, 2, 3)]
    operands += [m.input(m.normal(1, 3, 3, 4, 3)), m.normal(2)]
    m.last("CONV_3D_TRANSPOSE", operands, m.tensor([]), table=table)


@model(hard={}, soft={"sigma": 0.4}, with_scores={"sigma": 0.0})
def suppression(m: Maker, sigma: float | None = None) -> None:
    operands: list[Operand] = [m.input(m.normal(30, 4)), m.input(m.normal(30) / 4 + 0.5), one(25)]
    operands += [one(x, FLOAT) for x in (0.3, 0.3, sigma) if x is not None]
    scores = [] if sigma is None else [m.tensor([])]
    outputs = [m.tensor([], "int32"), *scores, m.tensor([], "int32")]
    m.last(f"NON_MAX_SUPPRESSION_V{len(operands) - 1}", operands, *outputs)


@model(fast={}, by_class={"by_class": True}, two_classes={"each": 2})
def detector(m: Maker, by_class: bool = False, each: int = 1) -> None:
    settings = {"max_detections": 10, "max_classes_per_detection": each, "detections_per_class": 4}
    numbers = {"nms_score_threshold": 0.2, "nms_iou_threshold": 0.4, "y_scale": 10.0}
    numbers |= {"x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    table = flexbuffers.Dumps(settings | numbers | {"num_classes": 3, "use_regular_nms": by_class})
    anchors = m.random.uniform(0.2, 0.6, (60, 4)).astype(FLOAT)
    operands: list[Operand] = [m.input(m.normal(1, 60, 4)), m.input(m.normal(1, 60, 4)), anchors]
    outputs = [m.tensor([]) for _ in range(4)]
    m.last("TFLite_Detection_PostProcess", operands, *outputs, table=bytes(table))


@model()
def mediapipe_transposed_conv(m: Maker) -> None:
    operands: list[Operand] = [m.input(m.normal(1, 4, 6, 3)), m.normal(2, 2, 2, 3), m.normal(2)]
    table = ints(1, 2, 2).tobytes()
    m.last("Convolution2DTransposeBias", operands, m.tensor([1, 8, 12, 2]), table=table)


def lstm_weights(m: Maker, parts: str, width: int = 3) -> list[Operand]:
    """The 17 of one direction, for 4 units. A projection has 2 outputs."""
    out = 2 if "projection" in parts else 4
    weights: list[Operand] = [m.normal(4, size) for size in [width] * 4 + [out] * 4]
    if "diagonal" in parts:
        weights[4:] = [m.normal(4) for _ in range(4)]
    weights += [m.normal(4) if "peepholes" in parts else None for _ in range(3)]
    weights += [m.normal(4) for _ in range(4)]
    weights += [m.normal(2, 4), m.normal(2)] if "projection" in parts else [None, None]
    for place in (0, 4, 8, 11) if "coupled" in parts else ():
        weights[place] = None
    return weights


LSTM_PARTS = "plain", "peepholes", "coupled", "projection", "norms", "diagonal", "relu", "cell"
LSTM_MIXES = "coupled peepholes projection norms", "cell peepholes projection norms"


@model(**{parts: {"parts": parts} for parts in LSTM_PARTS + LSTM_MIXES})
def lstm(m: Maker, parts: str) -> None:
    name, table = "UNIDIRECTIONAL_SEQUENCE_LSTM", options("UnidirectionalSequenceLSTM")
    table.diagonalRecurrentTensors = "diagonal" in parts
    if "cell" in parts:
        name, table = "LSTM", options("LSTM")
    table.fusedActivationFunction = RELU if "relu" in parts else TANH
    table.cellClip, table.projClip = 0.8, 0.6
    x = m.input(m.normal(2, 3) if "cell" in parts else m.normal(2, 5, 3))
    operands = [x, *lstm_weights(m, parts), m.state(2, 2 if "proj" in parts else 4), m.state(2, 4)]
    if "norms" in parts:
        operands += [None if "coupled" in parts else m.normal(4), *(m.normal(4) for _ in range(3))]
    m.last(name, operands, m.tensor([]), table=table)


@model()
def basic_lstm(m: Maker) -> None:
    x, h, c = (m.input(m.normal(2, size)) for size in (3, 4, 4))
    outputs = [m.tensor([]) for _ in range(4)]
    table = options("LSTM", kernelType=1, fusedActivationFunction=TANH)
    m.last("LSTM", [x, h, m.normal(16, 7), m.normal(16), c], *outputs, table=table)


@model()
def integer_lstm(m: Maker) -> None:
    x, grid = m.input(m.integers(2, 6, 8), (0.02, 3)), (1 / 128, 0)
    weights: list[Operand] = [m.constant(m.integers(8, 8), (0.004, 0)) for _ in range(8)]
    biases = [m.constant(m.integers(8, most=4000, dtype="int32"), (8e-5, 0)) for _ in range(4)]
    states = [
        m.state(2, 8, dtype="int8", grid=grid),
        m.state(2, 8, dtype="int16", grid=(2**-12, 0)),
    ]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    operands = [x, *weights, None, None, None, *biases, None, None, *states, *[None] * 4]
    m.last("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, m.tensor([], "int8", grid), table=table)
    m.graph.operators[0].intermediates = [m.tensor([0], "int8", grid) for _ in range(5)]


WAYS: dict[str, Any] = {"merged": {"merged": True}, "apart": {}, "second_input": {"second": "own"}}


@model(**WAYS, weighted_second_input={"second": "weighted"})
def two_way_lstm(m: Maker, merged: bool = False, second: str = "") -> None:
    # With merged outputs and the batch first, LiteRT's second sample varies from run to run.
    x = m.input(m.normal(5, 2, 3) if merged else m.normal(2, 5, 3))
    weights = lstm_weights(m, "peepholes") + lstm_weights(m, "peepholes")
    extra: list[Operand] = [m.input(m.normal(2, 5, 3)) if second else None]
    extra += [m.normal(4, 3) if second == "weighted" else None for _ in range(8)]
    table = options("BidirectionalSequenceLSTM", fusedActivationFunction=TANH, cellClip=0.9)
    table.mergeOutputs, table.timeMajor = merged, merged
    operands = [x, *weights, *(m.state(2, 4) for _ in range(4)), *extra]
    outputs = [m.tensor([]) for _ in range(2 - merged)]
    m.last("BIDIRECTIONAL_SEQUENCE_LSTM", operands, *outputs, table=table)


def rnn_operands(m: Maker) -> list[Operand]:
    return [m.normal(4, 3), m.normal(4, 4, scale=0.5), m.normal(4), m.state(2, 4)]


@model(**WAYS, weighted_second_input={"second": "weighted"})
def two_way_rnn(m: Maker, merged: bool = False, second: str = "") -> None:
    operands = [m.input(m.normal(5, 2, 3)), *rnn_operands(m), *rnn_operands(m)]
    operands += [m.input(m.normal(5, 2, 3)) if second else None]
    operands += [m.normal(4, 3) if second == "weighted" else None for _ in range(2)]
    table = options("BidirectionalSequenceRNN", fusedActivationFunction=RELU6, timeMajor=True)
    table.mergeOutputs = merged
    outputs = [m.tensor([]) for _ in range(2 - merged)]
    m.last("BIDIRECTIONAL_SEQUENCE_RNN", operands, *outputs, table=table)


@model()
def sequence_rnn(m: Maker) -> None:
    operands = [m.input(m.normal(2, 5, 3)), *rnn_operands(m)]
    table = options("SequenceRNN", fusedActivationFunction=TANH)
    m.last("UNIDIRECTIONAL_SEQUENCE_RNN", operands, m.tensor([]), table=table)


@model()
def named_ports(m: Maker) -> None:
    MODELS["sequence_rnn"](m)
    m.graph.tensors[m.graph.inputs[0]].name, m.graph.tensors[m.graph.outputs[0]].name = (
        "frames",
        "y",
    )
    m.feed = {"frames": m.feed.popitem()[1]}


@model(RNN={"name": "RNN"}, SVDF={"name": "SVDF"})
def three_steps_of(m: Maker, name: str) -> None:
    table, rest = options("RNN", fusedActivationFunction=RELU), rnn_operands(m)
    if name == "SVDF":
        table = options("SVDF", rank=2, fusedActivationFunction=RELU)
        rest = [m.normal(8, 3), m.normal(8, 5), m.normal(4), m.state(2, 40)]
    for _ in range(3):
        m.last(name, [m.input(m.normal(2, 3)), *rest], m.tensor([]), table=table)


@model()
def integer_svdf(m: Maker) -> None:
    rest = [m.constant(m.integers(8, 3), (0.01, 0))]
    rest += [m.constant(m.integers(8, 5, most=9999, dtype="int16"), (1e-4, 0))]
    rest += [m.constant(m.integers(4, most=999999, dtype="int32"), (1e-7, 0))]
    rest += [m.state(2, 40, dtype="int16", grid=(1e-3, 0))]
    table = options("SVDF", rank=2, fusedActivationFunction=RELU)
    for _ in range(3):
        x = m.input(m.integers(2, 3), (0.02, 5))
        m.last("SVDF", [x, *rest], m.tensor([], "int8", (0.05, 0)), table=table)


@model()
def weights_of_4_bits(m: Maker) -> None:
    x = m.input(m.integers(2, 8), (0.02, 1))
    weights = m.constant(m.integers(3, 8, most=7), ([0.1, 0.2, 0.3], 0), "int4")
    y = m.tensor([], "int8", (0.1, 0))
    m.last("FULLY_CONNECTED", [x, weights, None], y, table=options("FullyConnected"))


@model()
def signed_weights_called_unsigned(m: Maker) -> None:
    weights = m.constant(m.integers(3, 8).view("uint8"), (0.01, 0))
    x = m.integers(2, 8).astype(FLOAT)
    x[:, 0] = 127  # LiteRT's rounding to 8 bits then changes nothing.
    table = options("FullyConnected")
    m.last("FULLY_CONNECTED", [m.input(x), weights, m.normal(3)], m.tensor([]), table=table)


@model()
def weights_in_blocks(m: Maker) -> None:
    weights, blocks = (
        m.constant(m.integers(4, 64, most=7), None, "int4"),
        schema.BlockwiseQuantizationT(),
    )
    blocks.scales = m.constant(
        (m.integers(4, 2, most=50) / 64 + 1).astype("float16")
    )  # Exact in bfloat16.
    blocks.zeroPoints, blocks.blockSize = -1, 32
    stated = m.graph.tensors[weights].quantization = schema.QuantizationParametersT()
    stated.detailsType, stated.details = schema.QuantizationDetails.BlockwiseQuantization, blocks
    # LiteRT rounds the input to 8 bits, which changes none of these numbers.
    x = m.integers(2, 64).astype(FLOAT)
    x[:, :2] = 127, -128
    table = options("FullyConnected")
    m.last("FULLY_CONNECTED", [m.input(x), weights, None], m.tensor([2, 4]), table=table)


@model()
def cast_of_quantised_integers(m: Maker) -> None:
    m.last("CAST", [m.input(m.integers(5), (0.1, 3))], m.tensor([]))


@model()
def composite(m: Maker) -> None:
    table = options("StableHLOComposite", name="square", decompositionSubgraphIndex=1)
    table.compositeAttributes = list(flexbuffers.Dumps({}))
    m.last("STABLEHLO_COMPOSITE", [m.input(m.normal(3))], m.tensor([3]), table=table)
    m.open()
    m.last("SQUARE", [m.input(m.normal(3))], m.tensor([3]))


@model()
def variable_in_a_loop(m: Maker) -> None:
    def handle() -> int:
        table = options("VarHandle", container="", sharedName="total")
        return m.op("VAR_HANDLE", [], m.tensor([], "resource"), table=table)

    m.op("CALL_ONCE", [], table=options("CallOnce", initSubgraphIndex=1))
    total, outputs = handle(), [m.tensor([], "int32"), m.tensor([3])]
    table = options("While", condSubgraphIndex=2, bodySubgraphIndex=3)
    m.op("WHILE", [m.input(one(0)), m.input(m.normal(3))], *outputs, table=table)
    m.last("READ_VARIABLE", [total], m.tensor([3]))
    m.open()
    m.op("ASSIGN_VARIABLE", [handle(), m.normal(3)])
    m.open()
    count, _ = m.input(one(0)), m.input(m.normal(3))
    m.last("LESS", [count, one(4)], m.tensor([], "bool"))
    m.open()
    count, x, total = m.input(one(0)), m.input(m.normal(3)), handle()
    more = m.op("ADD", [m.op("READ_VARIABLE", [total], m.tensor([3])), x], m.tensor([3]))
    m.op("ASSIGN_VARIABLE", [total, more])
    m.last("ADD", [count, one(1)], m.tensor([], "int32"))
    m.graph.outputs.append(x)


@model(taken={"is_taken": True}, not_taken={"is_taken": False})
def branch(m: Maker, is_taken: bool) -> None:
    operands = [m.input(np.array([is_taken])), m.input(m.normal(3))]
    table = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    m.last("IF", operands, m.tensor([3]), table=table)
    for name in "MUL", "SUB":
        m.open()
        m.last(name, [m.input(m.normal(3)), m.normal(3)], m.tensor([3]))


@model()
def sparse_blocks(m: Maker) -> None:
    """Three of the four blocks of 2 by 2 are kept."""
    weights = m.constant(m.normal(12))
    stated = m.graph.tensors[weights]
    stated.shape, stated.sparsity = [4, 4], schema.SparsityParametersT()
    stated.sparsity.traversalOrder, stated.sparsity.blockMap = [0, 1, 2, 3], [0, 1]
    levels = stated.sparsity.dimMetadata = [schema.DimensionMetadataT() for _ in range(4)]
    for level in levels:
        level.denseSize = 2
    kept = levels[1]
    kept.format, kept.arraySegmentsType, kept.arrayIndicesType = 1, 1, 3
    kept.arraySegments, kept.arrayIndices = schema.Int32VectorT(), schema.Uint8VectorT()
    kept.arraySegments.values, kept.arrayIndices.values = [0, 2, 3], [0, 1, 1]
    operands = [m.input(m.normal(2, 4)), m.op("DENSIFY", [weights], m.tensor([4, 4])), None]
    m.last("FULLY_CONNECTED", operands, m.tensor([2, 4]), table=options("FullyConnected"))


@model(**{kind: {"kind": kind} for kind in (FLOAT, "float16", "dynamic", "int8", "uint8")})
def classifier(m: Maker, kind: str) -> None:
    """Pictures of 8 by 8, in 4 classes. Both layers have the same bias of zeros."""
    exact, shift = kind in ("int8", "uint8"), 128 * (kind == "uint8")

    def value(*shape: int, scale: float, zero: int = 0) -> int:
        return m.tensor(shape, kind, (scale, zero + shift)) if exact else m.tensor(shape)

    def weights(*shape: int) -> int:
        integers = m.integers(*shape)
        if kind == "uint8":
            return m.constant(integers.view(kind) ^ 128, (0.004, 128))
        if kind in ("int8", "dynamic"):
            return m.constant(integers, ([0.004] * shape[0], 0))
        stored = m.constant((0.004 * integers).astype(kind))
        return stored if kind == FLOAT else m.op("DEQUANTIZE", [stored], m.tensor(shape))

    def bias(scale: float) -> int:
        grid = ([scale * 0.004] * (1 if shift else 4), 0)
        return m.constant(np.zeros(4, "int32"), grid) if exact else zeros

    zeros = m.constant(np.zeros(4, FLOAT))
    pixels = m.integers(1, 8, 8, 3)
    x = (
        m.input((pixels.astype(int) + shift).astype(kind), (1 / 128, shift))
        if exact
        else m.input(pixels / one(128, FLOAT))
    )
    table = options("Conv2D", strideW=2, strideH=2, fusedActivationFunction=RELU)
    operands = [x, weights(4, 3, 3, 3), bias(1 / 128)]
    x = m.op("CONV_2D", operands, value(1, 4, 4, 4, scale=0.02, zero=-128), table=table)
    table = options("Conv2D", strideW=1, strideH=1, padding=1)
    operands = [x, weights(4, 4, 4, 4), bias(0.02)]
    x = m.op("CONV_2D", operands, value(1, 1, 1, 4, scale=0.02), table=table)
    x = m.op("RESHAPE", [x, ints(1, 4)], value(1, 4, scale=0.02))
    m.last("SOFTMAX", [x], value(1, 4, scale=1 / 256, zero=-128), table=options("Softmax", beta=1))
    m.describe_classifier(127.5, 127.5, ["north", "east", "south", "west"])


def as_pairs(arrays: Arrays) -> Arrays:
    """Complex numbers as flatgrad holds them."""
    return {
        name: np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
        for name, x in arrays.items()
    }


def make_and_run(name: str, path: str = "model.tflite") -> tuple[Arrays, Arrays]:
    """Writes model.tflite. Gives its inputs, and LiteRT's results of the file at `path`."""
    MODELS[name](maker := Maker())
    maker.save("model.tflite")
    # Only XNNPACK has MediaPipe's op, and weights in blocks.
    xnnpack = name.startswith("mediapipe") or name.endswith("in_blocks")
    return as_pairs(maker.feed), as_pairs(run_litert(litert(path, xnnpack=xnnpack), maker.feed))


def check(bench: Bench, name: str) -> None:
    feed, want = make_and_run(name)
    np.savez("inputs.npz", **feed)
    got = bench.arrays("run model.tflite -i inputs.npz")
    for key, array in want.items():
        steps = 1 if f"{key}.dequantized" in got else 0  # LiteRT rounds twice.
        floats = (0, 0.01) if name.endswith("dynamic") else (1e-4, 1e-5)  # It rounds the input.
        limits = floats if array.dtype.kind == "f" else (0, steps)
        np.testing.assert_allclose(got[key], array, *limits, strict=True)
    bench.run("convert model.tflite again.tflite")
    np.testing.assert_equal(make_and_run(name, "again.tflite")[1], want)
    if any(word in name for word in ("classifier", "sparse_", "integer_", "4_bits")):
        check_new_weights(bench, name, want)


def check_new_weights(bench: Bench, name: str, before: Arrays) -> None:
    """Half of them outgrow their scales. LiteRT must then compute what flatgrad does."""
    bench.run("convert model.tflite old.npz")
    random = np.random.default_rng(0)
    new = {
        key: x * random.uniform(0.6, 1.4, x.shape) + 0.01 for key, x in np.load("old.npz").items()
    }
    np.savez("new.npz", **new)
    bench.run("convert model.tflite new.tflite --weights new.npz")
    got = bench.arrays("run model.tflite -i inputs.npz --weights new.npz")
    for key, array in make_and_run(name, "new.tflite")[1].items():
        np.testing.assert_allclose(got[key], array, 0, 0.01 if array.dtype.kind == "f" else 2)
        if np.array_equal(array, before[key]):
            raise AssertionError("the new weights change nothing")


def table(bench: Bench) -> Table:
    names, passed = bench.picked(MODELS), 0
    yield ["Model", "Result"]
    for name in names:
        try:
            check(bench, name)
            passed += 1
        except (AssertionError, RuntimeError, ValueError) as error:
            yield [name, " ".join(str(error).split())[:300]]
    bench.expect(passed == len(names), "a TFLite model differs from LiteRT")
    yield f"Of {len(names)} models, flatgrad agrees with LiteRT on {passed}."
