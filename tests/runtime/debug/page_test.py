"""page_test.py COMMAND [FOLDER]: tries the page of `check --report` in headless Chromium.

A copy of the page gets page_test.js, which clicks through it and leaves its failures in the title.
With a folder, a picture of each page as it opens is saved there.
"""

import html
import json
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HOSTILE = "</script><img src=x onerror=document.title='run'>&amp;"
BLOCKS = 600  # Of five nodes each.
SKIPPED = 77


def model(name_of, origin_of):
    """Residual blocks, of which the one in the middle has a wrong partner and hostile text."""
    nodes, x = [], "x"
    for block in range(BLOCKS):
        start = x
        steps = [("matmul", "w"), ("tanh",), ("multiply", "rate"), ("add", start), ("identity",)]
        for step, (op, *others) in enumerate(steps):
            node = {"op": op, "inputs": [x, *others], "outputs": [name_of(block, step)]}
            nodes.append(node | {"origin": origin_of(block, step)})
            x = node["outputs"][0]
    wrong = nodes[len(nodes) // 2 + 1]
    wrong |= {"op": "bad", "name": HOSTILE}
    if wrong["origin"]:
        wrong["origin"] |= {"code": HOSTILE, "source": f"{HOSTILE}.py:7"}

    def function(name, op, *inputs):
        body = [{"op": op, "inputs": inputs, "outputs": ["y"]}]
        names = [{"name": each} for each in inputs]
        return {"name": name, "inputs": names, "nodes": body, "outputs": ["y"]}

    square = {"dtype": "float32", "shape": [8, 8], "initializer": "glorot_uniform"}
    return {
        "parameters": [square | {"name": "x"}, square | {"name": "w"}],
        "constants": [{"name": "rate", "dtype": "float32", "shape": [], "values": [0.01]}],
        "nodes": nodes,
        "losses": [x],
        "functions": [function("bad", "tanh", "x"), function("bad_bp", "sin_bp", "x", "g")],
    }


def numbered(block, step):
    return f"n{5 * block + step}"


def in_module(block, step):
    module = f"net.stages.{block // 30}.{block % 30}" + ".mix" * (step == 0)
    return {"module": module, "source": f"/home/me/net.py:{10 + step}", "code": f"x = f{step}(x)"}


class Page(unittest.TestCase):
    def browse(self, *words):
        # As root, Chromium starts only without its sandbox. The page is our own.
        quiet = "--headless --no-sandbox --disable-gpu --disable-background-networking"
        command = ["chromium", *quiet.split(), "--window-size=1280,800"]
        command += [f"--user-data-dir={self.folder}/profile", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)

    def go_through(self, kind, graph):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        file, page = self.folder / "model.json", self.folder / "report.html"
        file.write_text(json.dumps(graph))
        command = [COMMAND, "check", file, "--report", page]
        self.assertEqual(subprocess.run(command, capture_output=True, check=False).returncode, 1)
        for folder in PICTURES:
            self.browse(f"--screenshot={folder}/{kind}.png", page.as_uri())
        known = json.dumps({"kind": kind, "hostile": HOSTILE, "nodes": 5 * BLOCKS})
        steps = Path(__file__).with_suffix(".js").read_text()
        with page.open("a") as end:
            end.write(
                "<script>const known = " + known.replace("<", "\\u003c") + f";{steps}</script>"
            )
        shown = self.browse("--dump-dom", page.as_uri()).stdout
        self.assertEqual(html.unescape(re.search("<title>(.*?)</title>", shown)[1]), "passed")

    def test_a_model_folds_by_its_modules(self):
        self.go_through("modules", model(numbered, in_module))

    def test_a_model_folds_by_the_slashes_in_its_names(self):
        scoped = lambda block, step: f"stage{block // 30}/block{block % 30}/n{5 * block + step}"  # noqa: E731
        self.go_through("slashes", model(scoped, lambda *_: None))

    def test_a_model_with_neither_folds_in_runs(self):
        self.go_through("runs", model(numbered, lambda *_: None))


if __name__ == "__main__":
    COMMAND, *PICTURES = (Path(path).resolve() for path in sys.argv[1:])
    if not shutil.which("chromium"):
        sys.exit(SKIPPED)
    unittest.main(argv=sys.argv[:1])
