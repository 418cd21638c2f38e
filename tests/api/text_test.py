"""Text through run, predict, evaluate and train, on models small enough to compute by hand."""

import csv
import json
import shutil
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad

WORDS = [
    "<unk>",
    "<s>",
    "</s>",
    "<pad>",
    "user",
    "assistant",
    "good",
    "fine",
    "bad",
    "poor",
    "it",
    "is",
]
ID = {word: place for place, word in enumerate(WORDS)}
TOKENIZER = {
    "added_tokens": [{"id": ID[word], "content": word, "special": True} for word in WORDS[:4]],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": ID, "unk_token": "<unk>"},
}
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), len(WORDS))).astype(np.float32)
REVIEWS = [
    (f"{'it is ' * (row % 9)}{word}", "yes" if word in ("good", "fine") else "no")
    for row, word in enumerate(["good", "bad", "fine", "poor"] * 10)
]


def ids(text):
    return [ID[word] for word in text.split()]


class Folder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.write("tokenizer.json", json.dumps(TOKENIZER))

    def write(self, name, text, encoding="utf-8"):
        (self.folder / name).write_bytes(text.encode(encoding))
        return self.folder / name

    def jsonl(self, rows):
        return self.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def saved(self, net, name="model.fg"):
        net.build().save(self.folder / name)
        return flatgrad.load(self.folder / name)

    def echo(self, *names):
        net = flatgrad.Builder()
        for name in "input_ids", *names:
            net.output(
                net.apply("identity", net.input(name, [-1, -1], "int64"), name=f"{name}.out")
            )
        return self.saved(net)

    def encoder(self, name="model.fg"):
        net = flatgrad.Builder()
        tokens, mask = (
            net.input(name, [-1, -1], "int64") for name in ("input_ids", "attention_mask")
        )
        states = net.apply("gather", net.parameter("table", TABLE), tokens)
        # Padding gets features that would spoil a plain mean.
        seen = net.apply("expand_dims", net.apply("cast", mask, dtype="float32"), axes=[2])
        net.output(net.apply("subtract", states, seen, name="last_hidden_state"))
        return self.saved(net, name)

    def language_model(self):
        self.write("config.json", '{"architectures": ["ToyForCausalLM"], "eos_token_id": 2}')
        net = flatgrad.Builder()
        tokens = net.input("input_ids", [-1, -1], "int64")
        net.output(net.apply("gather", net.parameter("table", TABLE), tokens, name="logits"))
        return self.saved(net)


