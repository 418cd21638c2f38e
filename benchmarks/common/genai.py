"""SmolLM2 as ONNX Runtime GenAI's builder writes it."""

import sys
from pathlib import Path

from benchmarks.common.harness import Bench, run

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def genai_folder(bench: Bench, precision: str) -> Path:
    """It holds model.onnx and the tokenizer. `precision` is "fp32" or "int4"."""
    flags = f"-m {SMOLLM} -p {precision} -e cpu -o . -c ../hub --extra_options hf_token=false"
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    with bench.folder(f"genai-smollm-{precision}", lambda: run(builder, flags)):
        return Path.cwd()
