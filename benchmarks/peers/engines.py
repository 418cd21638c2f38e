"""The peers, each timed in a fresh process, in the folder of a case (compare.py).

A framework is imported where it is used, so that the process holds no other in memory.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.common.harness import Arrays, Json, median_ms, own_mib, worst_error

# When building began, after the imports and with the weights in memory; a call; and what turns a
# call's result into arrays like the reference's.
Ready = tuple[float, Callable[[], Any], Callable[[Any], Arrays]]
UNTIL_EXIT = contextlib.ExitStack()


def pytorch(inputs: Arrays, wrt: list[str], setup: list[str], build: Callable[[], Any]) -> Ready:
    import torch

    if "compile" in setup:
        import torch._inductor.compile_fx
    model, arguments = build(), [torch.from_numpy(value).clone() for value in inputs.values()]
    started = time.perf_counter()
    if "channels_last" in setup:
        model.to(memory_format=torch.channels_last)
        arguments[0] = arguments[0].to(memory_format=torch.channels_last)
    parameters = [model.get_parameter(name) for name in wrt]
    if "compile" in setup:
        options = {"freezing": not wrt, "cpp_wrapper": "cpp_wrapper" in setup}
        model = torch.compile(model, dynamic=False, options=options)

    def call() -> Any:
        return torch.autograd.grad(model(*arguments), parameters) if wrt else [model(*arguments)]

    def narrow() -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*arguments)
        return torch.autograd.grad(loss, parameters)

    def arrays(result: Any) -> Arrays:
        return {name: value.numpy() for name, value in zip(wrt or ["y"], result, strict=True)}

    UNTIL_EXIT.enter_context(torch.inference_mode(not wrt))  # So that no call pays for it.
    return started, narrow if "bfloat16" in setup else call, arrays


def jax_jit(inputs: Arrays, wrt: list[str], setup: list[str], workload: tuple[str, Json]) -> Ready:
    import jax

    from benchmarks.peers import jax_workloads
    from benchmarks.peers.jax_workloads import from_jax, to_jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    weights, fed = to_jax(np.load("weights.npz")), tuple(to_jax(inputs).values())
    names = list(np.load("gradient.npz"))
    parameters = [weights.pop(name) for name in names]
    loss, options = getattr(jax_workloads, workload[0]), workload[1] | {"unroll": "unroll" in setup}
    started = time.perf_counter()

    def forward(given: list[Any], *fed: Any) -> Any:
        return loss(weights | dict(zip(names, given or parameters, strict=True)), *fed, **options)

    step = jax.jit(jax.value_and_grad(forward) if wrt else lambda *each: (forward(*each), ()))
    given = [] if "constants" in setup else parameters

    def call() -> Any:
        y, gradients = step(given, *fed)
        return y.block_until_ready(), gradients  # One executable's outputs are ready together.

    return started, call, lambda got: from_jax(dict(zip(wrt, got[1], strict=True), y=got[0]))


def ort(inputs: Arrays, *_: object) -> Ready:
    import onnxruntime

    started, options = time.perf_counter(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession("model.onnx", options)
    binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    for name in names:
        binding.bind_output(name)

    def arrays(_: object) -> Arrays:
        return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))

    return started, lambda: session.run_with_iobinding(binding), arrays


def openvino(inputs: Arrays, _: list[str], setup: list[str], *__: object) -> Ready:
    from openvino import Core

    started = time.perf_counter()
    precision = "bf16" if "bfloat16" in setup else "f32"
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    request = Core().compile_model("model.onnx", "CPU", hints).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    names = list(np.load("forward.npz"))

    def arrays(got: Any) -> Arrays:
        return dict(zip(names, got.values(), strict=True))

    return started, lambda: request.infer(inputs, **shared), arrays


ENGINES: dict[str, Callable[..., Ready]] = {"eager": pytorch, "compile": pytorch, "jax": jax_jit}
ENGINES |= {"ort": ort, "openvino": openvino}


def measure(setup: list[str], model: object, mode: str, floor: float, seconds: float) -> Json:
    """`setup` is an engine and its options. The fields are those of `Bench.timing`, and `error`."""
    wrt = list(np.load("gradient.npz")) if mode == "gradient" else []
    started, call, arrays = ENGINES[setup[0]](dict(np.load("inputs.npz")), wrt, setup, model)
    first = call()
    result = {"first_result_ms": 1e3 * (time.perf_counter() - started)}
    result["error"] = worst_error(arrays(first), np.load(f"{mode}.npz"), floor)
    del first
    median_ms(call, seconds / 4, at_least=3)
    return result | {"median_ms": median_ms(call, seconds), "mib": own_mib("VmHWM")}
