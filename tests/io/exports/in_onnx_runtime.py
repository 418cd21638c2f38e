"""Runs the files that saved_onnx_test kept in a folder through onnx's checker and ONNX Runtime.

The tests need neither package, so this is run by hand; docs/testing.md has the commands.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-9}


def check(model: Path) -> None:
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options)
    arrays = np.load(model.with_suffix(".npz"))
    fed = {each.name: arrays[each.name] for each in session.get_inputs()}
    floats = [TOLERANCES.get(array.dtype.name, 0) for array in arrays.values()]
    for output, got in zip(session.get_outputs(), session.run(None, fed), strict=True):
        right = arrays[f"right:{output.name}"]
        if right.dtype.kind != "f":
            np.testing.assert_array_equal(got, right, strict=True)
            continue
        typical = np.abs(right[np.isfinite(right)], dtype=float).sum() / max(right.size, 1) + 1e-3
        np.testing.assert_allclose(got, right, max(floats), max(floats) * typical, strict=True)


def main() -> None:
    models, failed = sorted(Path(sys.argv[1]).glob("*.onnx")), 0
    for model in models:
        try:
            check(model)
        except Exception as failure:  # ONNX Runtime's errors have no common base.
            failed += 1
            print(f"{model.stem}: {' '.join(str(failure).split())[:300]}", flush=True)
    print(f"{len(models) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
