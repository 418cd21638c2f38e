"""Jacobians, Hessians, each sample's gradients and training mode, against plain gradients."""

import json
import unittest

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def perceptron(batch=-1, width=3, dropout=0.0):
    net = flatgrad.Builder()
    x = net.input("x", [batch, 4])
    hidden = net.apply("tanh", x @ net.parameter("w", normal(4, 5)) + net.parameter("b", normal(5)))
    if dropout:
        hidden = net.apply("dropout", hidden, ratio=dropout, training=False)
    net.output(hidden @ net.parameter("v", normal(5, width)), name="y")
    return net.build()


def transformer(batch=-1):
    """With a fixed batch, its shapes and its class token are baked, as an exporter leaves them."""
    net, rng = flatgrad.Builder(), np.random.default_rng(1)

    def weight(name, *shape):
        return net.parameter(name, rng.standard_normal(shape, np.float32) / 2)

    x = net.apply("gather", weight("table", 11, 8), net.input("ids", [batch, 4], "int64"))
    token = weight("token", 1, 1, 8)
    if batch > 0:
        token = net.apply("broadcast_to", token, shape=[batch, 1, 8])
    else:
        token = token * net.apply("ones_like", net.apply("narrow", x, axis=1, count=1))
    x = net.apply("concat", token, x, axis=1)
    x = net.apply("layer_norm", x, weight("scale", 8), weight("shift", 8))
    steps = net.apply("transpose", x, permutation=[1, 0, 2])

    def heads(name):
        cut = net.apply("reshape", steps @ weight(name, 8, 8), shape=[5, max(2 * batch, -1), 4])
        return net.apply("transpose", cut, permutation=[1, 0, 2])

    seen = net.apply("attention", heads("q"), heads("k"), heads("v"))
    seen = net.apply("reshape", seen, shape=[batch, 2 * 5 * 4])
    net.output(seen @ weight("head", 40, 3), name="y")
    return net.build().with_loss("cross-entropy")


def from_json(**graph):
    return flatgrad.load(json.dumps(graph).encode())


def by_rows(model, inputs, output, wrt):
    y = model.run(inputs, output=output)[output]
    units = np.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
    rows = np.stack([model.grad(inputs, upstream={output: u}, wrt=wrt)[wrt] for u in units])
    return rows.reshape(y.shape + rows.shape[1:])


def alone(batch):
    count = len(next(iter(batch.values())))
    return [{name: array[i : i + 1] for name, array in batch.items()} for i in range(count)]


def close(got, want):
    assert got.shape == want.shape, (got.shape, want.shape)
    assert_allclose(got, want, rtol=1e-4, atol=1e-5)


