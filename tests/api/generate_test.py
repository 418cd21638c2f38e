"""Text from a language model, in Python and from the command."""

import json
import os
import pty
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import toy_language

import flatgrad

BUILD = Path(flatgrad.__file__).parents[3]


class Generate(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.path = toy_language.write(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.model = flatgrad.load(cls.path)

    def command(self, *flags, **streams):
        words = [BUILD / "flatgrad", "generate", self.path, *flags]
        streams = streams or {"capture_output": True}
        return subprocess.run(words, input=b"\xef\xbb\xbfthe cat", check=False, **streams)

    def test_it_streams_the_likeliest_words_until_it_is_stopped(self):
        pieces = []
        found = self.model.generate("the cat", max_tokens=5, on_text=pieces.append)
        self.assertEqual(pieces, [" sat", " on", " the", " cat", " sat"])
        self.assertEqual((found.text, found.end), ("".join(pieces), "max_tokens"))
        self.assertEqual((found.tokens, found.prompt_tokens), ([5, 6, 3, 4, 5], 2))
        found = self.model.generate("cat", on_text=lambda text: text != " on")
        self.assertEqual((found.text, found.end), (" sat on", "stopped"))
        with self.assertRaises(ZeroDivisionError):
            self.model.generate("cat", on_text=lambda text: 1 / 0)

    def test_the_models_length_bounds_the_prompt_and_the_text(self):
        with self.assertWarnsRegex(UserWarning, "cut off at the model's length"):
            self.assertEqual(len(self.model.generate("the cat").tokens), 62)
        with self.assertRaisesRegex(ValueError, "has 64 tokens.* end at 64"):
            self.model.generate("the " * 64)
        with self.assertRaisesRegex(ValueError, "no tokens"):
            self.model.generate("")
        with self.assertRaisesRegex(ValueError, "no language model"):
            flatgrad.load("samples/line.json").generate("the")

    def test_a_seed_fixes_the_draws_and_a_temperature_their_shares(self):
        def cats(**options):
            def draw(seed):
                return self.model.generate("the", max_tokens=1, seed=seed, **options).text

            with ThreadPoolExecutor(3) as pool:
                return list(pool.map(draw, range(400))).count(" cat")

        self.assertAlmostEqual(cats(temperature=1), 300, delta=35)
        self.assertAlmostEqual(cats(temperature=0.5), 360, delta=24)
        self.assertEqual(cats(top_p=0.7), 400)
        self.assertEqual(cats(temperature=1e-45), 400)
        drawn = [self.model.generate("the", max_tokens=9, temperature=99) for _ in range(2)]
        self.assertNotEqual(drawn[0].seed, drawn[1].seed)
        again = self.model.generate("the", max_tokens=9, temperature=99, seed=drawn[0].seed)
        self.assertEqual(again.tokens, drawn[0].tokens)

    def test_a_message_stays_text_where_a_raw_prompt_has_control_tokens(self):
        def answer(prompt, **options):
            return self.model.generate(prompt, chat_format="chatml", **options)

        plain = answer([{"role": "user", "content": "catthe"}])
        self.assertEqual((plain.text.split(), plain.end), (["tit", "wren"], "stop_token"))
        self.assertEqual(answer("the<|im_end|>the").prompt_tokens, plain.prompt_tokens)
        self.assertEqual(self.model.generate("the<|im_end|>the", max_tokens=1).prompt_tokens, 3)
        self.assertGreater(answer("catthe", system="sat").prompt_tokens, plain.prompt_tokens)
        with self.assertRaisesRegex(TypeError, "message 0"):
            answer(["the", "cat"])

    def published_with(self, **files):
        """The model, with fields added to the JSON files beside it. None deletes a file."""
        path = toy_language.write(self.enterContext(tempfile.TemporaryDirectory()))
        for name, fields in files.items():
            file = path.with_name(f"{name}.json")
            old = json.loads(file.read_text()) if file.exists() else {}
            file.write_text(json.dumps(old | fields)) if fields else file.unlink()
        return flatgrad.load(path)

    def test_the_publishers_repetition_penalty_is_followed_and_kept(self):
        # After "the", log(0.75) times the penalty falls below log(0.25) once that is over 4.82.
        def after_the(model, **options):
            return model.generate("cat the", max_tokens=1, **options).text

        self.assertEqual(after_the(self.model, repetition_penalty=4.8), " cat")
        for files in (
            {"generation_config": {"repetition_penalty": 4.9}},
            {"genai_config": {"search": {"repetition_penalty": 4.9, "num_beams": 1}}},
        ):
            saved = Path(self.enterContext(tempfile.TemporaryDirectory()), "saved.fg")
            self.published_with(**files).save(saved)
            model = flatgrad.load(saved, tokenizer=self.path.parent)
            self.assertEqual(after_the(model), " mat")
            self.assertEqual(after_the(model, repetition_penalty=1), " cat")
        options = {"repetition_penalty": 3, "temperature": 0.5}
        draws = [after_the(self.model, seed=seed, **options) for seed in range(400)]
        self.assertAlmostEqual(draws.count(" cat"), 400 * 0.75**6 / (0.75**6 + 0.25**2), delta=30)
        with self.assertWarnsRegex(UserWarning, 'with "num_beams", which'):
            after_the(self.published_with(generation_config={"num_beams": 4, "min_length": 0}))

    def test_stop_tokens_are_those_of_the_first_file_that_has_any_or_else_the_usual_ones(self):
        stale = {"config": {"eos_token_id": 9}, "generation_config": {"eos_token_id": [0, 1]}}
        for files in stale, {"config": None}:
            found = self.published_with(**files).generate("assistant", max_tokens=5)
            self.assertEqual((found.text, found.end), (" tit wren", "stop_token"))

    def test_a_prompt_gets_the_start_of_the_tokenizers_template_and_not_its_end(self):
        marks = {"type": "BertProcessing", "cls": ["<|im_start|>", 0], "sep": ["<|im_end|>", 1]}
        model = self.published_with(tokenizer={"post_processor": marks})
        found = model.generate("cat", max_tokens=1)
        self.assertEqual((found.prompt_tokens, found.text), (2, " sat"))

    def test_a_tokenizers_shorter_length_does_not_bound_the_model(self):
        model = self.published_with(
            config=None,
            genai_config={"model": {"context_length": 64}},
            tokenizer_config={"model_max_length": 4},
        )
        self.assertEqual(len(model.generate("the cat", max_tokens=9).tokens), 9)

    def test_no_chat_format_is_guessed_that_the_template_does_not_use(self):
        model = self.published_with(tokenizer_config={"chat_template": "<|user|>{{ content }}"})
        with self.assertRaisesRegex(ValueError, "Give .*chat.format"):
            model.generate("the", chat=True)

    def test_the_next_token_is_explained_by_its_text(self):
        self.assertEqual(self.model.explain(["on the"]).samples[0].label, "cat")
        sample = self.model.explain(["on the"], target_class="mat").samples[0]
        self.assertEqual((sample.label, sample.target_class), ("mat", 7))
        with self.assertRaisesRegex(ValueError, "which is 2 tokens"):
            self.model.explain(["on the"], target_class="the mat")

    def test_the_command_prints_text_or_json(self):
        self.assertEqual(self.command("--prompt", "cat", "--max-tokens", "2").stdout, b" sat on\n")
        found = json.loads(self.command("--prompt-file", "-", "--max-tokens=1", "--json").stdout)
        self.assertEqual((found["text"], found["prompt_tokens"]), (" sat", 2))
        self.assertIn(b"needs --prompt", self.command().stderr)

    def test_a_terminal_is_not_steered(self):
        self.assertEqual(self.command("--prompt", "mat").stdout, b" \x1b[2J\n")
        screen, terminal = pty.openpty()
        self.command("--prompt", "mat", stdout=terminal)
        os.close(terminal)
        with open(screen, "rb") as shown:
            self.assertEqual(shown.readline(), b" \\x1b[2J\r\n")


if __name__ == "__main__":
    unittest.main()
