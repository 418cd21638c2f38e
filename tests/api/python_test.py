"""The Python module. It runs in the root of the checkout."""

import ast
import gc
import json
import os
import shutil
import signal
import tempfile
import threading
import typing
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

LINE = flatgrad.load("samples/line.json")
X = np.array([[1, 2], [3, 4]], np.float32)
BATCH = {"x": X, "target": np.zeros(2, np.float32)}


def calling(op, **attributes):
    net = flatgrad.Builder()
    net.output(net.apply(op, net.input("x"), name="y", **attributes))
    return net.build()


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **_):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class ArraysTest(unittest.TestCase):
    def test_reads_every_layout(self):
        read_only = X.copy()
        read_only.flags.writeable = False
        unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 2)
        strided = np.repeat(X, 2, axis=1)[:, ::2]
        for x in [OnlyDLPack(X), read_only, unaligned, strided, X.T.copy().T, X.astype(">f4")]:
            assert_array_equal(LINE.run({"x": x})["y"], [-1.5, -2.5])
        self.assertEqual(LINE.run({"x": X[:0]})["y"].shape, (0,))

    def test_passes_every_dtype(self):
        model = calling("identity")
        for dtype in "?bhiqBHIQefd":
            for x in [np.arange(3).astype(dtype), np.dtype(dtype).type(1)]:
                y = model.run({"x": x})["y"]
                self.assertEqual((y.dtype, y.shape), (x.dtype, x.shape))
                assert_array_equal(y, x)
        halves = calling("cast", dtype="bfloat16").run({"x": X})["y"]
        assert_array_equal(calling("cast", dtype=np.float32).run({"x": halves})["y"], X)

    def test_copies_nothing(self):
        y = np.zeros(2, np.float32)
        self.assertTrue(np.shares_memory(LINE.run({"x": X}, into={"y": y})["y"], y))
        assert_array_equal(y, [-1.5, -2.5])
        # The engine can only see this overlap if it has the input's own address.
        with self.assertRaisesRegex(ValueError, "overlaps"):
            LINE.run({"x": OnlyDLPack(X)}, into={"y": X[0]})
        self.assertTrue(np.shares_memory(LINE.parameters["w"], LINE.parameters["w"]))
        self.assertFalse(LINE.parameters["w"].flags.writeable)

    def test_results_outlive_their_model(self):
        model = flatgrad.load(Path("samples/line.json").read_bytes())
        w, y = model.parameters["w"], model.run({"x": X})["y"]
        del model
        gc.collect()
        assert_array_equal([w, y], [[0.5, -1], [-1.5, -2.5]])

    def test_raises_ordinary_exceptions_and_stays_usable(self):
        stop = flatgrad.Cancellation()
        stop.cancel()
        for error, words, inputs, options in [
            (TypeError, "NoneType", {"x": None}, {}),
            (TypeError, "by name", X, {}),
            (TypeError, "", None, {}),
            (TypeError, "array of numbers", {"x": np.array(["a"])}, {}),
            (ValueError, "float64", {"x": X.astype(float)}, {}),
            (ValueError, "dtype", {"x": X.astype(np.complex64)}, {}),
            (ValueError, r"buffer is float32\[1\]", {"x": X}, {"into": {"y": np.zeros(1, "f")}}),
            (TypeError, "writable", {"x": X}, {"into": {"y": np.zeros(4, "f")[::2]}}),
            (TypeError, "writable", {"x": X}, {"into": {"y": LINE.parameters["w"]}}),
            (ValueError, 'mean "output"', {"x": X}, {"outputs": "y"}),
            (TypeError, "output", {"x": X}, {"output": object()}),
            (flatgrad.CancelledError, "cancelled", {"x": X}, {"cancel": stop}),
        ]:
            with self.subTest(words), self.assertRaisesRegex(error, words):
                LINE.run(inputs, **options)
        self.assertRaises(FileNotFoundError, flatgrad.load, "samples/absent.fg")
        self.assertRaises(NotImplementedError, calling("absent").run, {"x": X})
        assert_array_equal(LINE.run({"x": X})["y"], [-1.5, -2.5])