class Running(Folder):
    def test_each_kind_of_file_gives_the_same_padded_tokens(self):
        model, texts = self.echo("attention_mask"), ["it is good", "bad", "<s> fine , it"]
        want = [[10, 11, 6, 3], [8, 3, 3, 3], [1, 7, 0, 10]]
        quoted = "".join(f'{row};"{text}"\r\n' for row, text in enumerate(texts))
        for given in (
            texts,
            self.jsonl({"id": 7, "text": text} for text in texts),
            self.write("list.json", json.dumps(texts, indent=1)),
            self.write("lines.txt", "\ufeff" + "\r\n\r\n".join(texts)),
            self.write("sheet.csv", "id;Review\r\n" + quoted, "utf-16"),
            self.write("titled.csv", "Films of May\r\n;\r\nid;Review\r\n" + quoted + ";\r\n"),
        ):
            found = model.predict(given).outputs
            assert_array_equal(found["input_ids.out"], want)
            assert_array_equal(found["attention_mask.out"], np.not_equal(want, 3))
        assert_array_equal(model.run(texts)["input_ids.out"], want)
        self.assertEqual(model.run(["<s>"], plain_text=True)["input_ids.out"], 0)

    def test_batches_of_many_lengths_come_back_in_order(self):
        lengths = np.random.default_rng(0).integers(1, 90, 300)
        found = (
            self.echo("attention_mask", "position_ids")
            .predict(["it " * n for n in lengths])
            .outputs
        )
        assert_array_equal(found["attention_mask.out"].sum(1), lengths)
        assert_array_equal(found["position_ids.out"].max(1), lengths - 1)

    def test_a_pair_has_segments_and_a_cut_is_reported(self):
        model = self.echo("attention_mask", "token_type_ids")
        rows = [{"premise": "it is it is", "hypothesis": "bad"}]
        with self.assertWarnsRegex(UserWarning, "cut 1 of 1 text to 3 tokens.*dropped 2 tokens"):
            found = model.predict(rows, max_length=3).outputs
        assert_array_equal(found["input_ids.out"], [ids("it is bad")])
        assert_array_equal(found["token_type_ids.out"], [[0, 0, 1]])

    def test_a_row_without_its_text_is_reported(self):
        with self.assertWarnsRegex(UserWarning, '"text" is empty or missing in 1 row, from row 2'):
            self.echo("attention_mask").predict(self.jsonl([{"text": "it"}, {"txt": "is"}]))

    def test_a_list_of_texts_never_names_a_file(self):
        path = self.write("secret.txt", "good good")
        with self.assertWarnsRegex(UserWarning, "taken for texts"):
            self.assertEqual(self.echo().run([str(path)])["input_ids.out"], 0)

    def test_what_follows_from_the_tokens_is_filled_in_and_the_signature_is_saved(self):
        self.write("config.json", '{"num_attention_heads": 2, "hidden_size": 6}')
        net = flatgrad.Builder()
        for name in "input_ids", "attention_mask", "position_ids":
            net.output(
                net.apply("identity", net.input(name, [-1, -1], "int64"), name=f"{name}.out")
            )
        net.output(
            net.apply(
                "identity", net.input("past_key_values.0.key", [-1] * 4), name="present.0.key"
            )
        )
        net.output(net.apply("identity", net.input("use_cache_branch", [1], "bool"), name="past"))
        net.output(net.input("num_logits_to_keep", [], "int64") + 1, name="kept")
        model = flatgrad.load(self.saved(net).to_bytes())
        tokens = np.ones((2, 2), np.int64)
        found = model.run({"input_ids": tokens})
        self.assertEqual((found["present.0.key"].shape, found["past"]), ((2, 2, 0, 3), False))
        assert_array_equal(found["attention_mask.out"], tokens)
        self.assertEqual(found["kept"], 1)
        cache, mask = np.zeros((2, 2, 1, 3), np.float32), np.array([[1, 1, 1], [0, 1, 1]])
        found = model.run(
            {"input_ids": tokens, "past_key_values.0.key": cache, "attention_mask": mask}
        )
        assert_array_equal(found["position_ids.out"], [[1, 2], [0, 1]])
        self.assertTrue(found["past"])

    def test_a_bad_file_is_refused_with_its_place(self):
        model = self.echo()
        for name, text, cause in (
            ("a.jsonl", '{"text": "it"}\n\n{"text": "it}\n', "row 3 is not sound JSON"),
            ("a.jsonl", '{"text": ["it"]}', '"text" holds lists'),
            ("a.jsonl", '{"a": ' + "[" * 99 + "]" * 99 + "}", "nests deeper"),
            ("a.csv", "text,id\nit, is,1\n", "row 2 has 3 cells.*needs quotes"),
            ("a.tsv", 'text\tid\n"it\t1\nis"\t2\n', "row 2, column 1 opens a quote"),
            ("a.txt", "good\ncaf\xe9\n", "line 2 is not UTF-8"),
            ("a.csv", "text\n", "no rows of text"),
        ):
            with self.subTest(text), self.assertRaisesRegex(ValueError, f"{name}: .*{cause}"):
                model.predict(self.write(name, text, "latin-1"))
        (self.folder / "tokenizer.json").unlink()
        with self.assertRaisesRegex(ValueError, "text needs a tokenizer"):
            self.echo().predict(self.jsonl(["it"]))


class Classifying(Folder):
    def test_an_encoder_becomes_a_classifier_that_stands_alone(self):
        with (self.folder / "train.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("verdict", "comment"), *(row[::-1] for row in REVIEWS), ("", "it")]
            )
        for name in "model.fg", "model.onnx":
            with self.subTest(name):
                with self.assertWarnsRegex(UserWarning, "1 row with no label, from row 42"):
                    result = self.encoder(name).train(
                        self.folder / "train.csv", lr=0.1, epochs=20, batch=4
                    )
                (self.folder / "out").mkdir()
                result.model.save(self.folder / "out" / name)
                model = flatgrad.load(self.folder / "out" / name)
                shutil.rmtree(self.folder / "out")
                self.assertEqual(model.evaluate(REVIEWS).accuracy, 1)
                texts, weights = ["poor", "it is good"], model.parameters
                found = model.predict(texts)
                self.assertEqual([answer.label for answer in found.answers], ["no", "yes"])
                means = np.array([weights["table"][ids(text)].mean(0) - 1 for text in texts])
                want = means @ weights["classifier.weight"].T + weights["classifier.bias"]
                assert_allclose(found.outputs["logits"], want, 1e-4, 1e-5)
                lines = model.predict(self.write("new.txt", "poor\n\ngood\n")).answers
                self.assertEqual([answer.label for answer in lines], ["no", "", "yes"])

    def test_a_model_that_fills_in_words_is_no_language_model(self):
        net = flatgrad.Builder()
        states = net.apply(
            "gather", net.parameter("table", TABLE), net.input("input_ids", [-1, -1], "int64")
        )
        states += net.apply("reduce_mean", states, axes=[1], keep_dims=True)
        net.output(net.apply("matmul", states, net.parameter("scores", TABLE), name="logits"))
        model = self.saved(net).train(REVIEWS[::9], lr=0.1, epochs=1).model
        self.assertEqual(model.predict(["good"]).classes, ["no", "yes"])

    def test_numbers_are_a_regression_in_their_own_units(self):
        rows = [{"text": word, "score": 100.5 + 7 * ID[word]} for word in WORDS[4:]]
        model = self.encoder().train(rows, lr=0.05, epochs=150).model
        assert_allclose(model.predict(["bad"]).answers[0].numbers, 156.5, 1e-2)

    def test_a_run_resumes_with_the_same_batches(self):
        options = {"lr": 0.1, "batch": 4, "validate": REVIEWS[:5]}
        whole = self.encoder().train(REVIEWS, epochs=2, **options).model
        options["checkpoint"] = self.folder / "run.ckpt"
        self.encoder().train(REVIEWS, epochs=1, **options)
        resumed = self.encoder().train(REVIEWS, epochs=2, **options).model
        assert_array_equal(resumed.parameters["table"], whole.parameters["table"])


