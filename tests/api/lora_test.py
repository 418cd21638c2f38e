"""Adapters and the next-token loss, against their formulas in NumPy."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

ROOT = Path(__file__).resolve().parents[2]
RNG = np.random.default_rng(0)
VOCABULARY, WIDTH = 1030, 6  # So many classes go in chunks.


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


WEIGHTS = {
    "embed.weight": normal(VOCABULARY, WIDTH),
    "block.up.weight": normal(9, WIDTH) / 3,
    "block.down.weight": normal(9, WIDTH) / 3,  # Its inputs come first, as in GPT-2.
    "head.weight": normal(VOCABULARY, WIDTH) / 3,
    "head.bias": normal(VOCABULARY),
}
TOKENS = RNG.integers(VOCABULARY, size=(5, 120))
LABELS = np.where(np.arange(120) < np.array([[100], [90], [0], [120], [70]]), -100, TOKENS)
BATCH = {"tokens": TOKENS, "labels": LABELS}


def language_model(**options):
    net = flatgrad.Builder()
    w = {name: net.parameter(name, values) for name, values in WEIGHTS.items()}
    x = net.apply("gather", w["embed.weight"], net.input("tokens", [-1, -1], "int64"))
    inner = net.apply("matmul", x, w["block.up.weight"], transpose_b=True)
    x = x + net.apply("tanh", inner) @ w["block.down.weight"]
    logits = net.apply("matmul", x, w["head.weight"], transpose_b=True) + w["head.bias"]
    net.output(net.apply("tanh", logits / 5) * 5, name="logits")
    return net.build(**options)


def logits_of(updates, weights=WEIGHTS):
    """`updates` has what each module's weights gain, as [outputs, inputs]."""
    w = {name: values.astype(np.float64) for name, values in weights.items()}
    x = w["embed.weight"][TOKENS]
    inner = np.tanh(x @ (w["block.up.weight"] + updates.get("block.up", 0)).T)
    x = x + inner @ (w["block.down.weight"].T + updates.get("block.down", 0)).T
    return 5 * np.tanh((x @ (w["head.weight"] + updates.get("head", 0)).T + w["head.bias"]) / 5)


def loss_of(logits):
    logs, labels = logits - np.log(np.exp(logits).sum(-1, keepdims=True)), LABELS[:, 1:]
    return -np.take_along_axis(logs[:, :-1], labels[..., None], -1)[labels >= 0].mean()


def factors(**ranks):
    sizes = {"up": (9, WIDTH), "down": (WIDTH, 9), "head": (VOCABULARY, WIDTH)}
    return {
        name if name == "head" else f"block.{name}": (
            normal(rank, sizes[name][1]) / 3,
            normal(sizes[name][0], rank) / 9,
        )
        for name, rank in ranks.items()
    }


class InAFolder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, pairs, others=None, **config):
        """As peft does."""
        arrays = dict(others or {})
        for name, (a, b) in pairs.items():
            arrays |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        arrays = {f"base_model.model.{name}": array for name, array in arrays.items()}
        flatgrad.save_arrays(arrays, self.folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "lora_alpha": 6, "use_dora": False} | config
        (self.folder / "adapter_config.json").write_text(json.dumps(config))
        return self.folder

    def assert_gives(self, model, logits):
        assert_allclose(model.run({"tokens": TOKENS})["logits"], logits, atol=3e-5)


