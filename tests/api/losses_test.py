"""Attached losses against their formulas, and losses that a Builder adds to a model."""

import json
import pickle
import tempfile
import unittest
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

RNG = np.random.default_rng(0)
CLASSES = np.array([0.2, 1, 3])


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def scaling(*shape, last="identity"):
    """y = x w, in which w is 1."""
    net = flatgrad.Builder()
    w = net.parameter("w", np.ones(shape[-1], np.float32))
    net.output(net.apply(last, net.input("x", shape) * w), name="y")
    return net.build()


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def mean(losses, weights=1.0):
    """The weights run along the first axes."""
    weights = np.broadcast_to(np.transpose(weights), losses.shape[::-1]).T
    return (losses * weights).sum() / weights.sum()


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


X, TARGETS = normal(6, 4, 3), normal(6, 4, 3)
NUMBERS, BITS = RNG.integers(3, size=(6, 4)), (normal(6, 4, 3) > 0).astype(np.float32)
SHARES = np.exp(log_softmax(TARGETS))
ERRORS, LOGS = np.abs(X - TARGETS), log_softmax(X)
SOFT_BITS = 0.8 * BITS + 0.1
# The kind, its options and labels, the loss of each prediction, and what each counts for.
CASES = [
    ("l1", {}, TARGETS, ERRORS, 1.0),
    ("squared-error", {}, TARGETS, ERRORS**2, 1.0),
    ("squared-error", {"ignore_index": 0}, BITS, (X - BITS) ** 2, BITS),
    ("huber", {"delta": 2}, TARGETS, np.where(ERRORS < 2, ERRORS**2 / 2, 2 * ERRORS - 2), 1.0),
    ("cosine", {}, TARGETS, 1 - (unit(X) * unit(TARGETS)).sum(-1), 1.0),
    ("kl", {}, SHARES, (SHARES * (np.log(SHARES) - LOGS)).sum(-1), 1.0),
    (
        "cross-entropy",
        {"class_weights": CLASSES, "label_smoothing": 0.3},
        SHARES,
        -((0.7 * SHARES + 0.1) * CLASSES * LOGS).sum(-1),
        1.0,
    ),
    (
        "cross-entropy",
        {"class_weights": CLASSES, "label_smoothing": 0.3, "ignore_index": 1},
        NUMBERS,
        -((0.7 * np.eye(3)[NUMBERS] + 0.1) * CLASSES * LOGS).sum(-1) / CLASSES[NUMBERS],
        CLASSES[NUMBERS] * (NUMBERS != 1),
    ),
    (
        "binary-cross-entropy",
        {"class_weights": [1, 4], "label_smoothing": 0.2},
        BITS,
        np.logaddexp(0, X) - SOFT_BITS * X,
        1 + 3 * BITS,
    ),
]


def each_case():
    """Each case with no sample weights, with one for each sample, and with one for each step."""
    for kind, options, labels, losses, counts in CASES:
        for weights in (None, np.abs(normal(6)), np.abs(normal(6, 4))):
            batch, own = {"x": X, "labels": labels}, np.broadcast_to(counts, losses.shape)
            more = {}
            if weights is not None:
                weights[1] = 0
                batch["s"], more, own = weights, {"sample_weights": "s"}, (own.T * weights.T).T
            yield kind, options | more, batch, mean(losses, own)


