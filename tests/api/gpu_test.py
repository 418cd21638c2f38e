"""The option `device`, and arrays on a GPU, through Python and the command's own code."""

import ctypes
import os
import tempfile
import unittest
from pathlib import Path

import numpy as np

import flatgrad

RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 5), np.float32)
LABELS = RNG.integers(3, size=24)


def why_no_gpu():
    try:
        flatgrad.copy_array(X, "cuda")
    except (RuntimeError, NotImplementedError) as error:
        if "FLATGRAD_TESTS_NEED_GPU" in os.environ:
            raise
        return str(error)
    return None


MISSING = why_no_gpu()


def classifier():
    builder = flatgrad.Builder()
    x = builder.input("x", [-1, 5], "float32")
    weights = builder.parameter("w", np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3))
    logits = builder.apply("matmul", x, weights, name="logits")
    labels = builder.input("labels", [-1], "int64")
    losses = builder.apply("softmax_cross_entropy", logits, labels, name="losses")
    builder.output(logits)
    builder.loss(builder.apply("reduce_mean", losses, name="loss"))
    return builder.build()


def address_of(array):
    """The first field of the DLTensor in an unversioned capsule."""
    capsule = array.__dlpack__()
    find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_void_p.from_address(find(capsule, b"dltensor")).value


class SlowProducer:
    """Another library's array, which a stream of its own has yet to fill with ones."""

    def __init__(self, shape):
        self.array = flatgrad.copy_array(np.zeros(shape, np.float32), "cuda")
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.stream, self.event, context = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)
        self.call("cuEventCreate", ctypes.byref(self.event), 2)
        start, count = ctypes.c_void_p(address_of(self.array)), ctypes.c_size_t(int(np.prod(shape)))
        self.call("cuMemsetD32Async", start, 0x3F800000, count, self.stream)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream):
        self.call("cuEventRecord", self.event, self.stream)
        self.call("cuStreamWaitEvent", ctypes.c_void_p(stream), self.event, 0)
        return self.array.__dlpack__()


class WithoutAGpu(unittest.TestCase):
    def test_a_device_that_is_no_device_is_refused(self):
        with self.assertRaisesRegex(ValueError, "cpu, cuda, or cuda:N"):
            classifier().run({"x": X}, device="gpu")

    def test_a_missing_gpu_is_an_error_and_not_the_cpu(self):
        with self.assertRaisesRegex((RuntimeError, NotImplementedError), "Install|no GPU number"):
            classifier().run({"x": X}, device="cuda:99")


@unittest.skipIf(MISSING, MISSING)
class OnAGpu(unittest.TestCase):
    def test_results_come_where_the_inputs_were(self):
        model = classifier()
        want = model.grad({"x": X, "labels": LABELS})["w"]
        from_host = model.grad({"x": X, "labels": LABELS}, device="cuda")["w"]
        there = model.grad({"x": flatgrad.copy_array(X, "cuda"), "labels": LABELS})["w"]
        self.assertIsInstance(from_host, np.ndarray)
        self.assertEqual((there.shape, there.dtype, there.device), ((5, 3), "float32", "cuda:0"))
        np.testing.assert_allclose(from_host, want, atol=1e-6)
        np.testing.assert_array_equal(np.asarray(there), from_host)

    def test_a_buffer_on_the_gpu_is_written_in_place_by_either_device(self):
        model = classifier()
        for device in ("cuda", "cpu"):
            buffer = flatgrad.copy_array(np.zeros((24, 3), np.float32), "cuda")
            result = model.run({"x": X}, into={"logits": buffer}, device=device)["logits"]
            self.assertEqual(address_of(result), address_of(buffer))
            np.testing.assert_allclose(np.asarray(buffer), model.run({"x": X})["logits"], atol=1e-5)

    def test_another_librarys_array_is_read_after_its_stream_has_written_it(self):
        model = classifier()
        want = model.run({"x": np.ones_like(X)})["logits"]
        producer = SlowProducer(X.shape)
        np.testing.assert_allclose(
            np.asarray(model.run({"x": producer})["logits"]), want, atol=1e-5
        )
        # A bare capsule has met no stream of ours.
        capsule = SlowProducer(X.shape).array.__dlpack__()
        np.testing.assert_allclose(np.asarray(model.run({"x": capsule})["logits"]), want, atol=1e-5)

    def test_training_follows_the_cpu_and_a_checkpoint_moves_between_them(self):
        data = {"x": X, "labels": LABELS}
        options = {"batch": 5, "accumulate": 2, "optimizer": "adam", "lr": 0.1}
        want = classifier().train(data, epochs=3, **options).model.run({"x": X})["logits"]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "checkpoint.fg"
            for epochs, device in enumerate(["cuda", "cpu", "cuda"], 1):
                kept = {"checkpoint": path, "device": device}
                model = classifier().train(data, epochs=epochs, **kept, **options).model
        np.testing.assert_allclose(model.run({"x": X}, device="cuda")["logits"], want, atol=1e-4)

    def test_a_bad_label_is_named_and_the_trainer_goes_on(self):
        trainer, twin = (flatgrad.Trainer(classifier(), device=name) for name in ("cuda", "cpu"))
        with self.assertRaisesRegex(ValueError, 'node "losses".*label 7 at position 0'):
            trainer.step({"x": X, "labels": LABELS * 0 + 7})
        for _ in range(4):
            batch = {"x": X, "labels": LABELS}
            self.assertAlmostEqual(trainer.step(batch), twin.step(batch), places=5)

    def test_the_debugger_finds_the_gpus_kernels_sound(self):
        self.assertEqual(
            list(classifier().check({"x": X, "labels": LABELS}, device="cuda").faults), []
        )


if __name__ == "__main__":
    unittest.main()
