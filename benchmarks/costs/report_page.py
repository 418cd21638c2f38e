#!/usr/bin/env python3
"""Drive the page of `flatgrad check --report` in headless Chromium, on a graph of 5,000 nodes.

Needs Debian's chromium and the playwright package.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

STAGES, BLOCKS = 20, 50
HOSTILE = "</script><img src=x onerror=alert(1)>"


def model() -> dict[str, Any]:
    """Residual blocks in scopes, with one wrong partner whose node has a hostile name."""

    def node(op: str, inputs: list[str], output: str) -> dict[str, Any]:
        return {"op": op, "inputs": inputs, "outputs": [output]}

    nodes, x = [], "x"
    for stage in range(STAGES):
        for block in range(BLOCKS):
            scope = f"stage{stage}/block{block}/"
            nodes += [
                node("matmul", [x, "w"], scope + "mix"),
                node("tanh", [scope + "mix"], scope + "squash"),
                node("multiply", [scope + "squash", "rate"], scope + "scale"),
                node("add", [x, scope + "scale"], scope + "out"),
                node("identity", [scope + "out"], x := scope + "next"),
            ]
    nodes[len(nodes) // 2 + 1] |= {"op": "bad", "name": HOSTILE}
    bodies = {"bad": (["x"], "tanh"), "bad_bp": (["x", "g"], "sin_bp")}
    return {
        "parameters": [
            {"name": name, "dtype": "float32", "shape": [8, 8], "initializer": "glorot_uniform"}
            for name in ("x", "w")
        ],
        "constants": [{"name": "rate", "dtype": "float32", "shape": [], "values": [0.01]}],
        "nodes": nodes,
        "losses": [x],
        "functions": [
            {
                "name": name,
                "inputs": [{"name": each} for each in inputs],
                "nodes": [node(op, inputs, "y")],
                "outputs": ["y"],
            }
            for name, (inputs, op) in bodies.items()
        ],
    }


@contextmanager
def timed(page: Any, label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    print(f"{label}: {time.perf_counter() - start:.2f} s")


def exercise(page: Any, report: Path, shots: Path) -> None:
    surprises: list[object] = []
    requested: list[str] = []
    page.on("pageerror", lambda error: surprises.append(error))
    page.on("dialog", lambda dialog: surprises.append(dialog))
    page.on("request", lambda sent: requested.append(sent.url))
    with timed(page, "open"):
        page.goto(report.as_uri())
    assert page.inner_text("#outcome") == "1 fault"
    assert page.inner_text("#panel h2") == HOSTILE
    assert page.locator("img").count() == 0
    assert page.locator(".node.fault").count() == 1
    assert page.locator(".node").count() < 100
    assert page.get_attribute("#plot .curve", "d").count("L") > 1000
    page.screenshot(path=shots / "folded.png")
    with timed(page, "unfold all"):
        page.click("#unfold")
    assert page.locator(".node").count() == 5 * STAGES * BLOCKS
    with timed(page, "search"):
        page.fill("#search", "stage17/block3/scale")
        page.press("#search", "Enter")
    assert page.inner_text("#panel h2") == "stage17/block3/scale"
    assert "partner: right" in page.inner_text("#panel")
    with timed(page, "zoom"):
        page.click("#out")
    page.screenshot(path=shots / "unfolded.png")
    with timed(page, "fold all"):
        page.click("#fold")
    folded = page.locator(".node").count()
    page.locator(".node.scope").first.click()
    assert page.locator(".node").count() == folded + BLOCKS - 1
    assert not surprises, surprises
    assert requested == [report.as_uri()], requested


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flatgrad", type=Path)
    parser.add_argument("--screenshots", type=Path, help="a folder to keep them in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        graph, report = Path(scratch, "deep.json"), Path(scratch, "deep.html")
        graph.write_text(json.dumps(model()))
        done = subprocess.run([arguments.flatgrad, "check", graph, "--report", report], check=False)
        assert done.returncode == 1
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        exercise(page, report, arguments.screenshots or Path(scratch))


if __name__ == "__main__":
    main()
