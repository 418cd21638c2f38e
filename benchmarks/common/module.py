"""The Python module of this checkout, which importing this builds."""

import importlib
import sys

from benchmarks.common.harness import BUILD, run

run("cmake --build", BUILD, "--target _native")
sys.path.append(str(BUILD / "bindings/python"))
flatgrad = importlib.import_module("flatgrad")
