"""A loop of one's own and any batch, held against NumPy. It runs in the root of the checkout."""

import contextlib
import copy
import inspect
import io
import pickle
import tempfile
import unittest
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

START = {"w": np.array([0.5, -1, 2]), "b": np.array([0.25])}


def linear(batch=-1, loss="reduce_mean", dtype="float64", noisy=False):
    """The loss is of (x w + b - y)^2, over sequences of any length."""
    net = flatgrad.Builder()
    x, y = net.input("x", [batch, -1, 3], dtype), net.input("y", [batch, -1], dtype)
    w, b = (net.parameter(name, values.astype(dtype)) for name, values in START.items())
    if noisy:
        ones = np.ones(3, dtype)
        statistics = net.constant("mean", 0 * ones), net.constant("variance", ones)
        x = net.apply("batch_norm", x, net.parameter("scale", ones), "", *statistics, axis=2)
        x = net.apply("dropout", x, ratio=0.25)
    guess = net.apply("add", net.apply("matmul", x, w), b, name="guess")
    net.output(guess)
    if loss:
        net.loss(net.apply(loss, net.apply("squaredsubtract", guess, y)))
    return net.build()


def batches(count, seed=0):
    random = np.random.default_rng(seed)
    shapes = random.integers([2, 1], [6, 7], (count, 2))
    return [{"x": random.normal(size=(*s, 3)), "y": random.normal(size=s)} for s in shapes]


def gradients(weights, *some, mean=True):
    """Of the batches as one, and the loss."""
    x = np.concatenate([batch["x"].reshape(-1, 3) for batch in some])
    miss = x @ weights["w"] + weights["b"] - np.concatenate([batch["y"].ravel() for batch in some])
    scale = 1 / len(miss) if mean else 1
    return {
        "w": 2 * scale * miss @ x,
        "b": 2 * scale * miss.sum(keepdims=True),
    }, scale * miss @ miss


def descend(steps, rate=0.05, mean=True):
    weights = dict(START)
    for some in steps:
        slopes, _ = gradients(weights, *some, mean=mean)
        weights = {name: w - rate * slopes[name] for name, w in weights.items()}
    return weights


class AdamW:
    def __init__(self, rates, decays):
        self.weights, self.rates, self.decays = dict(START), rates, decays
        self.state = dict.fromkeys(START, (0, 0, 0))

    def step(self, slopes, factor=1):
        for name, g in slopes.items():
            count, mean, square = self.state[name]
            count, mean, square = count + 1, 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
            self.state[name] = count, mean, square
            move = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
            w = self.weights[name]
            self.weights[name] = w - factor * self.rates[name] * (move + self.decays[name] * w)


def stepped(trainer, data):
    for batch in data:
        trainer.step(batch)
    return trainer


SGD = {"optimizer": "sgd", "lr": 0.05}


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def assert_near(self, model, weights):
        for name, want in weights.items():
            assert_allclose(model.parameters[name], want, 1e-9, 1e-12, err_msg=name)

    def assert_same(self, model, other):
        self.assertEqual(model.parameters.keys(), other.parameters.keys())
        for name, want in other.parameters.items():
            assert_array_equal(model.parameters[name], want, name)