class Attached(unittest.TestCase):
    def test_each_loss_has_its_formulas_value(self):
        for kind, options, batch, want in each_case():
            with self.subTest(kind=kind, **options):
                model = scaling(-1, -1, 3).with_loss(kind, example=batch, loss_weight=2, **options)
                assert_allclose(model.run(batch, output="loss")["loss"], 2 * want, rtol=1e-5)

    def test_parts_and_slices_of_a_batch_give_its_whole_step(self):
        for kind, options, batch, _ in each_case():
            step = scaling(-1, 4, 3).grad(batch, attach=kind, **options)["w"]
            for size, parts in ((-1, {"batch": 2, "accumulate": 3}), (4, {"batch": 6})):
                with self.subTest(kind=kind, size=size, **options):
                    trained = scaling(size, 4, 3).train(
                        batch, attach=kind, optimizer="sgd", lr=1, **parts, **options
                    )
                    assert_allclose(1 - trained.model.parameters["w"], step, atol=1e-5)

    def test_weights_on_probabilities_and_on_labels_that_are_missing(self):
        p, s = RNG.uniform(0.1, 0.9, (3, 1)).astype(np.float32), np.float32([1, 0, 3])
        model = scaling(-1, 1, last="sigmoid").with_loss("binary-cross-entropy", sample_weights="s")
        batch = {"x": np.log(p / (1 - p)), "labels": np.float32([[1], [np.nan], [0]]), "s": s}
        got = model.grad(batch, return_loss=True)
        assert_allclose(got["loss"], -(np.log(p[0, 0]) + 3 * np.log(1 - p[2, 0])) / 4, rtol=1e-5)
        self.assertTrue(np.isfinite(got["w"]).all())

    def test_several_losses_add_up_and_may_share_labels(self):
        model = scaling(-1, 3).with_loss("l1", loss_name="near", loss_weight=0.5)
        model = model.with_loss("squared-error", labels="labels", loss_name="far")
        model = model.with_loss("cross-entropy", labels="kind", loss_weight=3)
        batch = {"x": X[0], "labels": TARGETS[0], "kind": NUMBERS[0]}
        want = (
            ERRORS[0].mean() / 2
            + (ERRORS[0] ** 2).mean()
            - 3 * LOGS[0, range(4), NUMBERS[0]].mean()
        )
        assert_allclose(flatgrad.Trainer(model).step(batch), want, rtol=1e-5)

    def test_each_of_several_losses_is_reported_with_its_metric(self):
        x, kinds, s = X[:, 0], NUMBERS[:, 0], np.float32([1, 0, 2, 1, 1, 3])
        data = {"x": x, "kind": kinds, "labels": TARGETS[:, 0], "s": s}
        kind, near = mean(-LOGS[range(6), 0, kinds], s), mean(ERRORS[:, 0], s) / 2
        want = {"sort": kind, "near": near, "near.error": ERRORS[s > 0, 0].mean()}
        want |= {"sort.validation": kind, "near.validation": near}
        want["sort.accuracy"] = (x.argmax(1) == kinds)[s > 0].mean()
        for size in (-1, 4, 32):  # The last runs in a padded slice.
            model = scaling(size, 3).with_loss(
                "l1", loss_name="near", loss_weight=0.5, sample_weights="s"
            )
            model = model.with_loss(
                "cross-entropy", labels="kind", loss_name="sort", sample_weights="s"
            )
            with self.subTest(size=size), tempfile.TemporaryDirectory() as folder:
                files = {"checkpoint": Path(folder, "run"), "metrics": Path(folder, "lines")}
                for epochs in (1, 2):  # The first epoch then comes from the checkpoint.
                    run = model.train(data, validate=data, lr=0, batch=6, epochs=epochs, **files)
                line = json.loads(files["metrics"].read_text().splitlines()[0])
                for got in (run.epochs[0].metrics, run.epochs[1].metrics, line["metrics"]):
                    self.assertEqual(got.keys(), want.keys())
                    assert_allclose([got[name] for name in want], list(want.values()), rtol=1e-5)
                parts = model.train(data, lr=0, batch=2, accumulate=3).epochs[0].metrics
                assert_allclose([parts["sort"], parts["near"]], [kind, near], rtol=1e-5)
                assert_allclose(model.evaluate(data, loss="sort").accuracy, want["sort.accuracy"])

    def test_a_table_keeps_its_own_terms(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "shares.csv")
            rows = np.c_[X[:, 0], SHARES[:, 0]]
            np.savetxt(path, rows, delimiter=",", header="a,b,c,p,q,r", comments="")
            inputs = (X[:, 0] - X[:, 0].mean(0)) / X[:, 0].std(0)
            want = (SHARES[:, 0] * (np.log(SHARES[:, 0]) - log_softmax(inputs))).sum(1).mean()
            got = scaling(-1, 3).train(path, attach="kl", lr=0).epochs[0].loss
            assert_allclose(got, want, rtol=1e-4)
            with self.assertRaisesRegex(ValueError, "labels that come as an array"):
                scaling(-1, 3).train(path, attach="l1", ignore_index=0)

    def test_an_option_that_would_do_nothing_is_refused(self):
        model, batch = scaling(-1, 3), {"x": X[0], "labels": TARGETS[0]}
        stored = model.with_loss("l1")
        for words, call in {
            "There are cross-entropy, .*, cosine": lambda: model.with_loss("l3"),
            "l1 has no use for .*class_weights": lambda: model.with_loss("l1", class_weights=[1]),
            "2 numbers, but there are 3": lambda: model.with_loss(
                "cross-entropy", class_weights=[1, 2]
            ),
            "holds -1": lambda: model.with_loss("cross-entropy", class_weights=[1, -1, 1]),
            "holds nan": lambda: model.with_loss("cross-entropy", class_weights=[1, np.nan, 1]),
            "needs the option": lambda: stored.grad(batch, delta=2),
            "own loss is used": lambda: stored.train(batch, label_smoothing=0.1),
            "already has a value": lambda: stored.with_loss("huber"),
            "another name": lambda: stored.with_loss("cross-entropy", labels="labels"),
            'named "y"': lambda: model.with_loss("l1", loss_name="y"),
        }.items():
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                call()


