"""Explanations, against answers that are worked out by hand or in NumPy."""

import csv
import json
import shutil
import struct
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

PICTURES = Path(__file__).resolve().parents[1] / "io/fixtures/pictures"


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def model_of(formula, shape, dtype="float32"):
    net = flatgrad.Builder()
    net.output(formula(net, net.input("x", shape, dtype)), name="y")
    return net.build()


class Folder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error")


class Arrays(Folder):
    w1, b1, w2 = noise(1, 5, 16), noise(2, 16), noise(3, 16, 3)
    x = noise(4, 7, 5)

    def network(self, batch=-1):
        def formula(net, x):
            hidden = net.apply("relu", x @ self.w1 + self.b1)
            return net.apply("reshape", hidden, shape=[batch, 16]) @ self.w2

        return model_of(formula, [batch, 5])

    def scores(self, x):
        return np.maximum(x @ self.w1 + self.b1, 0) @ self.w2

    def slopes(self, x, classes):
        return ((x @ self.w1 + self.b1 > 0) * self.w2.T[classes]) @ self.w1.T

    def test_saliency_is_the_size_of_the_predicted_scores_gradient(self):
        classes = self.scores(self.x).argmax(1)
        for batch in -1, 1, 4:
            found = self.network(batch).explain({"x": self.x}, method="saliency")
            assert_array_equal([sample.target_class for sample in found.samples], classes)
            assert_allclose(found.maps["x"], abs(self.slopes(self.x, classes)), 1e-4, 1e-6)

    def test_a_fixed_batch_explains_a_lone_sample(self):
        found = self.network(4).explain({"x": self.x[:1]}, method="saliency", target_class=0)
        assert_allclose(found.maps["x"], abs(self.slopes(self.x[:1], [0])), 1e-4, 1e-6)

    def test_integrated_gradients_are_the_integral_from_any_baseline(self):
        shares = (np.arange(20_000) + 0.5)[:, None, None] / 20_000
        for start in np.float32(0.5), noise(5, 1, 5), noise(6, 7, 5):
            options = {"baseline": {"x": np.asarray(start)}, "tolerance": 1e-4}
            found = self.network(1).explain({"x": self.x}, target_class=2, **options)
            way = self.x - start
            want = self.slopes(start + shares * way, [2] * 7).mean(0) * way
            assert_allclose(found.maps["x"], want, 0, 2e-3 * abs(want).max())

    def test_they_add_up_within_one_percent_for_every_sample(self):
        x = noise(7, 1500, 5)
        found = self.network().explain({"x": x}, target_class=1)
        change = self.scores(x)[:, 1] - self.scores(0 * x)[:, 1]
        assert_allclose(found.maps["x"].sum(1), change, 0.01, 1e-5)
        assert_allclose([s.score - s.baseline_score for s in found.samples], change, 1e-4, 1e-5)

    def test_steps_go_where_the_score_is_steep(self):
        steep = model_of(lambda net, x: net.apply("tanh", (x - 0.3) * 1e4), [-1, 1])
        found = steep.explain({"x": np.float32([[1]])})
        assert_allclose(found.maps["x"], 2, 0.01)
        self.assertLess(found.samples[0].steps, 100)

    def test_an_infinite_slope_at_the_baseline_is_stepped_around(self):
        root = model_of(lambda net, x: net.apply("sqrt", x), [-1, 1])
        assert_allclose(root.explain({"x": np.float32([[4]])}).maps["x"], 2, 0.01)

    def test_a_jump_is_told(self):
        jumping = model_of(lambda net, x: x + net.apply("floor", x), [-1, 1])
        with self.assertWarnsRegex(UserWarning, "1 sample do not add up"):
            jumping.explain({"x": np.float32([[0.5], [1.5]])})

    def test_samples_may_lie_on_another_axis_or_on_none(self):
        net = flatgrad.Builder()
        net.output((net.input("x", [5, -1]) ** 2).sum(0), name="y")
        found = net.build(batch_axis="1").explain({"x": self.x.T})
        assert_allclose(found.maps["x"], self.x.T**2, 1e-4, 1e-6)
        net = flatgrad.Builder()
        net.output((net.input("x", [5]) ** 2).sum(), name="y")
        found = net.build(batch_axis="none").explain({"x": self.x[0]})
        assert_allclose(found.maps["x"], self.x[0] ** 2, 1e-4, 1e-6)

    def test_a_bad_request_is_named(self):
        model, inputs = self.network(), {"x": self.x}
        for options, words in [
            ({"target_class": 3}, "from 0 to 2"),
            ({"method": "gradcam"}, "needs a convolution"),
            ({"baseline": {"x": noise(1, 2, 5)}}, "must fit one sample"),
            ({"baseline": {"z": self.x}}, "baseline is given for"),
            ({"method": "saliency", "baseline": inputs}, "is for integrated"),
            ({"save": self.folder / "map.png"}, "no input holds pictures"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                model.explain(inputs, **options)
        logarithm = model_of(lambda net, x: net.apply("log", x), [-1, 1])
        with self.assertRaisesRegex(ValueError, "not finite at the baseline"):
            logarithm.explain({"x": np.float32([[2]])})


class Pictures(Folder):
    first, second, head = noise(1, 4, 3, 3, 3), noise(2, 6, 4, 3, 3), noise(3, 6, 5)

    def network(self):
        def formula(net, x):
            net.set_origin(module="stem.conv")
            early = net.apply("conv", x, self.first, strides=[2], name="early")
            net.set_origin(module="block")
            late = net.apply("relu", net.apply("conv", early, self.second), name="late")
            net.set_origin()
            return net.apply("tanh", late.mean([2, 3]) * 0.1) @ self.head

        return model_of(formula, [1, 3, 17, 21])

    def test_gradcam_weighs_the_last_grid_by_its_mean_gradient(self):
        model, x = self.network(), noise(4, 3, 3, 17, 21)
        found = model.explain({"x": x}, method="gradcam", target_class=4)
        (maps,) = found.maps.values()
        for sample, got in zip(x, maps, strict=True):
            late = model.run({"x": sample[None]}, output="late")["late"][0]
            slopes = self.head[:, 4] * 0.1 / np.cosh(0.1 * late.mean((1, 2))) ** 2 / late[0].size
            assert_allclose(got, np.maximum(np.tensordot(slopes, late, 1), 0), 1e-4, 1e-7)

    def test_a_layer_may_be_named_by_its_module(self):
        found = self.network().explain({"x": noise(4, 1, 3, 17, 21)}, layer="stem")
        self.assertEqual({k: v.shape for k, v in found.maps.items()}, {"early": (1, 8, 10)})

    def test_files_get_gradcam_and_one_picture_of_them_all(self):
        files = [shutil.copy(PICTURES / name, self.folder) for name in ("colour.png", "grey.jpg")]
        found = self.network().explain(files, scaling="unit", save=self.folder / "maps.png")
        self.assertEqual(found.method, "gradcam")
        self.assertEqual([sample.file for sample in found.samples], files)
        saved = (self.folder / "maps.png").read_bytes()
        self.assertEqual(struct.unpack(">II", saved[16:24]), (2 * 21 * 11 + 4, 17 * 11))


class Tables(Folder):
    def table(self, label):
        sizes, towns = noise(1, 90), np.array(["Bath", "Hull", "York"] * 30)
        labels = label(sizes, towns)
        rows = zip(range(100, 190), sizes, noise(2, 90), towns, labels, strict=True)
        with (self.folder / "table.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "size", "=noise", "town", "price"), *rows])
        return self.folder / "table.csv", labels

    def test_columns_add_up_in_the_labels_units(self):
        path, prices = self.table(lambda size, town: 500.5 + 100 * size + 40 * (town == "York"))
        model = flatgrad.train(path, layers=0, l2=0, epochs=300, lr=0.02).model
        found = model.explain(path, save=self.folder / "why.csv", top=3)
        self.assertEqual(found.columns, ["size", "=noise", "town"])
        self.assertEqual((found.samples[5].ids, found.samples[5].label), (["105"], "price"))
        assert_allclose([sample.score for sample in found.samples], prices, 0.01)
        sizes = noise(1, 90)
        assert_allclose(found.weights[:, 0], 100 * (sizes - sizes.mean()), 0, 2)
        assert_allclose(found.weights[2, 2] - found.weights[0, 2], 40, 0, 2)
        with (self.folder / "why.csv").open() as file:
            rows = list(csv.DictReader(file))
        ranked = [name.replace("=", "'=") for name, _ in found.ranked(0)]
        self.assertEqual([row["part"] for row in rows[:3]], ranked)

    def test_either_of_two_classes_is_explained_by_name(self):
        path, labels = self.table(lambda size, _: np.where(size > 0, "dear", "cheap"))
        model = flatgrad.train(path, l2=0, epochs=60).model
        answers = model.predict(path).answers
        found = model.explain(path)
        self.assertEqual([s.label for s in found.samples], [answer.label for answer in answers])
        dear, cheap = (model.explain(path, target_class=name) for name in ("dear", "cheap"))
        self.assertEqual(abs(dear.weights).mean(0).argmax(), 0)
        self.assertGreater(dear.weights[labels == "dear", 0].mean(), 0)
        self.assertLess(cheap.weights[labels == "dear", 0].mean(), 0)


class Texts(Folder):
    words = ("<unk>", "<s>", "<pad>", "good", "bad", "film")
    table, head = noise(1, 6, 4), noise(2, 4, 2)

    def model(self):
        """It scores the sum of its tokens' embeddings, so each token's share is plain."""
        vocabulary = {word: place for place, word in enumerate(self.words)}
        tokenizer = {
            "added_tokens": [
                {"id": n, "content": self.words[n], "special": True} for n in range(3)
            ],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        }
        (self.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        net = flatgrad.Builder()
        ids, mask = (net.input(name, [-1, -1], "int64") for name in ("input_ids", "attention_mask"))
        counts = net.apply("expand_dims", net.apply("cast", mask, dtype="float32"), axes=[-1])
        embedded = net.apply("gather", net.parameter("table", self.table), ids)
        net.output((embedded * counts).sum(1) @ self.head, name="scores")
        net.build().save(self.folder / "model.fg")
        return flatgrad.load(self.folder / "model.fg")

    def test_tokens_are_explained_at_their_embeddings(self):
        found = self.model().explain(["<s> good film", "bad " * 40], target_class=1)
        shares = self.table @ self.head[:, 1]
        self.assertEqual(found.samples[0].tokens, ["<s>", "good", "film"])
        assert_allclose(found.weights[0, :3], [0, shares[3], shares[5]], 1e-5)
        assert_allclose(found.weights[1], [shares[4]] * 40, 1e-5)

    def test_a_baseline_of_tokens_is_looked_up_too(self):
        ids = np.array([[3, 4, 5]])
        found = self.model().explain(
            {"input_ids": ids}, baseline={"input_ids": np.array(2)}, target_class=0
        )
        shares = self.table @ self.head[:, 0]
        assert_allclose(found.maps["input_ids"], shares[ids] - shares[2], 1e-5)

    def test_a_tokens_saliency_is_the_norm_of_its_gradient(self):
        found = self.model().explain(["good bad"], method="saliency", target_class=0)
        assert_allclose(found.weights, [[np.linalg.norm(self.head[:, 0])] * 2], 1e-5)


if __name__ == "__main__":
    unittest.main()