class ModelTest(unittest.TestCase):
    def test_takes_derivatives(self):
        self.assertEqual(LINE.inputs["x"], ("float32", (-1, 2)))
        found = LINE.grad(BATCH, wrt=("w", "target"), return_loss=True)
        assert_array_equal([found["w"], found["target"]], [[-9, -13], [1.5, 2.5]])
        self.assertEqual(found["loss"], 4.25)
        tangent = {"w": np.array([1, 0], np.float32)}
        assert_array_equal(LINE.jvp(BATCH, tangent)["y"], [1, 3])
        assert_array_equal(LINE.hvp(BATCH, tangent)["w"], [10, 14])

    def test_releases_the_gil(self):
        # The op needs the GIL in each of two calls that wait for each other.
        both = threading.Barrier(2, timeout=30)
        model = calling("meet").with_op("meet", lambda x: (both.wait(), x)[1])
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda x: model.run({"x": x})["y"], [X, -X]))
        assert_array_equal(results, [X, -X])

    def test_answers_many_threads(self):
        def right(thread):
            xs = (np.array([[call, thread]], np.float32) for call in range(10_000))
            return all(LINE.run({"x": x})["y"][0] == x[0, 0] / 2 - thread for x in xs)

        with ThreadPoolExecutor(8) as pool:
            self.assertTrue(all(pool.map(right, range(8))))

    def test_the_stubs_name_all_that_the_native_module_has(self):
        native = flatgrad._native
        stubs = ast.parse(Path(native.__file__).with_name("_native.pyi").read_text())

        def compare(tree, scope):
            defined = {node.name: node for node in tree.body if hasattr(node, "name")}
            public = {name for name in vars(scope) if name[0] != "_" or name in defined}
            self.assertEqual(set(defined), public)
            for name, node in defined.items():
                if isinstance(node, ast.ClassDef):
                    compare(node, getattr(scope, name))

        compare(stubs, native)


