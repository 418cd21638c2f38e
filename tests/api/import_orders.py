"""Works with torch, onnx and onnxruntime in one process, after importing them in every order.

Each brings its own protobuf and ONNX descriptors. Orders that start alike share those imports: the
process forks wherever they part.
"""

import importlib
import io
import os
import sys
import traceback


def work():
    flatgrad, torch, onnx, onnxruntime = (sys.modules[name] for name in MODULES)
    torch.set_num_threads(1)
    layer, x = torch.nn.Linear(300, 200), torch.randn(500, 300, requires_grad=True)
    file = io.BytesIO()
    torch.onnx.export(layer, (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
    onnx.checker.check_model(onnx.load_from_string(file.getvalue()))
    (theirs,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.detach().numpy()})
    model, y = flatgrad.load(file.getvalue()), torch.empty(500, 200)
    model.run({"x": x}, into={"y": y})
    torch.testing.assert_close(y, torch.from_numpy(theirs))
    layer(x).sum().backward()
    torch.testing.assert_close(torch.from_dlpack(model.grad({"x": x}, wrt="x")["x"]), x.grad)


def explore(imported):
    if len(imported) == len(MODULES):
        work()
        print(*imported, flush=True)
    for name in [name for name in MODULES if name not in imported]:
        if os.fork() == 0:
            try:
                importlib.import_module(name)
                explore([*imported, name])
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.wait()[1] == 0, f"failed after importing {[*imported, name]}"


MODULES = ["flatgrad", "torch", "onnx", "onnxruntime"]
explore([])