class NextToken(unittest.TestCase):
    def test_its_gradients_are_the_slopes_of_the_formula(self):
        got = language_model().with_loss("next-token").grad(BATCH, return_loss=True)
        assert_allclose(got["loss"], loss_of(logits_of({})), 1e-6)
        for name, values in WEIGHTS.items():
            step = 1e-5 * RNG.standard_normal(values.shape)
            ends = [loss_of(logits_of({}, WEIGHTS | {name: values + s})) for s in (step, -step)]
            assert_allclose(np.sum(got[name] * step), (ends[0] - ends[1]) / 2, 1e-3, err_msg=name)

    def test_it_never_holds_all_logits(self):
        tokens = np.tile(TOKENS, (8, 1))
        model, batch = language_model(), {"tokens": tokens, "labels": tokens}
        limit = tokens.size * VOCABULARY  # A quarter of their bytes.
        got = model.grad(batch, attach="next-token", train="block.*", memory_limit=limit)
        want = model.grad({"tokens": TOKENS}, attach="next-token", labels="tokens")
        assert_allclose(got["block.up.weight"], want["block.up.weight"], atol=1e-6)

    def test_nor_does_it_hold_each_chunks_gradient_of_the_last_layer(self):
        net = flatgrad.Builder()
        w = net.parameter("w", normal(4096, 256) / 16)
        x = net.apply("gather", w, net.input("tokens", [-1, -1], "int64"))
        net.output(net.apply("matmul", x, w, transpose_b=True))
        batch = {"tokens": RNG.integers(4096, size=(8, 512))}
        limit = 4096 * 4096 * 3  # Three quarters of either.
        got = net.build().grad(batch, attach="next-token", labels="tokens", memory_limit=limit)
        self.assertTrue(np.isfinite(got["w"]).all())

    def test_the_perplexity_weighs_every_token_alike(self):
        model, want = language_model().with_loss("next-token"), np.exp(loss_of(logits_of({})))
        assert_allclose(model.evaluate(BATCH).perplexity, want, 1e-5)
        result = model.train(BATCH, validate=BATCH, batch=2, lr=0)
        assert_allclose(result.epochs[0].metrics["perplexity"], want, 1e-5)

    def test_labels_of_another_length_are_refused(self):
        with self.assertRaisesRegex(ValueError, "a token for each position"):
            language_model().evaluate(BATCH | {"labels": LABELS[:, 1:]}, attach="next-token")


class NewAdapter(InAFolder):
    def test_it_changes_no_result_and_is_all_that_trains(self):
        model = language_model(lora=2)
        self.assert_gives(model, logits_of({}))
        names = [f"block.{name}.lora_{x}.weight" for name in ("down", "up") for x in "AB"]
        self.assertEqual(sorted(model.parameters), names)
        chosen = language_model(lora=2, lora_layers=["up", "h*"]).parameters
        self.assertEqual({name.split(".lora")[0] for name in chosen}, {"block.up", "head"})
        with self.assertRaisesRegex(ValueError, '"q_proj" matches no layer.*"block.up"'):
            language_model(lora=2, lora_layers="q_proj")

    def test_a_step_in_parts_follows_the_gradient_of_the_whole_batch(self):
        model = language_model(weights=self.write(factors(up=2, down=3, head=1)))
        model = model.with_loss("next-token")
        gradients, sgd = model.grad(BATCH), {"optimizer": "sgd", "lr": 1}
        # So many tokens do not run at once, and the parts have unlike counts of labels.
        batch = {name: array.repeat(30, 0) for name, array in BATCH.items()}
        trainer = flatgrad.Trainer(model, **sgd)
        trainer.step(batch)
        for trained in trainer.model(), model.train(batch, batch=150, **sgd).model:
            for name, values in model.parameters.items():
                assert_allclose(values - trained.parameters[name], gradients[name], atol=1e-6)

    def test_it_is_saved_as_peft_reads_it(self):
        options = {"attach": "next-token", "epochs": 3, "lr": 0.03, "train": "head.bias"}
        trained = language_model().train(BATCH, lora=2, lora_alpha=3, **options).model
        trained.save(self.folder / "new/adapter_model.safetensors")
        config = json.loads((self.folder / "new/adapter_config.json").read_text())
        self.assertEqual((config["r"], config["lora_alpha"]), (2, 3))
        saved = flatgrad.load_arrays(self.folder / "new/adapter_model.safetensors")
        saved = {name.removeprefix("base_model.model."): array for name, array in saved.items()}
        updates = {
            name: 1.5 * saved[f"{name}.lora_B.weight"] @ saved[f"{name}.lora_A.weight"]
            for name in config["target_modules"]
        }
        want = logits_of(updates, WEIGHTS | {"head.bias": saved["head.bias"]})
        self.assertLess(loss_of(want), loss_of(logits_of({})) - 0.01)
        self.assert_gives(trained, want)
        self.assert_gives(language_model(weights=self.folder / "new"), want)
        trained.save(self.folder / "whole.fg")
        self.assert_gives(flatgrad.load(self.folder / "whole.fg", merge=True), want)

    def test_a_run_resumes_and_its_checkpoint_serves_as_weights(self):
        path = self.folder / "run.checkpoint"
        options = {"lora": 2, "attach": "next-token", "batch": 2, "lr": 0.01}
        whole = language_model().train(BATCH, epochs=2, **options).model
        for epochs in 1, 2:
            resumed = language_model().train(BATCH, epochs=epochs, checkpoint=path, **options)
        for model in resumed.model, language_model(weights=path), flatgrad.load(path):
            for name, values in whole.parameters.items():
                assert_array_equal(model.parameters[name], values)

    def test_convolutions_train_with_a_new_head(self):
        path = ROOT / "tests/docs/data/resnet18.onnx"
        pixels = {"pixels": normal(12, 3, 8, 8)}
        model = flatgrad.load(path, new_head=3, lora=2)
        self.assertIn("fc.weight", model.parameters)
        data = pixels | {"labels": np.arange(12) % 3}
        trained = model.train(data, attach="cross-entropy", epochs=3, lr=0.01).model
        self.assertTrue(all(values.any() for values in trained.parameters.values()))
        for name in "tuned.safetensors", "tuned.onnx":
            trained.save(self.folder / name)
        config = json.loads((self.folder / "tuned_config.json").read_text())
        self.assertEqual(config["modules_to_save"], ["fc"])
        loaded = flatgrad.load(path, new_head=3, weights=self.folder / "tuned.safetensors")
        (want,) = trained.run(pixels).values()
        for other in loaded, flatgrad.load(self.folder / "tuned.onnx"):
            assert_allclose(*other.run(pixels).values(), want, atol=1e-5)