class CustomOpTest(unittest.TestCase):
    def test_shapes_its_output_and_takes_attributes(self):
        model = calling("row_sums", scale=2).with_op(
            "row_sums",
            lambda x, scale: scale * x.sum(1),
            lambda x, upstream, scale: np.broadcast_to(scale * upstream[:, None], x.shape),
            attributes={"scale": 1.0},
            infer=lambda x, scale: (x.dtype, x.shape[:1]),
            float64=True,
        )
        assert_array_equal(model.run({"x": X.astype(float)})["y"], [6, 14])
        assert_array_equal(model.grad({"x": X}, wrt="x")["x"], np.full((2, 2), 2))
        self.assertEqual(model.check({"x": X}).faults, [])

    def test_fails_with_its_nodes_name_and_its_traceback(self):
        with self.assertRaisesRegex(RuntimeError, r'(?s)node "y".*python_test.py.*ZeroDivision'):
            calling("f").with_op("f", lambda x: 1 // 0).run({"x": X})
        with self.assertRaisesRegex(RuntimeError, r"shape \(2,\), not \(2, 2\)"):
            calling("f").with_op("f", lambda x: x[0]).run({"x": X})


class TrainingTest(unittest.TestCase):
    def test_steps(self):
        trainer = flatgrad.Trainer(LINE, optimizer="sgd")
        self.assertEqual(trainer.step(BATCH, lr=np.float32(0.5)), 4.25)
        assert_allclose(trainer.model().parameters["w"], [5, 5.5])

    def test_stops_for_a_callback_an_exception_and_ctrl_c(self):
        trained = LINE.train(BATCH, epochs=9, on_epoch=lambda now: now.epoch < 3)
        self.assertEqual(
            (trained.stopped, [now.epoch for now in trained.epochs]), (True, [1, 2, 3])
        )
        self.assertRaises(ZeroDivisionError, LINE.train, BATCH, on_step=lambda now: 1 // 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with self.assertRaises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            LINE.train({name: x.repeat(999, 0) for name, x in BATCH.items()}, epochs=10**9, batch=1)

    def test_learns_from_a_table(self):
        net = flatgrad.Builder()
        w = net.new_parameter("w", [2, 2], "zeros")
        net.output(net.apply("matmul", net.input("x", [-1, 2]), w))
        with tempfile.TemporaryDirectory() as folder:
            table = Path(folder, "forms.csv")
            table.write_text("height,width,form\n9,1,tall\n8,2,tall\n1,7,wide\n2,9,wide\n")
            net.build().train(table, epochs=20, lr=0.1).model.save(Path(folder, "forms.fg"))
            answers = flatgrad.load(Path(folder, "forms.fg")).predict(table).answers
        self.assertEqual([answer.label for answer in answers], ["tall", "tall", "wide", "wide"])


class PrecisionTest(unittest.TestCase):
    """1 + 2^-10 is 1 in bfloat16, so each sum tells whether its operands were rounded."""

    def setUp(self):
        net = flatgrad.Builder()
        w = net.new_parameter("w", [32, 32], "ones")
        net.output(net.apply("matmul", net.input("x"), w, name="y"))
        self.model, self.batch = net.build(), {"x": np.full((32, 32), 1 + 2**-10, np.float32)}
        cpu = Path("/proc/cpuinfo").read_text()
        gains = "AuthenticAMD" in cpu and "avx512_bf16" in cpu
        self.sums = {"float32": 32 + 2**-5, "bfloat16": 32 if gains else 32 + 2**-5}

    def test_rounds_only_when_asked_and_where_it_gains(self):
        assert_array_equal(self.model.run(self.batch)["y"], self.sums["float32"])
        for precision, total in self.sums.items():
            assert_array_equal(self.model.run(self.batch, precision=precision)["y"], total)
            assert_array_equal(self.model.grad(self.batch, precision=precision)["w"], total)

    def test_trains_float32_weights(self):
        options = {"optimizer": "sgd", "lr": 2**-17, "loss": "y", "precision": "bfloat16"}
        trainer = flatgrad.Trainer(self.model, **options)
        trainer.step(self.batch)
        assert_array_equal(trainer.model().parameters["w"], 1 - self.sums["bfloat16"] * 2**-17)


class Keywords(unittest.TestCase):
    def test_their_types_name_all_that_a_call_takes(self):
        for call, *arguments in [
            (flatgrad.load, "samples/line.json"),
            (LINE.run, {}),
            (LINE.grad, {}),
            (LINE.jvp, {}, {}),
            (LINE.hvp, {}, {}),
            (LINE.check, {}),
            (LINE.train, {}),
            (LINE.predict, []),
            (LINE.with_gradients,),
            (LINE.with_loss, "squared-error"),
            (LINE.save, "never.fg"),
            (flatgrad.Trainer(LINE).__init__, LINE),
        ]:
            with self.subTest(call.__name__), self.assertRaises(ValueError) as raised:
                call(*arguments, unknown=0)
            taken = str(raised.exception).split("This call takes ")[1].rstrip(".").split(", ")
            (typed,) = typing.get_args(typing.get_type_hints(call)["options"])
            self.assertEqual(set(typing.get_type_hints(typed)), set(taken) - {"data"})


class LaterReleases(unittest.TestCase):
    def test_their_files_are_refused_with_the_way_out(self):
        for text in b'{"version": 2}', b'{"version": 2, "subgraphs": []}':
            with self.assertRaisesRegex(ValueError, "newer flatgrad"):
                flatgrad.load(text)
        with self.assertRaisesRegex(ValueError, "newer flatgrad"):
            flatgrad.load(rb'{"metadata": {"onnx.flatgrad.data": "{\"version\": 3}"}}')

    def test_a_signature_that_version_1_would_misread_has_version_2(self):
        def version_after(data, config=None):
            folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
            if config:
                (folder / "preprocessor_config.json").write_text(json.dumps(config))
            model = flatgrad.load(shutil.copy("tests/docs/data/resnet18.onnx", folder))
            model.train(data, lr=0.01).model.save(folder / "trained.json")
            metadata = json.loads((folder / "trained.json").read_text())["metadata"]
            return json.loads(metadata["onnx.flatgrad.data"])["version"]

        photos = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name in "ab":
            (photos / name).mkdir()
            shutil.copy("tests/io/fixtures/pictures/colour.jpg", photos / name)
        self.assertEqual(version_after(photos), 1)
        for change in {"resample": 3}, {"size": 12, "do_center_crop": True, "crop_size": 8}:
            self.assertEqual(version_after(photos, {"size": 8} | change), 2)


class Origins(unittest.TestCase):
    def test_a_builders_origin_reaches_findings_through_every_format(self):
        net = flatgrad.Builder()
        x = net.input("x", [2])
        net.set_origin("net.py:3", "head", "y = x.log()")
        net.output(net.apply("log", x), name="y")
        with tempfile.TemporaryDirectory() as folder:
            for name in "model.fg", "model.json", "model.onnx":
                net.build().save(f"{folder}/{name}")
                (fault,) = (
                    flatgrad.load(f"{folder}/{name}").check({"x": np.float32([1, -1])}).faults
                )
                origin = fault["source"], fault["module"], fault["code"]
                self.assertEqual(origin, ("net.py:3", "head", "y = x.log()"), name)

    def test_a_saved_file_does_not_tell_the_users_folders(self):
        for source in "/home/secret/net.py:3", "C:\\Users\\secret\\net.py:3":
            net = flatgrad.Builder()
            net.set_origin(source)
            net.output(net.apply("log", net.input("x", [2])), name="y")
            with tempfile.TemporaryDirectory() as folder:
                for name in "model.fg", "model.json", "model.onnx":
                    net.build().save(path := Path(folder, name))
                    self.assertIn(b"net.py:3", path.read_bytes())
                    self.assertNotIn(b"secret", path.read_bytes())


if __name__ == "__main__":
    unittest.main()
