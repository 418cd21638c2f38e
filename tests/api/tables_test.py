"""Tables from Python. Those tests that need pandas run where it is installed."""

import importlib.util
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

QUICK = {"l2": 0, "epochs": 30}


class Folder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "table.csv")


class Files(Folder):
    def test_a_table_gets_a_model_answers_and_scores(self):
        sizes = np.arange(40) % 9
        prices = 100.5 + 30 * sizes
        rows = (f"{row:03},{sizes[row]},{prices[row]}\n" for row in range(40))
        self.path.write_text("id,size,price\n" + "".join(rows))
        model = flatgrad.train(self.path, **QUICK).model
        answers = model.predict(self.path).answers
        self.assertEqual(answers[7].ids, {"id": "007"})
        misses = np.array([answer.numbers[0] for answer in answers]) - prices
        card = model.evaluate(self.path)
        want = abs(misses).mean(), np.sqrt((misses**2).mean()), abs(misses).max()
        assert_allclose(card.errors["price"][:3], want, 1e-3)
        assert_allclose(card.errors["price"].r2, 1 - (misses**2).mean() / prices.var(), 1e-5)
        self.assertGreater(card.errors["price"].r2, 0.95)
        self.assertEqual((card.samples, card.accuracy, card.confusion), (40, None, None))
        self.assertIn("price", str(card))

    def test_arrays_are_scored_with_an_attached_loss(self):
        net = flatgrad.Builder()
        net.output(net.apply("identity", net.input("x", [-1, 2])))
        data = {"x": np.float32([[3, 2], [3, 2], [2, 3]]), "labels": np.array([0, 1, 1])}
        card = net.build().evaluate(data, attach="cross-entropy")
        assert_array_equal(card.confusion, [[1, 0], [1, 1]])
        assert_allclose((card.accuracy, card.loss), (2 / 3, np.log(1 + np.e) - 2 / 3), 1e-6)

    def test_only_the_first_calls_compile(self):
        compiled = []

        def infer(x):
            compiled.append(x)
            return x

        net = flatgrad.Builder()
        net.output(net.apply("twice", net.input("x", [-1, 2])), name="y")
        model = net.build().with_op("twice", lambda x: 2 * x, lambda x, dy: 2 * dy, infer=infer)
        for first in True, False, False:
            x = np.random.default_rng(len(compiled)).normal(size=(3, 2)).astype(np.float32)
            np.savetxt(self.path, x, delimiter=",", header="a,b", comments="")
            compiled.clear()
            assert_array_equal(model.predict(self.path).outputs["y"], 2 * x)
            assert_array_equal(model.run({}, input=self.path)["y"], 2 * x)
            card = model.evaluate({"x": x, "labels": x}, attach="squared-error")
            assert_allclose(card.loss, (x**2).mean(), 1e-5)
            found = model.explain({"x": x}, method="saliency")
            assert_array_equal(found.maps["x"], 2 * np.eye(2)[x.argmax(1)])
            self.assertEqual(bool(compiled), first)

    def test_no_call_gets_the_answer_to_an_earlier_one(self):
        net = flatgrad.Builder()
        net.output(net.input("x", [-1, 2]) * net.input("factor", []), name="y")
        model = net.build()
        x, factor = np.float32([[3, 2], [1, 5], [2, 3]]), np.zeros((), np.float32)
        for factor[...], delta in (2, 1), (3, 1), (3, 4), (2, 1):
            data = {"x": x, "factor": factor, "labels": x}
            misses = x * (factor - 1)
            want = np.where(misses < delta, misses**2 / 2, delta * (misses - delta / 2)).mean()
            assert_allclose(model.evaluate(data, attach="huber", delta=delta).loss, want, 1e-6)
            for method, weights in ("saliency", factor), ("integrated-gradients", factor * x):
                found = model.explain({"x": x, "factor": factor}, method=method, target_class=1)
                assert_allclose(found.maps["x"], weights * np.float32([[0, 1]] * 3), 1e-5)


@unittest.skipUnless(importlib.util.find_spec("pandas"), "it needs pandas")
class Frames(Folder):
    def setUp(self):
        super().setUp()
        self.pd = pd = importlib.import_module("pandas")
        random, rows = np.random.default_rng(0), 80
        days = pd.to_timedelta(random.integers(900, size=rows), "D")
        frame = pd.DataFrame(
            {
                "size": random.normal(size=rows),
                "rooms": pd.array(random.integers(5, size=rows), "Int64"),
                "town": pd.Categorical(random.choice(["York", "Bath", "Málaga"], rows)),
                "street": random.choice(["High", "Low"], rows),
                "new": pd.array(random.random(rows) < 0.5, "boolean"),
                "seen": pd.Timestamp("2020-01-01", tz="Europe/Paris") + days,
            }
        )
        grades = (frame["size"] > 0).astype(int) + 1
        frame = frame.mask(random.random(frame.shape) < 0.1).assign(grade=grades)
        frame.insert(0, "id", 2**60 + random.permutation(rows))
        self.frame = frame.set_axis(random.permutation(rows) // 2)

    def test_a_frame_trains_as_its_csv_file_does(self):
        self.frame.to_csv(self.path, index=False)
        ours = flatgrad.train(self.frame, validate=self.frame, **QUICK)
        theirs = flatgrad.train(self.path, validate=self.path, **QUICK)
        self.assertEqual(ours.epochs[-1].validation_loss, theirs.epochs[-1].validation_loss)
        for name, weights in theirs.model.parameters.items():
            assert_array_equal(ours.model.parameters[name], weights)

    def test_answers_line_up_with_the_frame(self):
        model = flatgrad.train(self.frame, **QUICK).model
        found = model.predict(self.frame.drop(columns="grade"))
        answers = found.to_frame()
        self.assertEqual(list(answers), ["id", "grade", "probability"])
        self.pd.testing.assert_series_equal(answers["id"], self.frame["id"])
        self.assertEqual(found.answers[0].ids, {"id": str(self.frame["id"].iloc[0])})
        accuracy = (answers["grade"] == self.frame["grade"]).mean()
        self.assertGreater(accuracy, 0.9)
        self.assertEqual(model.evaluate(self.frame).accuracy, accuracy)

    def test_each_row_gets_an_answer_and_a_new_word_a_warning(self):
        model = flatgrad.train(self.frame, **QUICK).model
        rows = self.pd.DataFrame({name: [None, None] for name in self.frame}).assign(
            town=["Hull", None]
        )
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            first, second = model.predict(rows).answers
        self.assertEqual(first, second)
        self.assertIn('row 1, column 4 ("town") holds "Hull"', str(heard[0].message))
        with self.assertRaisesRegex(ValueError, 'row 1.*"inf"'):
            model.predict(self.frame.assign(size=np.inf))


if __name__ == "__main__":
    unittest.main()
