"""The Python module with whatever Python hands it. It runs in the root of the checkout."""

import array
import ctypes
import os
import pickle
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

    def test_spares_a_shard_of_its_weights(self) -> None:
        first, second = (self.folder / f"w-0000{number}-of-00002.npz" for number in (1, 2))
        flatgrad.save_arrays({}, first)
        flatgrad.save_arrays({"w": X[0]}, second)
        with self.assertRaisesRegex(ValueError, "also an input"):
            self.line.with_weights(first).save(first)

    def test_keeps_its_records_in_the_folder_where_it_began(self) -> None:
        (self.folder / "other").mkdir()
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(self.folder)
        self.line.train(
            {"x": X, "target": X[0]},
            checkpoint="run",
            report="page",
            on_step=lambda now: os.chdir("other"),
        )
        self.assertEqual(sorted(os.listdir(self.folder)), ["other", "page", "run"])


class FailureTest(unittest.TestCase):
    def test_an_interruption_holds_the_model_and_can_be_pickled(self) -> None:
        def interrupt(now: flatgrad.Progress) -> None:
            raise KeyboardInterrupt

        batch = {"x": X, "target": np.zeros(2, np.float32)}
        with self.assertRaises(KeyboardInterrupt) as caught:
            flatgrad.load("samples/line.json").train(
                batch, epochs=9, optimizer="sgd", lr=0.5, on_epoch=interrupt
            )
        assert_array_equal(vars(caught.exception)["unfinished"].model.parameters["w"], [5, 5.5])
        self.assertIsNone(pickle.loads(pickle.dumps(caught.exception)).unfinished)

    def test_warnings_come_before_an_error(self) -> None:
        net = flatgrad.Builder()
        best = net.apply("argmax", net.parameter("cut", X[0]), axis=0)
        scale = net.apply("multiply", net.apply("cast", best, dtype="float32"), net.input("x"))
        net.output(net.apply("reduce_sum", net.apply("multiply", scale, net.parameter("w", X[0]))))
        with self.assertWarnsRegex(UserWarning, '"cut"'), self.assertRaisesRegex(ValueError, "NaN"):
            net.build().train({"x": X * np.nan})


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