class PeftsAdapter(InAFolder):
    PAIRS = factors(up=4, down=3)

    def updates(self, up, down):
        scales = zip(self.PAIRS.items(), (up, down), strict=True)
        return {name: scale * b @ a for (name, (a, b)), scale in scales}

    def test_its_configuration_gives_the_scales(self):
        for config, scales in [
            ({}, (1.5, 2)),
            ({"use_rslora": True, "fan_in_fan_out": True}, (3, 6 / np.sqrt(3))),
            ({"alpha_pattern": {"down": 9, "^up": 1}}, (1.5, 3)),
        ]:
            folder, want = self.write(self.PAIRS, **config), logits_of(self.updates(*scales))
            model = language_model(lora=1).with_weights(folder)  # It replaces that adapter.
            self.assert_gives(model, want)
            model.save(folder / "again.safetensors")
            merged = language_model(weights=folder / "again.safetensors", merge=True)
            self.assertEqual(merged.parameters.keys(), WEIGHTS.keys())
            self.assert_gives(merged, want)

    def test_whole_modules_come_with_it_and_its_names_may_have_a_prefix(self):
        head = {"head.weight": normal(VOCABULARY, WIDTH), "head.bias": normal(VOCABULARY)}
        pairs = {f"bert.{name}": pair for name, pair in self.PAIRS.items()}
        model = language_model(weights=self.write(pairs, head, modules_to_save=["head"]))
        self.assert_gives(model, logits_of(self.updates(1.5, 2), WEIGHTS | head))
        self.assertIn("head.weight", model.parameters)

    def test_what_is_not_supported_is_refused_by_name(self):
        a, b = self.PAIRS["block.up"]
        for pairs, others, config, words in [
            ({}, {}, {"use_dora": True}, "use_dora"),
            ({}, {}, {"layer_replication": [[0, 1]]}, "layer_replication"),
            ({}, {}, {"peft_type": "IA3"}, "IA3"),
            ({}, {}, {"init_lora_weights": "pissa"}, "pissa"),
            ({}, {}, {"alpha_pattern": {"u.*": 1}}, "plain names"),
            ({}, {"embed.lora_embedding_A": a}, {}, "lora_embedding_A"),
            ({}, {"head.lora_A.weight": a}, {}, "only one of"),
            ({"block.gate": (a, b)}, {}, {}, '"block.gate", but the model has no such layer'),
            ({"block.up": (a, b[1:])}, {}, {}, r"needs float32\[9,4\]"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                language_model(weights=self.write(self.PAIRS | pairs, others, **config))
        with self.assertRaisesRegex(ValueError, "already has an adapter"):
            language_model(weights=self.write(self.PAIRS), lora=5)
        (self.folder / "adapter_config.json").unlink()
        with self.assertRaisesRegex(ValueError, "adapter_config.json"):
            language_model(weights=self.folder / "adapter_model.safetensors")


if __name__ == "__main__":
    unittest.main()