class AnyBatch(Case):
    def test_lengths_may_change_even_if_the_batch_is_fixed(self):
        data = batches(12)
        for fixed in -1, 1, 4:
            with self.subTest(fixed):
                trainer = stepped(flatgrad.Trainer(linear(fixed), **SGD), data)
                self.assert_near(trainer.model(), descend([batch] for batch in data))

    def test_time_major_sequences(self):
        model = flatgrad.load(linear().to_bytes(), batch_axis=["x=1", "y=1"])
        data = batches(6)
        trained = model.train(data, **SGD)
        self.assert_near(trained.model, descend([batch] for batch in data))
        self.assertEqual(trained.epochs[0].samples, sum(batch["y"].shape[1] for batch in data))

    def network(self, edges=(2, -1)):
        """Each edge guesses its label from the difference of its ends."""
        net = flatgrad.Builder()
        nodes = net.input("nodes", [-1, 3], "float64")
        ends = net.apply("gather", nodes, net.input("edges", edges, "int64"))
        signs = net.constant("signs", np.array([1.0, -1]).reshape(2, 1, 1))
        x = net.apply("reduce_sum", net.apply("multiply", ends, signs), axes=[0])
        w, b = (net.parameter(*named) for named in START.items())
        guess = net.apply("add", net.apply("matmul", x, w), b)
        miss = net.apply("squaredsubtract", guess, net.input("y", [-1], "float64"))
        net.loss(net.apply("reduce_mean", miss))
        return net.build()

    def graph(self, nodes, edges):
        random = np.random.default_rng(nodes)
        x, ends = random.normal(size=(nodes, 3)), random.integers(nodes, size=(2, edges))
        y = random.normal(size=edges)
        return {"nodes": x, "edges": ends, "y": y}, {"x": x[ends[0]] - x[ends[1]], "y": y}

    def test_the_edges_of_a_graph_network(self):
        data, plain = zip(*(self.graph(*sizes) for sizes in [(5, 9), (2, 2), (7, 1)]), strict=True)
        trainer = stepped(flatgrad.Trainer(self.network(), **SGD), data)
        self.assert_near(trainer.model(), descend([batch] for batch in plain))

    def test_arrays_that_cannot_be_cut_are_one_batch(self):
        data, plain = self.graph(40, 90)
        with self.assertWarnsRegex(UserWarning, "only as a whole"):
            trained = self.network().train(data, epochs=3, validate=data, **SGD)
        self.assert_near(trained.model, weights := descend([[plain]] * 3))
        assert_allclose(trained.epochs[-1].validation_loss, gradients(weights, plain)[1])
        stated = flatgrad.load(self.network().to_bytes(), batch_axis="none")
        self.assert_same(stated.train(data, epochs=3, **SGD).model, trained.model)
        self.assertRaisesRegex(ValueError, "cannot be cut", stated.train, data, batch=8)

    def test_numbers_of_rows_are_not_shuffled(self):
        net = flatgrad.Builder()
        nodes = net.input("nodes", [-1, 3], "float64")
        x = net.apply("gather", nodes, net.input("parents", [-1], "int64"))
        w, b = (net.parameter(*named) for named in START.items())
        guess = net.apply("add", net.apply("matmul", x, w), b)
        net.loss(net.apply("reduce_mean", net.apply("squaredsubtract", guess, net.input("y"))))
        random = np.random.default_rng(0)
        for count, children in (5, 2), (20, 2), (300, 2), (300, 100):
            x, y, up = (
                random.normal(size=(count, 3)),
                random.normal(size=count),
                np.arange(count) // children,
            )
            with self.assertWarnsRegex(UserWarning, "only as a whole"):
                trained = net.build().train({"nodes": x, "parents": up, "y": y}, **SGD)
            self.assert_near(trained.model, descend([[{"x": x[up], "y": y}]]))

    def test_numbers_that_are_compared_with_places_are_not_shuffled(self):
        random = np.random.default_rng(0)
        x, y, up = random.normal(size=(300, 3)), random.normal(size=300), np.arange(300) // 2
        for op, chosen in ("equals", 1.0), ("not_equals", 0.0):
            net = flatgrad.Builder()
            nodes = net.input("nodes", [-1, 3], "float64")
            parents = net.input("parents", [-1], "int64")
            count = net.apply("size", parents)
            places = net.apply("range", count * 0, count, count * 0 + 1)
            matches = net.apply(op, net.apply("expand_dims", parents, axes=[1]), places)
            edges = net.apply("cast", matches, dtype="float64") * (2 * chosen - 1) + (1 - chosen)
            w, b = (net.parameter(*named) for named in START.items())
            guess = edges @ nodes @ w + b
            net.loss(net.apply("reduce_mean", net.apply("squaredsubtract", guess, net.input("y"))))
            with self.assertWarnsRegex(UserWarning, "only as a whole"):
                trained = net.build().train({"nodes": x, "parents": up, "y": y}, **SGD)
            self.assert_near(trained.model, descend([[{"x": x[up], "y": y}]]))

    def test_the_trials_of_a_new_loss_keep_to_the_bound_on_loops(self):
        body, cond, net = (flatgrad.Builder() for _ in range(3))
        body.output(body.apply("tanh", body.input("h")))
        cond.output(cond.apply("less", cond.input("h").sum(), 1e9))
        x = net.input("x", [-1, 3], "float64") * net.parameter("w", np.ones(3))
        net.output(net.apply("while", "", x, body="body", cond="cond"))
        model = net.build().with_function("body", body.build()).with_function("cond", cond.build())
        data = {"x": np.ones((4, 3)), "labels": np.arange(4) % 3}
        for call in model.grad, model.train:
            with self.assertRaisesRegex(Exception, "50 iterations"):
                call(data, attach="cross-entropy", max_iterations=50)

    def test_an_input_with_no_batch_axis_goes_into_every_batch(self):
        data, plain = self.graph(40, 12)
        steps = [[{name: a[at : at + 4] for name, a in plain.items()}] for at in (0, 4, 8)]
        model = flatgrad.load(
            self.network([2, -1]).to_bytes(), batch_axis=["nodes=none", "edges=1"]
        )
        for each in model, pickle.loads(pickle.dumps(model)):
            self.assert_near(each.train(data, batch=4, shuffle=False, **SGD).model, descend(steps))

    def test_a_size_that_the_model_fixes_is_no_batch_axis(self):
        net = flatgrad.Builder()
        x = net.input("x", [-1, 3], "float64")
        x = net.apply("matmul", x, net.input("mix", [3, 3], "float64"))
        w, b = (net.parameter(*named) for named in START.items())
        guess = net.apply("add", net.apply("matmul", x, w), b)
        miss = net.apply("squaredsubtract", guess, net.input("y", [-1], "float64"))
        net.loss(net.apply("reduce_mean", miss))
        random = np.random.default_rng(0)
        for count in 3, 10:  # With three, "mix" lines up by chance.
            x, y, mix = (random.normal(size=shape) for shape in [(count, 3), count, (3, 3)])
            trained = net.build().train({"x": x, "y": y, "mix": mix}, epochs=2, **SGD)
            self.assert_near(trained.model, descend([[{"x": x @ mix, "y": y}]] * 2))

    def test_a_matrix_of_neighbours_is_not_shuffled(self):
        net = flatgrad.Builder()
        x = net.apply("matmul", net.input("near", [-1, -1], "float64"), net.input("x"))
        w, b = (net.parameter(*named) for named in START.items())
        guess = net.apply("add", net.apply("matmul", x, w), b)
        net.loss(net.apply("reduce_mean", net.apply("squaredsubtract", guess, net.input("y"))))
        random = np.random.default_rng(0)
        for count in 4, 9:
            x, y, near = (random.normal(size=s) for s in [(count, 3), count, (count, count)])
            with self.assertWarnsRegex(UserWarning, "only as a whole"):
                trained = net.build().train({"x": x, "y": y, "near": near}, **SGD)
            self.assert_near(trained.model, descend([[{"x": near @ x, "y": y}]]))

    def test_a_function_with_no_inputs_is_minimised(self):
        net = flatgrad.Builder()
        net.loss(net.apply("square", net.parameter("w", START["w"])))
        trainer = stepped(flatgrad.Trainer(net.build(), **SGD), [{}, {}])
        self.assert_near(trainer.model(), {"w": 0.9**2 * START["w"]})


