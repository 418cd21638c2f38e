"""`./dev bench`: repeats the manual's figures, and prints them as Markdown."""

import argparse
import contextlib
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common.harness import BUILD, Bench, print_table

# Each name's function, which gives its table. It is imported only if it is asked for.
PERFORMANCE = {
    "machine": "costs.parts:machine",
    "workloads": "peers.tables:workloads",
    "published": "peers.tables:published",
    "quantised": "peers.tables:quantised",
    "bfloat16": "peers.tables:bfloat16",
    "parallelism": "peers.tables:parallelism",
    "sizes": "peers.tables:sizes",
    "avx2": "peers.tables:avx2",
    "ops": "peers.ops:table",
    "libnd4j": "peers.ops:libnd4j",
    "perceptron": "accuracy.perceptron:table",
    "many-gradients": "peers.many_gradients:table",
    "parts": "costs.parts:table",
    "steps": "peers.steps:table",
    "tflite": "peers.tflite:table",
    "tokenizing": "peers.tokenizing:table",
    "generating": "peers.generating:table",
    "lora": "peers.lora:table",
}
OTHER_PAGES = {
    "files": "peers.files:table",
    "hessian": "peers.hessian:table",
    "training": "peers.training:table",
    "embedding": "costs.embedding:table",
    "growth": "costs.growth:table",
    "loops": "costs.loops:table",
    "ranks": "costs.train_on_ranks:table",
    "readers": "costs.readers:table",
    "check": "costs.checking:table",
    "explain": "peers.explaining:table",
    "faults": "accuracy.planted_faults:table",
    "torch-faults": "accuracy.torch_faults:table",
    "torch-sound": "accuracy.torch_sound:table",
    "torch-check": "costs.torch_check:table",
    "torch-layer": "peers.torch_layer:table",
    "fine-tune": "accuracy.fine_tune:table",
    "fine-tune-defaults": "accuracy.fine_tune_defaults:table",
    "node-tests": "accuracy.node_tests:table",
    "tflite-ops": "accuracy.tflite_ops:table",
    "pretrained": "accuracy.pretrained:table",
}


def main() -> None:
    path, words = (lambda text: Path(text).resolve()), (lambda text: text.split(","))
    parser = argparse.ArgumentParser("./dev bench", description=__doc__)
    add, known = parser.add_argument, PERFORMANCE | OTHER_PAGES
    which = f"by default {', '.join(PERFORMANCE)}. Other pages have {', '.join(OTHER_PAGES)}"
    add("tables", nargs="*", default=list(PERFORMANCE), help=which)
    add("--flatgrad", type=path, default=BUILD / "flatgrad", help="a command that is already built")
    add("--baseline", type=path, help="a second build of the command, to time beside the peers")
    add("--only", type=words, help="the models or other rows to keep, as in mlp,lstm or 'resnet*'")
    add("--peers", type=words, help="of eager, compile, jax, ort and openvino; or none")
    add("--seconds", type=float, default=1.0, help="for which each process calls its model")
    add("--rounds", type=int, default=1, help="processes for each engine; the fastest counts")
    add("--models", type=path, help="for tflite: folders of model.tflite and inputs.npz to time")
    add("--work", type=path, default=BUILD / "bench", help="keeps models and data between runs")
    options = vars(parser.parse_args())
    names, bench = options.pop("tables"), Bench(**options)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no table is named {unknown[0]}. There are {', '.join(known)}")
    if bench.rounds < 1 or bench.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    quiet = "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS"
    os.environ |= dict.fromkeys(quiet, "1")
    for name in names:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            print_table(pkgutil.resolve_name(f"benchmarks.{known[name]}")(bench))
    sys.exit("\n".join(["\nFailed:", *bench.failures]) if bench.failures else 0)


main()
