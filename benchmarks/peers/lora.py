"""A step of LoRA on SmolLM2-135M, beside peft: rank 8 in every linear layer, 4 x 128 tokens, Adam.

Each engine runs in a process of its own, whose peak of resident memory includes loading the model.
"""

import json
import sys
import time

import numpy as np

from benchmarks.common.genai import SMOLLM, genai_folder
from benchmarks.common.harness import ROOT, Bench, Table, read_metrics, run

RANK, SHAPE, STEPS = 8, (4, 128), 5


def train_with_peft() -> None:
    """Prints the loss of the first step, and the seconds of the fastest."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    net = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tuned = get_peft_model(net, LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear"))
    adam = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], 1e-3, fused=True)
    batch = {name: torch.from_numpy(array) for name, array in np.load("batch.npz").items()}
    steps = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = tuned(**batch, use_cache=False).loss
        loss.backward()
        adam.step()
        adam.zero_grad()
        steps.append((loss.item(), time.perf_counter() - start))
    print(json.dumps([steps[0][0], min(seconds for _, seconds in steps)]))


def table(bench: Bench) -> Table:
    tokens = np.random.default_rng(0).integers(100, 49152, SHAPE)
    np.savez("batch.npz", input_ids=tokens, attention_mask=np.ones_like(tokens), labels=tokens)
    peft = run(["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", __name__])
    loss, seconds = json.loads(peft.out.splitlines()[-1])
    yield ["", "Seconds a step", "Times peft's speed", "Peak MiB", "Of peft's", "First loss"]
    yield ["peft, float32", f"{seconds:.2f}", "", f"{peft.mib:.0f}", "", f"{loss:.4f}"]
    for precision in bench.picked(["fp32", "int4"]):
        flags = f"--lora {RANK} --batch {SHAPE[0]} --epochs {STEPS} --metrics steps.jsonl"
        model = genai_folder(bench, precision) / "model.onnx"
        done = bench.run("train", model, "--data batch.npz -o adapter.safetensors", flags)
        steps = read_metrics("steps.jsonl")
        own, first = min(step["seconds"] for step in steps), steps[0]["loss"]
        if precision == "fp32":
            bench.expect(abs(first - loss) < 1e-3, f"the loss is {first}, and peft's {loss}")
        figures = f"{own:.2f}", f"{seconds / own:.2f}", f"{done.mib:.0f}"
        yield [f"flatgrad, {precision}", *figures, f"{done.mib / peft.mib:.0%}", f"{first:.4f}"]


if __name__ == "__main__":
    train_with_peft()