class Own(unittest.TestCase):
    def test_operators_compute_as_numpy_does(self):
        def formula(x, n, m):
            sums = (1 - x) * 0.1 + 2 / (x**2 + 1) - abs(-x) ** 1.5 + 2.0**x
            return (m @ sums @ m.T + m) * (n / 2) + n * 0.5 - 3 * sums.sum(0) + n.mean()

        m, n = normal(2, 2), np.array([1, 4])
        for dtype, tolerance in ((np.float32, 1e-5), (np.float64, 1e-6)):
            net, x = flatgrad.Builder(), normal(2, 2).astype(dtype)
            net.output(formula(net.input("x"), net.input("n"), m), name="y")
            net.output(net["x"] * 0.1, name="tenth")
            got = net.build().run({"x": x, "n": n})
            assert_allclose(got["y"], formula(x, n, m), rtol=tolerance, atol=tolerance)
            self.assertEqual((got["y"].dtype, got["tenth"].dtype), (dtype, dtype))
            assert_array_equal(got["tenth"], x * 0.1)

    def test_values_are_still_names(self):
        net = flatgrad.Builder(scaling(-1, 3))
        t = net.input("t", [-1, 3])
        net.loss((t - "y" + "x").sum())
        self.assertEqual((t, t + ".grad", "d" + t, f"{t}s"), ("t", "t.grad", "dt", "ts"))
        self.assertIs(type(pickle.loads(pickle.dumps(t))), str)
        got = net.build().grad({"x": X[0], t: X[0]}, wrt=t)
        assert_array_equal(got[t], np.ones((4, 3)))

    def test_the_model_keeps_its_losses_and_is_itself_left_alone(self):
        line = flatgrad.load("samples/line.json")
        batch = {"x": normal(3, 2), "target": normal(3)}
        net = flatgrad.Builder(line)
        net.loss(0.5 * (net["w"] ** 2).sum())
        added = net.build().grad(batch)["w"] - line.grad(batch)["w"]
        assert_allclose(added, line.parameters["w"], atol=1e-6)
        net.input("x")
        with self.assertRaisesRegex(ValueError, '"x" is defined twice'):
            net.build()
        with self.assertRaises(TypeError):
            flatgrad.Builder("samples/line.json")

    def test_a_gradient_in_a_loss(self):
        net = flatgrad.Builder()
        x, w = net.input("x", [-1]), net.parameter("w", np.float32(2))
        curvature = net.gradient(net.gradient(w * x**3, x), x, name="curvature")  # 6 w x
        net.loss((curvature**2).sum())
        assert_allclose(net.build().grad({"x": np.float32([1, 2])})["w"], 72 * 2 * 5)

    def test_an_onnx_file_takes_back_its_trained_weights(self):
        net = flatgrad.Builder(flatgrad.load("samples/bounds.onnx"))
        spread = net.parameter(
            "spread", np.float32(1)
        )  # The loss's own, which the file need not hold.
        net.loss((net["bounds"] ** 2).mean() * spread)
        trainer, x = flatgrad.Trainer(net.build(), lr=0.1), normal(4, 1)
        trainer.step({"x": x})
        with tempfile.TemporaryDirectory() as folder:
            trainer.model().save(Path(folder, "tuned.onnx"))
            saved = flatgrad.load(Path(folder, "tuned.onnx"))
        assert_array_equal(saved.run({"x": x})["bounds"], trainer.model().run({"x": x})["bounds"])


if __name__ == "__main__":
    unittest.main()