class LanguageModelling(Folder):
    def assert_learns(self, rows, learnt, **options):
        """`learnt` has each token that counts, after the one before it."""
        logarithms = TABLE - np.log(np.exp(TABLE).sum(1, keepdims=True))
        want = -np.mean([logarithms[tuple(ids(pair))] for pair in learnt])
        model, path = self.language_model(), self.jsonl(rows)
        assert_allclose(model.evaluate(path, **options).loss, want, 1e-5)
        assert_allclose(model.train(path, lr=0, **options).epochs[0].loss, want, 1e-5)

    def test_a_text_is_learnt_whole(self):
        rows = [{"text": "it is </s>"}, {"text": "good bad"}, {"text": "it"}]
        with self.assertWarnsRegex(UserWarning, "1 row with no token to learn"):
            self.assert_learns(rows, ["it is", "is </s>", "good bad"])

    def test_positions_and_a_cache_need_no_data_of_their_own(self):
        self.write("config.json", '{"architectures": ["ToyForCausalLM"]}')
        net = flatgrad.Builder()
        tokens, places = (net.input(n, [-1, -1], "int64") for n in ("input_ids", "position_ids"))
        cache = net.input("past.key", [-1, 1, -1, 1])
        keys = net.apply("expand_dims", net.apply("cast", places, dtype="float32"), axes=[1, 3])
        keys = net.apply("concat", cache, keys, axis=2, name="present.key")
        # The same number for every logit of a token changes no probability.
        shift = net.apply("squeeze", keys, axes=[1])
        rows = net.apply("gather", net.parameter("table", TABLE), tokens)
        net.output(net.apply("add", rows, shift, name="logits"))
        net.output(keys)
        want = np.mean(
            [np.log(np.exp(TABLE[a]).sum()) - TABLE[a, b] for a, b in ((10, 11), (11, 6))]
        )
        trained = self.saved(net).train(self.jsonl([{"text": "it is good"}]), lr=0)
        assert_allclose(trained.epochs[0].loss, want, 1e-5)

    def test_batches_of_arrays_need_no_loss_named(self):
        batch = {"input_ids": np.array([ids("it is good")]), "labels": np.array([[-100, -100, 6]])}
        want = np.log(np.exp(TABLE[11]).sum()) - TABLE[11, 6]
        for data in batch, [batch]:
            assert_allclose(self.language_model().train(data, lr=0).epochs[0].loss, want, 1e-5)

    def test_only_a_completion_is_learnt_and_it_stays_text(self):
        rows = [{"prompt": "it <s>", "completion": " good </s>"}]
        self.assert_learns(rows, ["<s> good", "good <unk>", "<unk> </s>"])

    def test_only_the_assistant_is_learnt(self):
        turns = [("user", "it"), ("assistant", "<s> fine"), ("user", "is"), ("assistant", "bad")]
        rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
        learnt = ["assistant <unk>", "<unk> fine", "fine </s>", "assistant bad", "bad </s>"]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            self.assert_learns(rows, learnt, chat_format="<s>{role} {content}</s> it")
            rows[0]["messages"][1]["weight"] = 0
            self.assert_learns(rows, learnt[3:], chat_format="<s>{role} {content}</s> it")


if __name__ == "__main__":
    unittest.main()