class Jacobians(unittest.TestCase):
    def test_a_linear_layer_has_its_matrix(self):
        line = flatgrad.load("samples/line.json")
        x = normal(3, 2)
        got = line.jacobian({"x": x}, wrt=["x", "w"])
        assert_array_equal(got["w"], x)
        assert_array_equal(got["x"], np.eye(3)[:, :, None] * [0.5, -1])

    def test_rows_and_columns_give_what_a_loop_does(self):
        inputs = {"x": normal(2, 4)}
        for width in (1, 3, 40):  # With many outputs, it goes by columns.
            model = perceptron(width=width)
            for wrt in (["x"], ["w", "b"]):
                for name, got in model.jacobian(inputs, wrt=wrt).items():
                    close(got, by_rows(model, inputs, "y", name))

    def test_samples_share_their_rows_only_in_a_run_where_they_do_not_meet(self):
        for width in (3, 40):
            net = flatgrad.Builder(perceptron(width=width))
            net.output(net.input("mixing", [-1, -1]) @ net["y"], name="z")
            model, x = net.build(), normal(40, 4)
            for row, column in ((0, 0), (39, 7), (7, 39), (1, 0), (5, 5)):
                inputs = {"x": x, "mixing": np.eye(40, dtype=np.float32)}
                inputs["mixing"][row, column] += 1e-20
                got = model.jacobian(inputs, output="z", wrt="x")["x"]
                own = model.jacobian({"x": x}, output="y", wrt="x", per_sample=True)["x"]
                close(got, np.einsum("ij,jcd->icjd", inputs["mixing"], own))
                assert_array_equal(got.any((1, 3)), inputs["mixing"] != 0)

    def test_a_transformer(self):
        model, inputs = transformer(), {"ids": RNG.integers(11, size=(2, 4))}
        got = model.jacobian(inputs)
        self.assertEqual(got.keys(), model.parameters.keys())
        for name in got:
            close(got[name], by_rows(model, inputs, "y", name))

    def test_several_outputs_name_their_blocks_and_integers_have_none(self):
        net = flatgrad.Builder(perceptron())
        net.output(net["y"].sum() ** 2, name="z")
        net.output(net.apply("argmax", "y", axis=1), name="label")
        model, inputs = net.build(), {"x": normal(2, 4)}
        got = model.jacobian(inputs, wrt="x")
        self.assertEqual(list(got), ["y,x", "z,x"])
        close(got["z,x"], by_rows(model, inputs, "z", "x"))
        with self.assertRaisesRegex(ValueError, "no gradient"):
            model.jacobian(inputs, output="label", wrt="x")

    def test_an_empty_batch(self):
        got = perceptron().jacobian({"x": normal(0, 4)}, wrt=["w", "x"])
        self.assertEqual([got["w"].shape, got["x"].shape], [(0, 3, 4, 5), (0, 3, 0, 4)])

    def test_rows_go_in_groups_under_a_memory_limit(self):
        net = flatgrad.Builder()
        wide = net.apply("tanh", net.input("x", [64]) @ net.parameter("w", normal(64, 4096) / 8))
        net.output(wide @ net.parameter("v", normal(4096, 100) / 64), name="y")
        model, inputs = net.build(), {"x": normal(64)}
        limit = 4 * 4096 * (64 + 100 + 90)  # All rows' hidden units would not fit.
        got = model.jacobian(inputs, wrt="x", memory_limit=limit)["x"]
        close(got, model.jacobian(inputs, wrt="x")["x"])

    def test_a_custom_op_needs_only_its_partner(self):
        net = flatgrad.Builder()
        net.output(net.apply("cube", net.input("x")) * np.ones((3, 1), np.float32), name="y")
        model = net.build().with_op("cube", lambda x: x**3, lambda x, dy: 3 * x**2 * dy)
        got = model.jacobian({"x": np.float32([1, 2])}, wrt="x")["x"]
        assert_array_equal(got, np.broadcast_to(np.diag([3, 12]), (3, 2, 2)))

    def test_a_hessian_and_its_blocks(self):
        line, x = flatgrad.load("samples/line.json"), normal(5, 2)
        got = line.hessian({"x": x, "target": normal(5)}, wrt=["w", "target"], return_loss=True)
        self.assertEqual(set(got), {"w", "target", "w,target", "target,w", "loss"})
        close(got["w"], 2 / 5 * x.T @ x)
        close(got["target"], 2 / 5 * np.eye(5))
        close(got["target,w"], -2 / 5 * x)
        close(got["w,target"], -2 / 5 * x.T)

    def test_a_hessian_has_the_products_that_hvp_gives(self):
        model = transformer()
        batch = {"ids": RNG.integers(11, size=(2, 4)), "labels": np.array([0, 2])}
        for name in ("scale", "q", "table"):
            v = normal(*model.parameters[name].shape)
            got = np.tensordot(model.hessian(batch, wrt=name)[name], v, v.ndim)
            assert_allclose(got, model.hvp(batch, {name: v})[name], rtol=1e-3, atol=1e-3)


