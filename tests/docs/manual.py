"""manual.py COMMAND LIBRARY: tries the manual's examples, and follows every page's links.

Each page runs in a new folder with the files of stand_ins.py. A block's language decides its test:

    sh, python  it runs, and a page's Python blocks share their variables
    console     its "$ " line runs, and prints the rest
    json        it is a model, which `flatgrad convert` accepts
    c, cpp      its lines are, in order, in one of the samples, which other tests run
    text        none

A block that cannot run here follows a line "<!-- Not run: REASON -->".
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import stand_ins

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# Their examples build, test and measure the project.
FOR_CONTRIBUTORS = {"CONTRIBUTING", "limits", "performance", "testing"}
BLOCK = re.compile(r"^(<!-- Not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"\d[\d.]*(?:e[-+]?\d+)?")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def is_excerpt(code, sample):
    rest = (line.strip() for line in sample.read_text().splitlines())
    return all(line.strip() in rest for line in code.splitlines() if line)


class Manual(unittest.TestCase):
    def shell(self, script, statuses=(0,)):
        command = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertIn(done.returncode, statuses, done.stdout + done.stderr)
        return done.stdout

    def assert_prints(self, script, shown):
        said = self.shell(script, statuses=(0, 1))
        self.assertEqual(NUMBER.sub("#", said), NUMBER.sub("#", shown))
        for got, want in zip(NUMBER.findall(said), NUMBER.findall(shown), strict=True):
            got, want = float(got.rstrip(".")), float(want.rstrip("."))
            self.assertAlmostEqual(got, want, delta=want / 100)  # Instruction sets round apart.

    def try_block(self, language, code, variables):
        if language == "sh":
            self.shell(code)
        elif language == "console":
            self.assert_prints(*code.removeprefix("$ ").split("\n", 1))
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()):
                exec(code, variables)
        elif language == "json":
            Path("example.json").write_text(code)
            self.shell("flatgrad convert example.json example.fg")
        elif language in ("c", "cpp"):
            samples = (ROOT / "samples" / language).iterdir()
            self.assertTrue(any(is_excerpt(code, each) for each in samples), "no sample has it")
        else:
            self.assertEqual(language, "text")

    def test_examples(self):
        scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(scratch))
        os.environ.update(stand_ins.install(scratch / "prefix", COMMAND, LIBRARY))
        stand_ins.write(scratch / "files")
        for page in PAGES:
            blocks = BLOCK.findall(page.read_text("utf-8"))
            if page.stem in FOR_CONTRIBUTORS or not blocks:
                continue
            os.chdir(shutil.copytree(scratch / "files", scratch / page.stem))
            variables = {}
            for not_run, language, code in blocks:
                with self.subTest(page=page.name, block=code.splitlines()[0]):
                    if not not_run:
                        self.try_block(language, code, variables)

    def test_links(self):
        for page in PAGES:
            prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text("utf-8")))
            for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose):
                with self.subTest(page=page.name, path=path):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))


if __name__ == "__main__":
    COMMAND, LIBRARY = (Path(path).resolve() for path in sys.argv[1:])
    unittest.main(argv=sys.argv[:1])
