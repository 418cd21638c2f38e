"""The tables of docs/performance.md that set flatgrad beside its peers."""

import math
import statistics
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from benchmarks.common.harness import Bench, Json, Table
from benchmarks.common.models import MODEL
from benchmarks.peers.compare import Case, compare, gradient_flags
from benchmarks.peers.engines import ENGINES
from benchmarks.peers.published import CASES, QUANTISED, in_bfloat16
from benchmarks.peers.workloads import SIZES, workload

MODES = "forward", "gradient"
Ratios = dict[str, list[float]]  # By mode.


def lead(results: Json, over: Container[str] = ENGINES) -> float:
    """The fastest of these engines' times over flatgrad's; NaN if one is lacking."""
    times = {engine: result["median_ms"] for engine, result in results.items() if result}
    rivals = (ms for engine, ms in times.items() if engine in over)
    return min(rivals, default=math.nan) / times.get("flatgrad", math.nan)


def text(ratio: float) -> str:
    return "-" if math.isnan(ratio) else f"{ratio:.2f}"


def means(what: str, ratios: Ratios) -> str:
    """A failure leaves no mean, since leaving its row out could raise it."""
    forward, gradient = (statistics.geometric_mean(ratios[m] or [math.nan]) for m in MODES)
    return f"Geometric mean of {what}: {text(forward)} forward, {text(gradient)} for gradients."


def cell(results: Json, engine: str) -> str:
    if not (result := results.get(engine)):
        return "FAILED" if engine in results else "-"
    return "**{median_ms:.4g}** / {first_result_ms:.0f} / {mib:.0f}".format(**result)


def side_by_side(bench: Bench, cases: dict[str, Case], peers: list[str]) -> Table:
    peers = [peer for peer in peers if peer in (bench.peers or peers)]
    baseline = ["baseline"] if bench.baseline else []
    rivals = {"fastest peer": peers} | {name: [name] for name in baseline}
    engines = [*peers, *baseline, "flatgrad"]
    ratios: dict[str, Ratios] = {rival: {mode: [] for mode in MODES} for rival in rivals}
    yield ["workload", "mode", *engines, *(f"{rival} ÷ flatgrad" for rival in rivals)]
    for name in bench.picked(cases):
        for mode in cases[name].modes:
            results = compare(bench, name, cases[name], mode)
            for rival, over in rivals.items():
                ratios[rival][mode].append(lead(results, over))
            last = [text(ratios[rival][mode][-1]) for rival in rivals]
            yield [name, mode, *(cell(results, engine) for engine in engines), *last]
    yield from (means(f"{rival} ÷ flatgrad", ratios[rival]) for rival in rivals)


def workloads(bench: Bench) -> Table:
    cases = {kind: workload(kind) for kind in SIZES}
    return side_by_side(bench, cases, ["eager", "compile", "jax", "ort"])


def published(bench: Bench) -> Table:
    return side_by_side(bench, CASES, ["ort", "openvino", "eager"])


def quantised(bench: Bench) -> Table:
    return side_by_side(bench, QUANTISED, ["ort", "openvino"])


def bfloat16(bench: Bench) -> Table:
    # Rounding changes how long Piper's sounds are, in every engine, so it has no reference.
    cases = {name: in_bfloat16(case) for name, case in CASES.items() if name != "piper"}
    return side_by_side(bench, cases, ["ort", "openvino", "eager"])


def parallelism(bench: Bench) -> Table:
    yield ["model", "work ÷ critical path, for 64 threads"]
    for name in bench.picked([name for name, case in CASES.items() if "forward" in case.modes]):
        with bench.folder(name, CASES[name].write):
            profile = bench.timing(MODEL, "--profile --threads 64")["profile"]
        yield [name, f"{profile['parallelism']:.0f}"]


def ratio_rows(bench: Bench, label: str, kinds: list[str], size: str, ratios: Ratios) -> Table:
    """A row for each mode, and one more for each against a baseline."""
    for mode in MODES:
        named = ((kind + size, workload(kind, size)) for kind in kinds)
        results = [compare(bench, name, case, mode, label == "AVX2") for name, case in named]
        ratios[mode] += (row := [lead(each) for each in results])
        yield [f"{label}, {mode}", *map(text, row)]
        if bench.baseline:
            yield ["baseline ÷ flatgrad", *(text(lead(each, ["baseline"])) for each in results)]


def sizes(bench: Bench) -> Table:
    bench, kinds = replace(bench, peers=bench.peers or ["eager", "jax", "ort"]), bench.picked(SIZES)
    ratios: Ratios = {mode: [] for mode in MODES}
    yield ["", *kinds]
    yield from ratio_rows(bench, "size 1", kinds, "-1", ratios)
    yield from ratio_rows(bench, "odd", kinds, "-odd", ratios)
    yield means("fastest peer ÷ flatgrad", ratios)


def second_thread(bench: Bench, kind: str) -> float:
    def ms(threads: int) -> float:
        return bench.timing(MODEL, "--grad", gradient_flags(), "--threads", threads)["median_ms"]

    with bench.folder(kind, workload(kind).write):
        return statistics.median(ms(1) / ms(2) for _ in range(5))


def avx2(bench: Bench) -> Table:
    kinds = bench.picked(["mlp", "lenet", "resnet18", "encoder", "lstm", "pointwise"])
    yield ["", *kinds]
    yield from ratio_rows(replace(bench, peers=["eager"]), "AVX2", kinds, "", defaultdict(list))
    yield ["Gain from a second thread", *(text(second_thread(bench, kind)) for kind in kinds)]
