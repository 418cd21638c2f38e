"""Drives the page of `flatgrad check --report` in Debian's chromium, on a graph of 5,000 nodes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.common.graphs import Graph, function, node, tensor
from benchmarks.common.harness import ROOT, Bench, Table, run

STAGES, BLOCKS = 20, 50
HOSTILE = "</script><img src=x onerror=alert(1)>"


def write_model() -> None:
    """Residual blocks in scopes, with one wrong partner whose node has a hostile name."""
    graph = Graph()
    x, w = (graph.parameter("glorot_uniform", 8, 8) for _ in range(2))
    rate = graph.add("constants", tensor("rate", np.array(0.01, "f4")))
    for scope in (f"stage{s}/block{b}/" for s in range(STAGES) for b in range(BLOCKS)):
        h = graph.apply("matmul", x, w, name=scope + "mix")
        h = graph.apply("tanh", h, name=scope + "squash")
        h = graph.apply("multiply", h, rate, name=scope + "scale")
        h = graph.apply("add", x, h, name=scope + "out")
        x = graph.apply("identity", h, name=scope + "next")
    graph.lists["nodes"][5 * STAGES * BLOCKS // 2 + 1] |= {"op": "bad", "name": HOSTILE}
    graph.add("functions", function("bad", ["x"], [node("tanh", ["x"], "y")]))
    graph.add("functions", function("bad_bp", ["x", "g"], [node("sin_bp", ["x", "g"], "y")]))
    graph.save(losses=[x])


def exercise(page: Any, report: Path) -> dict[str, str]:
    @contextmanager
    def timed(label: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        times[label] = f"{time.perf_counter() - start:.2f} s"

    times: dict[str, str] = {}
    surprises: list[object] = []
    requested: list[str] = []
    page.on("pageerror", lambda error: surprises.append(error))
    page.on("dialog", lambda dialog: surprises.append(dialog))
    page.on("request", lambda sent: requested.append(sent.url))
    with timed("open"):
        page.goto(report.as_uri())
    assert page.inner_text("#outcome") == "1 fault"
    assert page.inner_text("#panel h2") == HOSTILE
    assert page.locator("img").count() == 0
    assert page.locator(".node.fault").count() == 1
    assert page.locator(".node").count() < 100
    assert page.get_attribute("#plot .curve", "d").count("L") > 1000
    with timed("unfold all"):
        page.click("#unfold")
    assert page.locator(".node").count() == 5 * STAGES * BLOCKS
    with timed("search"):
        page.fill("#search", "stage17/block3/scale")
        page.press("#search", "Enter")
    assert page.inner_text("#panel h2") == "stage17/block3/scale"
    assert "partner: right" in page.inner_text("#panel")
    with timed("zoom"):
        page.click("#out")
    with timed("fold all"):
        page.click("#fold")
    folded = page.locator(".node").count()
    page.locator(".node.scope").first.click()
    assert page.locator(".node").count() == folded + BLOCKS - 1
    assert not surprises, surprises
    assert requested == [report.as_uri()], requested
    return times


def table(bench: Bench) -> Table:
    run(ROOT / "dev", "install chromium")
    write_model()
    bench.run("check model.json --report report.html", exits=[1])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium")
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        times = exercise(page, Path("report.html").resolve())
    yield from (list(times), list(times.values()))
