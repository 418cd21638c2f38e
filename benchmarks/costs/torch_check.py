"""The time and memory of flatgrad.torch.check on whole models, beside one gradient in PyTorch."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers

from benchmarks.common.harness import ROOT, Bench, Table, own_mib, run
from benchmarks.common.module import flatgrad


def resnet() -> tuple[Any, dict[str, Any]]:
    return timm.create_model("resnet50", zero_init_last=False), {"x": torch.randn(8, 3, 224, 224)}


def bert() -> tuple[Any, dict[str, Any]]:
    ids = torch.randint(1000, 30000, (8, 128))
    model = transformers.BertForMaskedLM(transformers.BertConfig())
    return model, {"input_ids": ids, "attention_mask": ids > 3000, "labels": ids}


def whisper() -> tuple[Any, dict[str, Any]]:
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    labels = torch.randint(50000, (2, 64))
    return model, {"input_features": torch.randn(2, 80, 3000), "labels": labels}


MODELS: dict[str, Callable[[], tuple[Any, dict[str, Any]]]] = {
    "ResNet-50, 8 pictures": resnet,
    "BERT base, 8 texts of 128 tokens": bert,
    "Whisper tiny, 2 clips of 30 s": whisper,
}


def measure(name: str, job: str) -> dict[str, float]:
    """Memory is the growth of the process's peak, from before the model was made."""
    __import__("flatgrad.torch")
    torch.manual_seed(0)
    before = own_mib("VmRSS")
    module, inputs = MODELS[name]()
    start, cpu_start, findings = time.perf_counter(), time.process_time(), 0
    if job == "check":
        report = flatgrad.torch.check(module.train(), **inputs)
        findings = len(report.faults + report.warnings)
    else:
        result = module.train()(**inputs)
        (result.square().mean() if isinstance(result, torch.Tensor) else result.loss).backward()
    return {
        "seconds": time.perf_counter() - start,
        "cpu": time.process_time() - cpu_start,
        "mib": own_mib("VmHWM") - before,
        "findings": findings,
    }


def table(bench: Bench) -> Table:
    yield ["Model", "`check`", "CPU time", "A gradient", "`check`, MiB", "A gradient, MiB", "Ratio"]
    for name in bench.picked(MODELS):
        command = ["env", f"--chdir={ROOT}", sys.executable, "-m", __name__, name]
        check, grad = (json.loads(run([*command, job]).out) for job in ("check", "grad"))
        ratio = check["mib"] / grad["mib"]
        times = (f"{each:.1f} s" for each in (check["seconds"], check["cpu"], grad["seconds"]))
        yield [name, *times, round(check["mib"]), round(grad["mib"]), f"{ratio:.2f}"]
        bench.expect(check["seconds"] < 30 and ratio <= 3, f"check costs too much on {name}")
        bench.expect(check["findings"] == 0, f"check has findings on {name}")


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