class EachSample(unittest.TestCase):
    def expect_as_alone(self, model, batch, oracle=None, **options):
        got = model.grad(batch, per_sample=True, return_loss=True, **options)
        each = [(oracle or model).grad(one, return_loss=True, **options) for one in alone(batch)]
        self.assertEqual(got.keys(), each[0].keys())
        for name in got:
            join = np.concatenate if name in batch else np.stack
            close(got[name], join([one[name] for one in each]))

    def test_a_perceptron_with_any_count(self):
        model = perceptron().with_loss("cross-entropy", class_weights=[1, 2, 3])
        for count in (1, 7, 2):
            batch = {"x": normal(count, 4), "labels": RNG.integers(3, size=count)}
            self.expect_as_alone(model, batch, wrt=["x", "w", "b", "v"])
        none = model.grad({"x": normal(0, 4), "labels": np.zeros(0, int)}, per_sample=True)
        self.assertEqual(none["w"].shape, (0, 4, 5))

    def test_a_transformer_even_with_a_baked_batch(self):
        for count in (5, 1):
            batch = {"ids": RNG.integers(11, size=(count, 4)), "labels": np.arange(count) % 3}
            for exported_for in (-1, 1, 2, 4, 5):
                with self.subTest(count=count, exported_for=exported_for):
                    self.expect_as_alone(transformer(exported_for), batch, transformer())

    def test_a_fixed_batch_whose_samples_meet_is_refused(self):
        net = flatgrad.Builder()
        x = net.input("x", [3, 2]) * net.parameter("w", normal(2))
        net.loss(((x - x.mean(0)) ** 2).mean())
        with self.assertRaisesRegex(ValueError, "batches of exactly 3 samples"):
            net.build().grad({"x": normal(3, 2)}, per_sample=True)

    def test_a_loss_that_the_call_attaches(self):
        batch = {"x": normal(3, 4), "labels": normal(3, 3)}
        self.expect_as_alone(perceptron(), batch, attach="huber", delta=0.5)

    def test_samples_on_another_axis(self):
        net = flatgrad.Builder()
        net.loss(((net.input("x", [-1, -1]) * net.parameter("w", np.float32(2))) ** 2).sum())
        x = normal(5, 3)
        got = net.build(batch_axis="1").grad({"x": x}, wrt=["x", "w"], per_sample=True)
        close(got["w"], 4 * (x**2).sum(0))
        close(got["x"], 8 * x.T)

    def test_shapes_that_follow_from_each_samples_data(self):
        net = flatgrad.Builder()
        x = net.input("x", [-1, 4]) * net.parameter("w", normal(4))
        flat = net.apply("reshape", x, shape=[-1])
        kept = net.apply("gather", flat, net.apply("nonzero", net.apply("relu", flat)))
        net.loss((kept**2).sum())
        self.expect_as_alone(net.build(), {"x": normal(6, 4)})

    def test_loops_whose_length_is_shared_or_each_samples_own(self):
        def function(name, op, *inputs):
            ports = [{"name": "h"}, {"name": "w"}]
            nodes = [{"op": op, "inputs": list(inputs), "outputs": ["y"]}]
            return {"name": name, "inputs": ports, "nodes": nodes, "outputs": ["y"]}

        grow, small = function("grow", "multiply", "h", "w"), function("small", "less", "h", "w")
        for limit, attributes in ((np.int64(3), {}), (np.int64(99), {"cond": "small"})):
            base = from_json(functions=[grow, small], inputs=[{"name": "x"}], outputs=["x"])
            net = flatgrad.Builder(base)
            w = net.parameter("w", np.float32(2))
            y = net.apply("while", limit, "x", w, body="grow", captured=1, **attributes)
            net.loss(y**2, name="loss")
            model = net.build()
            got = model.grad({"x": np.float32([0.1, 0.6, 3])}, per_sample=True)["w"]
            trips = np.array([5, 2, 0] if attributes else [3, 3, 3])
            close(got, np.float32([0.1, 0.6, 3]) ** 2 * 2 * trips * 2.0 ** (2 * trips - 1))
            want = by_rows(model, {"x": np.float32([0.1])}, "loss", "x")
            close(model.jacobian({"x": np.float32([0.1])}, output="loss", wrt="x")["x"], want)

    def test_each_samples_jacobian_and_hessian(self):
        model = perceptron().with_loss("squared-error")
        batch = {"x": normal(6, 4), "labels": normal(6, 3)}
        got = model.jacobian(batch, wrt=["x", "w"], per_sample=True)
        close(got["w"], model.jacobian(batch, wrt="w")["w"])
        close(got["x"], np.einsum("icid->icd", model.jacobian(batch, wrt="x")["x"]))
        whole = model.hessian(batch, wrt="x")["x"]
        close(
            model.hessian(batch, wrt="x", per_sample=True)["x"], 6 * np.einsum("icid->icd", whole)
        )

    def test_mistakes_are_named(self):
        model = perceptron().with_loss("cross-entropy", loss_name="mine")
        x = normal(3, 4)
        with self.assertRaisesRegex(ValueError, '"x" has 3 samples, but "labels" has 2'):
            model.grad({"x": x, "labels": np.zeros(2, int)}, per_sample=True)
        with self.assertRaisesRegex(ValueError, 'node "mine".*label 7 at position 2'):
            model.grad({"x": x, "labels": np.array([0, 1, 7])}, per_sample=True)
        with self.assertRaisesRegex(ValueError, "labels"):
            model.grad({"x": x}, per_sample=True)
        with self.assertRaisesRegex(ValueError, "either"):
            model.grad({"x": x}, upstream={"y": normal(3, 3)}, per_sample=True)


class TrainingMode(unittest.TestCase):
    def test_dropout_draws_anew_unless_a_seed_is_given(self):
        model = perceptron(dropout=0.5).with_loss("squared-error")
        batch = {"x": normal(16, 4), "labels": normal(16, 3)}
        plain = model.grad(batch)["v"]
        assert_array_equal(model.grad(batch, training_mode=False)["v"], plain)
        draws = [each.grad(batch, training_mode=True)["v"] for each in (model, model)]
        draws.append(model.with_weights(model.parameters).grad(batch, training_mode=True)["v"])
        self.assertEqual(len({draw.tobytes() for draw in [plain, *draws]}), 4)
        seeded = model.grad(batch, training_mode=True, seed=3, return_loss=True)
        assert_array_equal(model.grad(batch, training_mode=True, seed=3)["v"], seeded["v"])
        y = model.run(batch, training_mode=True, seed=3)["y"]
        assert_allclose(((y - batch["labels"]) ** 2).mean(), seeded["loss"], rtol=1e-5)
        each = model.grad(batch, training_mode=True, seed=3, per_sample=True)
        close(each["v"].mean(0), seeded["v"])

    def test_batch_norm_uses_the_batchs_statistics(self):
        net = flatgrad.Builder()
        one, zero = np.ones(2, np.float32), np.zeros(2, np.float32)
        x, scale = net.input("x", [-1, 2]), net.parameter("scale", one)
        net.loss((net.apply("batch_norm", x, scale, zero, zero, one, epsilon=0.0) ** 2).sum())
        model, x = net.build(), 3 * normal(8, 2)
        close(model.grad({"x": x})["scale"], 2 * (x**2).sum(0))
        close(model.grad({"x": x}, training_mode=True)["scale"], np.float32([16, 16]))


if __name__ == "__main__":
    unittest.main()