class Steps(Case):
    def test_accumulated_batches_act_as_one(self):
        data = batches(8)
        steps = [data[:3], data[3:6], data[6:]]
        for fixed, loss in (-1, "reduce_mean"), (4, "reduce_mean"), (-1, "reduce_sum"):
            with self.subTest(fixed=fixed, loss=loss):
                model, options = linear(fixed, loss), {**SGD, "lr": 0.01, "accumulate": 3}
                want = descend(steps, 0.01, mean=loss == "reduce_mean")
                trainer = stepped(flatgrad.Trainer(model, **options), data[:-1])
                trainer.step(data[-1], update=True)
                self.assertEqual(trainer.steps, 3)
                self.assert_near(trainer.model(), want)
                self.assert_near(model.train(data, **options).model, want)

    def test_outside_gradients_share_the_state_and_count_for_each_weight(self):
        adam = AdamW(dict.fromkeys(START, 0.1), dict.fromkeys(START, 0.01))
        trainer = flatgrad.Trainer(linear(), optimizer="adamw", lr=0.1)
        for index, batch in enumerate(batches(12)):
            slopes, _ = gradients(adam.weights, batch)
            if index % 3 == 0:
                trainer.step(batch)
            else:
                slopes = {"b": slopes["b"]} if index % 3 == 1 else slopes
                trainer.apply_gradients(slopes)
            adam.step(slopes)
            trainer = copy.deepcopy(trainer) if index == 7 else trainer
        self.assert_near(trainer.model(), adam.weights)

    def test_outside_gradients_need_no_loss_and_are_averaged(self):
        trainer = flatgrad.Trainer(linear(loss=None), accumulate=2, freeze="b", **SGD)
        for slope in 1, 3:
            trainer.apply_gradients({"w": np.full(3, slope, np.float32), "b": np.ones(1)})
        self.assert_near(trainer.model(), {"w": START["w"] - 0.1, "b": START["b"]})

    def test_bad_gradients_change_nothing(self):
        trainer = stepped(flatgrad.Trainer(linear(), clip_value=1), batches(2))
        before = trainer.to_bytes()
        for words, slopes in {
            "no such weight": {"v": np.ones(3)},
            r"its gradient is float64\[2\]": {"w": np.ones(2)},
            "not a float": {"w": np.ones(3, int)},
            '"b" is not finite': {"w": np.ones(3), "b": np.array([np.inf])},
            "none of the gradients": {"w": None},
        }.items():
            self.assertRaisesRegex(ValueError, words, trainer.apply_gradients, slopes)
            self.assertRaisesRegex(ValueError, words, trainer.apply_gradients, slopes, update=False)
        self.assertEqual(trainer.to_bytes(), before)

    def test_each_glob_has_its_rate_and_decay(self):
        for rates in {"*": 0.1, "b": 0.5}, {"[wb]": 0.1, "b": 0.5}, {"b": 0.5, "w": 0.1, "*": 0}:
            adam = AdamW({"w": 0.1, "b": 0.5}, {"w": 0.2, "b": 0})
            decays = {"b": 0, "*": 0.2}
            options = {"optimizer": "adamw", "lr": rates, "weight_decay": decays, "warmup": 3}
            for index, batch in enumerate(data := batches(5)):
                adam.step(gradients(adam.weights, batch)[0], min((index + 1) / 3, 1))
            trainer = stepped(flatgrad.Trainer(linear(), **options), data)
            self.assert_near(trainer.model(), adam.weights)
        self.assertRaisesRegex(ValueError, "matches", flatgrad.Trainer, linear(), lr={"c*": 1})

    def test_a_linear_schedule(self):
        rates = []
        options = {"lr": 1e-3, "schedule": "linear", "warmup": 2, "epochs": 2}
        linear().train(batches(3), on_step=lambda now: rates.append(now.lr), **options)
        assert_allclose(rates, 1e-3 * np.array([0.5, 1, 1, 0.75, 0.5, 0.25]))
        with self.assertRaisesRegex(ValueError, "decay_steps"):
            linear().train(lambda: iter(batches(3)), **options)

    def test_a_plateau_follows_pytorchs_rule_across_a_checkpoint(self):
        trainer = flatgrad.Trainer(linear(), lr=1, schedule="plateau", decay_epochs=1)
        rates = []
        for loss in 5, 4, 4, 3.9999, 4, 3, 3, 3, 3, 3, 3:
            trainer.apply_gradients({"b": np.ones(1)})
            rates.append(trainer.lr)
            trainer.end_epoch(loss)
            trainer = pickle.loads(pickle.dumps(trainer))
        assert_allclose(rates, [1, 1, 1, 1, 0.1, 0.1, 0.1, 0.1, 0.01, 0.01, 0.001])

    def test_a_step_that_is_not_finite_can_be_replayed(self):
        net = flatgrad.Builder()
        root = net.apply("sqrt", net.apply("multiply", net.input("x"), net.parameter("w", [1.0])))
        net.loss(net.apply("reduce_mean", root))
        data = [{"x": np.array([1.0, 4])}, {"x": np.array([-1.0])}]
        for accumulate in 1, 2:
            trainer = flatgrad.Trainer(net.build(), accumulate=accumulate)
            for train in (lambda t=trainer: stepped(t, data)), lambda: net.build().train(data):
                with self.assertRaisesRegex(ValueError, "NaN") as raised:
                    train()
                self.assertEqual(raised.exception.failed_step.check().faults[0]["op"], "sqrt")
                pickle.dumps(raised.exception)


