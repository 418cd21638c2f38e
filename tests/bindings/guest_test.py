"""The Python module with whatever Python hands it. It runs in the root of the checkout."""

import array
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import flatgrad

X = np.array([[1, 2], [3, 4]], np.float32)


def applying(op: str, **attributes: str) -> flatgrad.Model:
    net = flatgrad.Builder()
    net.output(net.apply(op, net.input("x"), name="y", **attributes))
    return net.build()


class ArraysTest(unittest.TestCase):
    def test_reads_and_fills_buffers(self) -> None:
        for buffer in [(ctypes.c_float * 2)(1, 2), array.array("f", [1, 2])]:
            assert_array_equal(applying("neg").run({"x": buffer})["y"], [-1, -2])
            applying("neg").run({"x": X[1]}, into={"y": buffer})
            self.assertEqual(list(buffer), [-3, -4])

    def test_never_fills_a_copy(self) -> None:
        for buffer in [[0.0, 0.0], bytes(8), np.zeros(4, np.float32)[::2], np.zeros(2, ">f4")]:
            with self.assertRaises(TypeError):
                applying("neg").run({"x": X[0]}, into={"y": buffer})

    def test_refuses_only_masks_that_hide_something(self) -> None:
        assert_array_equal(applying("neg").run({"x": np.ma.masked_less(X, 0)})["y"], -X)
        with self.assertRaisesRegex(ValueError, '"x" has masked'):
            applying("neg").run({"x": np.ma.masked_less(X, 2)})

    def test_takes_its_own_bfloat16_back(self) -> None:
        narrow = applying("cast", dtype="bfloat16").run({"x": X})["y"]
        assert_array_equal(applying("cast", dtype="float32").run({"x": narrow})["y"], X)


class FilesTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.line = flatgrad.load("samples/line.json")

    def test_takes_names_that_are_not_utf8(self) -> None:
        stem = str(self.folder / os.fsdecode(b"caf\xe9"))
        self.line.save(stem + ".fg")
        flatgrad.save_arrays({"x": X, "target": X[0]}, stem + ".npz")
        flatgrad.load(stem + ".fg").train(stem + ".npz", metrics=stem + ".log")
        names = sorted(os.listdir(os.fsencode(self.folder)))
        self.assertEqual(names, [b"caf\xe9.fg", b"caf\xe9.log", b"caf\xe9.npz"])
        with self.assertRaisesRegex(ValueError, "zero byte"):
            self.line.save(self.folder / "cut\0.fg")

    def test_keeps_its_answers_and_spares_its_file(self) -> None:
        path = self.folder / "line.fg"
        self.line.save(path)
        model = flatgrad.load(path)
        with self.assertRaisesRegex(ValueError, "also an input"):
            model.check({"x": X, "target": X[0]}, report=path)
        path.write_bytes(b"")
        assert_array_equal(model.run({"x": X})["y"], [-1.5, -2.5])

    def test_spares_its_file_of_weights_unless_it_saves_them(self) -> None:
        path = self.folder / "weights.npz"
        flatgrad.save_arrays({"w": X[0]}, path)
        model = self.line.with_weights(path)
        with self.assertRaisesRegex(ValueError, "also an input"):
            model.train({"x": X, "target": X[0]}, metrics=path)
        model.with_weights({"w": X[1]}).save(path)
        assert_array_equal(flatgrad.load_arrays(path)["w"], X[1])


class ProcessTest(unittest.TestCase):
    def test_warns_at_the_callers_line(self) -> None:
        net = flatgrad.Builder()
        best = net.apply("cast", net.apply("argmax", net.input("x"), axis=0), dtype="float32")
        net.output(net.apply("multiply", best, net.input("scale")))
        with self.assertWarnsRegex(UserWarning, '"x"') as caught:
            net.build().grad({"x": X, "scale": X[0]}, wrt=["x", "scale"])
        self.assertEqual(caught.filename, __file__)

    def test_exits_while_daemons_run_and_call_back(self) -> None:
        program = """
import flatgrad, numpy, threading, time
def serve(op):
    net = flatgrad.Builder()
    net.output(net.apply(op, net.input("x"), name="y"))
    model = net.build().with_op("slow", lambda x: time.sleep(0.001) or x)
    while True:
        model.run({"x": numpy.ones((300, 600), "f4").T})
for op in ["exp", "slow"]:
    threading.Thread(target=serve, args=[op], daemon=True).start()
time.sleep(0.1)
"""
        for _ in range(3):
            subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


if __name__ == "__main__":
    unittest.main()