class Checkpoints(Case):
    def test_a_trainer_carries_on_to_the_bit_from_any_step(self):
        data, path = batches(9), self.folder / "state.ckpt"
        for dtype, fixed, options in [
            ("float32", -1, {"lr": 0.01, "warmup": 6, "seed": 3}),
            ("float16", -1, {"optimizer": "nesterov", "lr": {"w": 0.02}, "accumulate": 2}),
            ("float32", 4, {"schedule": "cosine", "decay_steps": 7, "clip_norm": 1}),
        ]:
            model = linear(fixed, dtype=dtype, noisy=True)
            whole = stepped(flatgrad.Trainer(model, **options), data)
            last = {"x": np.ones((4, 1, 3), dtype)}  # It shows the batch norm's statistics.
            for stop in 0, 3, 4:
                first = stepped(flatgrad.Trainer(model, **options), data[:stop])
                first.save(path)
                for second in (
                    flatgrad.Trainer(model, checkpoint=path, **options),
                    flatgrad.Trainer(flatgrad.load(path), checkpoint=first.to_bytes()),
                    pickle.loads(pickle.dumps(first)),
                    copy.deepcopy(first),
                ):
                    got = stepped(second, data[stop:]).model()
                    self.assert_same(got, whole.model())
                    assert_array_equal(got.run(last)["guess"], whole.model().run(last)["guess"])

    def test_more_weights_may_train_after_it(self):
        adam, data = AdamW(dict.fromkeys(START, 0.1), dict.fromkeys(START, 0)), batches(6)
        for index, batch in enumerate(data):
            slopes, _ = gradients(adam.weights, batch)
            adam.step(slopes if index >= 3 else {"b": slopes["b"]})
        first = stepped(flatgrad.Trainer(linear(), lr=0.1, freeze="w"), data[:3])
        second = flatgrad.Trainer(linear(), checkpoint=first.to_bytes(), freeze=[])
        self.assert_near(stepped(second, data[3:]).model(), adam.weights)

    def test_one_that_does_not_belong_is_refused(self):
        path = self.folder / "state.ckpt"
        stepped(flatgrad.Trainer(linear(), freeze="b"), batches(1)).save(path)
        saved = path.read_bytes()
        for words, model, options in [
            ("another model", linear(loss="reduce_sum"), {}),
            ('other values for "b"', linear().with_weights({"b": np.ones(1)}), {}),
            ('optimizer "adam"', linear(), {"optimizer": "sgd"}),
            ("cut short", linear(), {"checkpoint": saved[:-1]}),
        ]:
            with self.assertRaisesRegex(ValueError, words):
                flatgrad.Trainer(model, **{"checkpoint": path} | options)
        self.assertRaises(FileNotFoundError, flatgrad.Trainer, linear(), checkpoint="absent")
        self.assertRaisesRegex(
            ValueError, "a trainer's", linear().train, batches(1), checkpoint=path
        )
        self.assertRaisesRegex(ValueError, "also an input", flatgrad.load(path).save, path)
        self.assertEqual(path.read_bytes(), saved)

    def test_a_runs_is_a_model_its_weights_and_a_trainers_start(self):
        model, data, path = linear(noisy=True), batches(6), self.folder / "run.ckpt"
        trained = model.train(data[:4], lr=0.1, checkpoint=path).model
        for found in (
            flatgrad.load(path),
            flatgrad.load(path.read_bytes()),
            model.with_weights(path),
        ):
            assert_array_equal(found.run(data[0])["guess"], trained.run(data[0])["guess"])
        trainer = stepped(flatgrad.Trainer(model, checkpoint=path), data[4:])
        self.assert_same(trainer.model(), model.train(data, lr=0.1).model)

    def test_one_of_version_1_gives_its_weights(self):
        kept = Path("tests/releases/1")
        with self.assertWarnsRegex(UserWarning, "not the model"):
            weights = flatgrad.load(kept / "network.ckpt").parameters
        model = flatgrad.load(kept / "network.json", weights=kept / "network.ckpt")
        self.assertTrue(weights.keys() & model.parameters.keys())
        for name in weights.keys() & model.parameters.keys():
            assert_array_equal(model.parameters[name], weights[name])


class Iterables(Case):
    def test_batches_come_in_many_forms(self):
        data = batches(4)
        want = descend([batch] for batch in data * 2)
        for form in (
            data,
            [(batch["x"], batch["y"]) for batch in data],
            [[{"x": batch["x"], "ids": ["a"]}, batch["y"].tolist()] for batch in data],
            lambda: (batch for batch in data),
        ):
            trained = linear().train(form, epochs=2, validate=form, **SGD)
            self.assert_near(trained.model, want)
            sizes, losses = [len(b["y"]) for b in data], [gradients(want, b)[1] for b in data]
            assert_allclose(trained.epochs[-1].validation_loss, np.average(losses, weights=sizes))
        self.assert_near(linear().train(iter(data * 2), **SGD).model, want)

    def test_arrays_and_batches_mix(self):
        one, other = batches(2)
        want = gradients(descend([[one]]), other)[1]
        for data, held_out in (one, [other]), ([one], other), (tuple(one.values()), other):
            trained = linear().train(data, validate=held_out, batch=8, **SGD)
            assert_allclose(trained.epochs[0].validation_loss, want)

    def test_slips_are_refused(self):
        data = batches(3)
        for words, given, options in [
            ("empty after the first epoch", iter(data), {"epochs": 2}),
            ("no batch", [], {}),
            ("cannot be split", data, {"validation_split": 0.5}),
            ("the model's inputs are", [{"images": 0}], {}),
            ('batch 2 of epoch 1: .*"y"', [data[0], {"x": data[1]["x"]}], {}),
        ]:
            self.assertRaisesRegex(ValueError, words, linear().train, given, **options)

    def test_an_exception_in_the_data_leaves_a_checkpoint_and_the_model(self):
        data, options = batches(5), {"epochs": 2, "checkpoint": self.folder / "run.ckpt", **SGD}

        def breaking():
            yield from data[:3]
            raise KeyError("the disk")

        with self.assertRaisesRegex(KeyError, "the disk") as raised:
            linear().train(breaking, **options)
        self.assert_near(raised.exception.unfinished.model, descend([b] for b in data[:3]))
        self.assert_near(linear().train(data, **options).model, descend([b] for b in data * 2))

    def test_callbacks_get_the_steps_loss_and_the_model(self):
        data, seen = batches(3), []
        linear().train(data, on_step=lambda now: seen.append((now, now.model())), **SGD)
        for index, (now, model) in enumerate(seen):
            before = descend([batch] for batch in data[:index])
            assert_allclose(
                [now.step_loss, now.part], [gradients(before, data[index])[1], (index + 1) / 3]
            )
            self.assert_near(model, descend([batch] for batch in data[: index + 1]))
            self.assertRaisesRegex(ValueError, "while its callback runs", now.model)


class Habits(Case):
    def test_a_model_is_pickled_copied_and_written_to_a_file(self):
        model, file = linear(), io.BytesIO()
        model.save(file)
        file.seek(0)
        for other in flatgrad.load(file), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
            self.assert_same(other, model)
        self.assertRaisesRegex(TypeError, "custom ops", pickle.dumps, model.with_op("my::op", abs))

    def test_options_are_keywords_of_the_signature(self):
        found = inspect.signature(linear().train).parameters
        self.assertEqual(found["epochs"].annotation, int | None)
        self.assertIn("lr", inspect.signature(flatgrad.Trainer).parameters)
        self.assertRaisesRegex(TypeError, 'Did you mean "epochs"', linear().train, {}, epocs=1)

    def test_the_count_of_threads(self):
        usual = flatgrad.get_threads()
        flatgrad.set_threads(1)
        self.assertEqual(flatgrad.get_threads(), 1)
        flatgrad.set_threads(None)
        self.assertEqual(flatgrad.get_threads(), usual)
        self.assertRaises(ValueError, flatgrad.set_threads, 0)

    def test_a_bar_shows_in_a_terminal_and_not_in_a_log(self):
        class Terminal(io.StringIO):
            def isatty(self):
                return True

        for stream, options, shows in [
            (io.StringIO(), {}, False),
            (io.StringIO(), {"progress": True}, True),
            (Terminal(), {}, True),
            (Terminal(), {"progress": False}, False),
        ]:
            with contextlib.redirect_stderr(stream):
                linear().train(batches(2), epochs=3, **options)
            pattern = r"(?s)\repoch 1/3  \[#{12} {12}\]  50%.*epoch 3/3  loss [^\r]*\n$"
            self.assertRegex(stream.getvalue(), pattern if shows else "^$")


if __name__ == "__main__":
    unittest.main()
